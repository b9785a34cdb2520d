//! RWKV-7's config.

use std::ops::Deref;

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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    /// It is deserialised apart, because an error in a flattened struct does not name its field.
    #[serde(flatten, skip_deserializing)]
    pub stack: Stack,
    /// The rank of the LoRA of the decay, `w`.
    pub decay_rank: usize,
    /// The rank of the LoRA of the in-context learning rate, `a`.
    pub rate_rank: usize,
    /// The rank of the LoRA that gates the value residual.
    pub value_rank: usize,
    /// The rank of the LoRA of the gate, `g`.
    pub gate_rank: usize,
    pub key_epsilon: f32,
    pub end_tokens: Vec<u32>,
}

impl Deref for Config {
    type Target = Stack;

    fn deref(&self) -> &Stack {
        &self.stack
    }
}

impl Config {
    pub(super) fn new(stack: Stack, ranks: Ranks) -> Self {
        Self {
            stack,
            decay_rank: ranks.w,
            rate_rank: ranks.a,
            value_rank: ranks.v,
            gate_rank: ranks.g,
            key_epsilon: if stack.embedding_norm { KEY_EPSILON } else { GRAPH_KEY_EPSILON },
            end_tokens: vec![0],
        }
    }

    pub(super) fn finish(builder: &mut ConfigBuilder<'_>) -> Result<Self> {
        let config = Self { stack: builder.finish()?, ..builder.finish()? };
        config.check().map(|()| config)
    }

    pub(super) fn check(&self) -> Result<()> {
        self.stack.check()?;
        check_sizes(&[
            ("decay_rank", self.decay_rank),
            ("rate_rank", self.rate_rank),
            ("value_rank", self.value_rank),
            ("gate_rank", self.gate_rank),
        ])?;
        check(self.key_epsilon > 0.0 && self.key_epsilon.is_finite(), "key_epsilon must be above 0")
    }
}
