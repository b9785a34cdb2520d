//! What a family is told about an output, and what it adds besides the parameters.

use std::fs;
use std::path::{Path, PathBuf};

use relume_diagnostic::{At, Diagnostic, Result};
use relume_formats::{Checkpoint, Format, Settings};
use relume_tensor::Tensor;
use serde_json::{Map, Value};

/// What to write.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    /// One of those in the family's `Info`.
    pub format: Format,
    /// The vocabulary file that will lie beside the weights, and how many sentinels follow its pieces.
    pub vocabulary: Option<(&'a str, usize)>,
    /// Whether the user has overruled the source's side files, so that a plain copy would be wrong.
    pub is_overridden: bool,
}

/// A file that belongs beside the weights.
#[derive(Clone, Debug)]
pub enum SideFile {
    /// Settings.
    Json(Value),
    /// Settings of another kind.
    Text(String),
    /// A tree of arrays, by their paths.
    Arrays(Vec<(String, Tensor)>),
    /// One of the source's, as it is.
    Copy(PathBuf),
    /// Files of JSON, by their paths within it.
    Folder(Vec<(PathBuf, Value)>),
}

impl SideFile {
    /// The files that it makes under `name`, each with its bytes.
    pub fn contents(&self, name: &str) -> Result<Vec<(String, Vec<u8>)>> {
        let json = |value: &Value| format!("{value:#}\n").into_bytes();
        let content = match self {
            Self::Json(value) => json(value),
            Self::Text(text) => text.clone().into_bytes(),
            Self::Arrays(arrays) => relume_formats::flax_bytes(Path::new(name), arrays)?,
            Self::Copy(path) => relume_formats::check_side_file(path).and_then(|()| fs::read(path).at(path))?,
            Self::Folder(files) => {
                let within = |(path, value): &(PathBuf, _)| (format!("{name}/{}", path.display()), json(value));
                return Ok(files.iter().map(within).collect());
            }
        };
        Ok(vec![(name.into(), content)])
    }
}

/// What a container holds besides the parameters.
#[derive(Clone, Debug, Default)]
pub struct Extras {
    /// By name.
    pub files: Vec<(&'static str, SideFile)>,
    /// The keys of a GGUF header, without the tokenizer's.
    pub header: Map<String, Value>,
    /// The text of an ncnn graph.
    pub graph: Option<String>,
    /// Tensors that are not among the family's parameters.
    pub tensors: Vec<(String, Tensor)>,
    /// What the user should know about the result.
    pub notes: Vec<Diagnostic>,
    /// Whether the output is a T5X run, which has a step and an optimizer's state.
    pub is_t5x_run: bool,
    /// The folder of an Orbax tree that is not a step of a run.
    pub lone_tree: Option<&'static str>,
    /// Whether the output's side files say what the source's do.
    pub keeps_settings: bool,
}

impl Extras {
    /// Names a GGUF's architecture, and adds these keys under it.
    pub(crate) fn describe_architecture(
        &mut self,
        architecture: &str,
        keys: impl IntoIterator<Item = (String, Value)>,
    ) {
        self.header.insert("general.architecture".into(), architecture.into());
        self.header.extend(keys.into_iter().map(|(key, value)| (format!("{architecture}.{key}"), value)));
    }
}

/// The source's file of this name, if it has one.
pub(crate) fn beside(source: &Checkpoint, name: &str) -> Option<SideFile> {
    source.folders.iter().map(|folder| folder.join(name)).find(|path| path.is_file()).map(SideFile::Copy)
}

/// Adds transformers' two files, with what the source's said that has no bearing on the maths.
pub(crate) fn add_transformers_files(mut config: Value, end_tokens: &[u32], source: &Checkpoint, extras: &mut Extras) {
    const KEPT: [&str; 5] =
        ["_name_or_path", "bos_token_id", "pad_token_id", "initializer_range", "task_specific_params"];
    let Settings { config: own, generation, header, .. } = &source.settings;
    if let Some(start) = header.as_ref().and_then(|header| header.get("tokenizer.ggml.bos_token_id")) {
        config["bos_token_id"] = start.clone();
    }
    for (key, value) in own.iter().flatten() {
        if KEPT.contains(&&**key) || key.contains("dropout") || key.ends_with("_pdrop") {
            config[key] = value.clone();
        }
    }
    let end = match end_tokens {
        [] => Value::Null,
        [only] => (*only).into(),
        several => several.into(),
    };
    config["eos_token_id"] = end.clone();
    config.sort_all_objects();
    extras.files.push(("config.json", SideFile::Json(config)));
    if let Some(mut generation) = generation.clone() {
        generation.insert("eos_token_id".into(), end);
        extras.files.push(("generation_config.json", SideFile::Json(generation.into())));
    }
}
