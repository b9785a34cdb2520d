//! The flags of `train`, and the options that they resolve to.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Result, bail};
use relume::{
    Decay, Device, HeadKind, Modality, Normalization, OptimizerKind, PolicyOptions, TrainOptions, TrainedPart,
};

use crate::arguments::{Bits, DatasetKeys, Source, UsageError};
use crate::wording::Flags;

#[derive(clap::Args)]
#[command(
    allow_negative_numbers = true,
    after_help = "What no flag gives comes from the run that is resumed, or from a T5X model's config.gin."
)]
pub struct Args {
    #[command(flatten)]
    pub(super) source: Source,
    /// Pairs or texts in JSON Lines, CSV, TSV or Parquet; chats in JSON Lines; running text (.txt); an RLDS or LeRobot dataset; or a ready batch (.safetensors)
    #[arg(long, value_name = "PATH")]
    pub(super) data: PathBuf,
    /// The folder to write, which is then a MODEL. If it holds this run, the run goes on
    #[arg(long, value_name = "DIR")]
    pub(super) out: PathBuf,
    /// End this many steps past the model's own [default: 3 epochs and at least 100; a T5X run's TRAIN_STEPS]
    #[arg(long, value_name = "N")]
    steps: Option<NonZeroU64>,
    /// Held-out examples, of the same kind as --data [default: a robot dataset's held-out episodes]
    #[arg(long, value_name = "PATH")]
    eval: Option<PathBuf>,
    /// Evaluate at every Nth step [default: --save-every]
    #[arg(long, value_name = "N")]
    eval_every: Option<NonZeroU64>,
    /// Save at every Nth step, at the end and on Ctrl-C [default: 100]
    #[arg(long, value_name = "N")]
    save_every: Option<NonZeroU64>,
    /// How many of the newest checkpoints stay, besides the best on held-out examples [default: 2]
    #[arg(long, value_name = "K")]
    keep: Option<NonZeroUsize>,
    /// How many threads [default: the physical cores]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Training runs on the processor alone; this is here to say so
    #[arg(long, default_value = "cpu", hide = true)]
    device: Device,
    /// Print a line of JSON for each step
    #[arg(long)]
    pub(super) json: bool,

    /// Train a new LoRA adapter of this rank, over frozen weights; --adapter carries one on
    #[arg(long, value_name = "RANK", help_heading = "Adapter")]
    lora: Option<NonZeroUsize>,
    /// Quantise the frozen matrices
    #[arg(long, help_heading = "Adapter")]
    quantize: Option<Bits>,
    /// Keep activations in f32 even where frozen weights are quantised (slow; for checking)
    #[arg(long, help_heading = "Adapter")]
    exact: bool,

    /// adafactor or adamw [default: adafactor for the whole of a T5, else adamw]
    #[arg(long, value_name = "NAME", value_parser = named::<OptimizerKind>, help_heading = "Learning")]
    optimizer: Option<OptimizerKind>,
    /// The rate; constant, unless it is given a warm-up or a schedule [default: by the optimizer and the method]
    #[arg(long, value_name = "X", alias = "lr", help_heading = "Learning")]
    learning_rate: Option<f64>,
    /// Raise the rate over this many steps [default: 0; with the default rate 10 for AdamW, and 4% of the steps for a policy]
    #[arg(long, value_name = "N", help_heading = "Learning")]
    warmup_steps: Option<u64>,
    /// What the rate does after the warm-up: constant or cosine [default: constant; cosine for a policy's default rate]
    #[arg(long, value_name = "NAME", value_parser = named::<Decay>, help_heading = "Learning")]
    schedule: Option<Decay>,
    /// Take this, times the rate, off every matrix at each step [default: 0; 0.01 for a policy]
    #[arg(long, value_name = "X", help_heading = "Learning")]
    weight_decay: Option<f64>,
    /// Scale a gradient down to this norm; 0 never does [default: 1 for AdamW]
    #[arg(long, value_name = "X", help_heading = "Learning")]
    clip_norm: Option<f64>,
    /// The fraction of values to drop: at T5's sites, in Octo's transformer, or before a decoder's adapter; 0 turns off all dropout
    #[arg(long, value_name = "X", help_heading = "Learning")]
    dropout: Option<f64>,
    /// The weight of the term that keeps the logits small
    #[arg(long, value_name = "X", help_heading = "Learning")]
    z_loss: Option<f64>,
    /// The fraction of each target to spread over the other tokens
    #[arg(long, value_name = "X", help_heading = "Learning")]
    label_smoothing: Option<f64>,
    /// Start Adafactor from zeros, and not from the model's state
    #[arg(long, help_heading = "Learning")]
    pub(super) reset_optimizer: bool,
    /// Decides the order of the data, its noise and the dropout [default: 0]
    #[arg(long, value_name = "N", help_heading = "Learning")]
    seed: Option<u32>,

