//! Takes the fields of a map one by one, so that a fault has a name and none is overlooked.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::Value;
use crate::failure::{Failure, Result};

/// A field that is null counts as absent.
pub struct Fields {
    /// What stands before a field's name in a message.
    prefix: String,
    entries: BTreeMap<String, Value>,
}

impl Fields {
    /// `path` is empty for the request itself.
    pub fn of(value: Value, path: &str) -> Result<Self> {
        match value {
            Value::Map(entries) => Ok(Self::new(entries, path)),
            _ if path.is_empty() => Err(Failure::invalid("the request must be an object of named fields")),
            _ => Err(Failure::about(path, "must be an object")),
        }
    }

    pub fn new(mut entries: BTreeMap<String, Value>, path: &str) -> Self {
        entries.retain(|_, value| *value != Value::Null);
        Self { prefix: if path.is_empty() { String::new() } else { format!("{path}.") }, entries }
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn fault(&self, name: &str, rest: impl std::fmt::Display) -> Failure {
        Failure::about(&self.path(name), rest)
    }

    /// Those that are not taken yet.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    pub fn into_entries(self) -> impl Iterator<Item = (String, Value)> {
        self.entries.into_iter()
    }

    pub fn take(&mut self, name: &str) -> Option<Value> {
        self.entries.remove(name)
    }

    /// Fails, saying what the field `must_be`, if `read` makes nothing of it.
    pub fn read<T>(&mut self, name: &str, must_be: &str, read: impl FnOnce(Value) -> Option<T>) -> Result<Option<T>> {
        self.take(name)
            .map(|value| read(value).ok_or_else(|| self.fault(name, format!("must be {must_be}"))))
            .transpose()
    }

    /// The same for one that must be there.
    pub fn require<T>(&mut self, name: &str, must_be: &str, read: impl FnOnce(Value) -> Option<T>) -> Result<T> {
        self.read(name, must_be, read)?.ok_or_else(|| self.fault(name, format!("is missing, and must be {must_be}")))
    }

    pub fn text(&mut self, name: &str) -> Result<Option<String>> {
        self.read(name, "a string", Value::into_text)
    }

    pub fn flag(&mut self, name: &str) -> Result<Option<bool>> {
        self.read(name, "true or false", |value| if let Value::Bool(flag) = value { Some(flag) } else { None })
    }

    pub fn number(&mut self, name: &str) -> Result<Option<f32>> {
        self.read(name, "a number", |value| {
            value.number().map(|number| number as f32).filter(|number| number.is_finite())
        })
    }

    pub fn count(&mut self, name: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let must_be = match (range.start(), *range.end()) {
            (least, usize::MAX) => format!("a whole number, {least} or more"),
            (least, most) => format!("a whole number from {least} to {most}"),
        };
        self.read(name, &must_be, |value| value.integer().filter(|count| range.contains(count)))
    }

    /// Any 64 bits, with or without a sign.
    pub fn seed(&mut self) -> Result<Option<u64>> {
        self.read("seed", "a whole number of 64 bits", |value| {
            value.integer().or(value.integer().map(i64::cast_unsigned))
        })
    }

    /// Drops fields that change no result.
    pub fn ignore(&mut self, names: &[&str]) {
        self.entries.retain(|name, _| !names.contains(&name.as_str()));
    }

    /// Refuses a field that is not implemented, unless it is empty or `is_neutral`.
    pub fn refuse(&mut self, name: &str, is_neutral: impl FnOnce(&Value) -> bool) -> Result<()> {
        match self.take(name) {
            Some(value) if !value.is_empty() && !is_neutral(&value) => Err(self.unsupported(name)),
            _ => Ok(()),
        }
    }

    /// Refuses whatever is left, as it may be meant to change the result.
    pub fn finish(self) -> Result<()> {
        self.names().next().map_or(Ok(()), |name| Err(self.unsupported(name)))
    }

    fn unsupported(&self, name: &str) -> Failure {
        self.fault(name, "is not supported; leave it out").coded("unsupported_parameter")
    }
}
