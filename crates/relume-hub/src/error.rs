use std::io;
use std::path::Path;

use relume_diagnostic::{Diagnostic, Kind};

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
    /// Names the model. The cause may quote a server, which is untrusted.
    pub(crate) fn of_model(model: &str, failure: &Self) -> Diagnostic {
        Diagnostic::new(Kind::Hub, Diagnostic::at(model, failure.to_string())).sanitised()
    }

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
