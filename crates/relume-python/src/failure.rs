//! Errors and panics, as exceptions.

use std::any::Any;

use pyo3::prelude::*;
use relume::{ErrorKind, Message};

use crate::wording::AsKeywords;

/// An exception that is yet to be made, so that a thread can fail without touching the interpreter.
pub struct Failure {
    /// The name of the exception's class in `relume._errors`.
    class: &'static str,
    message: String,
}

pub type Outcome<T> = Result<T, Failure>;

impl Failure {
    pub fn new(class: &'static str, message: impl Into<Message>) -> Self {
        Self { class, message: message.into().worded(&AsKeywords) }
    }

    pub fn input(message: impl Into<Message>) -> Self {
        Self::new("InputError", message)
    }

    pub fn of_panic(payload: Box<dyn Any + Send>) -> Self {
        let cause = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        Self::new(
            "InternalError",
            format!("relume has a bug ({}); please report it", cause.unwrap_or("no cause given")),
        )
    }

    /// Says which of several items is at fault.
    pub fn at(self, index: usize, count: usize) -> Self {
        if count == 1 { self } else { Self::new(self.class, format!("item {index}: {}", self.message)) }
    }
}

impl From<relume::Error> for Failure {
    fn from(error: relume::Error) -> Self {
        let class = match error.kind() {
            ErrorKind::File => "FileError",
            ErrorKind::Input => "InputError",
            ErrorKind::ContextFull => "ContextFullError",
            ErrorKind::Hub => "HubError",
            ErrorKind::Compute => "ComputeError",
            _ => "Error",
        };
        Self::new(class, error)
    }
}

impl From<Failure> for PyErr {
    fn from(Failure { class, message }: Failure) -> Self {
        Python::attach(|py| {
            let made = py.import("relume._errors").and_then(|errors| errors.call_method1(class, (message,)));
            made.map_or_else(|error| error, PyErr::from_value)
        })
    }
}
