//! The containers, and what detection needs to know of each.

pub mod adapter;
pub mod flax;
pub mod gguf;
mod ipex;
pub mod ncnn;
pub mod orbax;
pub mod pytorch;
mod run;
pub mod safetensors;
mod shards;
mod t5x;
pub mod unsupported;

use std::path::{Path, PathBuf};

use relume_diagnostic::Result;

use crate::files::folder::{FileHeader, Folder};
use crate::{Checkpoint, Format, OpenOptions};

/// In order of preference: a framework's own checkpoint comes before what is usually converted from it.
pub static CONTAINERS: [Container; 8] = [
    t5x::CONTAINER,
    orbax::CONTAINER,
    ipex::CONTAINER,
    safetensors::CONTAINER,
    pytorch::CONTAINER,
    flax::CONTAINER,
    gguf::CONTAINER,
    ncnn::CONTAINER,
];

pub struct Container {
    pub format: Format,
    /// Whether a file's first bytes show it to be of this container.
    pub has_signature: fn(&FileHeader) -> bool,
    /// Whether a file is this container's to open, as weights or as an index of them.
    pub claims: fn(&FileHeader) -> bool,
    /// One path for each of its checkpoints in a folder.
    pub find: fn(&Folder) -> Vec<PathBuf>,
    /// Opens a path that it claimed or found.
    pub open: fn(&Path, &OpenOptions) -> Result<Checkpoint>,
    pub manifest: Option<Manifest>,
}

/// A text file that lists a container's tensors.
pub struct Manifest {
    /// Its name when it lies in a checkpoint.
    pub name: &'static str,
    /// Whether a text holds one, perhaps among the lines of a web page.
    pub is_in: fn(&str) -> bool,
    /// Opens the file, given its text.
    pub open: fn(&Path, &str) -> Result<Checkpoint>,
}

/// Content decides. The name counts only for a file that no container recognises, so that a broken one gets its
/// container's error and is not passed over.
fn claims(file: &FileHeader, format: Format, is_named_so: fn(&str) -> bool) -> bool {
    if ncnn::graph_of(file).is_some() {
        return format == Format::Ncnn;
    }
    match CONTAINERS.iter().find(|container| (container.has_signature)(file)) {
        Some(container) => container.format == format,
        None => is_named_so(&file.name),
    }
}
