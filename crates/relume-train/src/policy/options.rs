//! What a user may ask of a policy's run, and its recipe.

use std::collections::BTreeMap;

use relume_data::{Keys, Normalization};
use relume_diagnostic::{Diagnostic, Result, message, setting};
use relume_models::fine_tune::{HeadKind, TrainedPart};
use serde::{Deserialize, Serialize};

use crate::demonstrations::Modality;
use crate::job::Job;
use crate::optimizer::OptimizerSettings;
use crate::options::{Decay, TrainOptions};
use crate::recipe::{MOST_STEPS, Recipe, usual_steps};
use crate::schedule::{Curve, Schedule};

/// These are Octo's, but for its batch of 256, which is for accelerators.
const USUAL_RATE: f64 = 3e-4;
const USUAL_WEIGHT_DECAY: f64 = 0.01;
const USUAL_BATCH: usize = 32;
/// Octo warms up over 2,000 of its 50,000 steps.
const USUAL_WARMUP: [u64; 2] = [2000, 50_000];
/// The fields of a config that follow from the data, and that a run therefore records anew.
const OF_THE_DATA: [&str; 6] = ["normalization", "percentile_bounds", "unnormalized", "pads_proprio", "crop", "crops"];

/// How to train a robot policy. What is left empty comes from the run that is resumed, or else from the model and the data.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PolicyOptions {
    /// What learns. By default all but the language encoder.
    pub train: Option<TrainedPart>,
    /// Replaces the action head with one of this kind.
    pub head: Option<HeadKind>,
    /// The frames that it sees at once.
    pub window: Option<usize>,
    /// The actions in a chunk.
    pub horizon: Option<usize>,
    /// The height and the width that a camera's pictures are resized to, by the camera's name.
    pub image_sizes: BTreeMap<String, [usize; 2]>,
    /// What tells it the task. By default, whatever the model takes and the data has.
    pub modality: Option<Modality>,
    /// Of actions and proprioception.
    pub normalization: Option<Normalization>,
    /// Whether pictures get a random crop and change of colours. By default they do.
    pub augment: Option<bool>,
    /// Which keys of the dataset play which part. A camera or proprioception that is named is added to the model.
    pub keys: Keys,
}

/// A policy's part of a [`Recipe`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PolicyRecipe {
    /// With their defaults filled in.
    pub options: PolicyOptions,
    /// As it was asked for. Without it, the model's config has the rates.
    pub dropout: Option<f64>,
}

impl PolicyOptions {
    /// The settings in which they differ.
    pub(crate) fn differences(&self, other: &Self) -> impl Iterator<Item = &'static str> + use<> {
        let (keys, others) = (&self.keys, &other.keys);
        let all = [
            (self.train != other.train, "train"),
            (self.head != other.head, "head"),
            (self.window != other.window, "window"),
            (self.horizon != other.horizon, "horizon"),
            (self.image_sizes != other.image_sizes, "image_sizes"),
            (self.modality != other.modality, "modality"),
            (self.normalization != other.normalization, "normalization"),
            (self.augment != other.augment, "augment"),
            (keys.cameras != others.cameras, "cameras"),
            (keys.action_key != others.action_key, "action_key"),
            (keys.proprio_key != others.proprio_key, "proprio_key"),
            (keys.instruction != others.instruction, "instruction"),
            (keys.instruction_key != others.instruction_key, "instruction_key"),
            (keys.standardize != others.standardize, "standardize"),
            (keys.action_mask != others.action_mask, "action_mask"),
            (keys.held_out != others.held_out, "held_out"),
        ];
        all.into_iter().filter(|(differs, _)| *differs).map(|(_, name)| name)
    }

    /// These, with what they leave open taken from a run's.
    fn or(self, saved: Self) -> Self {
        Self {
            train: self.train.or(saved.train),
            head: self.head.or(saved.head),
            window: self.window.or(saved.window),
            horizon: self.horizon.or(saved.horizon),
            image_sizes: saved.image_sizes.into_iter().chain(self.image_sizes).collect(),
            modality: self.modality.or(saved.modality),
            normalization: self.normalization.or(saved.normalization),
            augment: self.augment.or(saved.augment),
            keys: self.keys.or(saved.keys),
        }
    }
}

