//! Orbax: a tree whose leaves are aggregated into one MessagePack file, or are zarr arrays in folders or in OCDBT.

pub mod layout;
mod leaves;
pub mod metadata;
mod sharding;

use std::path::Path;
use std::sync::Arc;

use relume_diagnostic::{At, Result};

use self::metadata::{Kind, Metadata};
use super::{Container, Manifest, run, t5x};
use crate::encodings::{ocdbt, tree};
use crate::files::folder::FileHeader;
use crate::files::paths;
use crate::stored::Source;
use crate::{Checkpoint, Format, OpenOptions, StoredTensor};

pub const CONTAINER: Container = Container {
    format: Format::Orbax,
    has_signature: |_| false,
    claims,
    find: |folder| is_checkpoint(&folder.path).then(|| folder.path.clone()).into_iter().collect(),
    open,
    manifest: Some(Manifest {
        name: metadata::NAME,
        is_in: |text| text.contains(metadata::TREE_KEY),
        open: open_manifest,
    }),
};

/// The file of the aggregated leaves.
pub const AGGREGATE: &str = "checkpoint";
const NO_DATA: &str = "it lists an Orbax tree's tensors but holds no weights; \
                       running needs the files that were saved beside it, and those of the run around it";

fn is_checkpoint(folder: &Path) -> bool {
    layout::is_step(folder) || layout::is_run(folder)
}

/// The files that stand for the checkpoint that they lie in.
fn claims(file: &FileHeader) -> bool {
    const OF_TREE: [&str; 5] = [AGGREGATE, metadata::NAME, ocdbt::MANIFEST, "_sharding", "_strings.json"];
    const AROUND: [&str; 2] = ["_CHECKPOINT_METADATA", run::MARK];
    let (name, folder) = (&&*file.name, paths::parent(&file.path));
    (OF_TREE.contains(name) && layout::is_tree(&folder)) || (AROUND.contains(name) && is_checkpoint(&folder))
}

fn open(path: &Path, options: &OpenOptions) -> Result<Checkpoint> {
    let folder = if path.is_dir() { path.to_owned() } else { paths::parent(path) };
    let mut checkpoint = layout::choose(&folder, options.step)?;
    let tree = checkpoint.path.clone();
    if let Some(metadata) = Metadata::read(&tree)?.filter(|metadata| !leaves::has_data(&tree, metadata)) {
        return manifest(Checkpoint { path: tree.join(metadata::NAME), ..checkpoint }, metadata);
    }
    fill(&mut checkpoint, &tree, options)?;
    Ok(checkpoint)
}

/// Gives `checkpoint` the tensors of `tree`, and the side files and the format that suit them.
pub fn fill(checkpoint: &mut Checkpoint, tree: &Path, options: &OpenOptions) -> Result<()> {
    leaves::list(checkpoint, tree)?;
    checkpoint.format = Format::Orbax;
    if describe(checkpoint) && options.format != Some(Format::Orbax) {
        checkpoint.format = Format::T5x;
        checkpoint.variant.insert_str(0, "through Orbax: ");
        if checkpoint.path.ends_with(t5x::ORBAX_ITEM) {
            checkpoint.path = paths::parent(tree);
        }
    }
    checkpoint.problems.splice(0..0, leaves::problems(checkpoint));
    checkpoint.absent_chunks = checkpoint.parameters().filter_map(leaves::absent_chunks).collect();
    Ok(())
}

/// Tells training state from parameters, and loads the side files. Returns whether T5X wrote the tree.
fn describe(checkpoint: &mut Checkpoint) -> bool {
    let top = |tensor: &StoredTensor| tensor.name.split('/').next().unwrap_or_default().to_owned();
    let has = |key: &str| checkpoint.tensors.iter().any(|tensor| top(tensor) == key);
    if has("target") && checkpoint.get("state/step").is_some() {
        t5x::describe(checkpoint);
        return true;
    }
    // Flax's `TrainState`, and those modelled on it.
    if has("params") || has("model") {
        for tensor in &mut checkpoint.tensors {
            tensor.is_state = matches!(&*top(tensor), "step" | "opt_state" | "collections");
        }
    }
    checkpoint.load_json_settings();
    false
}

fn open_manifest(path: &Path, text: &str) -> Result<Checkpoint> {
    manifest(Checkpoint::new(path, Format::Orbax, vec![paths::parent(path)]), Metadata::parse(text).at(path)?)
}

/// Lists the leaves of the `_METADATA` that is the checkpoint's path.
fn manifest(mut checkpoint: Checkpoint, Metadata { mut leaves, .. }: Metadata) -> Result<Checkpoint> {
    let path = Arc::<Path>::from(&*checkpoint.path);
    leaves.retain(|leaf| leaf.kind != Kind::NotATensor);
    let source = Source::Absent(NO_DATA.into());
    for leaf in &leaves {
        tree::push(&mut checkpoint.tensors, StoredTensor::named(leaf.keys.join("/"), &path, source.clone()))
            .at(&path)?;
    }
    if leaves.iter().all(|leaf| leaf.is_aggregated) {
        checkpoint.variant = format!("all data was in a file `{AGGREGATE}` beside it");
    }
    checkpoint.mark_manifest(NO_DATA);
    describe(&mut checkpoint);
    Ok(checkpoint)
}
