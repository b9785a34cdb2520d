//! The folders around a tree: a run holds steps, a step holds items, and any of these levels may be absent.

use std::path::{Path, PathBuf};

use relume_diagnostic::{Diagnostic, Result};

use super::{AGGREGATE, metadata};
use crate::containers::run::{NEVER_FINISHED, Run};
use crate::containers::{t5x, unsupported};
use crate::encodings::{ocdbt, zarr};
use crate::files::folder::{FileHeader, entries};
use crate::files::paths::{self, is_present};
use crate::{Checkpoint, Format};

const UNFINISHED: &str = ".orbax-checkpoint-tmp";
/// Of several items, the first of these is opened.
const USUAL_ITEMS: [&str; 4] = ["default", "params", "state", "items"];
/// Starts the name of the folder in which one process wrote its chunks.
pub const PROCESS_PREFIX: &str = "ocdbt.process_";

pub fn is_tree(folder: &Path) -> bool {
    let aggregate = folder.join(AGGREGATE);
    let is_of_another = |file: FileHeader| t5x::starts_like_tree(&file) || unsupported::is_tensorflow_pointer(&file);
    [metadata::NAME, ocdbt::MANIFEST].iter().any(|mark| is_present(&folder.join(mark)))
        || (is_present(&aggregate) && !aggregate.is_dir() && !is_of_another(FileHeader::of(&aggregate)))
}

/// Whether it is a tree, or has one as an item.
pub fn holds_tree(folder: &Path) -> bool {
    is_tree(folder) || !items(folder).is_empty()
}

/// Whether it holds a tree that is sure to be its own, and not merely kept below it.
pub fn is_step(folder: &Path) -> bool {
    let is_marked =
        number(folder).is_some() || is_unfinished(folder) || is_present(&folder.join("_CHECKPOINT_METADATA"));
    is_tree(folder) || items(folder).iter().any(|item| is_marked || USUAL_ITEMS.contains(&&*paths::name(item)))
}

pub fn is_run(folder: &Path) -> bool {
    subfolders(folder).any(|step| (number(&step).is_some() || is_unfinished(&step)) && holds_tree(&step))
}

/// The tree that `folder` is a part of, if it holds chunks or OCDBT's files.
pub fn tree_around(folder: &Path) -> Option<PathBuf> {
    let is_part = |folder: &Path| match &*paths::name(folder) {
        "d" | "array_metadatas" => is_tree(&paths::parent(folder)),
        name => name.starts_with(PROCESS_PREFIX) || zarr::HEADERS.iter().any(|header| is_present(&folder.join(header))),
    };
    let mut around = folder.ancestors().skip_while(|folder| !is_part(folder));
    let tree = around.find(|folder| !is_part(folder) && is_tree(folder))?;
    Some(if tree.as_os_str().is_empty() { ".".into() } else { tree.into() })
}

fn subfolders(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    entries(folder).unwrap_or_default().into_iter().filter(|entry| entry.is_dir())
}

pub fn items(folder: &Path) -> Vec<PathBuf> {
    subfolders(folder).filter(|item| is_tree(item)).collect()
}

fn is_unfinished(folder: &Path) -> bool {
    paths::name(folder).contains(UNFINISHED)
}

/// The number of a folder named `DIGITS` or `PREFIX_DIGITS`.
fn number(folder: &Path) -> Option<u64> {
    let name = paths::name(folder);
    let digits = name.rsplit('_').next().filter(|digits| digits.bytes().all(|digit| digit.is_ascii_digit()))?;
    digits.parse().ok().filter(|_| !name.starts_with(PROCESS_PREFIX) && !is_unfinished(folder))
}

fn list_run(path: &Path) -> Run {
    let mut run = Run::default();
    for folder in subfolders(path) {
        let name = paths::name(&folder).escape_debug().to_string();
        match number(&folder) {
            Some(step) if is_tree(&folder) || items(&folder).iter().any(|item| !is_unfinished(item)) => {
                run.finished.insert(step, folder);
            }
            Some(_) => run.unfinished.push(format!("{name} (no tree in it)")),
            None => run.unfinished.extend(is_unfinished(&folder).then_some(name)),
        }
    }
    run.require_commits(|step| Some(items(step)))
}

/// A checkpoint without tensors yet, for the tree that `folder` and `wanted` mean.
pub fn choose(folder: &Path, wanted: Option<u64>) -> Result<Checkpoint> {
    let mut notes = Vec::new();
    let mut tree = named(folder);
    if !is_tree(&tree) && is_run(&tree) {
        tree = list_run(&tree).choose(&tree, wanted, &mut notes)?.1.to_owned();
    }
    if !is_tree(&tree) {
        tree = choose_item(&tree, &mut notes)?;
    }
    let parent = named(&paths::parent(&tree));
    let step = [&tree, &parent].into_iter().find(|folder| number(folder).is_some());
    if let Some(unfinished) = [&tree, &parent].into_iter().find(|folder| is_unfinished(folder)) {
        return Err(Diagnostic::at(unfinished, NEVER_FINISHED));
    }

    let mut checkpoint = Checkpoint::new(&tree, Format::Orbax, vec![tree.clone()]);
    // The parent of a tree that stands alone has nothing to do with it.
    if step.is_some() || USUAL_ITEMS.contains(&&*paths::name(&tree)) || !is_tree(folder) {
        checkpoint.folders.push(parent.clone());
    }
    if let Some(step) = step {
        let run = paths::parent(step);
        (checkpoint.step, checkpoint.steps) = (number(step), list_run(&run).steps());
        if checkpoint
            .step
            .is_some_and(|own| !checkpoint.steps.contains(&own) && checkpoint.steps.iter().any(|&other| other < own))
        {
            return Err(Diagnostic::at(step, NEVER_FINISHED));
        }
        checkpoint.folders.extend((*step == parent).then_some(run));
    }
    checkpoint.notes = notes;
    Ok(checkpoint)
}

/// The folder under a name, which the likes of `.` lack.
fn named(folder: &Path) -> PathBuf {
    folder.canonicalize().ok().filter(|_| folder.file_name().is_none()).unwrap_or_else(|| folder.to_owned())
}

fn choose_item(step: &Path, notes: &mut Vec<Diagnostic>) -> Result<PathBuf> {
    let items = items(step);
    let names: Vec<_> = items.iter().map(|item| format!("{:?}", paths::name(item))).collect();
    let usual = USUAL_ITEMS.iter().map(|name| step.join(name)).find(|item| items.contains(item));
    match (&items[..], usual) {
        ([], _) => {
            Err(Diagnostic::at(step, format!("it has no tree: neither {} nor `{AGGREGATE}` is there", metadata::NAME)))
        }
        ([only], _) => Ok(only.clone()),
        (_, Some(usual)) => {
            let (name, all) = (paths::name(&usual), names.join(", "));
            notes
                .push(Diagnostic::note(format!("Using the item {name:?} of {all}; give another's path to open that.")));
            Ok(usual)
        }
        _ => Err(Diagnostic::at(
            step,
            format!("it holds several Orbax trees ({}); give the path of one", names.join(", ")),
        )),
    }
}
