//! A small Hugging Face hub client that shares the official cache.
#![allow(missing_docs, unused_variables)]
use std::path::PathBuf;
#[derive(Clone, Debug, thiserror::Error)]
#[error("{subject}: {message}")]
pub struct Error {
    subject: String,
    message: String,
}
pub type Result<T> = std::result::Result<T, Error>;
pub fn is_repo_name(name: &str) -> bool {
    unimplemented!()
}
pub struct Hub;
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Want {
    Model { format: Option<String>, step: Option<u64>, optimizer_state: bool },
    Tokenizer,
}
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    pub file: &'a str,
    pub done: u64,
    pub total: u64,
}
impl Hub {
    pub fn from_env() -> Hub {
        Hub
    }
    pub fn shows_progress(&self) -> bool {
        true
    }
    pub fn fetch(
        &self,
        repo: &str,
        revision: Option<&str>,
        want: &Want,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<PathBuf> {
        unimplemented!()
    }
}
