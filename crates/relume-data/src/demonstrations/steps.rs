//! The one pass over a dataset, which checks its episodes and keeps their numbers, and the split of those episodes.

use std::ops::Range;

use indexmap::IndexSet;
use relume_diagnostic::{Diagnostic, Result, message, setting};

use super::matching::Matched;
use super::pieces::Pieces;
use super::{CameraKey, Keys};
use crate::datasets::{Column, Dataset};

const USUALLY_HELD_OUT: f64 = 0.05;

/// The steps of all the episodes, end to end and standardised.
#[derive(Default)]
pub struct Steps {
    pub episodes: Vec<Range<usize>>,
    /// How many there were before standardising.
    pub stored: usize,
    pub actions: Vec<f32>,
    pub proprio: Vec<f32>,
    /// For each step, its place in `texts`.
    pub instructions: Vec<Option<u32>>,
    pub texts: Vec<String>,
}

/// Reads and checks every episode.
pub fn survey(dataset: &Dataset, matched: &Matched, keys: &Keys) -> Result<(Steps, Vec<CameraKey>)> {
    let (action, proprio) = (&matched.action, matched.proprio.as_ref());
    let mut wanted: IndexSet<_> = action.keys().chain(proprio.into_iter().flat_map(Pieces::keys)).collect();
    wanted.extend(matched.cameras.iter().map(|(_, key)| &**key).chain(matched.instruction_key.as_deref()));
    let (wanted, lost) = (Vec::from_iter(wanted), action.lost_steps().max(proprio.map_or(0, Pieces::lost_steps)));
    let (mut steps, mut sizes) = (Steps::default(), vec![None; matched.cameras.len()]);
    let mut texts = IndexSet::<String>::new();
    for episode in 0..dataset.info().episodes {
        let recording = dataset.read(episode, &wanted)?;
        let (first, length) = (steps.instructions.len(), recording.steps.saturating_sub(lost));
        let not_finite = |cause, option| {
            Diagnostic::at(dataset.path(), format!("{cause} of episode {episode}"))
                .remedy(message!("mend or remove that episode, or take other numbers with {}", setting(option)))
        };
        steps.actions.extend(action.apply(&recording, length).map_err(|cause| not_finite(cause, "action_key"))?);
        if let Some(proprio) = proprio {
            steps.proprio.extend(proprio.apply(&recording, length).map_err(|cause| not_finite(cause, "proprio_key"))?);
        }
        for ((_, key), size) in matched.cameras.iter().zip(&mut sizes) {
            if let Column::Pictures(pictures) = &recording.columns[key] {
                *size = size.or(pictures.check()?);
            }
        }
        let column = matched.instruction_key.as_ref().map(|key| &recording.columns[key]);
        let mut index =
            |text: &str| texts.get_index_of(text).unwrap_or_else(|| texts.insert_full(text.into()).0) as u32;
        let instructions = (0..length).map(|step| instruction(column, keys.instruction.as_deref(), step));
        steps.instructions.extend(instructions.map(|text| text.map(&mut index)));
        steps.episodes.push(first..first + length);
        steps.stored += recording.steps;
    }
    if steps.instructions.is_empty() {
        return Err(Diagnostic::at(dataset.path(), "it has no steps"));
    }
    steps.texts = texts.into_iter().collect();
    let camera = |((name, key), size): (&(String, String), Option<_>)| match size {
        Some(size) => Ok(CameraKey { name: name.clone(), key: key.clone(), size }),
        None => Err(Diagnostic::at(dataset.path(), format!("{key} has no picture in any step"))
            .remedy(message!("name the cameras with {}", setting("cameras")))),
    };
    Ok((steps, matched.cameras.iter().zip(sizes).map(camera).collect::<Result<_>>()?))
}

/// The text of a step, unless it is blank. A key of the episode's own stands for all its steps.
fn instruction<'a>(column: Option<&'a Column>, given: Option<&'a str>, step: usize) -> Option<&'a str> {
    let text = match column {
        Some(Column::Texts(texts)) => texts.get(step).or(texts.first()).map(String::as_str),
        _ => given,
    };
    text.filter(|text| !text.trim().is_empty())
}

/// The episodes to learn from, and those held out.
pub fn split(dataset: &Dataset, fraction: Option<f64>, steps: &Steps) -> (Vec<usize>, Vec<usize>) {
    let splits = &dataset.info().splits;
    let named =
        |names: &[&str]| splits.iter().find(|split| names.contains(&&*split.name)).map(|it| it.episodes.clone());
    let (training, validation) = (named(&["train"]), named(&["val", "validation"]));
    let (training, held_out) = match (training, validation, fraction) {
        (Some(training), Some(validation), None) => (training, validation),
        (training, ..) => {
            let all = training.unwrap_or(0..dataset.info().episodes);
            let held_out = fraction.unwrap_or(USUALLY_HELD_OUT);
            // As TensorFlow Datasets cuts `train[:95%]`, but for a few episodes that would leave one side empty.
            let kept = ((100.0 - 100.0 * held_out) * all.len() as f64 / 100.0).round_ties_even() as usize;
            let kept = kept.min(all.len().saturating_sub((held_out > 0.0).into())).max((held_out < 1.0).into());
            let middle = all.end.min(all.start + kept);
            (all.start..middle, middle..all.end)
        }
    };
    let filled = |episodes: Range<usize>| episodes.filter(|&episode| !steps.episodes[episode].is_empty()).collect();
    (filled(training), filled(held_out))
}
