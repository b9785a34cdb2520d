//! A dataset as a policy sees it: cameras, proprioception, actions and instructions, split and with statistics.

mod keys;
mod matching;
mod pieces;
mod statistics;

use std::ops::Range;
use std::path::Path;

use image::RgbImage;
use indexmap::IndexSet;
use relume_diagnostic::{Diagnostic, Result, message, setting};
use serde::Serialize;
use serde_json::{Map, Value, json};

pub use self::keys::Keys;
use self::matching::Matched;
use self::pieces::Pieces;
pub use self::statistics::{ArrayStatistics, Normalization};
use crate::datasets::{Column, Dataset, Recording};

const USUALLY_HELD_OUT: f64 = 0.05;
/// The entry of Octo's `dataset_kwargs` that says which episodes were learned, and of which dataset.
const LEARNED: &str = "relume_learned";

/// A dataset that was checked from end to end. Its numbers are in memory, and its pictures stay in their files.
pub struct Demonstrations {
    dataset: Dataset,
    keys: Keys,
    matched: Matched,
    cameras: Vec<CameraKey>,
    steps: Steps,
    action_statistics: ArrayStatistics,
    proprio_statistics: ArrayStatistics,
    training: Vec<usize>,
    held_out: Vec<usize>,
}

/// A camera of a dataset.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CameraKey {
    /// The policy's name for it, such as `primary`.
    pub name: String,
    /// The dataset's.
    pub key: String,
    /// The height and the width of its first picture.
    pub size: [usize; 2],
}

/// The steps of all the episodes, end to end and standardised.
#[derive(Default)]
struct Steps {
    episodes: Vec<Range<usize>>,
    /// How many there were before standardising.
    stored: usize,
    actions: Vec<f32>,
    proprio: Vec<f32>,
    /// For each step, its place in `texts`.
    instructions: Vec<Option<u32>>,
    texts: IndexSet<String>,
    /// The same as a list.
    listed: Vec<String>,
}

impl Demonstrations {
    /// Reads every episode once, without decoding pictures.
    pub fn open(path: &Path, keys: &Keys, note: &dyn Fn(&Diagnostic)) -> Result<Self> {
        let dataset = Dataset::open(path)?;
        if keys.held_out.is_some_and(|fraction| !(0.0..=1.0).contains(&fraction)) {
            return Err(Diagnostic::of_setting(setting("held_out"), "must be from 0 to 1"));
        }
        let matched = Matched::new(&dataset, keys)?;
        let (steps, cameras) = survey(&dataset, &matched, keys)?;
        let (training, held_out) = split(&dataset, keys.held_out, &steps);
        let mut action_statistics = ArrayStatistics::of(&steps.actions, matched.action.1.width());
        action_statistics.mask.clone_from(&matched.action_mask);
        let mut proprio_statistics =
            ArrayStatistics::of(&steps.proprio, steps.proprio.len() / steps.instructions.len());

        matched.remarks(&dataset, keys).iter().for_each(note);
        let (still_actions, still_proprio) = (action_statistics.constants(), proprio_statistics.constants());
        if !still_actions.is_empty() {
            note(&Diagnostic::note(format!(
                "the action's numbers {still_actions:?} never move, and a policy repeats them"
            )));
        }
        if !still_proprio.is_empty() {
            note(&Diagnostic::note(format!(
                "proprio's numbers {still_proprio:?} never move, so they are only centred"
            )));
        }
        still_proprio.into_iter().for_each(|number| proprio_statistics.widen(number));
        let keys = keys.clone();
        Ok(Self { dataset, keys, matched, cameras, steps, action_statistics, proprio_statistics, training, held_out })
    }

    /// The dataset as it was recorded.
    pub fn dataset(&self) -> &Dataset {
        &self.dataset
    }

    /// Those that were matched.
    pub fn cameras(&self) -> &[CameraKey] {
        &self.cameras
    }

    /// The pieces of the action and of the proprioception, and the key of the instruction.
    pub fn sources(&self) -> (&str, Option<&str>, Option<&str>) {
        let Matched { action, proprio, instruction_key, .. } = &self.matched;
        (&action.0, proprio.as_ref().map(|(text, _)| &**text), instruction_key.as_deref())
    }

    /// The numbers in an action.
    pub fn action_dim(&self) -> usize {
        self.action_statistics.mean.len()
    }

