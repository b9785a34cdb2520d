use std::io;
use std::path::Path;

/// Why training cannot start, or go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A checkpoint, a data file or the output is at fault.
    #[error(transparent)]
    File(#[from] relume_formats::Error),
    /// A file of examples is.
    #[error(transparent)]
    Text(#[from] relume_text::Error),
    /// The machine is.
    #[error(transparent)]
    Backend(#[from] relume_compute::Error),
    /// An option is.
    #[error("{0}")]
    Option(String),
    /// The numbers overflowed.
    #[error("{0}")]
    NotFinite(String),
}

/// A result of training.
pub type Result<T> = std::result::Result<T, Error>;

/// A result from code that does not know which file it is reading.
pub(crate) type Checked<T> = std::result::Result<T, String>;

impl Error {
    pub(crate) fn file(path: &Path, message: impl Into<String>) -> Self {
        relume_formats::Error::new(path, message).into()
    }
}

/// Names the file that a failure is about.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> At<T> for Checked<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|message| Error::file(path, message))
    }
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| relume_formats::Error::io(path, error).into())
    }
}
