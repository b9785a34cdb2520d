//! Gemma's config: a causal transformer's, and what Gemma adds.

use std::ops::Deref;

use relume_diagnostic::Result;
use serde::{Deserialize, Serialize};

use crate::contract::{ConfigBuilder, check};
use crate::layers::causal::Config;
use crate::layers::rope::{Rotary, Scaling, narrowed};

/// The RoPE base of Gemma 1 and 2, and of Gemma 3's local layers.
pub const ROPE_THETA: f64 = 10_000.0;

#[derive(Clone, Debug)]
pub struct Gemma {
    /// Its RoPE is that of the global layers, and its window that of the local ones.
    pub decoder: Config,
    pub own: Additions,
    pub generation: u8,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Additions {
    /// The layers that see every earlier position. The others are local: they see a window.
    pub global_layers: Vec<usize>,
    /// Scores are divided by its root.
    pub query_scalar: f64,
    /// Divides the positions of the global layers.
    pub rope_factor: f64,
    /// The local layers' own RoPE, which is not scaled. Without it they have that of the global ones.
    pub local_rope_theta: Option<f64>,
    /// Soft caps on attention's scores and on the logits.
    pub attention_cap: Option<f32>,
    pub logit_cap: Option<f32>,
}

impl Deref for Gemma {
    type Target = Additions;

    fn deref(&self) -> &Additions {
        &self.own
    }
}

impl Gemma {
    pub fn finish(generation: u8, builder: &mut ConfigBuilder<'_>) -> Result<Self> {
        let (mut decoder, own): (Config, Additions) = (builder.finish()?, builder.finish()?);
        let caps = [own.attention_cap, own.logit_cap].into_iter().flatten().map(f64::from);
        let are_positive = caps.chain([own.query_scalar, own.rope_factor]).all(|x| x > 0.0 && (x as f32).is_normal());
        check(are_positive, "query_scalar, rope_factor and the soft caps must be positive")?;
        decoder.rope_scaling = (own.rope_factor != 1.0).then_some(Scaling::Linear { factor: own.rope_factor });
        decoder.check()?;
        let gemma = Self { decoder, own, generation };
        gemma.local_rotary().map(|_| gemma)
    }

    /// Whether attention's and the MLP's results are normalised too.
    pub fn has_post_norms(&self) -> bool {
        self.generation > 1
    }

    pub fn is_global(&self, layer: usize) -> bool {
        self.decoder.window.is_none() || self.global_layers.contains(&layer)
    }

    pub fn local_rotary(&self) -> Result<Option<Rotary>> {
        self.local_rope_theta.map(|theta| Rotary::new(self.decoder.rotary_size(), theta, None)).transpose()
    }

    /// The same maths, spelled as every container can spell it.
    pub fn canonical(&self) -> Additions {
        let global_layers: Vec<_> = (0..self.decoder.layers).filter(|&layer| self.is_global(layer)).collect();
        Additions {
            query_scalar: narrowed(self.query_scalar),
            rope_factor: narrowed(self.rope_factor),
            local_rope_theta: self.local_rope_theta.filter(|_| global_layers.len() < self.decoder.layers).map(narrowed),
            global_layers,
            ..self.own
        }
    }
}

/// How often a layer is global, unless a config says.
pub fn usual_period(generation: u8) -> usize {
    [1, 2, 6][usize::from(generation) - 1]
}

/// The last layer of each `period`.
pub fn every(period: usize, layers: usize) -> Vec<usize> {
    (0..layers).filter(|layer| (layer + 1).is_multiple_of(period)).collect()
}

/// The `query_scalar` of the published models, which llama.cpp assumes. Only those of 27B differ from a head's size.
pub fn usual_query_scalar(generation: u8, [layers, width, heads, head_size]: [usize; 4]) -> f64 {
    let is_27b = matches!((generation, layers), (2, 46) | (3, 62));
    (if is_27b { width / heads.max(1) } else { head_size }) as f64
}
