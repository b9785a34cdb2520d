//! The sizes, which a checkpoint's shapes give, and the settings, which nothing records.

use relume_compute::Activation;
use relume_diagnostic::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::robot::{CAMERAS, Robot};
use super::statistics::{Normalization, Statistics, Units};
use crate::contract::policy::{Camera, Facts, PolicyInterface, ProprioPart};
use crate::contract::{Fields, MOST_LAYERS, check, check_sizes, fields_of};
use crate::layers::causal;

/// Of every norm.
pub const EPSILON: f32 = 1e-6;
/// pi0.5 keeps its norms' values for each step.
const MOST_STEPS: usize = 256;
const MOST_TOKENS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Version {
    #[serde(rename = "pi0")]
    Pi0,
    /// It has no state token, and its expert learns the time through adaptive norms.
    #[serde(rename = "pi0.5")]
    Pi05,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pi0 {
    pub version: Version,
    /// The side of a picture, in pixels.
    pub image_size: usize,
    pub patch_size: usize,
    pub vision_width: usize,
    pub vision_layers: usize,
    pub vision_heads: usize,
    pub vision_hidden: usize,
    pub vocabulary: usize,
    /// Of the backbone.
    pub width: usize,
    pub hidden: usize,
    pub expert_width: usize,
    pub expert_hidden: usize,
    /// Of each Gemma, as the heads are.
    pub layers: usize,
    pub heads: usize,
    pub key_value_heads: usize,
    pub head_size: usize,
    /// The numbers of a state and of an action, padding included.
    pub action_dim: usize,
    pub lora_rank: Option<usize>,
    pub expert_lora_rank: Option<usize>,

    /// By default, the rank.
    pub lora_alpha: Option<f32>,
    pub expert_lora_alpha: Option<f32>,
    /// The name of the openpi config that gave the settings below.
    pub preset: Option<String>,
    pub horizon: usize,
    /// Of the sampler.
    pub steps: usize,
    pub prompt_tokens: usize,
    /// Whether the state is written into the prompt.
    pub discrete_state: bool,
    pub normalization: Normalization,
    /// The name of a known robot, or another's description.
    pub robot: Option<Value>,
    pub delta_actions: Option<bool>,
    /// Whose statistics are used, where a checkpoint has several.
    pub asset_id: Option<String>,

    /// The settings that a user or a file has given.
    #[serde(skip)]
    pub stated: Vec<&'static str>,
    #[serde(skip)]
    pub statistics: Statistics,
}

impl Pi0 {
    /// With the sizes of the released models, and openpi's defaults.
    pub fn released(version: Version) -> Self {
        let is_pi05 = version == Version::Pi05;
        Self {
            version,
            image_size: 224,
            patch_size: 14,
            vision_width: 1152,
            vision_layers: 27,
            vision_heads: 16,
            vision_hidden: 4304,
            vocabulary: 257_152,
            width: 2048,
            hidden: 16384,
            expert_width: 1024,
            expert_hidden: 4096,
            layers: 18,
            heads: 8,
            key_value_heads: 1,
            head_size: 256,
            action_dim: 32,
            lora_rank: None,
            expert_lora_rank: None,
            lora_alpha: None,
            expert_lora_alpha: None,
            preset: None,
            horizon: 50,
            steps: 10,
            prompt_tokens: if is_pi05 { 200 } else { 48 },
            discrete_state: is_pi05,
            normalization: if is_pi05 { Normalization::Quantile } else { Normalization::Normal },
            robot: None,
            delta_actions: None,
            asset_id: None,
            stated: Vec::new(),
            statistics: Statistics::default(),
        }
    }

    pub fn is_pi05(&self) -> bool {
        self.version == Version::Pi05
    }

    pub fn title(&self) -> String {
        let lora = if self.lora_rank.or(self.expert_lora_rank).is_some() { ", with LoRA" } else { "" };
        format!("{}{lora}", if self.is_pi05() { "pi0.5" } else { "pi0" })
    }

    /// The patches of one picture.
    pub fn image_tokens(&self) -> usize {
        (self.image_size / self.patch_size).pow(2)
    }

    /// The layers of one of the two Gemmas.
    pub fn gemma(&self, width: usize, hidden: usize) -> causal::Config {
        let heads = [self.heads, self.key_value_heads, self.head_size];
        causal::Config::of_layers(self.layers, [width, hidden], heads, Activation::GeluTanh, EPSILON)
    }

    /// For a model whose factors are merged, or were never there.
    pub fn drop_lora(&mut self) {
        (self.lora_rank, self.expert_lora_rank, self.lora_alpha, self.expert_lora_alpha) = Default::default();
    }

    /// Without the fields that only say where other fields, or the parameters, came from.
    pub fn without_origins(&self) -> Fields {
        let mut fields = fields_of(self);
        fields.retain(|field, _| !field.contains("lora") && !["preset", "asset_id"].contains(&&**field));
        fields
    }

    pub fn check(&self) -> Result<()> {
        let fields = fields_of(self);
        let sizes = fields.iter().filter(|(field, _)| !field.ends_with("alpha"));
        check_sizes(&Vec::from_iter(sizes.filter_map(|(field, size)| Some((&**field, size.as_u64()? as usize)))))?;
        self.gemma(self.width, self.hidden).check()?;
        check(self.vision_layers <= MOST_LAYERS, format!("over {MOST_LAYERS} layers"))?;
        check(self.vision_width.is_multiple_of(self.vision_heads), "vision_width must be a multiple of vision_heads")?;
        check(self.image_size.is_multiple_of(self.patch_size), "image_size must be a multiple of patch_size")?;
        check(self.expert_width.is_multiple_of(2) && self.expert_width > 2, "expert_width must be even, and over 2")?;
        check(self.steps <= MOST_STEPS, format!("steps is {}, and the limit is {MOST_STEPS}", self.steps))?;
        let counts = [self.horizon, self.prompt_tokens, self.image_tokens(), self.action_dim];
        for (count, name) in counts.into_iter().zip(["horizon", "prompt_tokens", "a picture's patches", "action_dim"]) {
            check(count <= MOST_TOKENS, format!("{name}: {count} is over the limit of {MOST_TOKENS}"))?;
        }
        let alphas = [self.lora_alpha, self.expert_lora_alpha];
        check(alphas.iter().flatten().all(|alpha| alpha.is_finite()), "LoRA's alphas must be finite")?;
        self.robot.iter().try_for_each(|robot| Robot::parse(robot)?.check(self.action_dim))
    }

    /// The robot, or else one with every camera that gives and takes the model's own numbers.
    pub fn any_robot(&self) -> Robot {
        let stated = self.robot.as_ref().map(|robot| Robot::parse(robot).expect("the config was checked"));
        stated.unwrap_or_else(|| Robot::plain(self.action_dim))
    }

    /// The statistics of `dataset`, or else of the only or the preset's asset.
    pub fn units(&self, dataset: Option<&str>) -> Result<Units> {
        let (robot, id) = (self.any_robot(), self.statistics.choose(dataset, self.asset_id.as_deref())?);
        self.statistics.units(id, self.normalization, robot.state_length(), robot.actions)
    }

    pub fn facts(&self) -> Facts {
        let robot = self.any_robot();
        let camera = |name: &&str| {
            Some(Camera {
                name: (*name).into(),
                width: self.image_size,
                height: self.image_size,
                is_depth: false,
                takes_goal: false,
                crop: None,
                key: Some(robot.cameras.get(*name)?.clone()),
                is_required: !robot.optional_cameras.iter().any(|optional| optional == name),
            })
        };
        let parts = robot.state.iter().map(|(name, length)| ProprioPart { name: name.clone(), length: *length });
        let interface = PolicyInterface {
            cameras: CAMERAS.iter().filter_map(camera).collect(),
            proprio: robot.state_length(),
            proprio_parts: parts.collect(),
            instruction_tokens: Some(self.prompt_tokens),
            window: 1,
            horizon: self.horizon,
            action_dim: robot.actions,
            datasets: self.statistics.ids().map(String::from).collect(),
            ignored_keys: robot.ignored_keys,
        };
        // Of several assets, only the one that a request chooses need be sound.
        let readiness = if interface.datasets.len() > 1 { Ok(()) } else { self.units(None).map(drop) };
        let (vocabulary, statistics) = (Some(self.vocabulary), self.statistics.as_fields());
        Facts { interface, tokenizer: None, vocabulary, partitionable: true, statistics, readiness }
    }
}
