//! A dataset as a policy sees it: cameras, proprioception, actions and instructions, split and with statistics.

mod keys;
mod matching;
mod pieces;
mod recorded;
mod statistics;
mod steps;

use std::path::Path;

use image::RgbImage;
use relume_diagnostic::{Diagnostic, Result, setting};
use serde::Serialize;

pub use self::keys::Keys;
use self::matching::Matched;
pub use self::statistics::{ArrayStatistics, Normalization};
use self::steps::{Steps, split, survey};
use crate::datasets::{Column, Dataset};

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
    /// The dataset's key for it.
    pub key: String,
    /// The height and the width of its first picture.
    pub size: [usize; 2],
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
        let mut action_statistics = ArrayStatistics::of(&steps.actions, matched.action.width());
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

    /// The cameras that were matched.
    pub fn cameras(&self) -> &[CameraKey] {
        &self.cameras
    }

    /// The pieces of the action and of the proprioception, and the key of the instruction.
    pub fn sources(&self) -> (&str, Option<&str>, Option<&str>) {
        let Matched { action, proprio, instruction_key, .. } = &self.matched;
        (&action.text, proprio.as_ref().map(|pieces| &*pieces.text), instruction_key.as_deref())
    }

    /// The numbers in an action.
    pub fn action_dim(&self) -> usize {
        self.action_statistics.mean.len()
    }

    /// The dataset's name for each number of an action, or else `a0`, `a1` and so on.
    pub fn action_names(&self) -> Vec<String> {
        self.matched.action.names().unwrap_or_else(|| (0..self.action_dim()).map(|at| format!("a{at}")).collect())
    }

    /// The numbers of proprioception, which may be none.
    pub fn proprio_dim(&self) -> usize {
        self.proprio_statistics.mean.len()
    }

    /// The distinct instructions that are not blank, in the order in which they first appear.
    pub fn instructions(&self) -> &[String] {
        &self.steps.texts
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

    /// A step's action, in the robot's units.
    pub fn action(&self, episode: usize, step: usize) -> &[f32] {
        &self.steps.actions[self.place(episode, step) * self.action_dim()..][..self.action_dim()]
    }

    /// A step's proprioception, in the robot's units.
    pub fn proprio(&self, episode: usize, step: usize) -> &[f32] {
        &self.steps.proprio[self.place(episode, step) * self.proprio_dim()..][..self.proprio_dim()]
    }

    /// The index of a step's instruction in [`Self::instructions`].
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
}
