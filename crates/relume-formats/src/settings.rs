//! The side files that describe a model.

use std::path::Path;

use serde_json::{Map, Value};

use crate::encodings::json;
use crate::error::At;
use crate::files::paths::is_present;
use crate::gin::Gin;
use crate::{Checkpoint, Result, read_text};

/// The model's settings, as far as the checkpoint records them.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// `config.json`. Python's `NaN`, `Infinity` and `-Infinity` are those strings.
    pub config: Option<Map<String, Value>>,
    /// `generation_config.json`.
    pub generation: Option<Map<String, Value>>,
    /// `config.gin`.
    pub gin: Option<Gin>,
    /// The key-value header of a GGUF file.
    pub header: Option<Map<String, Value>>,
}

impl Checkpoint {
    pub(crate) fn load_json_settings(&mut self) {
        self.settings.config = self.load_side_file("config.json", json::read_object);
        self.settings.generation = self.load_side_file("generation_config.json", json::read_object);
    }

    pub(crate) fn load_gin_settings(&mut self) {
        self.settings.gin = self.load_side_file("config.gin", |path| Gin::parse(&read_text(path)?).at(path));
    }

    /// Reads the nearest file of this name, if there is one. A failure becomes a problem.
    fn load_side_file<T>(&mut self, name: &str, read: impl Fn(&Path) -> Result<T>) -> Option<T> {
        let path = self.folders.iter().map(|folder| folder.join(name)).find(|path| is_present(path))?;
        read(&path).map_err(|error| self.problems.push(error.to_string())).ok()
    }
}
