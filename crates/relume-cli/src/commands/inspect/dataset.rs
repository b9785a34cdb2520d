//! A robot dataset's report as one screen of text.

use indicatif::HumanCount;
use relume::{CameraKey, DatasetReport, Matching};

use super::page::field;
use crate::terminal::printable;

const MOST_INSTRUCTIONS: usize = 5;

pub fn lines(report: &DatasetReport) -> Vec<String> {
    let DatasetReport { path, format, version, name, robot, fps, episodes, frames, splits, keys, .. } = report;
    let mut page = vec![printable(path).into_owned(), String::new()];
    let name = name.iter().map(|name| format!("{name} ")).collect::<String>();
    field(&mut page, "format", [format!("{format} ({name}{version})")]);
    field(&mut page, "robot", robot.clone());
    let rate = fps.map(|fps| format!(" at {fps} a second")).unwrap_or_default();
    let [episodes, frames] = [episodes, frames].map(|&count| HumanCount(count as u64));
    field(&mut page, "size", [format!("{episodes} episodes, {frames} frames{rate}")]);
    let splits: Vec<_> = splits.iter().map(|(name, [first, end])| format!("{name} {first}:{end}")).collect();
    field(&mut page, "splits", [splits.join(", ")]);

    page.push(String::new());
    let width = keys.keys().map(|key| printable(key).chars().count()).max().unwrap_or(0).min(60);
    page.extend(
        keys.iter().map(|(key, it)| format!("  {:width$}  {:8} {:?}", printable(key), printable(&it.dtype), it.shape)),
    );
    page.push(String::new());

    if let Some(matching) = &report.matching {
        describe(&mut page, matching);
    }
    let without_path = |sentence: &String| sentence.strip_prefix(&format!("{path}: ")).unwrap_or(sentence).to_owned();
    field(&mut page, "notes", report.notes.clone());
    field(&mut page, "trainable", [if report.problems.is_empty() { "yes" } else { "no" }.into()]);
    field(&mut page, "problems", report.problems.iter().map(without_path));
    page
}

fn describe(page: &mut Vec<String>, matching: &Matching) {
    let Matching { cameras, action_key, proprio_key, instructions, training_episodes, held_out_episodes, .. } =
        matching;
    let camera =
        |CameraKey { name, key, size: [height, width], .. }: &CameraKey| format!("{name}: {key}, {width}×{height}");
    let numbers = |key: &str, array: &str| {
        format!("{key}, {} numbers", matching.statistics[array]["mean"].as_array().map_or(0, Vec::len))
    };
    field(page, "cameras", cameras.iter().map(camera));
    field(page, "action", [numbers(action_key, "action")]);
    field(page, "proprio", proprio_key.iter().map(|key| numbers(key, "proprio")));
    let shown = instructions.iter().take(MOST_INSTRUCTIONS).map(|text| format!("{text:?}"));
    let others = instructions.len().saturating_sub(MOST_INSTRUCTIONS);
    field(page, "tasks", shown.chain((others > 0).then(|| format!("and {others} more"))));
    field(page, "episodes", [format!("{training_episodes} to learn from, {held_out_episodes} held out")]);
}
