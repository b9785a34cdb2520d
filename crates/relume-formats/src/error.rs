use std::path::PathBuf;

/// A file that cannot be read or written, with the cause and, where there is one, the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}: {message}", path.display())]
pub struct Error {
    /// The file or folder at fault.
    pub path: PathBuf,
    /// One sentence.
    pub message: String,
}

/// A result whose error names a file.
pub type Result<T> = std::result::Result<T, Error>;
