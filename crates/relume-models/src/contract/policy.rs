//! A model that turns observations into actions, whatever its backend. All numbers here are normalised.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use relume_diagnostic::Result;
use relume_tensor::Tensor;
use serde::{Deserialize, Serialize};

pub use super::random::Key;

/// Loaded weights: immutable, and shared by any number of rollouts.
pub trait PolicyModel: Send + Sync {
    /// Working memory, with no task yet.
    fn rollout(self: Arc<Self>) -> Box<dyn Rollout>;
}

/// What survives from one control step to the next.
pub trait Rollout: Send {
    /// Sets the task, and forgets all frames.
    fn begin(&mut self, task: &Task) -> Result<()>;

    /// Reads a window, oldest frame first. A frame that was also in the last one is not encoded again.
    /// `readouts` is given `[window, readout tokens, width]`, which is more work than the actions need.
    fn look(&mut self, window: &[Arc<Frame>], readouts: Option<&mut Vec<f32>>) -> Result<()>;

    /// Does the work that the next window needs for its first frames, if it starts with these and has one more.
    fn prepare(&mut self, frames: &[Arc<Frame>]) -> Result<()>;

    /// `[horizon, action_dim]` for the last window, of whose dimensions the first `live` are in use.
    fn sample(&mut self, noise: Noise, live: usize) -> Result<Vec<f32>>;
}

/// What a caller needs to know to drive a policy.
#[derive(Clone, Debug)]
pub struct Facts {
    /// What it observes. Any may be left out, unless it is stacked with one that is given.
    pub observations: Vec<Input>,
    /// The goal images that it can be given.
    pub goals: Vec<Input>,
    /// How it reads an instruction, if it can.
    pub language: Option<Language>,
    /// The frames that it was trained to see at once.
    pub window: usize,
    /// The actions in a chunk.
    pub horizon: usize,
    /// The numbers in an action.
    pub action_dim: usize,
    /// The tokens and the width of a frame's readout, if it has one.
    pub readout: Option<[usize; 2]>,
    /// How its training data was scaled.
    pub normalization: Normalization,
    /// Whether `bounds` are the 1st and 99th percentiles, or else the extremes.
    pub percentile_bounds: bool,
    /// The arrays that training left in the robot's units.
    pub unnormalized: Vec<String>,
    /// Whether training padded proprioception beyond a dataset's own numbers.
    pub pads_proprio: bool,
    /// By camera.
    pub crops: BTreeMap<String, Crop>,
    /// Whether keys are split as current JAX does by default.
    pub partitionable: bool,
}

/// The middle of a picture, which is enlarged to the whole.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Crop {
    /// Its share of the area.
    pub scale: f32,
    /// Its share of the width over its share of the height.
    pub ratio: f32,
}

impl Crop {
    /// The average in Octo's own training.
    pub const USUAL: Self = Self { scale: 0.9, ratio: 1.0 };

    /// Its shares of the height and of the width.
    pub fn sides(self) -> [f32; 2] {
        [self.scale / self.ratio, self.scale * self.ratio].map(|area| area.sqrt().min(1.0))
    }
}

/// One array of a frame or of a goal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Input {
    /// Such as `image_primary` or `proprio`.
    pub name: String,
    /// `[height, width, channels]`, or `[numbers]`.
    pub shape: Vec<usize>,
}

/// How an instruction becomes ids.
#[derive(Clone, Debug)]
pub struct Language {
    /// The ids of an instruction, padding included.
    pub tokens: usize,
    /// The hub name of the tokenizer, if the config has it.
    pub tokenizer: Option<String>,
}

/// How actions and proprioception were scaled for training.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Normalization {
    /// To a mean of 0 and a deviation of 1.
    Normal,
    /// From the 1st and 99th percentiles to -1 and 1.
    Bounds,
}

/// What the robot is to do.
#[derive(Clone, Debug, Default)]
pub struct Task {
    /// Without one, there are no language tokens.
    pub instruction: Option<Instruction>,
    /// By name. One that is absent is black.
    pub goals: BTreeMap<String, Tensor>,
}

/// An instruction's ids, padded to the model's length.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instruction {
    /// With the end token and the padding.
    pub ids: Vec<u32>,
    /// How many come before the padding.
    pub length: usize,
    /// False if it only stands in for an instruction.
    pub is_real: bool,
}

/// The observations of one moment.
#[derive(Clone, Debug)]
pub struct Frame {
    /// By name. Pixels are from 0 to 255.
    pub inputs: BTreeMap<String, Tensor>,
    /// False if it only fills the window.
    pub is_real: bool,
    /// The images that are to be ignored.
    pub masked: BTreeSet<String>,
}

/// The random numbers of a sample. JAX draws them for a whole batch, so they depend on the place in it.
#[derive(Clone, Copy, Debug)]
pub struct Noise {
    /// What `sample_actions` is given as `rng`.
    pub key: Key,
    /// The row of the batch.
    pub row: usize,
    /// The size of the batch.
    pub rows: usize,
}
