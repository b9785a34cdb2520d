//! What `config.json` says of training alone.

use std::str::FromStr;

use regex_lite::Regex;
use relume_diagnostic::{Diagnostic, Result, message, setting};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::contract::{Fields, check};
use crate::families::octo::naming::{HEAD, ROOT};
use crate::families::octo::spec::Spec;

/// Octo's attention pooling has this rate whatever its config says.
const POOLING_DROPOUT: f32 = 0.1;

/// The part of a policy that learns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum TrainedPart {
    /// All but the language encoder.
    #[default]
    #[serde(rename = "full")]
    Full,
    /// The action head.
    #[serde(rename = "head_only")]
    Head,
    /// The action head without the attention of its pooling.
    #[serde(rename = "head_mlp_only")]
    HeadMlp,
}

impl FromStr for TrainedPart {
    type Err = Diagnostic;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "full" => Ok(Self::Full),
            "head" | "head_only" => Ok(Self::Head),
            "head-mlp" | "head_mlp_only" => Ok(Self::HeadMlp),
            _ => Err(Diagnostic::input(format!("the parts to train are full, head and head-mlp, and not {name:?}"))),
        }
    }
}

/// The loss, the dropout and the frozen weights of a config.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The rate in the transformer.
    pub dropout: f32,
    pub(super) pooling_dropout: f32,
    pub(super) diffusion_dropout: f32,
    /// Whether errors are squared, and not taken by their size.
    pub(super) squares: bool,
    /// The draws of a time and a noise for each frame.
    pub(super) samples: usize,
    pub(super) trains_encoder: bool,
    frozen_keys: Vec<Regex>,
}

impl Settings {
    pub(super) fn read(file: &Fields, dropout: Option<f32>) -> Result<Self> {
        let [model, optimizer] = ["model", "optimizer"].map(|key| file.get(key).unwrap_or(&Value::Null));
        let transformer = Spec::bare("model.transformer_kwargs", &model["transformer_kwargs"]);
        let head = Spec::new("model.heads.action".into(), &model["heads"]["action"])?;
        let loss_type = head.or("loss_type", String::from(if head.class == "L1ActionHead" { "l1" } else { "mse" }))?;
        check(
            ["l1", "mse"].contains(&&*loss_type),
            format!("config.json: the loss_type {loss_type:?} is not implemented"),
        )?;
        let mut tasks = Spec::bare("model", model).entries("task_tokenizers");
        let frozen_keys: Vec<String> = Spec::bare("optimizer", optimizer).or("frozen_keys", Vec::new())?;
        let own = Self {
            dropout: dropout.map_or_else(|| transformer.or("dropout_rate", 0.0), Ok)?,
            pooling_dropout: POOLING_DROPOUT,
            diffusion_dropout: head.or("dropout_rate", 0.0)?,
            squares: loss_type == "mse",
            samples: head.or("n_diffusion_samples", 1)?,
            trains_encoder: tasks.any(|(_, spec)| spec["kwargs"]["finetune_encoder"] == true),
            frozen_keys: frozen_keys.iter().map(|pattern| shell_pattern(pattern)).collect::<Result<_>>()?,
        };
        check((1..=1024).contains(&own.samples), "config.json: n_diffusion_samples must be from 1 to 1024")?;
        if dropout == Some(0.0) {
            return Ok(own.without_dropout());
        } else if transformer.or("attention_dropout_rate", 0.0)? != 0.0 {
            let remedy = message!("set it to 0, or train without any, with {}", setting("dropout").to(0));
            return Err(Diagnostic::file("config.json: an attention_dropout_rate is not implemented").remedy(remedy));
        }
        let are_fractions = [own.dropout, own.diffusion_dropout].iter().all(|rate| (0.0..1.0).contains(rate));
        check(are_fractions, "config.json: a dropout_rate must be from 0 to below 1").map(|()| own)
    }

    /// As they are for an evaluation.
    pub fn without_dropout(&self) -> Self {
        Self { dropout: 0.0, pooling_dropout: 0.0, diffusion_dropout: 0.0, ..self.clone() }
    }

    pub(super) fn freezes(&self, part: TrainedPart, tensor: &str) -> bool {
        let of_pooling = tensor.strip_prefix(HEAD).and_then(|rest| rest.strip_prefix("/map_head/"));
        let attends =
            of_pooling.is_some_and(|rest| rest == "probe" || rest.starts_with("MultiHeadDotProductAttention"));
        match part {
            TrainedPart::Full => self.frozen_keys.iter().any(|key| key.is_match(&tensor.replace('/', "."))),
            TrainedPart::Head => tensor.starts_with(ROOT),
            TrainedPart::HeadMlp => tensor.starts_with(ROOT) || attends,
        }
    }
}

/// As Python's `fnmatch` takes it.
fn shell_pattern(pattern: &str) -> Result<Regex> {
    let translated = pattern.replace("[!", "[^").replace('.', r"\.").replace('?', ".").replace('*', ".*");
    Regex::new(&format!("^(?:{translated})$"))
        .map_err(|error| format!("config.json: optimizer.frozen_keys: {pattern:?}: {error}").into())
}
