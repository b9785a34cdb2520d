//! The crate through its public interface, on vocabularies that the tests build.

mod byte_level;
mod chat;
mod conversation;
mod damage;
mod gemma;
mod gguf;
mod limits;
mod plain;
mod reasoning;
mod sentencepiece;
mod stream;
mod support;
mod t5;
mod writing;
