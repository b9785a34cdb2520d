//! RWKV-6's config.

use relume_diagnostic::Result;
use serde::{Deserialize, Serialize};

use crate::contract::{ConfigBuilder, MOST_LAYERS, check, check_sizes};

/// What a token mixes with the one before it, in the order of the stacked tensors.
pub const MIXES: [&str; 5] = ["w", "k", "v", "r", "g"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    pub vocabulary: usize,
    pub width: usize,
    pub layers: usize,
    pub head_size: usize,
    /// The width of channel mixing.
    pub hidden: usize,
    /// The low ranks through which a token sets its own mix, and its decay.
    pub mix_rank: usize,
    pub decay_rank: usize,
    pub key_clamp: bool,
    /// Whether the embedding has yet to be normalised. A graph's is stored so.
    pub embedding_norm: bool,
    /// That of the norm over each head.
    pub head_epsilon: f32,
    pub context: usize,
    pub end_tokens: Vec<u32>,
}

impl Config {
    /// All but the sizes. The state does not grow, so the context is as long as any size may be.
    pub(super) fn usual() -> Self {
        let (vocabulary, width, layers, head_size, hidden, mix_rank, decay_rank) = Default::default();
        let (key_clamp, embedding_norm, head_epsilon, context, end_tokens) = (false, true, 64e-5, 1 << 24, vec![0]);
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
            end_tokens,
        }
    }

    pub(super) fn finish(builder: &mut ConfigBuilder<'_>) -> Result<Self> {
        let config: Self = builder.finish()?;
        config.check().map(|()| config)
    }

    pub(super) fn check(&self) -> Result<()> {
        check_sizes(&[
            ("vocabulary", self.vocabulary),
            ("width", self.width),
            ("layers", self.layers),
            ("head_size", self.head_size),
            ("hidden", self.hidden),
            ("mix_rank", self.mix_rank),
            ("decay_rank", self.decay_rank),
            ("context", self.context),
        ])?;
        check(self.layers <= MOST_LAYERS, format!("over {MOST_LAYERS} layers"))?;
        check(self.width.is_multiple_of(self.head_size), "width must be a multiple of head_size")?;
        check(self.head_epsilon >= 0.0 && self.head_epsilon.is_finite(), "head_epsilon must not be negative")
    }
}
