//! How the trainer RWKV-LM starts the parameters that every version has.

use relume_diagnostic::Result;

use super::stack::{CONTEXT, HEAD_EPSILON, Stack};
use crate::contract::Initialiser::{self, Constant, Orthogonal, Uniform, Values};
use crate::contract::SettingsFile;

/// From a config with transformers' keys. `hidden` is what the version makes of a width, unless the config says.
pub fn stack(json: SettingsFile<'_>, hidden: impl Fn(usize) -> usize) -> Result<Stack> {
    let width = json.need("hidden_size")?;
    Ok(Stack {
        vocabulary: json.need("vocab_size")?,
        width,
        layers: json.need("num_hidden_layers")?,
        head_size: json.get("head_size")?.unwrap_or(64),
        hidden: json.get("intermediate_size")?.unwrap_or(hidden(width)),
        embedding_norm: true,
        head_epsilon: json
            .get::<f64>("head_size_divisor")?
            .map_or(HEAD_EPSILON, |divisor| (1e-5 * divisor * divisor) as f32),
        context: CONTEXT,
        time_state: false,
    })
}

/// Where a parameter is. Lerps and decays start by formulas over depth and channel.
pub struct Place<'a> {
    stack: Stack,
    layer: f32,
    /// Its name within its layer.
    pub name: &'a str,
}

impl<'a> Place<'a> {
    pub fn of(stack: Stack, name: &'a str) -> Self {
        let numbered = name.split_once('.').and_then(|(layer, rest)| Some((layer.parse().ok()?, rest)));
        let (layer, name) = numbered.unwrap_or((0.0, name));
        Self { stack, layer, name }
    }

    /// From 0 in the first layer to 1 in the last.
    pub fn depth(&self) -> f32 {
        self.layer / (self.stack.layers as f32 - 1.0).max(1.0)
    }

    /// From 1 in the first layer to nearly 0 in the last.
    pub fn remaining(&self) -> f32 {
        1.0 - self.layer / self.stack.layers as f32
    }

    /// `formula` takes a channel's number, and its place from 0 to 1.
    pub fn per_channel(&self, formula: impl Fn(f32, f32) -> f32) -> Initialiser {
        let last = (self.stack.width as f32 - 1.0).max(1.0);
        Values((0..self.stack.width).map(|n| formula(n as f32, n as f32 / last)).collect())
    }

    /// The weights of a lerp, which fall along the channels: `1 - (n / width)^power - less`.
    pub fn lerp(&self, power: f32, less: f32) -> Initialiser {
        self.per_channel(|n, _| 1.0 - (n / self.stack.width as f32).powf(power) - less)
    }

    pub fn in_any_version(&self) -> Initialiser {
        let Stack { vocabulary, width, layers, .. } = self.stack;
        match self.name {
            "embedding" => Uniform(1e-4),
            "head" => Orthogonal(0.5 * (vocabulary as f32 / width as f32).max(1.0).sqrt()),
            "time.receptance" | "time.value" | "channel.key" => Orthogonal(1.0),
            "time.key" | "time.gate" => Orthogonal(0.1),
            "time.head_norm" => Constant(((1.0 + self.layer) / layers as f32).powf(0.7)),
            name if name.ends_with("norm") => Constant(1.0),
            // The norms' biases, and every way back into the stream or into a low rank.
            _ => Constant(0.0),
        }
    }
}
