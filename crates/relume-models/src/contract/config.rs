//! Works out a config: from shapes, side files and assumptions, and last from the user's overrides.

use std::collections::HashSet;

use relume_diagnostic::{Diagnostic, Message, Result, config_field, message, setting};
use relume_formats::Checkpoint;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// A config as JSON.
pub type Fields = Map<String, Value>;
/// Fields of a config, and the user's values for them: JSON, a bare word, or a list of either with commas.
pub type Overrides = [(String, String)];

/// The fields of a config. What was assumed or is wrong is kept by field, so that overriding a field settles it.
pub struct ConfigBuilder<'a> {
    pub fields: Fields,
    overrides: &'a Overrides,
    assumptions: Vec<(&'static str, Diagnostic)>,
    objections: Vec<(&'static str, Diagnostic)>,
    unknown: Vec<&'static str>,
    /// The fields that have held a list, so that a single value for one is a list too.
    lists: HashSet<String>,
}

impl<'a> ConfigBuilder<'a> {
    pub fn new(overrides: &'a Overrides) -> Self {
        let (fields, assumptions, objections, unknown, lists) = Default::default();
        Self { fields, overrides, assumptions, objections, unknown, lists }
    }

    pub fn set(&mut self, field: &str, value: impl Serialize) {
        let value = serde_json::to_value(value).expect("configs are plain data");
        self.lists.extend(value.is_array().then(|| field.to_owned()));
        self.fields.insert(field.into(), value);
    }

    /// Sets every field to that of a whole config.
    pub fn set_all(&mut self, config: &impl Serialize) {
        fields_of(config).into_iter().for_each(|(field, value)| self.set(&field, value));
    }

    /// A field that has no default.
    pub fn require(&mut self, field: &'static str, value: Option<impl Serialize>) {
        self.unknown.extend(value.is_none().then_some(field));
        self.set(field, value);
    }

    /// A guess, which `inspect` shows.
    pub fn assume(&mut self, field: &'static str, value: impl Serialize, because: impl Into<Message>) {
        self.set(field, value);
        let value = &self.fields[field];
        self.assumptions.push((field, Diagnostic::note(message!("{field} = {value}, {}", because))));
    }

    /// Sets what a side file says, or objects to it.
    pub fn accept(&mut self, field: &'static str, value: Result<impl Serialize>) {
        self.set(field, value.as_ref().ok());
        self.objections.extend(value.err().map(|objection| (field, objection)));
    }

    /// Objects if a side file's `key` contradicts what the shapes gave.
    pub fn compare(&mut self, field: &'static str, file: &str, key: &str, stated: Option<impl Serialize>) {
        let (Some(stated), Some(found)) = (stated, self.fields.get(field).filter(|found| !found.is_null())) else {
            return;
        };
        let stated = serde_json::to_value(stated).expect("configs are plain data");
        if stated != *found {
            let objection = Diagnostic::file(format!("{file} says {key} = {stated}, but the tensors give {found}"));
            self.objections.push((field, objection.remedy("if it is another model's, replace it")));
        }
    }

    /// What the user gave for a field, as they wrote it.
    pub fn overridden(&self, field: &str) -> Option<&'a str> {
        self.overrides.iter().rev().find(|(own, _)| own == field).map(|(_, text)| text.trim())
    }

    pub fn assumptions(&self) -> Vec<Diagnostic> {
        self.assumptions.iter().map(|(_, assumption)| assumption.clone()).collect()
    }

    /// Applies the overrides, and gives the config unless something is still wrong or unknown.
    pub fn finish<C: DeserializeOwned>(&mut self) -> Result<C> {
        self.overrides.iter().try_for_each(|(field, value)| self.overrule(field, value))?;
        if let Some((_, objection)) = self.objections.first() {
            return Err(objection.clone());
        }
        if let [first, ..] = self.unknown[..] {
            let remedy = message!("put its config.json beside the weights, or use {}", config_field(first, "…"));
            return Err(
                Diagnostic::file(format!("nothing gives the model's {}", self.unknown.join(", "))).remedy(remedy)
            );
        }
        Ok(serde_path_to_error::deserialize(&self.fields).map_err(|error| format!("config field {error}"))?)
    }

    fn overrule(&mut self, field: &str, text: &str) -> Result<()> {
        if !self.fields.contains_key(field) {
            let known = self.fields.keys().cloned().collect::<Vec<_>>().join(", ");
            let overrides = setting("overrides").to(field);
            return Err(message!("{}: this model's config has no such field; it has {known}", overrides).into());
        }
        let parse = |text: &str| serde_json::from_str(text).unwrap_or_else(|_| Value::from(text.trim()));
        let is_list = self.lists.contains(field) && !text.starts_with('[');
        self.fields[field] = if is_list { text.split_terminator(',').map(parse).collect() } else { parse(text) };
        self.assumptions.retain(|(assumed, _)| *assumed != field);
        self.objections.retain(|(disputed, _)| *disputed != field);
        self.unknown.retain(|unknown| *unknown != field);
        Ok(())
    }
}

