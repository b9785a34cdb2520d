//! The flags that several commands share, and what they resolve to.

mod keys;
mod model;
mod sampling;
mod texts;

use std::fmt;

pub use self::keys::DatasetKeys;
pub use self::model::{Bits, Runtime, Source, Speculation};
pub use self::sampling::Sampling;
pub use self::texts::{Inputs, Texts};

/// Flags that cannot be meant, which the parser alone cannot see.
#[derive(Debug)]
pub struct UsageError(pub String);

impl fmt::Display for UsageError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for UsageError {}

pub fn key_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.trim().into(), value.into())).ok_or("it must be KEY=VALUE")
}
