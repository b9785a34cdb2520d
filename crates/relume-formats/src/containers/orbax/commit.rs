//! `commit_success.txt`. Google Cloud Storage cannot rename a folder, so there it is the only sign of a finished step.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::layout::items;
use crate::files::paths::is_present;

pub const MARK: &str = "commit_success.txt";

/// How much of a step is marked as finished.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Marked {
    Nothing,
    SomeItems,
    EveryItem,
    Step,
}

fn marked(step: &Path) -> Marked {
    let marks: Vec<_> = items(step).iter().map(|item| is_present(&item.join(MARK))).collect();
    match (is_present(&step.join(MARK)), marks.contains(&true), marks.contains(&false)) {
        (true, ..) => Marked::Step,
        (_, true, false) => Marked::EveryItem,
        (_, true, true) => Marked::SomeItems,
        _ => Marked::Nothing,
    }
}

/// Takes out the steps that lack the mark. Old versions of Orbax write none, so a step needs it only after one that has
/// it, and only if Orbax wrote it.
pub fn remove_uncommitted(steps: &mut BTreeMap<u64, PathBuf>, is_of_orbax: impl Fn(&Path) -> bool) -> Vec<PathBuf> {
    let mut expected = Marked::Nothing;
    let is_uncommitted = |_: &u64, step: &mut PathBuf| {
        let own = marked(step);
        expected = expected.max(own);
        own < expected && is_of_orbax(step)
    };
    steps.extract_if(.., is_uncommitted).map(|(_, step)| step).collect()
}
