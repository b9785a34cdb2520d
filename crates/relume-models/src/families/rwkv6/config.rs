//! RWKV-6's config.

use std::ops::Deref;

use relume_diagnostic::Result;
use serde::{Deserialize, Serialize};

use crate::contract::{ConfigBuilder, check_sizes};
use crate::families::rwkv::stack::Stack;

/// The vectors that have a data-dependent lerp, in the order of the stacked tensors.
pub const MIXES: [&str; 5] = ["w", "k", "v", "r", "g"];

/// What a graph's converter multiplies these matrices of each layer by.
const GRAPH_SCALES: [(&str, f32); 2] = [("time.key", 0.5), ("time.value", 0.25)];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    /// It is deserialised apart, because an error in a flattened struct does not name its field.
    #[serde(flatten, skip_deserializing)]
    pub stack: Stack,
    /// The rank of the LoRA of each data-dependent lerp.
    pub mix_rank: usize,
    /// The rank of the decay's LoRA.
    pub decay_rank: usize,
    pub key_clamp: bool,
    pub end_tokens: Vec<u32>,
}

impl Deref for Config {
    type Target = Stack;

    fn deref(&self) -> &Stack {
        &self.stack
    }
}

impl Config {
    pub(super) fn new(stack: Stack, mix_rank: usize, decay_rank: usize, key_clamp: bool) -> Self {
        Self { stack, mix_rank, decay_rank, key_clamp, end_tokens: vec![0] }
    }

    /// Each of the [`GRAPH_SCALES`], for every layer.
    pub(super) fn graph_scales(&self) -> impl Iterator<Item = (String, f32)> {
        (0..self.layers).flat_map(|layer| GRAPH_SCALES.map(|(name, scale)| (format!("{layer}.{name}"), scale)))
    }

    pub(super) fn finish(builder: &mut ConfigBuilder<'_>) -> Result<Self> {
        let config = Self { stack: builder.finish()?, ..builder.finish()? };
        config.check().map(|()| config)
    }

    pub(super) fn check(&self) -> Result<()> {
        self.stack.check()?;
        check_sizes(&[("mix_rank", self.mix_rank), ("decay_rank", self.decay_rank)])
    }
}
