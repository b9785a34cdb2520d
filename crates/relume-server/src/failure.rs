//! Why a request was not answered.

use axum::Extension;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use relume::{ErrorKind, Message, Subject, message};
use serde_json::{Value, json};

use crate::wording::{ForClients, request_field};

#[derive(Clone, Debug)]
pub struct Failure {
    pub status: StatusCode,
    pub message: String,
    /// The field of the request that is at fault.
    param: Option<String>,
    code: Option<&'static str>,
}

pub type Result<T> = std::result::Result<T, Failure>;

/// A message quotes at most so many characters of what a client sent.
const QUOTED: usize = 64;

/// A client's word, made fit for a message.
pub fn quoted(word: &str) -> String {
    let cut = if word.chars().count() > QUOTED { "…" } else { "" };
    word.chars().take(QUOTED).flat_map(char::escape_debug).chain(cut.chars()).collect()
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<Message>) -> Self {
        Self { status, message: message.into().worded(&ForClients), param: None, code: None }
    }

    pub fn invalid(message: impl Into<Message>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// A sentence that starts with the name of a field.
    pub fn about(param: &str, rest: impl Into<Message>) -> Self {
        let param = quoted(param);
        Self { param: Some(param.clone()), ..Self::invalid(message!("{param} {}", rest)) }
    }

    pub fn busy(cause: &str) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, format!("{cause}; try again shortly")).coded("rate_limit_exceeded")
    }

    pub fn internal() -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "the server failed; its log says how")
    }

    /// Says which of a request's prompts or inputs is meant, if there are several.
    pub fn of_entry(self, index: usize, entries: usize) -> Self {
        if entries > 1 { Self { message: format!("entry {index}: {}", self.message), ..self } } else { self }
    }

    pub fn coded(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    /// What the metrics and the log call an answer that it ends.
    pub fn end(&self) -> &'static str {
        if self.status == StatusCode::GATEWAY_TIMEOUT { "timeout" } else { "error" }
    }

    pub fn for_openai(&self) -> Value {
        let kind = match self.status.as_u16() {
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": self.message, "type": kind, "param": self.param, "code": self.code } })
    }
}

impl From<relume::Error> for Failure {
    fn from(error: relume::Error) -> Self {
        let param = match error.subject() {
            Some(Subject::Setting(setting)) => request_field(setting.name()).map(String::from),
            _ => None,
        };
        let failure = match error.kind() {
            ErrorKind::ContextFull => Self::invalid(error).coded("context_length_exceeded"),
            ErrorKind::Input | ErrorKind::File => Self::invalid(error),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error),
        };
        Self { param, ..failure }
    }
}

impl IntoResponse for Failure {
    /// The response has no body yet: the middleware writes one in the shape of the server's protocol.
    fn into_response(self) -> Response {
        (self.status, Extension(self)).into_response()
    }
}
