//! A checkpoint's files, which no output may replace.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use relume_diagnostic::{Diagnostic, Result};

use crate::Checkpoint;

/// The side files of any family.
const SIDE_FILES: [&str; 16] = [
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "bigdl_config.json",
    "load_keys.json",
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
    "flax_model.msgpack.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "config.gin",
    "model-info.txt",
    "_METADATA",
];

/// The places of a checkpoint's weights and side files, which can outlive it.
#[derive(Clone, Debug)]
pub struct OwnFiles(BTreeSet<PathBuf>);

impl OwnFiles {
    /// Some of them may not exist.
    pub fn of(checkpoint: &Checkpoint) -> Self {
        let names = || SIDE_FILES.iter().chain(&checkpoint.side_files);
        let beside = checkpoint.folders.iter().flat_map(|folder| names().map(move |name| folder.join(name)));
        let data: BTreeSet<&Path> = checkpoint.tensors.iter().map(|tensor| &*tensor.path).collect();
        let named = checkpoint.path.is_file().then(|| checkpoint.path.clone());
        Self(data.into_iter().map(PathBuf::from).chain(beside).chain(named).collect())
    }

    /// Refuses an output that would replace one of them.
    pub fn check_output(&self, out: &Path) -> Result<()> {
        let Ok(path) = out.canonicalize() else { return Ok(()) };
        match self.0.iter().any(|own| own.canonicalize().is_ok_and(|own| path.starts_with(own))) {
            true => Err(Diagnostic::input(Diagnostic::at(out, "it is part of the checkpoint; choose another name"))),
            false => Ok(()),
        }
    }
}
