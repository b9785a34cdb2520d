use std::io;
use std::path::Path;

/// A model that cannot be fetched, with the cause and the remedy in one sentence.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

/// A result whose error names a model.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Messages quote a server, so they are cut short and cannot drive a terminal.
    pub(crate) fn new(model: &str, failure: &Failure) -> Self {
        let printable = |c: char| if c.is_control() { ' ' } else { c };
        Self(format!("{model}: {failure}").chars().take(2000).map(printable).collect())
    }
}

/// What went wrong, before it is tied to a model.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    /// No answer came, so the cache may stand in.
    #[error("the hub cannot be reached ({0}); check the network, HF_ENDPOINT and any proxy, then try again")]
    Unreachable(String),
    #[error("the hub is busy or failing (HTTP {0}); try again later")]
    Busy(u16),
    #[error(
        "there is no such file or folder here, and the hub has no such model or does not show it to you; check the \
         name, and for a private model set HF_TOKEN to a valid token"
    )]
    NoModel,
    #[error("the model is gated; accept its terms on its page at the hub, and set HF_TOKEN to a token of that account")]
    Gated,
    #[error("{0}")]
    Other(String),
}

pub(crate) type Outcome<T> = std::result::Result<T, Failure>;

impl Failure {
    pub(crate) fn is_passing(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::Busy(_))
    }

    pub(crate) fn odd_answer(what: impl std::fmt::Display) -> Self {
        Self::Other(format!("the hub's answer cannot be used ({what}); check HF_ENDPOINT and any proxy"))
    }

    pub(crate) fn cache(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| {
            let path = path.display();
            Self::Other(format!("{path} cannot be written ({cause}); make room, or set HF_HUB_CACHE to another folder"))
        }
    }
}
