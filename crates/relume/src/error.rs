use std::fmt::Display;

/// A failure, as one sentence: the file, the cause and the remedy.
///
/// ```
/// let error = relume::Checkpoint::open("/no/such/folder", &Default::default()).err().expect("it is absent");
/// assert_eq!(error.kind(), relume::ErrorKind::File);
/// assert!(error.to_string().starts_with("/no/such/folder: there is no such file"));
/// # Ok::<(), relume::Error>(())
/// ```
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// Where the fault lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file is missing, damaged, of a kind that is not supported, or cannot be written.
    File,
    /// A prompt or an option does not suit the model.
    Input,
    /// A prompt or a conversation is longer than the model's context.
    ContextFull,
    /// A download failed.
    Hub,
    /// The machine lacks memory or threads, or the numbers overflowed.
    Compute,
    /// The caller gave up: see [`Model::interruptible`](crate::Model::interruptible).
    Interrupted,
}

/// A result of this library.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Where the fault lies.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub(crate) fn file(message: impl Display) -> Self {
        Self::new(ErrorKind::File, message)
    }

    pub(crate) fn input(message: impl Display) -> Self {
        Self::new(ErrorKind::Input, message)
    }

    pub(crate) fn loading(error: relume_models::Error) -> Self {
        match error {
            relume_models::Error::File(error) => Self::file(error),
            relume_models::Error::Backend(error) => Self::compute(error),
        }
    }

    pub(crate) fn compute(error: relume_compute::Error) -> Self {
        let remedy = match error {
            relume_compute::Error::NotFinite => {
                "; `relume inspect --stats` finds damaged weights, and a quantised model may need --exact"
            }
            relume_compute::Error::OutOfMemory(_) | relume_compute::Error::DeviceFull { .. } => {
                "; try --quantize q8, a smaller batch or fewer tokens"
            }
            relume_compute::Error::Unavailable(_) => "",
            relume_compute::Error::Interrupted => return Self::new(ErrorKind::Interrupted, error),
        };
        Self::new(ErrorKind::Compute, format!("{error}{remedy}"))
    }
}
