//! What `inspect` says of a dataset.

use std::cell::RefCell;
use std::collections::BTreeMap;

use relume_data::{CameraKey, Demonstrations, Feature};
use serde::Serialize;
use serde_json::Value;

use super::Dataset;
use crate::{Keys, Library, Result, Wording};

/// What a dataset holds, and whether a policy can learn from it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DatasetReport {
    /// As it was given.
    pub path: String,
    /// `rlds` or `lerobot`.
    pub format: &'static str,
    /// LeRobot's version of the format, or an RLDS dataset's own.
    pub version: String,
    /// An RLDS dataset's name.
    pub name: Option<String>,
    /// LeRobot's `robot_type`.
    pub robot: Option<String>,
    /// The steps in a second, which RLDS does not record.
    pub fps: Option<f64>,
    /// In all the splits.
    pub episodes: usize,
    /// The steps of all the episodes.
    pub frames: usize,
    /// Each split's first episode, and the one after its last.
    pub splits: BTreeMap<String, [usize; 2]>,
    /// What an episode holds.
    pub keys: BTreeMap<String, Feature>,
    /// What training would make of it, unless there is a problem.
    pub matching: Option<Matching>,
    /// The choices that were made, as sentences.
    pub notes: Vec<String>,
    /// What keeps a policy from learning from it, as sentences.
    pub problems: Vec<String>,
}

/// Which keys play which part, and what they hold.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Matching {
    /// Those that are used.
    pub cameras: Vec<CameraKey>,
    /// The action's key or pieces.
    pub action_key: String,
    /// A name for each of its numbers.
    pub action_names: Vec<String>,
    /// The key or pieces of the proprioception.
    pub proprio_key: Option<String>,
    /// The instruction's key.
    pub instruction_key: Option<String>,
    /// Those that differ, in the order in which they first appear.
    pub instructions: Vec<String>,
    /// How many episodes are learned from.
    pub training_episodes: usize,
    /// How many are evaluated on.
    pub held_out_episodes: usize,
    /// Octo's `dataset_statistics.json`.
    pub statistics: Value,
}

impl Dataset {
    /// Reads and checks every episode, without decoding pictures. It fails only if the steps cannot be counted.
    pub fn report(&self, keys: &Keys) -> Result<DatasetReport> {
        self.report_in(keys, &Library)
    }

    /// The same, with settings and paths spelled as a front spells them.
    pub fn report_in(&self, keys: &Keys, wording: &dyn Wording) -> Result<DatasetReport> {
        let (info, notes) = (self.0.info(), RefCell::new(Vec::new()));
        let data = Demonstrations::open(self.0.path(), keys, &|note| notes.borrow_mut().push(note.worded(wording)));
        let frames = match &data {
            Ok(data) => data.stored_steps(),
            Err(_) => (0..info.episodes).map(|episode| Ok(self.0.read(episode, &[])?.steps)).sum::<Result<_>>()?,
        };
        Ok(DatasetReport {
            path: self.0.path().display().to_string(),
            format: info.format,
            version: info.version.clone(),
            name: info.name.clone(),
            robot: info.robot.clone(),
            fps: info.fps,
            episodes: info.episodes,
            frames,
            splits: info.splits.iter().map(|it| (it.name.clone(), [it.episodes.start, it.episodes.end])).collect(),
            keys: info.features.iter().filter(|it| it.is_stored).map(|it| (it.key.clone(), it.clone())).collect(),
            matching: data.as_ref().ok().map(Matching::of),
            notes: notes.into_inner(),
            problems: data.err().iter().map(|problem| problem.worded(wording)).collect(),
        })
    }
}

impl Matching {
    fn of(data: &Demonstrations) -> Self {
        let (action, proprio, instruction) = data.sources();
        Self {
            cameras: data.cameras().to_vec(),
            action_key: action.into(),
            action_names: data.action_names(),
            proprio_key: proprio.map(String::from),
            instruction_key: instruction.map(String::from),
            instructions: data.instructions().to_vec(),
            training_episodes: data.training_episodes().len(),
            held_out_episodes: data.held_out_episodes().len(),
            statistics: data.statistics_json(),
        }
    }
}
