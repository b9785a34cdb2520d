//! Text ⇄ token ids, and chat templates.
//!
//! Each kind of vocabulary file has a reader in `read`, which yields the same parts: the pieces, a `model` that
//! segments plain text into them, and the added tokens. [`Tokenizer`] joins them.

mod added_tokens;
mod chat;
mod decode;
mod error;
mod length;
mod model;
mod proto;
mod read;
mod sentinels;
mod stream;
mod tokenizer;
mod unknown;
mod vocabulary;
mod write;

pub use chat::{ChatFormat, ChatTemplate, Conversation, Message, REASONING_TAGS, ReasoningSplitter, ToolFormat};
pub use length::enough_for;
pub use stream::TextStream;
pub use tokenizer::{Style, Tokenizer, TokenizerOptions};
pub use unknown::list_characters;
pub use write::{TokenizerFiles, files_of_gguf};
