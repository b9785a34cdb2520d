//! Finds Orbax trees among a repository's files: at its root, in an item, in a step, or in a step's item.

use crate::select::Names;

/// Any of these makes a folder a tree, so they are downloaded last.
const MARKS: [&str; 3] = ["checkpoint", "manifest.ocdbt", "_METADATA"];
/// Of several items, the first of these is opened.
const USUAL_ITEMS: [&str; 4] = ["default", "params", "state", "items"];

#[derive(Clone, Copy)]
pub(crate) struct Tree<'a> {
    pub step: Option<u64>,
    item: Option<&'a str>,
    /// Empty, or with its final slash.
    folder: &'a str,
}

fn number(folder: &str) -> Option<u64> {
    folder.rsplit('_').next().filter(|digits| digits.bytes().all(|digit| digit.is_ascii_digit()))?.parse().ok()
}

/// The finished tree that the file `name` marks.
fn marked_by(name: &str) -> Option<Tree<'_>> {
    let parts: Vec<_> = name.split('/').collect();
    let (mark, folders) = parts.split_last().filter(|(mark, _)| MARKS.contains(mark))?;
    let (step, item) = match *folders {
        _ if name.contains(".orbax-checkpoint-tmp") || name.contains("ocdbt.process_") => return None,
        [] => (None, None),
        [folder] => (number(folder), number(folder).is_none().then_some(folder)),
        [step, item] => (Some(number(step)?), Some(item)),
        _ => return None,
    };
    // T5X and TensorFlow have a `checkpoint` too, but not in such an item.
    let is_evident = *mark != MARKS[0] || item.is_some_and(|item| USUAL_ITEMS.contains(&item));
    is_evident.then(|| Tree { step, item, folder: &name[..name.len() - mark.len()] })
}

/// The finished trees. One needs its `commit_success.txt`, and its step's, only if an older step has the like.
fn trees(names: &Names) -> Vec<Tree<'_>> {
    let mut trees: Vec<_> = names.iter().filter_map(|name| marked_by(name)).collect();
    let marks = |tree: &Tree<'_>| tree.commit_marks().map(|mark| names.contains(&mark));
    let oldest_with = |level: usize| trees.iter().filter(|tree| marks(tree)[level]).filter_map(|tree| tree.step).min();
    let (of_tree, of_step) = (oldest_with(0), oldest_with(1));
    trees.retain(|tree| {
        let [tree_has, step_has] = marks(tree);
        let is_after = |oldest: Option<u64>| oldest.is_some() && tree.step > oldest;
        step_has || !(is_after(of_step) || (is_after(of_tree) && !tree_has))
    });
    trees
}

pub(crate) fn steps(names: &Names) -> impl Iterator<Item = u64> {
    trees(names).into_iter().filter_map(|tree| tree.step)
}

/// The tree that opening the whole repository would choose. Of several unusual items, that is none.
pub(crate) fn choose(names: &Names, step: Option<u64>) -> Option<Tree<'_>> {
    let trees = trees(names).into_iter().filter(|tree| step.is_none() || tree.step == step);
    let rank = |tree: &Tree<'_>| {
        let usual = USUAL_ITEMS.iter().rev().position(|&item| Some(item) == tree.item);
        (tree.folder.is_empty(), tree.step, tree.item.is_none(), usual)
    };
    let best = trees.clone().max_by_key(rank)?;
    trees.filter(|tree| rank(tree) == rank(&best)).all(|tree| tree.folder == best.folder).then_some(best)
}

impl Tree<'_> {
    /// Where the marks of its own commit and of its step's would be.
    fn commit_marks(self) -> [String; 2] {
        let step = self.folder.split_inclusive('/').next().unwrap_or_default();
        [self.folder, step].map(|folder| format!("{folder}commit_success.txt"))
    }

    /// Its files. Only T5X's optimizer state can be left out, and only where each array has its own folder.
    pub fn files(self, names: &Names, optimizer_state: bool) -> Vec<String> {
        let within = || names.iter().filter_map(|name| name.strip_prefix(self.folder));
        let skips_state = !optimizer_state && within().any(|name| name.starts_with("target."));
        let is_wanted = |name: &&str| match name.split_once('/') {
            Some((folder, _)) => !(skips_state && folder.starts_with("state.")),
            None => name.starts_with('_') && !MARKS.contains(name),
        };
        let marks = MARKS.into_iter().filter(|mark| within().any(|name| name == *mark));
        let commits: Names = self.commit_marks().into_iter().filter(|mark| names.contains(mark)).collect();
        within().filter(is_wanted).chain(marks).map(|name| format!("{}{name}", self.folder)).chain(commits).collect()
    }
}
