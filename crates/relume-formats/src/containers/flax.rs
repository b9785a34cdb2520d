//! Flax: a tree of arrays in one MessagePack file.

use std::path::{Path, PathBuf};

use relume_diagnostic::Result;

use super::orbax::AGGREGATE;
use super::run::Run;
use super::{Container, shards};
use crate::encodings::msgpack::Value;
use crate::encodings::tree;
use crate::error::Parsed;
use crate::files::folder::{FileHeader, Folder};
use crate::files::map::MappedFile;
use crate::{Checkpoint, Format, OpenOptions, StoredTensor};

pub(super) const CONTAINER: Container = Container {
    format: Format::Flax,
    has_signature,
    claims,
    find: |folder| if Run::of_files(&files(folder)).is_some() { vec![folder.path.clone()] } else { files(folder) },
    open,
    manifest: None,
};

fn files(folder: &Folder) -> Vec<PathBuf> {
    shards::find(folder, "flax_model.msgpack", |file| claims(file) && file.name != AGGREGATE)
}

/// A folder is a run of `flax.training.checkpoints`, which wrote a file for each step before it used Orbax.
fn open(path: &Path, options: &OpenOptions) -> Result<Checkpoint> {
    if !path.is_dir() {
        return shards::open(path, Format::Flax, list);
    }
    let (run, mut notes) = (Run::of_files(&files(&Folder::list(path)?)).unwrap_or_default(), Vec::new());
    let (step, file) = run.choose(path, options.step, &mut notes)?;
    Ok(Checkpoint { step: Some(step), steps: run.steps(), notes, ..shards::open(file, Format::Flax, list)? })
}

/// MessagePack has no magic number, so this looks for a map whose first key is a name.
fn has_signature(file: &FileHeader) -> bool {
    let ([0x81..=0x8f, key @ ..] | [0xde, _, _, key @ ..]) = &file.start[..] else { return false };
    let name = match key {
        [marker @ 0xa1..=0xbf, rest @ ..] => rest.get(..usize::from(marker & 31)),
        [0xd9, length @ 32..=255, rest @ ..] => rest.get(..usize::from(*length)),
        _ => None,
    };
    name.is_some_and(|name| name.iter().all(u8::is_ascii_graphic))
}

fn claims(file: &FileHeader) -> bool {
    super::claims(file, Format::Flax, |name| shards::without_index(name).ends_with(".msgpack"))
}

/// The arrays of a batch of data, which may also hold arrays of text.
pub fn shapes(file: &MappedFile) -> Parsed<Vec<StoredTensor>> {
    let mut root = Value::parse(&file.bytes)?;
    tree::drop_unknown_arrays(&mut root);
    tree::tensors(file, &root, &|_, _| Ok(None))
}

fn list(file: &MappedFile) -> Parsed<Vec<StoredTensor>> {
    let root = Value::parse(&file.bytes)?;
    if !matches!(root, Value::Map(_)) {
        return Err("it is not a Flax checkpoint, which is a map of names".into());
    }
    let mut tensors = tree::tensors(file, &root, &|_, node| match node.text() {
        Some(text) if text.starts_with("PLACEHOLDER://") => {
            Err("it is the aggregate file of an Orbax tree; name it `checkpoint`, and give the tree's folder".into())
        }
        _ => Ok(None),
    })?;
    // A saved `TrainState` has these beside its parameters.
    if !root.get("params").is_nil() {
        for tensor in &mut tensors {
            tensor.is_state = matches!(tensor.name.split('/').next(), Some("step" | "opt_state"));
        }
    }
    Ok(tensors)
}