    /// The column or key that holds the inputs
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    column: Option<String>,
    /// Build each input from columns, as in "Classify: {Message}"
    #[arg(long, value_name = "TEXT", conflicts_with = "column", allow_hyphen_values = true, help_heading = "Data")]
    template: Option<String>,
    /// The column or key that holds the targets
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    target_column: Option<String>,
    /// Put each input and its target into the model's chat template, for use with `run --chat`
    #[arg(long, conflicts_with = "span_corruption", help_heading = "Data")]
    chat: bool,
    /// Pre-train a T5 on the inputs' text, as is done with a .txt file
    #[arg(long, conflicts_with = "target_column", help_heading = "Data")]
    span_corruption: bool,
    /// The rows of a batch [default: 8; 16 for T5; 32 for a policy]
    #[arg(long, value_name = "B", help_heading = "Data")]
    batch: Option<usize>,
    /// The most tokens in a row's input, or in a piece of running text [default: 512]
    #[arg(long, value_name = "N", help_heading = "Data")]
    input_length: Option<usize>,
    /// The most tokens in a row's target [default: 512]
    #[arg(long, value_name = "N", help_heading = "Data")]
    target_length: Option<usize>,
    /// Fill each row with as many examples as fit [default: false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", help_heading = "Data")]
    pack: Option<bool>,
    /// Give each pass over the data a new order [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", help_heading = "Data")]
    shuffle: Option<bool>,
    /// Accumulate a batch's gradient over parts of this many tokens; fewer take less memory [default: 2048]
    #[arg(long, value_name = "N", help_heading = "Data")]
    microbatch_tokens: Option<NonZeroUsize>,

    #[command(flatten)]
    policy: Policy,
}

impl Args {
    pub(super) fn options(&self) -> Result<TrainOptions> {
        if self.device != Device::Cpu {
            bail!("`relume train` does not run on {}: training needs the processor; leave out --device", self.device);
        }
        if self.eval_every.is_some() && self.eval.is_none() && !self.data.is_dir() {
            return Err(UsageError("--eval-every needs --eval, or a robot dataset".into()).into());
        }
        let mut options = TrainOptions::default();
        options.policy = self.policy.options()?;
        (options.steps, options.learning_rate, options.dropout) = (self.steps, self.learning_rate, self.dropout);
        (options.lora, options.quantize, options.exact) = (self.lora, self.quantize.map(Into::into), self.exact);
        (options.optimizer, options.weight_decay, options.clip_norm) =
            (self.optimizer, self.weight_decay, self.clip_norm);
        (options.warmup_steps, options.schedule, options.chat) = (self.warmup_steps, self.schedule, self.chat);
        (options.z_loss, options.label_smoothing) = (self.z_loss, self.label_smoothing);
        (options.reset_optimizer, options.seed) = (self.reset_optimizer, self.seed);
        (options.columns.prompt, options.columns.target) = (self.column.clone(), self.target_column.clone());
        options.columns.template.clone_from(&self.template);
        (options.span_corruption, options.pack, options.shuffle) = (self.span_corruption, self.pack, self.shuffle);
        (options.batch_size, options.microbatch_tokens) = (self.batch, self.microbatch_tokens);
        (options.input_length, options.target_length) = (self.input_length, self.target_length);
        (options.evaluation, options.evaluate_every) = (self.eval.clone(), self.eval_every);
        (options.save_every, options.keep) = (self.save_every, self.keep);
        options.threads = self.threads.and_then(|threads| NonZeroUsize::new(threads.into()));
        options.check().map_err(|error| UsageError(error.worded(&Flags)))?;
        Ok(options)
    }
}

#[derive(clap::Args)]
struct Policy {
    /// What learns: full, head or head-mlp [default: full]
    #[arg(long, value_name = "PART", value_parser = named::<TrainedPart>, help_heading = "Robot policies")]
    train: Option<TrainedPart>,
    /// Another action head: diffusion, l1, mse or discrete [default: the model's]
    #[arg(long, value_name = "KIND", value_parser = named::<HeadKind>, help_heading = "Robot policies")]
    head: Option<HeadKind>,
    /// The frames that it sees at once [default: the model's]
    #[arg(long, value_name = "N", help_heading = "Robot policies")]
    window: Option<usize>,
    /// The actions in a chunk [default: the model's]
    #[arg(long, value_name = "N", help_heading = "Robot policies")]
    horizon: Option<usize>,
    /// What a camera's pictures are resized to, as in wrist=128x128; a bare size is primary's [default: the model's]
    #[arg(long, value_name = "NAME=HxW", value_parser = image_size, help_heading = "Robot policies")]
    image_size: Vec<(String, [usize; 2])>,
    /// What tells the task: language, image or multimodal [default: all that the model takes and the data has]
    #[arg(long, value_name = "NAME", value_parser = named::<Modality>, help_heading = "Robot policies")]
    modality: Option<Modality>,
    /// Of actions and proprioception: normal or bounds [default: the model's]
    #[arg(long, value_name = "NAME", value_parser = named::<Normalization>, help_heading = "Robot policies")]
    normalization: Option<Normalization>,
    /// Crop pictures and change their colours at random [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", help_heading = "Robot policies")]
    augment: Option<bool>,
    #[command(flatten)]
    keys: DatasetKeys,
}

impl Policy {
    fn options(&self) -> Result<PolicyOptions> {
        let mut options = PolicyOptions::default();
        (options.train, options.head, options.window, options.horizon) =
            (self.train, self.head, self.window, self.horizon);
        (options.modality, options.normalization, options.augment) = (self.modality, self.normalization, self.augment);
        (options.image_sizes, options.keys) = (self.image_size.iter().cloned().collect(), self.keys.keys()?);
        Ok(options)
    }
}

fn image_size(text: &str) -> Result<(String, [usize; 2]), &'static str> {
    let (name, size) = text.split_once('=').unwrap_or(("primary", text));
    let (height, width) = size.split_once('x').unwrap_or((size, size));
    let sides = height.parse().ok().zip(width.parse().ok()).ok_or("it must be like 256x256 or wrist=128x128")?;
    Ok((name.into(), sides.into()))
}

fn named<T: FromStr<Err = relume::Error>>(name: &str) -> Result<T, String> {
    name.parse().map_err(|error: relume::Error| error.worded(&Flags))
}
