//! Text ⇄ token ids, chat templates, and files of prompts.
//!
//! Each kind of vocabulary file has a reader in `read`, which yields the same parts: the pieces, a `model` that cuts
//! plain text into them, and the tokens that are matched as written. [`Tokenizer`] joins them.

mod added_tokens;
mod chat;
mod error;
mod model;
mod proto;
mod read;
mod records;
mod sentinels;
mod stream;
mod tokenizer;
mod vocabulary;
mod write;

pub use chat::{ChatTemplate, Message};
pub use records::{Columns, Record, read_records, stream_records};
pub use stream::TextStream;
pub use tokenizer::{Style, Tokenizer, TokenizerOptions};
pub use write::{TokenizerFiles, files_of_gguf};
