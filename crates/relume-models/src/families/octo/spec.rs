//! The pieces of Octo's `config.json`: a spec names a class and gives its keyword arguments.

use regex_lite::Regex;
use relume_diagnostic::Result;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

#[derive(Clone)]
pub struct Spec<'a> {
    /// Its path in the file.
    place: String,
    pub class: &'a str,
    arguments: &'a Value,
}

impl<'a> Spec<'a> {
    /// For arguments that come without a class.
    pub fn bare(place: &str, arguments: &'a Value) -> Self {
        Self { place: place.into(), class: "", arguments }
    }

    pub fn new(place: String, spec: &'a Value) -> Result<Self> {
        let class = spec["name"].as_str().filter(|_| spec["args"][0].is_null());
        let class =
            class.ok_or_else(|| format!("config.json: {place} must have a name, and only keyword arguments"))?;
        Ok(Self { place, class, arguments: &spec["kwargs"] })
    }

    pub fn child(&self, key: &str) -> Result<Self> {
        Self::new(format!("{}.{key}", self.place), &self.arguments[key])
    }

    /// The entries of the object under `key`, in the file's order.
    pub fn entries(&self, key: &str) -> impl Iterator<Item = (&'a String, &'a Value)> + use<'a> {
        self.arguments[key].as_object().into_iter().flatten()
    }

    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        if self.arguments[key].is_null() { Ok(default) } else { self.need(key) }
    }

    pub fn need<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        match &self.arguments[key] {
            Value::Null => Err(format!("config.json: {}.{key} is missing", self.place).into()),
            value => {
                T::deserialize(value).map_err(|error| format!("config.json: {}.{key}: {error}", self.place).into())
            }
        }
    }

    /// Regular expressions that are anchored at the start, as Python's `re.match` has them.
    pub fn patterns(&self, key: &str, default: &[&str]) -> Result<Vec<Regex>> {
        let compile = |pattern: String| {
            Regex::new(&format!("^(?:{pattern})"))
                .map_err(|error| format!("config.json: {}.{key}: {pattern:?}: {error}", self.place).into())
        };
        self.or(key, default.iter().map(|&pattern| pattern.to_owned()).collect::<Vec<_>>())?
            .into_iter()
            .map(compile)
            .collect()
    }

    /// Refuses each argument that is not `known`, unless it has the one value that is implemented for it.
    pub fn only(&self, known: &[&str], fixed: &[(&str, Value)]) -> Result<()> {
        let is_fixed = |key: &str, value: &Value| fixed.iter().any(|(own, only)| *own == key && only == value);
        let mut arguments = self.arguments.as_object().into_iter().flatten();
        match arguments.find(|(key, value)| !known.contains(&key.as_str()) && !is_fixed(key, value)) {
            Some((key, value)) => Err(format!("config.json: {}.{key} = {value} is not implemented", self.place).into()),
            None => Ok(()),
        }
    }

    pub fn unknown(&self, implemented: &str) -> String {
        format!("config.json: {} is a {}, which is not implemented (there are {implemented})", self.place, self.class)
    }
}

/// The value of `key` that is nearest the root. Octo's scripts each keep the data's settings in another place.
pub fn search<'a>(config: &'a Map<String, Value>, key: &str) -> Option<&'a Value> {
    search_all(config, key).first().copied()
}

/// All values of `key` at the first depth that has any, as when each dataset of a list has one.
pub fn search_all<'a>(config: &'a Map<String, Value>, key: &str) -> Vec<&'a Value> {
    let mut level = vec![config];
    loop {
        let found: Vec<_> = level.iter().filter_map(|map| map.get(key)).filter(|value| !value.is_null()).collect();
        if !found.is_empty() || level.is_empty() {
            return found;
        }
        let children = level.iter().flat_map(|map| map.values());
        let listed = children.flat_map(|child| child.as_array().map_or(std::slice::from_ref(child), Vec::as_slice));
        level = listed.filter_map(Value::as_object).collect();
    }
}
