//! LoRA adapters: PEFT's folders, which transformers applies if they lie in a model's own, and llama.cpp's files.

use std::path::{Path, PathBuf};

use relume_diagnostic::{Diagnostic, Result};
use serde_json::{Map, Value};

use super::{pytorch, safetensors};
use crate::files::paths::{self, is_present};
use crate::{Checkpoint, Format, OpenOptions};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];

/// An adapter, whose tensors are among those of its checkpoint.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// The file of its tensors.
    pub path: PathBuf,
    /// Whether it is llama.cpp's, and not PEFT's.
    pub is_gguf: bool,
    /// `adapter_config.json`, or the GGUF's header.
    pub config: Map<String, Value>,
    /// The names of its tensors.
    pub tensors: Vec<String>,
}

impl Adapter {
    /// The key of its config under which relume records [`overrides`](Self::overrides).
    pub const OVERRIDES: &str = "relume_overrides";

    /// The fields of the base's config that were overruled when it was trained, each with its value.
    pub fn overrides(&self) -> Vec<(String, String)> {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        let fields = self.config.get(Self::OVERRIDES).and_then(Value::as_object).into_iter().flatten();
        fields.map(|(field, value)| (field.clone(), text(value))).collect()
    }

    /// The path or hub name of the model that it was trained on.
    pub fn base(&self) -> Option<&str> {
        self.config.get("base_model_name_or_path")?.as_str().filter(|name| !name.is_empty())
    }

    /// That model's revision on the hub.
    pub fn revision(&self) -> Option<&str> {
        self.config.get("revision")?.as_str()
    }
}

/// The PEFT adapter in a folder, if there is a trace of one.
pub(crate) fn in_folder(folder: &Path) -> Option<Result<Checkpoint>> {
    let weights = WEIGHTS.iter().map(|name| folder.join(name)).find(|file| is_present(file));
    let lacks = |name: &str| {
        Diagnostic::at(folder.join(name), "this file of the PEFT adapter is missing")
            .remedy("restore it, or move the other adapter_* files away to use the base alone")
    };
    let open = |file: PathBuf| {
        let container = if file.ends_with(WEIGHTS[0]) { &safetensors::CONTAINER } else { &pytorch::CONTAINER };
        let found = (container.open)(&file, &OpenOptions::default())?;
        let (_, config) = found.side_json(CONFIG)?.ok_or_else(|| lacks(CONFIG))?;
        Ok(found.with_own_adapter(config))
    };
    match (weights, is_present(&folder.join(CONFIG))) {
        (None, false) => None,
        (None, true) => Some(Err(lacks(WEIGHTS[0]))),
        (Some(file), _) => Some(open(file)),
    }
}

/// Gives a checkpoint the adapter that lies beside its `weights`.
pub(crate) fn attach_beside(checkpoint: &mut Checkpoint, weights: &Path) {
    if !WEIGHTS.contains(&&*paths::name(weights))
        && let Some(found) = in_folder(&paths::parent(weights))
        && let Err(problem) = found.and_then(|adapter| checkpoint.attach(adapter))
    {
        checkpoint.problems.push(problem);
    }
}

impl Checkpoint {
    /// Whether all that it holds is an adapter.
    pub fn is_adapter(&self) -> bool {
        self.adapter.as_ref().is_some_and(|adapter| adapter.tensors.len() == self.tensors.len())
    }

    /// Takes an adapter's tensors in. `other` was opened from an adapter's folder or file.
    pub fn attach(&mut self, other: Self) -> Result<()> {
        let is_peft_file = other.adapter.is_none() && WEIGHTS.contains(&&*paths::name(&other.path));
        let mut other = if is_peft_file { in_folder(&paths::parent(&other.path)).unwrap_or(Ok(other))? } else { other };
        let Some(adapter) = other.adapter.take() else {
            return Err(Diagnostic::at(
                &other.path,
                format!("it is no LoRA adapter: neither a folder with an {CONFIG}, nor llama.cpp's GGUF of one"),
            ));
        };
        match &self.adapter {
            Some(own) if own.path.canonicalize().ok() == adapter.path.canonicalize().ok() => return Ok(()),
            Some(own) => {
                return Err(Diagnostic::at(&own.path, "the model has this adapter already, and takes only one")
                    .remedy("convert the model first, which merges it"));
            }
            None => {}
        }
        self.tensors.extend(other.tensors.into_iter().filter(|tensor| adapter.tensors.contains(&tensor.name)));
        self.problems.extend(other.problems);
        // A fine-tune that added tokens or a chat template saves its tokenizer with the adapter.
        if !adapter.is_gguf && !self.folders.contains(&paths::parent(&adapter.path)) {
            self.folders.insert(0, paths::parent(&adapter.path));
        }
        self.adapter = Some(adapter);
        Ok(())
    }

    /// Marks all its tensors as those of an adapter.
    pub(crate) fn with_own_adapter(self, config: Map<String, Value>) -> Self {
        let tensors = self.tensors.iter().map(|tensor| tensor.name.clone()).collect();
        let adapter = Adapter { path: self.path.clone(), is_gguf: self.format == Format::Gguf, config, tensors };
        Self { adapter: Some(adapter), ..self }
    }
}
