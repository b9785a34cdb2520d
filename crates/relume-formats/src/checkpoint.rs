//! What every container opens to.

use std::path::PathBuf;

use relume_tensor::DType;
use serde_json::{Map, Value};

use crate::gin::Gin;

/// A way to store named tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Format {
    T5x,
    IpexLowBit,
    Safetensors,
    Pytorch,
    Gguf,
    Flax,
}

/// Named tensors and their side files. Opening one reads metadata only.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// The file or folder that holds the tensors: for a training run, the step's folder.
    pub path: PathBuf,
    /// Its container.
    pub format: Format,
    /// A few words on the variant, such as "3 shards" or "version 3, gzip chunks". May be empty.
    pub variant: String,
    /// Parameters and optimizer state, in the container's order.
    pub tensors: Vec<StoredTensor>,
    /// What the side files and the header say about the model.
    pub settings: Settings,
    /// Where to look for side files such as a vocabulary, nearest first.
    pub folders: Vec<PathBuf>,
    /// The training step of these tensors.
    pub step: Option<u64>,
    /// Every finished step of the run, in ascending order.
    pub steps: Vec<u64>,
    /// Choices made while opening, such as a skipped unfinished step. Sentences.
    pub notes: Vec<String>,
    /// Why it cannot be read whole, such as a missing shard or being a manifest. Sentences that name the file.
    pub problems: Vec<String>,
}

/// The model's settings, as far as the checkpoint records them.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// `config.json`.
    pub config: Option<Map<String, Value>>,
    /// `generation_config.json`.
    pub generation: Option<Map<String, Value>>,
    /// `config.gin`.
    pub gin: Option<Gin>,
    /// The key-value header of a GGUF file.
    pub header: Option<Map<String, Value>>,
}

/// One tensor of a [`Checkpoint`], not yet read.
#[derive(Clone, Debug)]
pub struct StoredTensor {
    /// Its own name, with tree paths joined by `/`.
    pub name: String,
    /// Unknown in most manifests, and for unshaped bytes.
    pub dtype: Option<DType>,
    /// Unknown in some manifests, and for unshaped bytes.
    pub shape: Option<Vec<usize>>,
    /// Whether it is training state (optimizer moments, the step) and not a parameter.
    pub is_state: bool,
    /// The shape of the pieces it is stored in, where the container cuts arrays up.
    pub chunks: Option<Vec<usize>>,
    /// The mesh axis over which each of its axes was partitioned, where that is recorded.
    pub partition: Option<Vec<Option<String>>>,
}
