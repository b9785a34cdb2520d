//! Finds a T5X step among a repository's files.

use crate::select::Names;

/// The number and the folder of a finished step, given its `checkpoint` file.
pub(crate) fn step_of(name: &str) -> Option<(u64, &str)> {
    let digits = name.strip_prefix("checkpoint_")?.strip_suffix("/checkpoint")?;
    let number = digits.parse().ok().filter(|_| digits.bytes().all(|byte| byte.is_ascii_digit()))?;
    Some((number, name.strip_suffix("checkpoint")?))
}

/// The files of `step`, or of the newest finished one. Its `checkpoint` marks it finished, and so is last.
pub(crate) fn files(names: &Names, step: Option<u64>, optimizer_state: bool) -> Option<Vec<String>> {
    let finished = names.iter().filter_map(|name| step_of(name));
    let chosen = finished.filter(|&(number, _)| step.is_none_or(|step| step == number)).max();
    // Some repositories are a single step's folder. TensorFlow also writes a `checkpoint`, but no such arrays.
    let is_step =
        || step.is_none() && names.contains("checkpoint") && names.iter().any(|name| name.starts_with("target."));
    let folder = chosen.map(|(_, folder)| folder).or_else(|| is_step().then_some(""))?;
    let wanted = |name: &&String| {
        name.strip_prefix(folder)
            .is_some_and(|rest| rest.starts_with("target.") || (optimizer_state && rest.starts_with("state.")))
    };
    Some(names.iter().filter(wanted).cloned().chain([format!("{folder}checkpoint")]).collect())
}
