//! Text ⇄ token ids, chat templates, and files of prompts.
#![allow(missing_docs, unused_variables)]
use std::path::{Path, PathBuf};
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}: {message}", path.display())]
pub struct Error {
    path: PathBuf,
    message: String,
}
pub type Result<T> = std::result::Result<T, Error>;
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    T5,
    Causal,
}
#[derive(Clone, Copy, Debug)]
pub struct TokenizerOptions {
    pub style: Style,
    pub extra_ids: Option<usize>,
}
#[derive(Debug)]
pub struct Tokenizer;
#[allow(clippy::len_without_is_empty)]
impl Tokenizer {
    pub fn open(path: &Path, options: &TokenizerOptions) -> Result<Tokenizer> {
        unimplemented!()
    }
    pub fn find(folder: &Path, style: Style) -> Option<PathBuf> {
        None
    }
    pub fn from_gguf(header: &serde_json::Map<String, serde_json::Value>, path: &Path) -> Result<Option<Tokenizer>> {
        Ok(None)
    }
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        unimplemented!()
    }
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        unimplemented!()
    }
    pub fn decode(&self, ids: &[u32]) -> String {
        unimplemented!()
    }
    pub fn stream(&self, context: &[u32]) -> TextStream<'_> {
        unimplemented!()
    }
    pub fn len(&self) -> usize {
        unimplemented!()
    }
    pub fn end_tokens(&self) -> &[u32] {
        unimplemented!()
    }
    pub fn source(&self) -> &Path {
        unimplemented!()
    }
    pub fn chat_template(&self) -> Option<&ChatTemplate> {
        None
    }
}
pub struct TextStream<'a>(&'a str);
impl TextStream<'_> {
    pub fn push(&mut self, id: u32) -> &str {
        self.0
    }
    pub fn finish(&mut self) -> &str {
        self.0
    }
}
pub struct ChatTemplate;
impl ChatTemplate {
    pub fn render(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        unimplemented!()
    }
}
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub role: String,
    pub content: String,
}
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub line: usize,
    pub prompt: String,
    pub target: Option<String>,
}
#[derive(Clone, Debug, Default)]
pub struct Columns {
    pub prompt: Option<String>,
    pub target: Option<String>,
}
pub fn read_records(path: &Path, columns: &Columns) -> Result<Vec<Record>> {
    unimplemented!()
}
