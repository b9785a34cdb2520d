//! Octo's config, and what follows from it.

use std::collections::BTreeMap;

use relume_diagnostic::Result;
use serde::{Deserialize, Serialize};

use super::bins::Bins;
use super::resize::Crop;
use super::statistics::{Scale, Scheme, Statistics};
use super::tokenizer::{Input, Tokenizer};
use crate::contract::MOST_LAYERS;
use crate::contract::policy::{Camera, Facts, PolicyInterface, ProprioPart};
use crate::contract::{Fields, check, check_sizes};
use crate::families::t5;

pub const POOLING_HEADS: usize = 8;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    pub width: usize,
    pub layers: usize,
    pub heads: usize,
    /// The width of the MLP.
    pub hidden: usize,
    /// The frames that it was trained to see at once.
    pub window: usize,
    /// The most frames that it has positions for.
    pub max_window: usize,
    pub repeat_task_tokens: bool,
    /// False in Octo 1.0, where a group's first token attends and is attended to as one of the group before.
    pub correct_attention: bool,
    pub observations: Vec<Tokenizer>,
    pub language: Option<Language>,
    pub readouts: Vec<Readout>,
    /// The group of tokens that the head reads, or `obs` for all that are observed.
    pub readout_key: String,
    pub attention_pooling: bool,
    /// Without this or `discrete`, the head regresses the actions.
    pub diffusion: Option<Diffusion>,
    pub discrete: Option<Discrete>,
    /// Divides a discrete head's logits. At 0, the likeliest bin is taken.
    pub temperature: f32,
    pub horizon: usize,
    pub action_dim: usize,
    pub max_action: f32,
    pub normalization: Normalization,
    /// Whether `bounds` are the 1st and 99th percentiles, or else the extremes as in Octo 1.0.
    pub percentile_bounds: bool,
    /// Those of `action` and `proprio` that training left in the robot's units.
    pub unnormalized: Vec<String>,
    /// Whether training padded proprioception beyond a dataset's own numbers.
    pub pads_proprio: bool,
    /// Whether `crops` apply.
    pub crop: bool,
    /// By camera.
    pub crops: BTreeMap<String, Crop>,
    pub threefry_partitionable: bool,
    #[serde(skip)]
    pub statistics: Statistics,
}

