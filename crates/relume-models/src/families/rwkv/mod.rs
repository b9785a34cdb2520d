//! What the versions of RWKV share: all but the inside of a block.

pub mod export;
pub mod fresh;
pub mod graph;
pub mod model;
pub mod naming;
pub mod outline;
mod session;
pub mod stack;

use crate::contract::Vocabulary;

/// In the World models' chats a blank line ends a turn, so the template closes up those within a message.
pub const WORLD: Vocabulary = Vocabulary {
    usual_file: "rwkv_vocab_v20230424.txt, or the model's own vocabulary file,",
    chat_template: Some(include_str!("chat.jinja")),
    chat_stop: Some("\n\n"),
    ..Vocabulary::PLAIN
};
