//! What a run tells of itself.

use serde::Serialize;

use crate::tape::Metrics;

/// What a run found, and what it is about to do.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TrainPlan {
    /// The step of the model that the run began with.
    pub first_step: u64,
    /// The step that it goes on from: a later one if it is resumed.
    pub step: u64,
    /// The step at which it ends.
    pub last_step: u64,
    /// What the run's folder is, such as "a PEFT adapter".
    pub output: &'static str,
    /// Whether the model is a robot policy.
    pub is_policy: bool,
    /// `Adafactor` or `AdamW`.
    pub optimizer: &'static str,
    /// Whether the optimizer's state was read, and does not start from zeros.
    pub optimizer_restored: bool,
    /// The rate of the next update, or that after the warm-up while there is one.
    pub learning_rate: f64,
    /// The factors of the rate, as T5X names them.
    pub schedule: String,
    /// The fraction of values that are dropped.
    pub dropout: f32,
    /// The weights that are trained: all, or an adapter's.
    pub parameters: usize,
    /// The examples in the data. A robot dataset has one for each frame that is not held out.
    pub examples: usize,
    /// The rows of a batch.
    pub batch_size: usize,
    /// Whether a row holds several examples.
    pub packed: bool,
    /// An estimate of the peak memory.
    pub memory_bytes: u64,
    /// Stands for the model, the data and its order. Workers belong together if this and `step` are equal.
    pub fingerprint: String,
}

/// One update.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TrainStep {
    /// The count of updates, with this one and the model's own.
    pub step: u64,
    /// The loss before the update, as the family's framework reports it. A decoder's is the mean over the learned
    /// tokens. T5's is their sum, unless `config.gin` divides it. A policy's is its head's.
    pub loss: f64,
    /// The loss per target token. A policy's is the same as `loss`.
    pub mean_loss: f64,
    /// The rate that was used.
    pub learning_rate: f64,
    /// The tokens of the inputs and the targets.
    pub tokens: usize,
    /// The step's duration, without evaluating and saving.
    pub seconds: f64,
    /// The held-out scores after the update, if an evaluation was due.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evaluation: Option<Evaluation>,
    /// Whether a checkpoint was written.
    pub saved: bool,
    /// The name of the kept checkpoint that has the lowest held-out loss so far.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best: Option<String>,
}

/// How the model does on the held-out examples.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The loss per target token, or that of a policy's head, without dropout.
    pub mean_loss: f64,
    /// The fraction of target tokens that are the likeliest, given those before them. NaN for a policy.
    #[serde(skip_serializing_if = "is_nan")]
    pub token_accuracy: f64,
    /// The fraction of examples whose greedy answer has the target's text. One that cannot be spelled is never right.
    /// NaN for a policy.
    #[serde(skip_serializing_if = "is_nan")]
    pub exact_match: f64,
}

fn is_nan(value: &f64) -> bool {
    value.is_nan()
}

impl Evaluation {
    pub(crate) fn of_loss(mean_loss: f64) -> Self {
        Self { mean_loss, token_accuracy: f64::NAN, exact_match: f64::NAN }
    }
}

impl From<Metrics> for Evaluation {
    fn from(metrics: Metrics) -> Self {
        Self {
            mean_loss: metrics.summed_loss / metrics.tokens as f64,
            token_accuracy: metrics.correct_tokens as f64 / metrics.tokens as f64,
            exact_match: metrics.exact_examples as f64 / metrics.examples as f64,
        }
    }
}