/// The job's options over those of the run that is resumed. Refuses what a policy's run would have to ignore.
pub fn asked(job: &Job<'_>, saved: Option<&Recipe>, is_ready: bool) -> Result<PolicyRecipe> {
    let (options, own) = (job.options, &job.options.policy);
    let for_text = [
        (options.lora.is_some(), "lora"),
        (options.quantize.is_some(), "quantize"),
        (options.z_loss.is_some(), "z_loss"),
        (options.label_smoothing.is_some(), "label_smoothing"),
        (options.columns.prompt.is_some(), "column"),
        (options.columns.template.is_some(), "template"),
        (options.columns.target.is_some(), "target_column"),
        (options.span_corruption, "span_corruption"),
        (options.chat, "chat"),
        (options.input_length.is_some(), "input_length"),
        (options.target_length.is_some(), "target_length"),
        (options.pack == Some(true), "pack"),
        (options.shuffle == Some(false), "shuffle"),
    ];
    let for_datasets = own.differences(&PolicyOptions { train: own.train, ..Default::default() }).next();
    let unrecorded = job.overrides.iter().find(|(field, _)| is_ready || !OF_THE_DATA.contains(&&**field));
    if let Some((_, name)) = for_text.into_iter().find(|(is_given, _)| *is_given) {
        return Err(Diagnostic::of_setting(setting(name), "is for language models, and this is a robot policy"));
    } else if let Some(name) = for_datasets.filter(|_| is_ready) {
        return Err(Diagnostic::of_setting(setting(name), "is for datasets, and a ready batch is taken as it is"));
    } else if let Some((field, _)) = unrecorded {
        let remedy = message!("change config.json, or use {} and {}", setting("window"), setting("horizon"));
        return Err(Diagnostic::input(format!("Octo's files could not record the override of {field}")).remedy(remedy));
    }

    let Some(saved) = saved else { return Ok(PolicyRecipe { options: own.clone(), dropout: options.dropout }) };
    let Some(before) = &saved.policy else { return Err(job.not_the_same("another model".into())) };
    let merged = own.clone().or(before.options.clone());
    let optimizer = options.optimizer.filter(|&kind| kind != saved.optimizer.kind()).map(|_| "optimizer");
    match merged.differences(&before.options).next().or(optimizer) {
        Some(name) => Err(job.not_the_same(message!("another {}", setting(name)))),
        None => Ok(PolicyRecipe { options: merged, dropout: options.dropout.or(before.dropout) }),
    }
}

/// The `saved` one, or else Octo's, with what the options say. An epoch has so many `examples`.
pub fn recipe(options: &TrainOptions, saved: Option<&Recipe>, examples: usize) -> Result<Recipe> {
    let mut recipe = saved.cloned().unwrap_or_else(|| usual(options, examples));
    recipe.overrule(options, true)?;
    recipe.end_after(options.steps).map(|()| recipe)
}

fn usual(options: &TrainOptions, examples: usize) -> Recipe {
    let mut recipe = Recipe { weight_decay: USUAL_WEIGHT_DECAY, ..Recipe::usual(options, false, false) };
    recipe.batch_size = options.batch_size.unwrap_or(USUAL_BATCH);
    recipe.last_step = usual_steps(examples, recipe.batch_size);
    let mut curve = Curve { counts_from_zero: true, ..recipe.schedule.curve().expect("a usual schedule is a curve") };
    if let OptimizerSettings::AdamW(adamw) = &mut recipe.optimizer {
        (adamw.bf16_momentum, curve.peak) = (true, USUAL_RATE);
    }
    if options.learning_rate.is_none() {
        let ([warmup, of], steps) = (USUAL_WARMUP, options.steps.map_or(recipe.last_step, u64::from));
        (curve.warmup_steps, curve.decay) = ((steps.min(MOST_STEPS as u64) * warmup / of).min(warmup), Decay::Cosine);
    }
    Recipe { schedule: Schedule::Curve(curve), ..recipe }
}
