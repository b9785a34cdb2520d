//! Octo's config, and what follows from it.

use std::collections::BTreeMap;

use relume_diagnostic::Result;
use serde::{Deserialize, Serialize};

use super::tokenizer::Tokenizer;
use crate::contract::policy::{self, Crop, Facts, Input, Normalization};
use crate::contract::{MOST_LAYERS, check, check_sizes};
use crate::families::t5;

pub const POOLING_HEADS: usize = 8;
/// The readout that `forward` reports.
pub const REPORTED_READOUT: &str = "action";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    pub width: usize,
    pub layers: usize,
    pub heads: usize,
    /// The width of the MLP.
    pub hidden: usize,
    /// The frames that it was trained to see at once, and the most that it has positions for.
    pub window: usize,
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
    /// Without it, the head regresses the actions.
    pub diffusion: Option<Diffusion>,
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

/// A group of the tokens that each frame has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
        check(self.groups().any(|group| self.head_reads(group)), format!("the head reads {key}, which no tokens are"))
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

    pub fn facts(&self) -> Facts {
        let distinct = |of: fn(&Tokenizer) -> &Vec<Input>| {
            let all: Vec<_> = self.observations.iter().flat_map(of).collect();
            (0..all.len()).filter(|&i| !all[..i].contains(&all[i])).map(|i| all[i].clone()).collect()
        };
        let language = |own: &Language| policy::Language { tokens: own.tokens, tokenizer: own.tokenizer.clone() };
        let readout = self.readouts.iter().find(|readout| readout.name == REPORTED_READOUT);
        Facts {
            observations: distinct(|tokenizer| &tokenizer.inputs),
            goals: distinct(|tokenizer| &tokenizer.goals),
            language: self.language.as_ref().map(language),
            window: self.window,
            horizon: self.horizon,
            action_dim: self.action_dim,
            readout: readout.map(|readout| [readout.tokens, self.width]),
            normalization: self.normalization,
            percentile_bounds: self.percentile_bounds,
            unnormalized: self.unnormalized.clone(),
            pads_proprio: self.pads_proprio,
            crops: if self.crop { self.crops.clone() } else { BTreeMap::new() },
            partitionable: self.threefry_partitionable,
        }
    }
}