/// A config as JSON. It goes by way of text, so that 1e-5 does not show as 9.999999747378752e-6.
pub fn fields_of(config: &impl Serialize) -> Fields {
    let text = serde_json::to_string(config).expect("configs are plain data");
    serde_json::from_str(&text).expect("a struct is an object")
}

/// The keys of a `json!({…})`.
pub fn object(literal: Value) -> Fields {
    let Value::Object(fields) = literal else { panic!("{literal} is not written as an object") };
    fields
}

/// The f64 with the shortest decimal form that rounds to `value`.
pub fn decimal(value: f32) -> f64 {
    value.to_string().parse().expect("a float's text is a float")
}

/// What the checkpoint says it is: the `model_type` of its config, or a GGUF's architecture.
pub fn model_type(checkpoint: &Checkpoint) -> Option<&str> {
    match &checkpoint.settings.header {
        Some(header) => header.get("general.architecture"),
        None => checkpoint.settings.config.as_ref()?.get("model_type"),
    }?
    .as_str()
}

/// A JSON side file, or a part of one. One that is absent has no keys.
#[derive(Clone, Copy)]
pub struct SettingsFile<'a> {
    pub name: &'static str,
    map: Option<&'a Map<String, Value>>,
    /// In a GGUF's header, the architecture whose keys are meant.
    architecture: Option<&'a str>,
}

impl<'a> SettingsFile<'a> {
    pub fn new(name: &'static str, map: Option<&'a Map<String, Value>>) -> Self {
        Self { name, map, architecture: None }
    }

    pub fn config_json(checkpoint: &'a Checkpoint) -> Self {
        Self::new("config.json", checkpoint.settings.config.as_ref())
    }

    pub fn generation_json(checkpoint: &'a Checkpoint) -> Self {
        Self::new("generation_config.json", checkpoint.settings.generation.as_ref())
    }

    pub fn gguf_header(checkpoint: &'a Checkpoint) -> Self {
        Self::new("the GGUF header", checkpoint.settings.header.as_ref())
    }

    /// The keys of a GGUF's header that start with its architecture, by the rest of their names.
    pub fn gguf_architecture(checkpoint: &'a Checkpoint) -> Self {
        Self { architecture: model_type(checkpoint), ..Self::gguf_header(checkpoint) }
    }

    fn whole_key(self, key: &str) -> String {
        self.architecture.map_or_else(|| key.into(), |architecture| format!("{architecture}.{key}"))
    }

    pub fn exists(self) -> bool {
        self.map.is_some()
    }

    pub fn has_keys(self) -> bool {
        self.map.is_some_and(|map| !map.is_empty())
    }

    pub fn raw(self, key: &str) -> Option<&'a Value> {
        self.map?.get(&self.whole_key(key))
    }

    /// The object under `key`.
    pub fn section(self, key: &str) -> Self {
        Self::new(self.name, self.raw(key).and_then(Value::as_object))
    }

    /// Null counts as absent.
    pub fn get<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>> {
        let value = self.raw(key).filter(|value| !value.is_null());
        let parsed = value.map(T::deserialize).transpose();
        parsed.map_err(|error| format!("{}: {}: {error}", self.name, self.whole_key(key)).into())
    }

    /// The first of `keys` that is there.
    pub fn any<T: DeserializeOwned>(self, keys: &[&str]) -> Result<Option<T>> {
        keys.iter().find_map(|key| self.get(key).transpose()).transpose()
    }

    pub fn need<T: DeserializeOwned>(self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| format!("{}: {} is missing", self.name, self.whole_key(key)).into())
    }

    /// One id or a list of them.
    pub fn tokens(self, key: &str) -> Result<Option<Vec<u32>>> {
        if self.raw(key).is_some_and(Value::is_array) { self.get(key) } else { Ok(self.get(key)?.map(|id| vec![id])) }
    }
}

/// The product of two sizes of a config cannot overflow.
pub const LARGEST_SIZE: usize = 1 << 24;

/// Checks that each size is from 1 to [`LARGEST_SIZE`].
pub fn check_sizes(sizes: &[(&str, usize)]) -> Result<()> {
    match sizes.iter().find(|(_, size)| !(1..=LARGEST_SIZE).contains(size)) {
        Some((field, size)) => {
            Err(format!("config field {field} is {size}, and must be from 1 to {LARGEST_SIZE}").into())
        }
        None => Ok(()),
    }
}

pub fn check(holds: bool, otherwise: impl Into<Diagnostic>) -> Result<()> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}
