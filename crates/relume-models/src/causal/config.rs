//! The config of a causal transformer.

use relume_compute::Mask;
use serde::{Deserialize, Serialize};

use super::rotary::{Rotary, Scaling, narrowed};
use crate::activation::Named;
use crate::draft::{Result, check, check_sizes};
use crate::naming::MOST_LAYERS;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    pub vocabulary: usize,
    pub width: usize,
    pub layers: usize,
    pub heads: usize,
    /// By default, `heads`.
    key_value_heads: Option<usize>,
    /// By default, `width / heads`.
    head_size: Option<usize>,
    /// The width of the MLP.
    pub hidden: usize,
    pub activation: Named,
    pub epsilon: f32,
    /// How much of a head is turned: by default, all.
    rotary_size: Option<usize>,
    pub(super) rope_theta: f64,
    pub(super) rope_scaling: Option<Scaling>,
    /// How many positions a layer sees, from `window_from_layer` on.
    pub(super) window: Option<usize>,
    pub(super) window_from_layer: usize,
    pub qkv_bias: bool,
    pub out_bias: bool,
    pub mlp_bias: bool,
    pub head_bias: bool,
    /// Whether each head of the queries and keys is normalised.
    pub head_norms: bool,
    pub tied: bool,
    pub context: usize,
    pub end_tokens: Vec<u32>,
}

impl Config {
    pub fn key_value_heads(&self) -> usize {
        self.key_value_heads.unwrap_or(self.heads)
    }

    pub fn head_size(&self) -> usize {
        self.head_size.unwrap_or(self.width / self.heads.max(1))
    }

    pub fn rotary_size(&self) -> usize {
        self.rotary_size.unwrap_or(self.head_size())
    }

    /// The same maths, spelled as every container can spell it.
    pub fn canonical(&self) -> Self {
        let window = self.window.filter(|_| self.window_from_layer < self.layers);
        Self {
            key_value_heads: Some(self.key_value_heads()),
            head_size: Some(self.head_size()),
            rotary_size: Some(self.rotary_size()),
            rope_theta: narrowed(self.rope_theta),
            rope_scaling: self.rope_scaling.as_ref().and_then(|own| own.canonical(self.rotary_size(), self.rope_theta)),
            window_from_layer: window.map_or(0, |_| self.window_from_layer),
            window,
            ..self.clone()
        }
    }

    pub fn mask(&self, layer: usize) -> Mask {
        self.window.filter(|_| layer >= self.window_from_layer).map_or(Mask::Causal, Mask::Window)
    }

    pub fn rotary(&self) -> Result<Rotary> {
        let size = self.rotary_size();
        let fits = size.is_multiple_of(2) && (2..=self.head_size()).contains(&size);
        check(fits, format!("rotary_size is {size}, and must be even and within a head of {}", self.head_size()))?;
        Rotary::new(size, self.rope_theta, self.rope_scaling.as_ref())
    }

    pub fn check(&self) -> Result<()> {
        check_sizes(&[
            ("vocabulary", self.vocabulary),
            ("width", self.width),
            ("layers", self.layers),
            ("heads", self.heads),
            ("key_value_heads", self.key_value_heads()),
            ("head_size", self.head_size()),
            ("hidden", self.hidden),
            ("window", self.window.unwrap_or(1)),
            ("context", self.context),
        ])?;
        check(self.layers <= MOST_LAYERS, format!("over {MOST_LAYERS} layers"))?;
        check(self.heads.is_multiple_of(self.key_value_heads()), "heads must be a multiple of key_value_heads")?;
        check(self.head_size().is_multiple_of(2), "head_size must be even")?;
        check(self.epsilon >= 0.0 && self.epsilon.is_finite(), "epsilon must not be negative")?;
        self.rotary().map(drop)
    }
}
