//! A config while it is being worked out: from shapes, side files and assumptions, and last the user's word.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// A sentence that says what is wrong.
pub type Result<T> = std::result::Result<T, String>;

/// The fields of a config. What was assumed or is wrong is kept by field, so that overriding a field settles it.
#[derive(Default)]
pub struct Draft {
    pub fields: Map<String, Value>,
    assumptions: Vec<(&'static str, String)>,
    objections: Vec<(&'static str, String)>,
    unknown: Vec<&'static str>,
}

impl Draft {
    pub fn set(&mut self, field: &'static str, value: impl Serialize) {
        self.fields.insert(field.into(), serde_json::to_value(value).expect("configs are plain data"));
    }

    /// A field that has no default.
    pub fn require(&mut self, field: &'static str, value: Option<impl Serialize>) {
        self.unknown.extend(value.is_none().then_some(field));
        self.set(field, value);
    }

    /// A guess, which `inspect` shows.
    pub fn assume(&mut self, field: &'static str, value: impl Serialize, because: &str) {
        self.set(field, value);
        self.assumptions.push((field, format!("{field} = {}, {because}", self.fields[field])));
    }

    /// Sets what a side file says, or objects to it.
    pub fn accept(&mut self, field: &'static str, value: Result<impl Serialize>) {
        match value {
            Ok(value) => self.set(field, value),
            Err(objection) => {
                self.set(field, Value::Null);
                self.objections.push((field, objection));
            }
        }
    }

    /// Objects if a side file's `key` contradicts what the shapes gave.
    pub fn compare(&mut self, field: &'static str, file: &str, key: &str, stated: Option<impl Serialize>) {
        let (Some(stated), Some(found)) = (stated, self.fields.get(field).filter(|found| !found.is_null())) else {
            return;
        };
        let stated = serde_json::to_value(stated).expect("configs are plain data");
        if stated != *found {
            let objection = format!(
                "{file} says {key} = {stated}, but the tensors give {found}; if it is another model's, replace it"
            );
            self.objections.push((field, objection));
        }
    }

    /// The user's `KEY=VALUE`: JSON, a bare word, or a list of either with commas.
    pub fn overrule(&mut self, field: &str, text: &str) -> Result<()> {
        if !self.fields.contains_key(field) {
            let known = self.fields.keys().cloned().collect::<Vec<_>>().join(", ");
            return Err(format!("--set {field}: this model's config has no such field; it has {known}"));
        }
        let parse = |text: &str| serde_json::from_str(text).unwrap_or_else(|_| Value::from(text.trim()));
        let is_list = matches!(field, "activations" | "end_tokens") && !text.starts_with('[');
        self.fields[field] = if is_list { text.split(',').map(parse).collect() } else { parse(text) };
        self.assumptions.retain(|(assumed, _)| *assumed != field);
        self.objections.retain(|(disputed, _)| *disputed != field);
        self.unknown.retain(|unknown| *unknown != field);
        Ok(())
    }

    pub fn assumptions(&self) -> Vec<String> {
        self.assumptions.iter().map(|(_, sentence)| sentence.clone()).collect()
    }

    pub fn finish<C: DeserializeOwned>(&self) -> Result<C> {
        if let Some((_, objection)) = self.objections.first() {
            return Err(objection.clone());
        }
        if let [first, ..] = self.unknown[..] {
            let fields = self.unknown.join(", ");
            return Err(format!(
                "nothing gives the model's {fields}; put its config.json beside the weights, or use --set {first}=…"
            ));
        }
        serde_path_to_error::deserialize(&self.fields).map_err(|error| format!("config field {error}"))
    }
}

/// A JSON side file, or a part of one. One that is absent has no keys.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub name: &'static str,
    map: Option<&'a Map<String, Value>>,
    /// Starts each key.
    prefix: &'a str,
}

impl<'a> Source<'a> {
    pub fn new(name: &'static str, map: Option<&'a Map<String, Value>>) -> Self {
        Self { name, map, prefix: "" }
    }

    pub fn with_prefix(self, prefix: &'a str) -> Self {
        Self { prefix, ..self }
    }

    pub fn exists(self) -> bool {
        self.map.is_some()
    }

    pub fn raw(self, key: &str) -> Option<&'a Value> {
        self.map?.get(&format!("{}{key}", self.prefix))
    }

    /// The object under `key`.
    pub fn section(self, key: &str) -> Self {
        Self::new(self.name, self.raw(key).and_then(Value::as_object))
    }

    /// Null counts as absent.
    pub fn get<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>> {
        let value = self.raw(key).filter(|value| !value.is_null());
        value.map(T::deserialize).transpose().map_err(|error| format!("{}: {}{key}: {error}", self.name, self.prefix))
    }

    /// The first of `keys` that is there.
    pub fn any<T: DeserializeOwned>(self, keys: &[&str]) -> Result<Option<T>> {
        keys.iter().find_map(|key| self.get(key).transpose()).transpose()
    }

    pub fn need<T: DeserializeOwned>(self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| format!("{}: {}{key} is missing", self.name, self.prefix))
    }

    /// One id or a list of them.
    pub fn tokens(self, key: &str) -> Result<Option<Vec<u32>>> {
        if self.raw(key).is_some_and(Value::is_array) { self.get(key) } else { Ok(self.get(key)?.map(|id| vec![id])) }
    }
}

/// Checks that each size is at least 1, and small enough that products of two cannot overflow.
pub fn check_sizes(sizes: &[(&str, usize)]) -> Result<()> {
    const LARGEST: usize = 1 << 24;
    match sizes.iter().find(|(_, size)| !(1..=LARGEST).contains(size)) {
        Some((field, size)) => Err(format!("config field {field} is {size}, and must be from 1 to {LARGEST}")),
        None => Ok(()),
    }
}

pub fn check(holds: bool, otherwise: impl Into<String>) -> Result<()> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}
