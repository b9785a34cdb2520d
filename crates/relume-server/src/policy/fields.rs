//! Takes the fields of a robot's request one by one. Their names depend on the policy, so no struct can list them.

use std::collections::BTreeMap;

use rmpv::Value;

use crate::failure::{Failure, Result};

/// A field that is null counts as absent.
pub struct Fields {
    /// What stands before a field's name in a message.
    prefix: String,
    pub entries: BTreeMap<String, Value>,
}

/// openpi writes some keys as bytes.
pub fn key_of(key: &Value) -> String {
    String::from_utf8_lossy(key.as_slice().unwrap_or_default()).into()
}

pub fn text_of(value: Value) -> Option<String> {
    value.as_str().map(String::from)
}

/// A whole number that fits `T`. Some clients write it as a float.
pub fn integer_of<T: TryFrom<i128>>(value: &Value) -> Option<T> {
    let float = || value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i128);
    value.as_u64().map(i128::from).or(value.as_i64().map(i128::from)).or_else(float)?.try_into().ok()
}

impl Fields {
    pub fn new(entries: impl IntoIterator<Item = (String, Value)>, prefix: String) -> Self {
        Self { prefix, entries: entries.into_iter().filter(|(_, value)| !value.is_nil()).collect() }
    }

    pub fn fault(&self, name: &str, rest: String) -> Failure {
        Failure::about(&format!("{}{name}", self.prefix), rest)
    }

    /// Fails, saying what the field `must_be`, if `read` makes nothing of it.
    pub fn read<T>(&mut self, name: &str, must_be: &str, read: impl FnOnce(Value) -> Option<T>) -> Result<Option<T>> {
        let value = self.entries.remove(name);
        value.map(|value| read(value).ok_or_else(|| self.fault(name, format!("must be {must_be}")))).transpose()
    }

    /// Like [`Self::read`], for a field that must be there.
    pub fn require<T>(&mut self, name: &str, must_be: &str, read: impl FnOnce(Value) -> Option<T>) -> Result<T> {
        self.read(name, must_be, read)?.ok_or_else(|| self.fault(name, format!("is missing, and must be {must_be}")))
    }

    /// False if it is absent.
    pub fn flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.read(name, "true or false", |value| value.as_bool())?.unwrap_or(false))
    }
}
