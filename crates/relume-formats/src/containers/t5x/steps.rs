//! Which step of a training run to open.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use relume_diagnostic::{Diagnostic, Result};

use super::{ORBAX_ITEM, TREE};
use crate::containers::orbax::commit;
use crate::containers::orbax::layout::{holds_tree, is_tree};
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

#[derive(Default)]
struct Run {
    finished: BTreeMap<u64, PathBuf>,
    unfinished: Vec<String>,
}

impl Run {
    fn list(folder: &Path) -> Result<Self> {
        let mut run = Self::default();
        for entry in entries(folder)? {
            match name_of(&entry).filter(|_| entry.is_dir()) {
                Some(Name::Step(step)) if is_finished(&entry) => drop(run.finished.insert(step, entry)),
                Some(Name::Step(_)) => run.unfinished.push(format!("{} (no `{TREE}` file)", paths::name(&entry))),
                Some(Name::Temporary) => run.unfinished.push(paths::name(&entry).escape_debug().to_string()),
                None => {}
            }
        }
        let uncommitted = commit::remove_uncommitted(&mut run.finished, |step| !is_present(&step.join(TREE)));
        run.unfinished.extend(uncommitted.iter().map(|step| format!("{} (no {})", paths::name(step), commit::MARK)));
        Ok(run)
    }

    fn steps(&self) -> Vec<u64> {
        self.finished.keys().copied().collect()
    }

    fn describe(&self) -> String {
        match self.finished.keys().map(u64::to_string).collect::<Vec<_>>().join(", ") {
            steps if steps.is_empty() => format!("it has only the unfinished {}", self.unfinished.join(", ")),
            steps => format!("its finished steps are {steps}"),
        }
    }
}

/// A checkpoint without tensors yet, for the step that `folder`, a run or a step, and `wanted` mean.
pub fn choose(folder: &Path, wanted: Option<u64>) -> Result<Checkpoint> {
    let run = Run::list(folder)?;
    if run.finished.is_empty() && (run.unfinished.is_empty() || folder.join(TREE).is_file()) {
        return given(folder);
    }
    let chosen = match wanted {
        Some(step) => run.finished.get_key_value(&step),
        None => run.finished.last_key_value(),
    };
    let Some((&step, path)) = chosen else {
        let step = wanted.map_or("finished step".into(), |step| format!("step {step}"));
        return Err(Diagnostic::at(folder, format!("this run has no {step}; {}", run.describe())));
    };
    let mut checkpoint = Checkpoint::new(path, Format::T5x, vec![path.clone(), folder.to_owned()]);
    (checkpoint.step, checkpoint.steps) = (Some(step), run.steps());
    if wanted.is_none() && !run.unfinished.is_empty() {
        checkpoint.notes.push(Diagnostic::note(format!("Skipped the unfinished {}.", run.unfinished.join(", "))));
    }
    Ok(checkpoint)
}

/// A step's own folder, which may have been renamed, or be given as `.` or through a link.
fn given(folder: &Path) -> Result<Checkpoint> {
    let resolved =
        folder.canonicalize().ok().filter(|resolved| name_of(folder).is_none() && name_of(resolved).is_some());
    let folder = resolved.as_deref().unwrap_or(folder);
    let parent = paths::parent(folder);
    let mut checkpoint = Checkpoint::new(folder, Format::T5x, vec![folder.to_owned(), parent.clone()]);
    let unfinished =
        || Diagnostic::at(folder, "this step was never finished; give the run's folder for its newest whole one");
    match name_of(folder) {
        Some(Name::Temporary) => return Err(unfinished()),
        Some(Name::Step(step)) => {
            checkpoint.step = Some(step);
            checkpoint.steps = Run::list(&parent).map_or(vec![step], |run| run.steps());
            if is_finished(folder) && !checkpoint.steps.contains(&step) {
                return Err(unfinished());
            }
        }
        None => {}
    }
    Ok(checkpoint)
}