/// Octo's `action_proprio_normalization_type`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Normalization {
    Normal,
    Bounds,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Language {
    pub name: String,
    pub tokens: usize,
    pub tokenizer: Option<String>,
    pub encoder: t5::EncoderSizes,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Readout {
    pub name: String,
    pub tokens: usize,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Diffusion {
    pub steps: usize,
    pub time_dim: usize,
    pub hidden: usize,
    pub blocks: usize,
    pub layer_norm: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Discrete {
    /// The tokens that it reads. Each gives the logits of an equal part of a chunk.
    pub tokens: usize,
    pub bins: Bins,
}

/// A group of the tokens that each frame has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Group {
    Observed(usize),
    TaskCopy,
    Readout(usize),
}

impl Config {
    pub(super) fn check(&self) -> Result<()> {
        let Self { width, layers, heads, hidden, window, max_window, horizon, action_dim, .. } = *self;
        check_sizes(&[("width", width), ("heads", heads), ("hidden", hidden), ("max_window", max_window)])?;
        check_sizes(&[("horizon", horizon), ("action_dim", action_dim)])?;
        check((1..=MOST_LAYERS).contains(&layers), format!("there must be 1 to {MOST_LAYERS} layers"))?;
        check((1..=max_window).contains(&window), format!("the window must be from 1 to {max_window}"))?;
        check(width.is_multiple_of(heads), "the heads do not divide the width")?;
        check(!self.attention_pooling || width.is_multiple_of(POOLING_HEADS), "8 heads do not divide the width")?;
        check(self.max_action > 0.0 && self.max_action.is_finite(), "max_action must be positive")?;
        let is_sound = |crop: &Crop| (0.01..=100.0).contains(&crop.scale) && (0.01..=100.0).contains(&crop.ratio);
        check(self.crops.values().all(is_sound), "a crop's scale and ratio must be from 0.01 to 100")?;
        check(!self.observations.is_empty(), "it observes nothing")?;
        self.observations.iter().try_for_each(Tokenizer::check)?;
        self.readouts.iter().try_for_each(|readout| check_sizes(&[("readouts", readout.tokens)]))?;
        if let Some(language) = &self.language {
            check((1..=4096).contains(&language.tokens), "an instruction must have 1 to 4096 tokens")?;
            language.encoder.config().check()?;
        }
        if let Some(Diffusion { steps, time_dim, hidden, blocks, .. }) = self.diffusion {
            check_sizes(&[("time_dim", time_dim / 2), ("hidden_dim", hidden)])?;
            check(time_dim.is_multiple_of(2), "time_dim must be even")?;
            check(
                (1..=10_000).contains(&steps) && blocks <= MOST_LAYERS,
                "the diffusion head is too deep, or has no steps",
            )?;
        }
        let mut names: Vec<_> = self.groups().map(|group| self.name(group)).collect();
        names.sort();
        check(names.is_sorted_by(|a, b| a < b), "two groups of tokens have one name")?;
        let key = &self.readout_key;
        check(self.groups().any(|group| self.head_reads(group)), format!("the head reads {key}, which no tokens are"))?;
        match self.discrete {
            Some(discrete) => self.check_discrete(discrete),
            None => check(self.temperature == 1.0, "temperature is for a discrete head, and this is none"),
        }
    }

    fn check_discrete(&self, Discrete { tokens, bins }: Discrete) -> Result<()> {
        let (numbers, key) = (self.horizon * self.action_dim, &self.readout_key);
        check(self.diffusion.is_none(), "the head cannot be both discrete and a diffusion")?;
        check_sizes(&[("vocab_size", bins.count), ("the head's tokens", tokens)])?;
        check_sizes(&[("the head's logits", numbers.saturating_mul(bins.count))])?;
        check(numbers.is_multiple_of(tokens), "the head's tokens do not divide the numbers of a chunk")?;
        check(self.temperature >= 0.0 && self.temperature.is_finite(), "temperature must be 0 or more")?;
        let has_tokens = self.groups().any(|group| self.name(group) == *key && self.tokens(group) == tokens);
        check(
            self.attention_pooling || has_tokens,
            format!("without use_map, the discrete head needs {key} to be one group of {tokens} tokens"),
        )
    }

    /// The vectors that the head is given for a frame.
    pub fn head_tokens(&self) -> usize {
        self.discrete.map_or(1, |discrete| discrete.tokens)
    }

    /// In their order within a frame.
    pub fn groups(&self) -> impl Iterator<Item = Group> {
        let copy = (self.repeat_task_tokens && self.language.is_some()).then_some(Group::TaskCopy);
        (0..self.observations.len())
            .map(Group::Observed)
            .chain(copy)
            .chain((0..self.readouts.len()).map(Group::Readout))
    }

    pub fn name(&self, group: Group) -> String {
        match group {
            Group::Observed(index) => format!("obs_{}", self.observations[index].name),
            Group::TaskCopy => format!("obs_task_{}", self.language.as_ref().map_or("", |language| &language.name)),
            Group::Readout(index) => format!("readout_{}", self.readouts[index].name),
        }
    }

    pub fn tokens(&self, group: Group) -> usize {
        match group {
            Group::Observed(index) => self.observations[index].output()[0],
            Group::TaskCopy => self.language.as_ref().map_or(0, |language| language.tokens),
            Group::Readout(index) => self.readouts[index].tokens,
        }
    }

    pub fn head_reads(&self, group: Group) -> bool {
        self.readout_key == self.name(group) || (self.readout_key == "obs" && !matches!(group, Group::Readout(_)))
    }

    /// Whether an instruction's tokens have an effect. A masked one has, if the head averages over its copy.
    pub fn reads_instruction(&self, is_real: bool) -> bool {
        is_real || (self.repeat_task_tokens && self.head_reads(Group::TaskCopy) && !self.attention_pooling)
    }

    /// What it observes. Any may be left out, unless it is stacked with one that is given.
    pub fn inputs(&self) -> Vec<&Input> {
        distinct(self.observations.iter().flat_map(|tokenizer| &tokenizer.inputs))
    }

    pub fn goals(&self) -> Vec<&Input> {
        distinct(self.observations.iter().flat_map(|tokenizer| &tokenizer.goals))
    }

    pub fn input_names(&self) -> String {
        Vec::from_iter(self.inputs().iter().map(|input| &*input.name)).join(", ")
    }

    /// Each camera's array, name, and height and width. Those in colour come before those of depth.
    pub fn cameras(&self) -> impl Iterator<Item = (&Input, &str, [usize; 2])> {
        let mut inputs = self.inputs();
        inputs.sort_by_key(|input| !input.is_colour());
        inputs.into_iter().filter_map(|input| input.camera().map(|(name, size)| (input, name, size)))
    }

    pub fn crop_of(&self, camera: &str) -> Option<Crop> {
        self.crops.get(camera).copied().filter(|_| self.crop)
    }

    /// The inputs that make up the proprioception, in its order, and their lengths.
    pub fn proprio_inputs(&self) -> impl Iterator<Item = (&str, usize)> {
        self.inputs().into_iter().filter(|input| input.shape.len() == 1).map(|input| (&*input.name, input.shape[0]))
    }

    pub fn action_scale(&self, dataset: Option<&str>) -> Result<Scale> {
        self.scale(dataset, "action", self.action_dim)
    }

    /// The scale of an array for which the model has room for `length` numbers.
    pub fn scale(&self, dataset: Option<&str>, array: &str, length: usize) -> Result<Scale> {
        let entry = self.statistics.entry(dataset, array)?;
        // Octo's loader scales these two alone, and keeps no statistics of other keys.
        if !["action", "proprio"].contains(&array) && entry.is_absent() {
            return Ok(Scale::identity(length));
        }
        let scheme = match self.normalization {
            _ if self.unnormalized.iter().any(|name| name == array) => Scheme::None,
            Normalization::Normal => Scheme::Normal,
            Normalization::Bounds if self.percentile_bounds => Scheme::Bounds(["p01", "p99"]),
            Normalization::Bounds => Scheme::Bounds(["min", "max"]),
        };
        entry.scale(scheme, length, array == "action" || self.pads_proprio)
    }

    pub fn facts(&self) -> Facts {
        let camera = |(input, name, [height, width]): (&Input, &str, [usize; 2])| Camera {
            name: name.into(),
            width,
            height,
            is_depth: !input.is_colour(),
            takes_goal: self.goals().contains(&input),
            crop: self.crop_of(name).map(|crop| crop.scale.min(1.0)),
            key: None,
            is_required: false,
        };
        let interface = PolicyInterface {
            cameras: self.cameras().map(camera).collect(),
            proprio: self.proprio_inputs().map(|(_, length)| length).sum(),
            proprio_parts: self
                .proprio_inputs()
                .map(|(name, length)| ProprioPart { name: name.into(), length })
                .collect(),
            instruction_tokens: self.language.as_ref().map(|language| language.tokens),
            window: self.window,
            horizon: self.horizon,
            action_dim: self.action_dim,
            datasets: self.statistics.datasets().into_iter().map(String::from).collect(),
            ignored_keys: Vec::new(),
        };
        let statistics = self.statistics.0.clone().and_then(|(_, all)| {
            // Of several datasets, only the one that is chosen need be sound.
            if interface.datasets.len() <= 1 {
                self.action_scale(None)?;
            }
            Ok(Fields::from_iter([("dataset_statistics".into(), all.into())]))
        });
        let tokenizer = self.language.as_ref().and_then(|language| language.tokenizer.clone());
        let vocabulary = self.language.as_ref().map(|language| language.encoder.vocabulary);
        Facts {
            interface,
            tokenizer,
            vocabulary,
            partitionable: self.threefry_partitionable,
            statistics,
            readiness: Ok(()),
        }
    }
}

fn distinct<'a>(inputs: impl Iterator<Item = &'a Input>) -> Vec<&'a Input> {
    let all: Vec<_> = inputs.collect();
    (0..all.len()).filter(|&i| !all[..i].contains(&all[i])).map(|i| all[i]).collect()
}
