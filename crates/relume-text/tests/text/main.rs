//! The crate through its public interface, on vocabularies that the tests build.

mod blocks;
mod byte_level;
mod chat;
mod damage;
mod gguf;
mod plain;
mod records;
mod sentencepiece;
mod stream;
mod support;
mod t5;
mod writing;
