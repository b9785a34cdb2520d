//! The steps of a T5X, Orbax or Flax run, and which of them to open.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use relume_diagnostic::{Diagnostic, Result};

use crate::files::paths::{is_present, name};

/// Google Cloud Storage cannot rename a folder, so there this is the only sign of a finished step.
pub const MARK: &str = "commit_success.txt";
pub const NEVER_FINISHED: &str = "this step was never finished; give the run's folder for its newest whole one";

#[derive(Default)]
pub struct Run {
    pub finished: BTreeMap<u64, PathBuf>,
    /// The names of the unfinished steps, with what each lacks.
    pub unfinished: Vec<String>,
}

impl Run {
    /// `None` unless every file is named by one prefix and its step. `PREFIXtmp` is one that was being written.
    pub fn of_files(files: &[PathBuf]) -> Option<Self> {
        let (mut run, mut prefixes) = (Self::default(), BTreeSet::new());
        for file in files {
            let name = name(file);
            if let Some(prefix) = name.strip_suffix("tmp") {
                prefixes.insert(prefix.to_owned());
                run.unfinished.push(name.escape_debug().to_string());
                continue;
            }
            let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
            run.finished.insert(name[prefix.len()..].parse().ok().filter(|_| !prefix.contains('.'))?, file.clone());
            prefixes.insert(prefix.to_owned());
        }
        (prefixes.len() == 1 && !run.finished.is_empty()).then_some(run)
    }

    /// Counts the steps that lack the mark as unfinished. Old versions of Orbax write none, so a step needs it only
    /// after one that has it. `items` gives a step's Orbax trees, or `None` if Orbax did not write it.
    pub fn require_commits(mut self, items: impl Fn(&Path) -> Option<Vec<PathBuf>>) -> Self {
        let mut expected = Marked::Nothing;
        let uncommitted = self.finished.extract_if(.., |_, step| {
            let Some(own) = items(step).map(|items| marked(step, &items)) else { return false };
            expected = expected.max(own);
            own < expected
        });
        self.unfinished.extend(uncommitted.map(|(_, step)| format!("{} (no {MARK})", name(&step))));
        self
    }

    pub fn steps(&self) -> Vec<u64> {
        self.finished.keys().copied().collect()
    }

    /// The `wanted` step or else the newest, and its folder.
    pub fn choose(&self, path: &Path, wanted: Option<u64>, notes: &mut Vec<Diagnostic>) -> Result<(u64, &Path)> {
        let unfinished = self.unfinished.join(", ");
        if wanted.is_none() && !unfinished.is_empty() {
            notes.push(Diagnostic::note(format!("Skipped the unfinished {unfinished}.")));
        }
        let chosen = wanted.map_or(self.finished.last_key_value(), |step| self.finished.get_key_value(&step));
        chosen.map(|(&step, folder)| (step, &**folder)).ok_or_else(|| {
            let step = wanted.map_or("finished step".into(), |step| format!("step {step}"));
            let others = match Vec::from_iter(self.finished.keys().map(u64::to_string)).join(", ") {
                steps if steps.is_empty() => format!("it has only the unfinished {unfinished}"),
                steps => format!("its finished steps are {steps}"),
            };
            Diagnostic::at(path, format!("this run has no {step}; {others}"))
        })
    }
}

/// How much of a step is marked as finished.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Marked {
    Nothing,
    SomeItems,
    EveryItem,
    Step,
}

fn marked(step: &Path, items: &[PathBuf]) -> Marked {
    let marks: Vec<_> = items.iter().map(|item| is_present(&item.join(MARK))).collect();
    match (is_present(&step.join(MARK)), marks.contains(&true), marks.contains(&false)) {
        (true, ..) => Marked::Step,
        (_, true, false) => Marked::EveryItem,
        (_, true, true) => Marked::SomeItems,
        _ => Marked::Nothing,
    }
}
