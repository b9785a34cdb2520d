use std::path::{Path, PathBuf};

/// A file that cannot be used, with the cause and the remedy in one sentence.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}: {message}", path.display())]
pub struct Error {
    path: PathBuf,
    message: String,
}

/// A result whose error names a file.
pub type Result<T> = std::result::Result<T, Error>;

/// A result from code that does not know which file it is reading.
pub(crate) type Checked<T> = std::result::Result<T, String>;

impl Error {
    /// Messages quote untrusted files, so they are cut short and cannot drive a terminal.
    pub(crate) fn new(path: &Path, message: impl AsRef<str>) -> Self {
        let printable = |c: char| if c.is_control() { ' ' } else { c };
        Self { path: path.to_owned(), message: message.as_ref().chars().take(1000).map(printable).collect() }
    }
}

impl From<relume_formats::Error> for Error {
    fn from(error: relume_formats::Error) -> Self {
        Self::new(&error.path, error.message)
    }
}

/// The message for a file that contradicts itself.
pub(crate) fn damaged(cause: impl std::fmt::Display) -> String {
    format!("the vocabulary is damaged ({cause}); download or copy it again")
}

/// The message for a sound file that needs something we lack.
pub(crate) fn unsupported(what: impl std::fmt::Display) -> String {
    format!("{what} is not supported; give another file of this vocabulary with --tokenizer, or ids with --tokens")
}
