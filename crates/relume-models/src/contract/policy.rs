//! What a robot policy provides. Observations and actions are in the robot's own terms: how pictures are fitted, how
//! frames make a history and how numbers are scaled is each family's business.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use relume_diagnostic::{Diagnostic, Result};
use relume_tensor::Tensor;
use serde::Serialize;

use super::config::Fields;
pub use super::random::Key;

/// Loaded weights: immutable, and shared by any number of rollouts.
pub trait PolicyModel: Send + Sync {
    /// The state of one robot, with no task yet.
    fn rollout(self: Arc<Self>, options: RolloutOptions) -> Result<Box<dyn Rollout>>;

    /// One pass over a batch whose tensors are named and prepared as the family's framework has them.
    fn forward(
        &self,
        batch: &Tensors,
        dataset: Option<&str>,
        tell: &dyn Fn(Diagnostic),
    ) -> Result<Vec<(String, Tensor)>>;
}

/// By name.
pub type Tensors = [(String, Tensor)];
/// The actions of the next steps, in the robot's units. No number is NaN or infinite.
pub type Chunk = Vec<Vec<f32>>;
/// Gives the ids of a text, with no start or end token.
pub type Encode = Box<dyn Fn(&str) -> Result<Vec<u32>> + Send>;

/// What a rollout is given once.
pub struct RolloutOptions {
    /// Whose statistics give the units.
    pub dataset: Option<String>,
    /// Whether pictures get their [`Camera::crop`].
    pub crop: bool,
    /// Whether it is only timed, so that the robot's units need not be known.
    pub is_for_timing: bool,
    /// The model's tokenizer.
    pub encode: Encode,
    /// Takes warnings.
    pub tell: Box<dyn Fn(Diagnostic) + Send>,
}

/// What survives from one control step to the next. Its inputs suit the [`PolicyInterface`], and a call that fails
/// changes nothing.
pub trait Rollout: Send {
    /// Sets the task, and clears the history.
    fn begin(&mut self, task: &Task<'_>) -> Result<()>;

    /// A chunk for exactly these frames, oldest first. The history plays no part.
    fn predict(&mut self, window: &[Observation<'_>], key: Key) -> Result<Chunk>;

    /// Adds a frame to the history, if the family keeps one. With a key for its noise, it also samples a chunk.
    fn step(&mut self, observation: Observation<'_>, key: Option<Key>) -> Result<Option<Chunk>>;

    /// So many chunks for the frames of the last `predict` or `step`, which must have been since `begin`.
    fn sample(&mut self, key: Key, count: usize) -> Result<Vec<Chunk>>;

    /// Makes the next step like a first.
    fn clear_history(&mut self) {}

    /// Does ahead what the next step needs of the history.
    fn prepare(&mut self) -> Result<()> {
        Ok(())
    }
}

/// What is known of a policy without its weights.
#[derive(Clone, Debug)]
pub struct Facts {
    /// What it takes and gives.
    pub interface: PolicyInterface,
    /// The hub name of its tokenizer, if the checkpoint has only that.
    pub tokenizer: Option<String>,
    /// The rows of its embedding of text, if it has one.
    pub vocabulary: Option<usize>,
    /// JAX's `jax_threefry_partitionable`, for its keys.
    pub partitionable: bool,
    /// What gives its actions their units, or why they have none. Its lists change results, and its other values do not.
    pub statistics: Result<Fields>,
    /// What must still be said or fetched before it drives a robot. A raw pass does without.
    pub readiness: Result<()>,
}

/// What a policy takes and gives.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PolicyInterface {
    /// An observation needs at least one of them.
    pub cameras: Vec<Camera>,
    /// The numbers of proprioception in an observation. May be 0.
    pub proprio: usize,
    /// What those numbers are joined from, in order.
    pub proprio_parts: Vec<ProprioPart>,
    /// The tokens that an instruction is cut to, if it reads one.
    pub instruction_tokens: Option<usize>,
    /// The frames that it sees at once.
    pub window: usize,
    /// The actions in a chunk.
    pub horizon: usize,
    /// The numbers in an action. A dataset may use fewer.
    pub action_dim: usize,
    /// The datasets that it has statistics of. The one dataset of a fine-tune has no name.
    pub datasets: Vec<String>,
    /// What its robot sends that it does not read.
    #[serde(skip)]
    pub ignored_keys: Vec<String>,
}

/// A camera that a policy was trained with. Pictures of any size are resized to its.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Camera {
    /// Such as `primary`, `wrist` or `depth_primary`.
    pub name: String,
    /// In pixels.
    pub width: usize,
    /// In pixels.
    pub height: usize,
    /// Whether its pictures have a depth for each pixel, and no colours.
    pub is_depth: bool,
    /// Whether a picture of the goal can be given for it.
    pub takes_goal: bool,
    /// The fraction of a picture's area, around its middle, that the policy is shown, if that is not all.
    pub crop: Option<f32>,
    /// The key under which the robot sends its pictures, if the policy knows its robot.
    pub key: Option<String>,
    /// Whether every observation must have its picture.
    pub is_required: bool,
}

/// One of the arrays that a policy's proprioception consists of.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ProprioPart {
    /// Its key in the training data. Most policies have only `proprio`.
    pub name: String,
    /// How many numbers it has.
    pub length: usize,
}

impl PolicyInterface {
    /// The camera of this name. The error lists those that there are.
    pub fn camera(&self, name: &str) -> Result<&Camera> {
        self.cameras.iter().find(|camera| camera.name == name).ok_or_else(|| {
            let names: Vec<_> = self.cameras.iter().map(|camera| &*camera.name).collect();
            let names = if names.is_empty() { "none".into() } else { names.join(", ") };
            Diagnostic::input(format!("the policy has no camera {name:?}; it has {names}"))
        })
    }
}

/// A picture of any size.
#[derive(Clone, Copy, Debug)]
pub struct Image<'a> {
    /// In pixels.
    pub width: usize,
    /// In pixels.
    pub height: usize,
    /// `[height, width, 3]`.
    pub rgb: &'a [u8],
}

/// A depth camera's picture, of any size.
#[derive(Clone, Copy, Debug)]
pub struct DepthImage<'a> {
    /// In pixels.
    pub width: usize,
    /// In pixels.
    pub height: usize,
    /// `[height, width]`, in the units of the training data.
    pub values: &'a [f32],
}

/// What the robot is to do.
#[derive(Clone, Debug, Default)]
pub struct Task<'a> {
    /// As the user wrote it.
    pub instruction: Option<&'a str>,
    /// By camera.
    pub goals: BTreeMap<&'a str, Image<'a>>,
    /// By depth camera.
    pub goal_depths: BTreeMap<&'a str, DepthImage<'a>>,
}

/// What the robot senses at one moment.
#[derive(Clone, Debug, Default)]
pub struct Observation<'a> {
    /// By camera.
    pub images: BTreeMap<&'a str, Image<'a>>,
    /// By depth camera.
    pub depths: BTreeMap<&'a str, DepthImage<'a>>,
    /// In the robot's units.
    pub proprio: &'a [f32],
    /// Whether it only fills a window.
    pub is_padding: bool,
    /// The cameras whose pictures are to be ignored.
    pub masked: BTreeSet<&'a str>,
}
