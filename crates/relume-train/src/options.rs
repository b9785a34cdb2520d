//! What a user may ask of a run.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::str::FromStr;

use relume_data::Columns;
use relume_diagnostic::{Diagnostic, Result, setting};
use relume_tensor::Quantization;
use serde::{Deserialize, Serialize};

use crate::policy::PolicyOptions;
use crate::share::Share;

/// The most rows in a batch: far beyond any real one, and still a list that fits in memory.
pub const MOST_ROWS: usize = 1 << 16;
const MOST_RANK: usize = 4096;

/// What turns gradients into updates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OptimizerKind {
    /// T5X's. Its state is small, and its rate is relative to each array's size.
    Adafactor,
    /// PyTorch's, with betas of 0.9 and 0.999 and an epsilon of 1e-8.
    AdamW,
}

impl FromStr for OptimizerKind {
    type Err = Diagnostic;

    fn from_str(name: &str) -> Result<Self> {
        match &*name.to_lowercase() {
            "adafactor" => Ok(Self::Adafactor),
            "adamw" => Ok(Self::AdamW),
            _ => Err(Diagnostic::input(format!("the optimizers are adafactor and adamw, and not {name:?}"))),
        }
    }
}

/// What the learning rate does after its warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Decay {
    /// It stays.
    Constant,
    /// It falls along half a cosine, to reach zero after the last step.
    Cosine,
}

impl FromStr for Decay {
    type Err = Diagnostic;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "constant" => Ok(Self::Constant),
            "cosine" => Ok(Self::Cosine),
            _ => Err(Diagnostic::input(format!("the schedules are constant and cosine, and not {name:?}"))),
        }
    }
}

/// How to train. What is `None` comes from the run that is resumed, or a T5X run's `config.gin`, or else is usual for fine-tuning.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TrainOptions {
    /// The run ends so many steps past the model's own.
    pub steps: Option<NonZeroU64>,
    /// Trains a new adapter of this rank, and leaves the model's own weights frozen. A model that was opened with an
    /// adapter carries that on.
    pub lora: Option<NonZeroUsize>,
    /// Quantises the frozen matrices under an adapter.
    pub quantize: Option<Quantization>,
    /// Keeps activations in f32 even where frozen weights are quantised.
    pub exact: bool,

    /// By default Adafactor for the whole of a T5, and else AdamW.
    pub optimizer: Option<OptimizerKind>,
    /// The rate, which is constant unless it is given a warm-up or a schedule.
    pub learning_rate: Option<f64>,
    /// The steps over which the rate rises.
    pub warmup_steps: Option<u64>,
    /// What the rate does then.
    pub schedule: Option<Decay>,
    /// Each step takes this, times the rate, off every matrix.
    pub weight_decay: Option<f64>,
    /// A gradient with a larger norm is scaled down to this. Zero turns that off.
    pub clip_norm: Option<f64>,
    /// The weight of the squared log of the softmax's denominator.
    pub z_loss: Option<f64>,
    /// The fraction of the target that is spread over the wrong tokens.
    pub label_smoothing: Option<f64>,
    /// The fraction of values that are dropped: at T5's sites, in Octo's transformer, or before a decoder's adapter.
    /// Zero turns off all dropout.
    pub dropout: Option<f64>,
    /// Leaves the model's optimizer state unread, and starts from zeros.
    pub reset_optimizer: bool,
    /// Decides the order of the data, its noise and the dropout.
    pub seed: Option<u32>,

    /// The columns of the data that hold the inputs and the targets.
    pub columns: Columns,
    /// Takes the inputs as plain text, and makes examples of it by span corruption. A `.txt` file is always so taken.
    pub span_corruption: bool,
    /// Puts each input and its target into the model's chat template, as a user's message and its answer.
    pub chat: bool,
    /// The rows of a batch. A row is one example, or with `pack` as many as fit.
    pub batch_size: Option<usize>,
    /// The most tokens in a row's input.
    pub input_length: Option<usize>,
    /// The most tokens in a row's target.
    pub target_length: Option<usize>,
    /// Whether a row takes further examples while they fit.
    pub pack: Option<bool>,
    /// Whether each pass over the data has a new order, and not the file's.
    pub shuffle: Option<bool>,
    /// A batch's gradient is accumulated over parts of about so many tokens, which bounds the memory. By default 2048.
    pub microbatch_tokens: Option<NonZeroUsize>,

    /// What only a robot policy's run has.
    pub policy: PolicyOptions,

    /// Held-out examples, of the same kind as the data. A robot dataset has its own.
    pub evaluation: Option<PathBuf>,
    /// They are evaluated at multiples of this step, and at the last. By default, whenever a checkpoint is due.
    pub evaluate_every: Option<NonZeroU64>,
    /// A checkpoint is saved at multiples of this step, and at the last. By default 100.
    pub save_every: Option<NonZeroU64>,
    /// How many of the newest checkpoints stay. By default 2.
    pub keep: Option<NonZeroUsize>,
    /// By default, the physical cores that this process may use. No result depends on it.
    pub threads: Option<NonZeroUsize>,
    /// Its part of each batch, where several workers train together. By default, all of it.
    pub share: Share,
}

impl TrainOptions {
    /// Fails on the first number that is out of its range.
    pub fn check(&self) -> Result<()> {
        let is_outside = |value: Option<f64>, end: f64| value.is_some_and(|value| !(0.0..end).contains(&value));
        let faults = [
            (is_outside(self.learning_rate, f32::MAX.into()), "learning_rate", "must be a number of at least 0"),
            (is_outside(self.z_loss, f32::MAX.into()), "z_loss", "must be a number of at least 0"),
            (is_outside(self.weight_decay, f32::MAX.into()), "weight_decay", "must be a number of at least 0"),
            (is_outside(self.clip_norm, f32::MAX.into()), "clip_norm", "must be a number of at least 0"),
            (self.lora.is_some_and(|rank| rank.get() > MOST_RANK), "lora", "must be from 1 to 4096"),
            (self.chat && self.span_corruption, "chat", "needs targets, and span corruption reads none"),
            (is_outside(self.label_smoothing, 1.0), "label_smoothing", "must be from 0 to below 1"),
            (is_outside(self.dropout, 1.0), "dropout", "must be from 0 to below 1"),
            (
                self.batch_size.is_some_and(|rows| !(1..=MOST_ROWS).contains(&rows)),
                "batch_size",
                "must be from 1 to 65536",
            ),
            (self.input_length.is_some_and(|length| length < 2), "input_length", "must be at least 2"),
            (self.target_length.is_some_and(|length| length < 2), "target_length", "must be at least 2"),
            (self.policy.window == Some(0), "window", "must be at least 1"),
            (
                self.policy.horizon.is_some_and(|steps| !(1..=4096).contains(&steps)),
                "horizon",
                "must be from 1 to 4096",
            ),
            (
                self.policy.image_sizes.values().flatten().any(|side| !(1..=4096).contains(side)),
                "image_sizes",
                "must be from 1 to 4096 a side",
            ),
            (self.share.worker >= self.share.workers, "share", "must have a worker below the number of workers"),
        ];
        let fault = faults.into_iter().find(|(is_so, ..)| *is_so);
        fault.map_or(Ok(()), |(_, name, rule)| Err(Diagnostic::of_setting(setting(name), rule)))
    }
}