    /// The dataset's name for each of them, or else `a0`, `a1` and so on.
    pub fn action_names(&self) -> Vec<String> {
        self.matched.action.1.names().unwrap_or_else(|| (0..self.action_dim()).map(|at| format!("a{at}")).collect())
    }

    /// The numbers of proprioception, which may be none.
    pub fn proprio_dim(&self) -> usize {
        self.proprio_statistics.mean.len()
    }

    /// Those that differ and are not empty, in the order in which they first appear.
    pub fn instructions(&self) -> &[String] {
        &self.steps.listed
    }

    /// The episodes to learn from. None of them is empty.
    pub fn training_episodes(&self) -> &[usize] {
        &self.training
    }

    /// The episodes to evaluate on. None of them is empty.
    pub fn held_out_episodes(&self) -> &[usize] {
        &self.held_out
    }

    /// The steps of all the episodes, before a standardisation drops any.
    pub fn stored_steps(&self) -> usize {
        self.steps.stored
    }

    /// The steps of an episode.
    pub fn length(&self, episode: usize) -> usize {
        self.steps.episodes[episode].len()
    }

    /// In the robot's units.
    pub fn action(&self, episode: usize, step: usize) -> &[f32] {
        &self.steps.actions[self.place(episode, step) * self.action_dim()..][..self.action_dim()]
    }

    /// In the robot's units.
    pub fn proprio(&self, episode: usize, step: usize) -> &[f32] {
        &self.steps.proprio[self.place(episode, step) * self.proprio_dim()..][..self.proprio_dim()]
    }

    /// Its place in [`Self::instructions`].
    pub fn instruction(&self, episode: usize, step: usize) -> Option<usize> {
        self.steps.instructions[self.place(episode, step)].map(|index| index as usize)
    }

    fn place(&self, episode: usize, step: usize) -> usize {
        self.steps.episodes[episode].clone().nth(step).expect("the episode has this step")
    }

    /// Decodes an episode's pictures for these keys, one key after another. `take` is given the key's place among
    /// them, the step, and the picture if there is one.
    pub fn decode(
        &self,
        episode: usize,
        keys: &[&str],
        take: &mut dyn FnMut(usize, usize, Option<RgbImage>) -> Result<()>,
    ) -> Result<()> {
        let (recording, length) = (self.dataset.read(episode, keys)?, self.length(episode));
        if recording.steps < length {
            return Err(Diagnostic::at(self.dataset.path(), "it has changed since it was opened"));
        }
        for (place, key) in keys.iter().enumerate() {
            let (Column::Pictures(pictures), mut steps) = (&recording.columns[*key], 0..length) else { continue };
            pictures.decode(&mut |picture| {
                steps.next().map_or(Ok(()), |step| take(place, step, picture.map(|picture| picture.into_rgb8())))
            })?;
        }
        Ok(())
    }

    /// Of the actions of all the splits.
    pub fn action_statistics(&self) -> &ArrayStatistics {
        &self.action_statistics
    }

    /// Of the proprioception of all the splits.
    pub fn proprio_statistics(&self) -> &ArrayStatistics {
        &self.proprio_statistics
    }

    /// A fine-tune's `dataset_statistics.json`.
    pub fn statistics_json(&self) -> Value {
        let (transitions, trajectories) = (self.steps.instructions.len(), self.steps.episodes.len());
        let mut all =
            json!({"action": self.action_statistics, "num_transitions": transitions, "num_trajectories": trajectories});
        if self.proprio_dim() > 0 {
            all["proprio"] = json!(self.proprio_statistics);
        }
        all
    }

    /// The `dataset_kwargs` of a fine-tune's settings, from which [`Keys::from_dataset_kwargs`] gets the keys again.
    pub fn dataset_kwargs(&self) -> Value {
        let short = |key: &str| key.trim_start_matches("steps/").trim_start_matches("observation/").to_owned();
        let cameras: Map<_, _> = self.cameras.iter().map(|it| (it.name.clone(), short(&it.key).into())).collect();
        let module = "octo.data.oxe.oxe_standardization_transforms";
        let function = |name| json!({"module": module, "name": name, "args": [], "kwargs": {}});
        json!({
            "name": self.dataset.info().name,
            "image_obs_keys": cameras,
            "language_key": self.matched.instruction_key.as_deref().map(short),
            "action_normalization_mask": self.matched.action_mask,
            "standardize_fn": self.matched.preset.map(|preset| function(preset.function)),
            keys::RECORDED: self.keys,
            LEARNED: {"actions": self.actions_checksum(), "first": self.training.first(), "last": self.training.last()},
        })
    }

