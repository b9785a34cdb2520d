//! RWKV-6's config.

use relume_diagnostic::Result;
use serde::{Deserialize, Serialize};

use crate::contract::{ConfigBuilder, check_sizes};
use crate::families::rwkv::stack::Stack;

/// The vectors that have a data-dependent lerp, in the order of the stacked tensors.
pub const MIXES: [&str; 5] = ["w", "k", "v", "r", "g"];

/// What a graph's converter multiplies these matrices of each layer by.
const GRAPH_SCALES: [(&str, f32); 2] = [("time.key", 0.5), ("time.value", 0.25)];

/// The fields of a [`Stack`], and those of this version.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    pub vocabulary: usize,
    pub width: usize,
    pub layers: usize,
    pub head_size: usize,
    pub hidden: usize,
    /// The rank of the LoRA of each data-dependent lerp.
    pub mix_rank: usize,
    /// The rank of the decay's LoRA.
    pub decay_rank: usize,
    pub key_clamp: bool,
    pub embedding_norm: bool,
    pub head_epsilon: f32,
    pub context: usize,
    pub end_tokens: Vec<u32>,
    pub time_state: bool,
}

impl Config {
    pub(super) fn new(stack: Stack, mix_rank: usize, decay_rank: usize, key_clamp: bool) -> Self {
        let Stack { vocabulary, width, layers, head_size, hidden, embedding_norm, head_epsilon, context, time_state } =
            stack;
        Self {
            vocabulary,
            width,
            layers,
            head_size,
            hidden,
            mix_rank,
            decay_rank,
            key_clamp,
            embedding_norm,
            head_epsilon,
            context,
            time_state,
            end_tokens: vec![0],
        }
    }

    pub(super) fn stack(&self) -> Stack {
        let Self {
            vocabulary,
            width,
            layers,
            head_size,
            hidden,
            embedding_norm,
            head_epsilon,
            context,
            time_state,
            ..
        } = *self;
        Stack { vocabulary, width, layers, head_size, hidden, embedding_norm, head_epsilon, context, time_state }
    }

    /// Each of the [`GRAPH_SCALES`], for every layer.
    pub(super) fn graph_scales(&self) -> impl Iterator<Item = (String, f32)> {
        (0..self.layers).flat_map(|layer| GRAPH_SCALES.map(|(name, scale)| (format!("{layer}.{name}"), scale)))
    }

    pub(super) fn finish(builder: &mut ConfigBuilder<'_>) -> Result<Self> {
        let config: Self = builder.finish()?;
        config.check().map(|()| config)
    }

    pub(super) fn check(&self) -> Result<()> {
        self.stack().check()?;
        check_sizes(&[("mix_rank", self.mix_rank), ("decay_rank", self.decay_rank)])
    }
}
