//! T5X: a folder for each training step, with a MessagePack tree whose large arrays are zarr folders.

mod model_info;
mod spec;
mod steps;

use std::path::{Path, PathBuf};

use relume_diagnostic::{Diagnostic, Result};
use relume_tensor::DType;

use super::orbax::{self, layout::is_tree};
use super::{Container, unsupported};
use crate::encodings::msgpack::Value;
use crate::encodings::{tree, zarr};
use crate::error::Parsed;
use crate::files::folder::{FileHeader, Folder};
use crate::files::map::MappedFile;
use crate::files::paths;
use crate::gin::{self, Gin};
use crate::stored::Source;
use crate::{Checkpoint, Format, OpenOptions, StoredTensor};

pub(super) const CONTAINER: Container = Container {
    format: Format::T5x,
    has_signature: |file| is_tree_file(file) || is_lone_tree(file),
    claims: |file| is_tree_file(file) || is_lone_tree(file),
    find,
    open,
    manifest: Some(model_info::MANIFEST),
};

/// The file in a step's folder that holds the tree.
const TREE: &str = "checkpoint";

/// The item of a step that was written through Orbax.
pub const ORBAX_ITEM: &str = "state";

/// Orbax has a file of the same name and encoding, without T5X's two outer keys.
pub fn starts_like_tree(file: &FileHeader) -> bool {
    let first_key = file.start.get(1..).unwrap_or_default();
    match first_key.strip_prefix(b"\xa9optimizer") {
        Some([_, inner @ ..]) => {
            [&b"\xa5state"[..], b"\xa6target", b"\xadflax_mutables"].iter().any(|key| inner.starts_with(key))
        }
        _ => first_key.starts_with(b"\xa7version") && file.mentions(b"\xa9optimizer"),
    }
}

fn is_tree_file(file: &FileHeader) -> bool {
    file.name == TREE && !unsupported::is_tensorflow_pointer(file) && !is_tree(&paths::parent(&file.path))
}

/// A tree under another name. Flax's own optimizers were saved alike, but without a version.
fn is_lone_tree(file: &FileHeader) -> bool {
    let has_version = |bytes: &[u8]| {
        let mut entries = [b"\xa7version\x02", b"\xa7version\x03"].into_iter();
        entries.any(|entry| bytes.ends_with(entry) || bytes.get(1..).is_some_and(|rest| rest.starts_with(entry)))
    };
    file.name != TREE && starts_like_tree(file) && MappedFile::open(&file.path).is_ok_and(|own| has_version(&own.bytes))
}

fn find(folder: &Folder) -> Vec<PathBuf> {
    let is_step = folder.files.iter().any(is_tree_file)
        || (!is_tree(&folder.path) && folder.folders.iter().any(|array| paths::name(array).starts_with("target.")))
        || steps::is_through_orbax(&folder.path);
    if is_step || steps::is_run(folder) {
        return vec![folder.path.clone()];
    }
    folder.files.iter().filter(|file| is_lone_tree(file)).map(|file| file.path.clone()).collect()
}

fn open(path: &Path, options: &OpenOptions) -> Result<Checkpoint> {
    let folder = if path.is_dir() { path.to_owned() } else { paths::parent(path) };
    if path.is_file() && !path.ends_with(TREE) {
        return fill(Checkpoint::new(path, Format::T5x, vec![folder]), path);
    }
    let mut checkpoint = steps::choose(&folder, options.step)?;
    let (tree, item) = (checkpoint.path.join(TREE), checkpoint.path.join(ORBAX_ITEM));
    if !paths::is_present(&tree) && item.is_dir() {
        return orbax::fill(&mut checkpoint, &item, options).map(|()| checkpoint);
    }
    if !paths::is_present(&tree) {
        return Err(Diagnostic::at(
            tree,
            "the file that lists this step's tensors is missing; copy the whole checkpoint",
        ));
    }
    fill(checkpoint, &tree)
}

fn fill(mut checkpoint: Checkpoint, tree: &Path) -> Result<Checkpoint> {
    let (version, tensors) = MappedFile::open(tree)?.parse(|file| list(file, &paths::parent(tree)))?;
    checkpoint.tensors = tensors;
    checkpoint.variant = format!("version {version}");
    if let Some(compression) = settle_types(&mut checkpoint.tensors, version) {
        checkpoint.variant += &format!(", {compression} chunks");
    }
    if checkpoint.step.is_none() {
        checkpoint.step = stored_step(&checkpoint);
        checkpoint.steps.extend(checkpoint.step);
    }
    describe(&mut checkpoint);
    Ok(checkpoint)
}

/// Tells training state from parameters, and loads the side files.
pub fn describe(checkpoint: &mut Checkpoint) {
    for tensor in &mut checkpoint.tensors {
        tensor.is_state = !is_parameter(tensor);
    }
    checkpoint.load_gin_settings();
    model_info::add_partitions(checkpoint);
    if checkpoint.settings.gin.as_ref().is_some_and(is_only_pretrained) {
        checkpoint.notes.push(Diagnostic::note(
            "config.gin names only span corruption, so this model was only pre-trained: it fills in <extra_id_0>, and \
             will not follow instructions until it is fine-tuned",
        ));
    }
}

/// Training on from the run sets `total_steps` anew, and leaves the name of the task.
fn is_only_pretrained(gin: &Gin) -> bool {
    let task = gin.get_in("train", "DatasetConfig.mixture_or_task_name").or(gin.get("MIXTURE_OR_TASK_NAME"));
    matches!(task, Some(gin::Value::Text(name)) if name.contains("span_corruption"))
        && gin.get("train.total_steps").is_none_or(|steps| gin.get("TRAIN_STEPS") == Some(steps))
}

fn is_parameter(tensor: &StoredTensor) -> bool {
    tensor.name.starts_with("target/")
}

fn list(file: &MappedFile, folder: &Path) -> Parsed<(usize, Vec<StoredTensor>)> {
    let root = Value::parse(&file.bytes)?;
    let version = match root.get("version").size() {
        Some(version @ (2 | 3)) => version,
        Some(version) => {
            return Err(format!("it is a T5X checkpoint of version {version}; only 2 and 3 are supported"));
        }
        None => return Err("it has no version, so it is from the first T5X, which is not supported".into()),
    };
    let tensors = tree::tensors(file, root.get("optimizer"), &|name, node| spec::parse(name, node, folder))?;
    if !tensors.iter().any(is_parameter) {
        return Err("it has no parameters under optimizer/target".into());
    }
    Ok((version, tensors))
}

/// Takes each array's type from its own header, which outranks the spec, and names the arrays' compression.
/// A header that cannot be read is reported when its array is wanted.
fn settle_types(tensors: &mut [StoredTensor], version: usize) -> Option<&'static str> {
    let mut compression = None;
    for tensor in tensors {
        let Source::Zarr(location) = &tensor.source else { continue };
        if let Ok(zarr::Array { header, .. }) = zarr::Array::open(location) {
            tensor.dtype = Some(header.dtype);
            compression = Some(header.compression.name());
        }
        if version == 2 && tensor.dtype == Some(DType::U16) {
            tensor.dtype = Some(DType::BF16);
        }
    }
    compression
}

/// The step of a folder whose name no longer tells it.
fn stored_step(checkpoint: &Checkpoint) -> Option<u64> {
    let step = checkpoint.get("state/step").filter(|step| step.byte_count().is_some_and(|bytes| bytes <= 8))?;
    (*step.read().ok()?.to_i64()?.first()?).try_into().ok()
}
