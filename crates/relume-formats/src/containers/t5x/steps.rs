//! Which step of a training run to open.

use std::path::Path;

use relume_diagnostic::{Diagnostic, Result};

use super::{ORBAX_ITEM, TREE};
use crate::containers::orbax::layout::{holds_tree, is_tree, items};
use crate::containers::run::{NEVER_FINISHED, Run};
use crate::files::folder::{Folder, entries};
use crate::files::paths::{self, is_present};
use crate::{Checkpoint, Format};

/// What a folder's name says of it.
enum Name {
    Step(u64),
    Temporary,
}

fn name_of(folder: &Path) -> Option<Name> {
    let name = paths::name(folder);
    let rest = name.strip_prefix("checkpoint_")?;
    let (digits, suffix) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
    let step = digits.parse().ok()?;
    match suffix {
        "" => Some(Name::Step(step)),
        _ => (suffix.starts_with(".tmp-") || suffix.starts_with(".orbax-checkpoint-tmp")).then_some(Name::Temporary),
    }
}

fn is_finished(step: &Path) -> bool {
    is_present(&step.join(TREE)) || step.join(ORBAX_ITEM).is_dir()
}

pub fn is_through_orbax(step: &Path) -> bool {
    name_of(step).is_some() && is_tree(&step.join(ORBAX_ITEM))
}

/// Flax and Orbax name their steps alike, but keep a tree elsewhere in them.
pub fn is_run(folder: &Folder) -> bool {
    let mut steps = folder.folders.iter().filter(|step| name_of(step).is_some());
    steps.clone().next().is_some() && steps.all(|step| is_through_orbax(step) || !holds_tree(step))
}

fn list_run(folder: &Path) -> Result<Run> {
    let mut run = Run::default();
    for entry in entries(folder)? {
        match name_of(&entry).filter(|_| entry.is_dir()) {
            Some(Name::Step(step)) if is_finished(&entry) => drop(run.finished.insert(step, entry)),
            Some(Name::Step(_)) => run.unfinished.push(format!("{} (no `{TREE}` file)", paths::name(&entry))),
            Some(Name::Temporary) => run.unfinished.push(paths::name(&entry).escape_debug().to_string()),
            None => {}
        }
    }
    Ok(run.require_commits(|step| (!is_present(&step.join(TREE))).then(|| items(step))))
}

/// A checkpoint without tensors yet, for the step that `folder`, a run or a step, and `wanted` mean.
pub fn choose(folder: &Path, wanted: Option<u64>) -> Result<Checkpoint> {
    let run = list_run(folder)?;
    if run.finished.is_empty() && (run.unfinished.is_empty() || folder.join(TREE).is_file()) {
        return given(folder);
    }
    let mut notes = Vec::new();
    let (step, path) = run.choose(folder, wanted, &mut notes)?;
    let checkpoint = Checkpoint::new(path, Format::T5x, vec![path.to_owned(), folder.to_owned()]);
    Ok(Checkpoint { step: Some(step), steps: run.steps(), notes, ..checkpoint })
}

/// A step's own folder, which may have been renamed, or be given as `.` or through a link.
fn given(folder: &Path) -> Result<Checkpoint> {
    let resolved =
        folder.canonicalize().ok().filter(|resolved| name_of(folder).is_none() && name_of(resolved).is_some());
    let folder = resolved.as_deref().unwrap_or(folder);
    let parent = paths::parent(folder);
    let mut checkpoint = Checkpoint::new(folder, Format::T5x, vec![folder.to_owned(), parent.clone()]);
    match name_of(folder) {
        Some(Name::Temporary) => return Err(Diagnostic::at(folder, NEVER_FINISHED)),
        Some(Name::Step(step)) => {
            checkpoint.step = Some(step);
            checkpoint.steps = list_run(&parent).map_or(vec![step], |run| run.steps());
            if is_finished(folder) && !checkpoint.steps.contains(&step) {
                return Err(Diagnostic::at(folder, NEVER_FINISHED));
            }
        }
        None => {}
    }
    Ok(checkpoint)
}
