//! What a user may ask of a run, and how that is written into its gin file.

use std::fmt::{Debug, Write};
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use relume_data::Columns;
use relume_diagnostic::{Diagnostic, Result, setting};

use crate::Checked;
use crate::recipe::{Bindings, MOST_ROWS};
use crate::schedule::Schedule;
use crate::share::Share;

/// How to train. What is `None` comes from the model's `config.gin`, or else is usual for fine-tuning.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TrainOptions {
    /// The run ends so many steps past the model's own.
    pub steps: Option<NonZeroU64>,
    /// A constant rate, in place of the schedule.
    pub learning_rate: Option<f64>,
    /// The weight of the squared log of the softmax's denominator.
    pub z_loss: Option<f64>,
    /// The fraction of the target that is spread over the wrong tokens.
    pub label_smoothing: Option<f64>,
    /// The fraction of values that are dropped.
    pub dropout: Option<f64>,
    /// Leaves the model's optimizer state unread, and starts from zeros.
    pub reset_optimizer: bool,
    /// Decides the order of the data, its noise and the dropout.
    pub seed: Option<u32>,

    /// The columns of the data that hold the inputs and the targets.
    pub columns: Columns,
    /// Takes the inputs as plain text, and makes examples of it by span corruption. A `.txt` file is always so taken.
    pub span_corruption: bool,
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

    /// Held-out examples, of the same kind as the data.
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
            (is_outside(self.label_smoothing, 1.0), "label_smoothing", "must be from 0 to below 1"),
            (is_outside(self.dropout, 1.0), "dropout", "must be from 0 to below 1"),
            (
                self.batch_size.is_some_and(|rows| !(1..=MOST_ROWS).contains(&rows)),
                "batch_size",
                "must be from 1 to 65536",
            ),
            (self.input_length.is_some_and(|length| length < 2), "input_length", "must be at least 2"),
            (self.target_length.is_some_and(|length| length < 2), "target_length", "must be at least 2"),
            (self.share.worker >= self.share.workers, "share", "must have a worker below the number of workers"),
        ];
        let fault = faults.into_iter().find(|(is_so, ..)| *is_so);
        fault.map_or(Ok(()), |(_, name, rule)| Err(Diagnostic::of_setting(setting(name), rule)))
    }

    /// Gin that overrules `gin`. The run is set up from the two together, so the file that it keeps tells the truth.
    pub(crate) fn bindings(&self, gin: &Bindings<'_>) -> Checked<String> {
        let mut text = String::from(PREAMBLE);
        let mut bind = |name: &str, value: Option<String>| {
            value.into_iter().for_each(|value| writeln!(text, "{name} = {value}").expect("a string takes anything"));
        };
        fn number(value: Option<impl Debug>) -> Option<String> {
            value.map(|value| format!("{value:?}"))
        }
        let flag = |value: Option<bool>| value.map(|value| if value { "True" } else { "False" }.to_owned());

        if let Some(rate) = self.learning_rate.or((!Schedule::is_bound(gin)).then_some(FINE_TUNING_RATE)) {
            bind("trainer.Trainer.learning_rate_fn", Some("@utils.create_learning_rate_scheduler()".into()));
            bind("utils.create_learning_rate_scheduler.factors", Some("'constant'".into()));
            bind("utils.create_learning_rate_scheduler.base_learning_rate", number(Some(rate)));
            bind("utils.create_learning_rate_scheduler.min_learning_rate", number(Some(0.0)));
        }
        if self.reset_optimizer && gin.require("EncoderDecoderModel.optimizer_def", &["Adafactor"]).is_err() {
            bind("models.EncoderDecoderModel.optimizer_def", Some("@adafactor.Adafactor()".into()));
        }
        bind("models.EncoderDecoderModel.z_loss", number(self.z_loss));
        bind("models.EncoderDecoderModel.label_smoothing", number(self.label_smoothing));
        bind("network.T5Config.dropout_rate", number(self.dropout));
        bind("train_script.train.random_seed", number(self.seed));
        bind("train/utils.DatasetConfig.batch_size", number(self.batch_size));
        bind("train/utils.DatasetConfig.pack", flag(self.pack));
        bind("train/utils.DatasetConfig.shuffle", flag(self.shuffle));
        let lengths = match (self.input_length, self.target_length) {
            (None, None) => None,
            (Some(inputs), Some(targets)) => Some([inputs, targets]),
            (inputs, targets) => {
                gin.lengths().map(|own| Some([inputs.unwrap_or(own[0]), targets.unwrap_or(own[1])]))?
            }
        };
        let lengths = lengths.map(|[inputs, targets]| format!("{{'inputs': {inputs}, 'targets': {targets}}}"));
        bind("train/utils.DatasetConfig.task_feature_lengths", lengths);
        Ok(text)
    }
}

const FINE_TUNING_RATE: f64 = 0.001;

const PREAMBLE: &str = "
# Set by `relume train`. Of two bindings, the later counts.
import __main__ as train_script
from t5x import adafactor
from t5x import models
from t5x import trainer
from t5x import utils
";
