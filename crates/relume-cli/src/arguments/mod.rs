//! The flags that several commands share, and what they resolve to.

mod chat;
mod keys;
mod model;
mod rows;
mod sampling;
mod texts;

use std::fmt;

use clap::parser::ValueSource;

pub use self::chat::{ChatFlags, TemplateKwargs, template_kwargs};
pub use self::keys::DatasetKeys;
pub use self::model::{Bits, Runtime, Source, Speculation};
pub use self::rows::{Labels, RowFlags};
pub use self::sampling::Sampling;
pub use self::texts::{Texts, warn_of_unspellable};

/// Flags that cannot be meant, which the parser alone cannot see.
#[derive(Debug)]
pub struct UsageError(pub String);

impl fmt::Display for UsageError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for UsageError {}

/// The first of `T`'s flags that the command line has, other than those in `but`.
pub fn first_given<T: clap::Args>(matches: &clap::ArgMatches, but: &[&str]) -> Option<String> {
    let flags = T::augment_args(clap::Command::new("flags"));
    let is_given = |flag: &&clap::Arg| matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine);
    flags
        .get_arguments()
        .filter(is_given)
        .filter_map(clap::Arg::get_long)
        .find(|name| !but.contains(name))
        .map(|name| format!("--{name}"))
}

pub fn key_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.trim().into(), value.into())).ok_or("it must be KEY=VALUE")
}

/// Bytes, from a size such as 500MB.
pub fn size(text: &str) -> Result<u64, &'static str> {
    let text = text.to_uppercase();
    let text = text.strip_suffix('B').unwrap_or(&text);
    let units = [("K", 1e3), ("M", 1e6), ("G", 1e9), ("", 1.0)];
    let bytes =
        units.iter().find_map(|(suffix, unit)| Some(text.strip_suffix(suffix)?.trim().parse::<f64>().ok()? * unit));
    bytes.filter(|&bytes| bytes >= 1.0).map(|bytes| bytes as u64).ok_or("it must be a size such as 500MB or 2GB")
}
