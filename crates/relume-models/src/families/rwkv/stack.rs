//! The part of a config that every version has.

use relume_diagnostic::Result;
use serde::{Deserialize, Serialize};

use crate::contract::{LARGEST_SIZE, MOST_LAYERS, check, check_sizes};

/// The epsilon of every layer norm.
pub const EPSILON: f32 = 1e-5;
/// The epsilon of the group norm over the heads, as the trainer has it.
pub const HEAD_EPSILON: f32 = 64e-5;
/// The state does not grow, so the context is as long as any size may be.
pub const CONTEXT: usize = LARGEST_SIZE;

/// An embedding, blocks of time mixing and channel mixing, and a head.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Stack {
    pub vocabulary: usize,
    pub width: usize,
    pub layers: usize,
    pub head_size: usize,
    /// The width of channel mixing.
    pub hidden: usize,
    /// Whether the embedding has yet to pass ln0. A graph stores it normalised.
    pub embedding_norm: bool,
    pub head_epsilon: f32,
    pub context: usize,
    /// Whether a sequence starts from a tuned state, and not from zeros.
    pub time_state: bool,
}

impl Stack {
    pub fn heads(self) -> usize {
        self.width / self.head_size
    }

    pub fn check_trainable(self) -> Result<()> {
        check(!self.time_state, "it has a tuned time_state, and training starts from zeros; train the model without it")
    }

    pub fn check(self) -> Result<()> {
        check_sizes(&[
            ("vocabulary", self.vocabulary),
            ("width", self.width),
            ("layers", self.layers),
            ("head_size", self.head_size),
            ("hidden", self.hidden),
            ("context", self.context),
        ])?;
        check(self.layers <= MOST_LAYERS, format!("over {MOST_LAYERS} layers"))?;
        check(self.width.is_multiple_of(self.head_size), "width must be a multiple of head_size")?;
        check(self.head_epsilon >= 0.0 && self.head_epsilon.is_finite(), "head_epsilon must not be negative")
    }
}
