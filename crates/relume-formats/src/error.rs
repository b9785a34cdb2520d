use std::io;
use std::path::{Path, PathBuf};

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

/// What a parser of bare bytes or text returns: its caller knows the file, and adds it with [`At::at`].
pub(crate) type Parsed<T> = std::result::Result<T, String>;

impl Error {
    /// An error about `path`.
    pub fn new(path: impl AsRef<Path>, message: impl Into<String>) -> Self {
        Self { path: path.as_ref().to_owned(), message: message.into() }
    }

    /// A failure of the operating system on `path`.
    pub fn io(path: impl AsRef<Path>, error: io::Error) -> Self {
        let message = match error.kind() {
            io::ErrorKind::NotFound if path.as_ref().is_symlink() => "it is a link to a file that is missing".into(),
            io::ErrorKind::NotFound => "no such file or folder".into(),
            _ => error.to_string(),
        };
        Self::new(path, message)
    }
}

/// Names the file that a failure is about.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> At<T> for Parsed<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|message| Error::new(path, message))
    }
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| Error::io(path, error))
    }
}
