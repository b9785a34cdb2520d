//! The side files that describe a model.

use std::path::{Path, PathBuf};

use relume_diagnostic::{At, Diagnostic, Result};
use serde_json::{Map, Value};

use crate::containers::flax;
use crate::encodings::json;
use crate::files::map::MappedFile;
use crate::files::paths::is_present;
use crate::gin::Gin;
use crate::{Checkpoint, StoredTensor, check_side_file, read_text};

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
    /// The nearest side file of this name, if there is one. A link that leads outside the model is refused.
    pub fn side_file(&self, name: &str) -> Result<Option<PathBuf>> {
        let path = self.folders.iter().map(|folder| folder.join(name)).find(|path| is_present(path));
        path.map(|path| check_side_file(&path).map(|()| path)).transpose()
    }

    /// The object in a [side file](Self::side_file) of JSON, and where that is.
    pub fn side_json(&self, name: &str) -> Result<Option<(PathBuf, Map<String, Value>)>> {
        self.side_file(name)?.map(|path| json::read_object(&path).map(|object| (path, object))).transpose()
    }

    /// The arrays in a [side file](Self::side_file) of Flax's, without those of text.
    pub fn side_arrays(&self, name: &str) -> Result<Option<Vec<StoredTensor>>> {
        self.side_file(name)?.map(|path| MappedFile::open(&path)?.parse(flax::shapes)).transpose()
    }

    pub(crate) fn load_json_settings(&mut self) {
        self.settings.config = self.load_side_file("config.json", json::read_object);
        self.settings.generation = self.load_side_file("generation_config.json", json::read_object);
    }

    pub(crate) fn load_gin_settings(&mut self) {
        self.settings.gin = self.load_side_file("config.gin", |path| Gin::parse(&read_text(path)?).at(path));
    }

    /// Reads the nearest file of this name, if there is one. A failure becomes a problem.
    fn load_side_file<T>(&mut self, name: &str, read: impl Fn(&Path) -> Result<T>) -> Option<T> {
        let path = self.side_file(name).transpose()?;
        let record = |error: &Diagnostic| {
            self.problems.push(error.clone());
            self.side_file_problems.push(error.clone());
        };
        path.and_then(|path| read(&path)).inspect_err(record).ok()
    }
}