    /// How many of `episodes` the run with these `dataset_kwargs` learned from: none, if its dataset was another.
    pub fn learned_by(&self, kwargs: &Value, episodes: &[usize]) -> usize {
        let learned = &kwargs[LEARNED];
        let range = learned["first"].as_u64().zip(learned["last"].as_u64());
        let Some((first, last)) = range.filter(|_| learned["actions"] == self.actions_checksum()) else { return 0 };
        episodes.iter().filter(|&&episode| (first..=last).contains(&(episode as u64))).count()
    }

    fn actions_checksum(&self) -> u32 {
        self.steps.actions.iter().fold(0, |sum, value| crc32c::crc32c_append(sum, &value.to_le_bytes()))
    }

    /// Tells datasets apart, by accident and not against a forger: their numbers, instructions, cameras and split.
    pub fn fingerprint(&self) -> String {
        let Steps { episodes, actions, proprio, instructions, listed, .. } = &self.steps;
        let words = |words: &mut dyn Iterator<Item = u32>| {
            words.fold(0, |sum, word| crc32c::crc32c_append(sum, &word.to_le_bytes()))
        };
        let numbers = words(&mut actions.iter().chain(proprio).map(|value| value.to_bits()));
        let by_step = words(&mut instructions.iter().map(|index| index.unwrap_or(u32::MAX)));
        let rest = json!([episodes, listed, by_step, self.cameras, self.matched.action_mask, self.training]);
        format!("{numbers:08x}{:08x}", crc32c::crc32c(rest.to_string().as_bytes()))
    }
}

/// Reads and checks every episode.
fn survey(dataset: &Dataset, matched: &Matched, keys: &Keys) -> Result<(Steps, Vec<CameraKey>)> {
    let (action, proprio) = (&matched.action.1, matched.proprio.as_ref().map(|(_, pieces)| pieces));
    let mut wanted: IndexSet<_> = action.keys().chain(proprio.into_iter().flat_map(Pieces::keys)).collect();
    wanted.extend(matched.cameras.iter().map(|(_, key)| &**key).chain(matched.instruction_key.as_deref()));
    let (wanted, lost) = (Vec::from_iter(wanted), action.lost_steps().max(proprio.map_or(0, Pieces::lost_steps)));
    let (mut steps, mut sizes) = (Steps::default(), vec![None; matched.cameras.len()]);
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
        steps.add_instructions(&recording, length, matched.instruction_key.as_deref(), keys.instruction.as_deref());
        steps.episodes.push(first..first + length);
        steps.stored += recording.steps;
    }
    if steps.instructions.is_empty() {
        return Err(Diagnostic::at(dataset.path(), "it has no steps"));
    }
    steps.listed = std::mem::take(&mut steps.texts).into_iter().collect();
    let camera = |((name, key), size): (&(String, String), Option<_>)| match size {
        Some(size) => Ok(CameraKey { name: name.clone(), key: key.clone(), size }),
        None => Err(Diagnostic::at(dataset.path(), format!("{key} has no picture in any step"))
            .remedy(message!("name the cameras with {}", setting("cameras")))),
    };
    Ok((steps, matched.cameras.iter().zip(sizes).map(camera).collect::<Result<_>>()?))
}

impl Steps {
    fn add_instructions(&mut self, recording: &Recording, length: usize, key: Option<&str>, given: Option<&str>) {
        for step in 0..length {
            let text = match key.map(|key| &recording.columns[key]) {
                // One of the episode's own stands for all its steps.
                Some(Column::Texts(texts)) => texts.get(step).or(texts.first()).map(String::as_str),
                _ => given,
            };
            let index = text.filter(|text| !text.trim().is_empty()).map(|text| {
                self.texts.get_index_of(text).unwrap_or_else(|| self.texts.insert_full(text.into()).0) as u32
            });
            self.instructions.push(index);
        }
    }
}

/// The episodes to learn from, and those held out.
fn split(dataset: &Dataset, fraction: Option<f64>, steps: &Steps) -> (Vec<usize>, Vec<usize>) {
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
