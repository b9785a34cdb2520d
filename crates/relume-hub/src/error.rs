use std::io;
use std::path::Path;

use relume_diagnostic::{Diagnostic, Kind, Message, message};

/// What went wrong, before it is tied to a model.
#[derive(Debug)]
pub(crate) enum Failure {
    /// No answer came, so the cache may stand in.
    Unreachable(String),
    Busy(u16),
    NoModel,
    Gated,
    Other(Message),
}

pub(crate) type Outcome<T> = std::result::Result<T, Failure>;

impl Failure {
    /// Names the model. The cause may quote a server, which is untrusted.
    pub(crate) fn of_model(self, model: &str) -> Diagnostic {
        let cause = match self {
            Self::Unreachable(cause) => message!(
                "the hub cannot be reached ({cause}); if this is not a mistyped path, check the network, HF_ENDPOINT and \
                 any proxy, then try again"
            ),
            Self::Busy(status) => message!("the hub is busy or failing (HTTP {status}); try again later"),
            Self::NoModel => message!(
                "there is no such file or folder here, and the hub has no such model or does not show it to you; check \
                 the name, and for a private model set HF_TOKEN to a valid token"
            ),
            Self::Gated => message!(
                "the model is gated; accept its terms on its page at the hub, and set HF_TOKEN to a token of that account"
            ),
            Self::Other(message) => message,
        };
        Diagnostic::new(Kind::Hub, Diagnostic::at(model, cause)).sanitised()
    }

    pub(crate) fn is_transient(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::Busy(_))
    }

    pub(crate) fn other(message: impl Into<Message>) -> Self {
        Self::Other(message.into())
    }

    pub(crate) fn bad_response(what: impl std::fmt::Display) -> Self {
        Self::Other(message!("the hub's answer cannot be used ({what}); check HF_ENDPOINT and any proxy"))
    }

    pub(crate) fn lacks(file: &str) -> Self {
        Self::Other(message!("{file} is neither on this machine nor in that repository on the hub; check the name"))
    }

    pub(crate) fn cache(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| {
            Self::Other(message!(
                "{} cannot be written ({cause}); make room, or set HF_HUB_CACHE to another folder",
                path
            ))
        }
    }
}
