//! RWKV-7's config.

use relume_diagnostic::Result;
use serde::{Deserialize, Serialize};

use crate::contract::{ConfigBuilder, check, check_sizes};
use crate::families::rwkv::stack::Stack;

/// The least length that a removal key is divided by: in PyTorch, and in a graph.
pub const KEY_EPSILON: f32 = 1e-12;
pub const GRAPH_KEY_EPSILON: f32 = 1e-7;

/// The ranks of the four LoRAs of time mixing.
#[derive(Clone, Copy)]
pub struct Ranks {
    pub w: usize,
    pub a: usize,
    pub v: usize,
    pub g: usize,
}

/// The fields of a [`Stack`], and those of this version.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    pub vocabulary: usize,
    pub width: usize,
    pub layers: usize,
    pub head_size: usize,
    pub hidden: usize,
    /// The rank of the LoRA of the decay, `w`.
    pub decay_rank: usize,
    /// The rank of the LoRA of the in-context learning rate, `a`.
    pub rate_rank: usize,
    /// The rank of the LoRA that gates the value residual.
    pub value_rank: usize,
    /// The rank of the LoRA of the gate, `g`.
    pub gate_rank: usize,
    pub embedding_norm: bool,
    pub head_epsilon: f32,
    pub key_epsilon: f32,
    pub context: usize,
    pub end_tokens: Vec<u32>,
    pub time_state: bool,
}

impl Config {
    pub(super) fn new(stack: Stack, ranks: Ranks) -> Self {
        let Stack { vocabulary, width, layers, head_size, hidden, embedding_norm, head_epsilon, context, time_state } =
            stack;
        Self {
            vocabulary,
            width,
            layers,
            head_size,
            hidden,
            decay_rank: ranks.w,
            rate_rank: ranks.a,
            value_rank: ranks.v,
            gate_rank: ranks.g,
            embedding_norm,
            head_epsilon,
            key_epsilon: if embedding_norm { KEY_EPSILON } else { GRAPH_KEY_EPSILON },
            context,
            end_tokens: vec![0],
            time_state,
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

    pub(super) fn finish(builder: &mut ConfigBuilder<'_>) -> Result<Self> {
        let config: Self = builder.finish()?;
        config.check().map(|()| config)
    }

    pub(super) fn check(&self) -> Result<()> {
        self.stack().check()?;
        check_sizes(&[
            ("decay_rank", self.decay_rank),
            ("rate_rank", self.rate_rank),
            ("value_rank", self.value_rank),
            ("gate_rank", self.gate_rank),
        ])?;
        check(self.key_epsilon > 0.0 && self.key_epsilon.is_finite(), "key_epsilon must be above 0")
    }
}
