//! T5's config.

use relume_diagnostic::Result;
use serde::{Deserialize, Serialize};

use crate::contract::{ConfigBuilder, MOST_LAYERS, check, check_sizes};
use crate::layers::activation::Named;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    pub vocabulary: usize,
    pub width: usize,
    pub heads: usize,
    pub head_size: usize,
    /// The width of the MLP.
    pub hidden: usize,
    pub encoder_layers: usize,
    pub decoder_layers: usize,
    /// One for each input matrix of the MLP.
    pub activations: Vec<Named>,
    /// Whether the head is the embedding.
    pub tied: bool,
    /// Whether the head's input is divided by the root of the width.
    pub scale_output: bool,
    pub bias_per_layer: bool,
    pub buckets: usize,
    pub max_distance: usize,
    pub epsilon: f32,
    pub context: usize,
    pub start_token: u32,
    pub end_tokens: Vec<u32>,
    /// The sentinels that follow the vocabulary file's pieces. Only the tokenizer reads it.
    #[serde(rename = "extra_ids")]
    _extra_ids: Option<u16>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Encoder,
    Decoder,
}

impl Side {
    pub fn name(self) -> &'static str {
        match self {
            Self::Encoder => "encoder",
            Self::Decoder => "decoder",
        }
    }
}

impl Config {
    pub(super) fn finish(builder: &mut ConfigBuilder<'_>) -> Result<Self> {
        let config: Self = builder.finish()?;
        config.check().map(|()| config)
    }

    pub(super) fn title(&self) -> String {
        let member = match (self.bias_per_layer, self.activations.len()) {
            (true, _) => "umT5",
            (false, 1) => "T5 1.0",
            (false, _) => "T5 1.1, Flan-T5 or mT5",
        };
        if self.decoder_layers == 0 { format!("{member}, encoder only") } else { member.into() }
    }

    pub(super) fn layers(&self, side: Side) -> usize {
        if side == Side::Encoder { self.encoder_layers } else { self.decoder_layers }
    }

    pub fn check(&self) -> Result<()> {
        check_sizes(&[
            ("vocabulary", self.vocabulary),
            ("width", self.width),
            ("heads", self.heads),
            ("head_size", self.head_size),
            ("hidden", self.hidden),
            ("encoder_layers", self.encoder_layers),
            ("context", self.context),
        ])?;
        check(self.encoder_layers.max(self.decoder_layers) <= MOST_LAYERS, format!("over {MOST_LAYERS} layers"))?;
        check(matches!(self.activations.len(), 1 | 2), "an MLP must have one or two activations")?;
        check(
            self.buckets >= 4 && (self.buckets / 2 + 1..=1 << 16).contains(&self.max_distance),
            "the position bias needs at least 4 buckets, and a max_distance between half of them and 65536",
        )?;
        check(self.epsilon >= 0.0 && self.epsilon.is_finite(), "epsilon must not be negative")?;
        check((self.start_token as usize) < self.vocabulary, "start_token is outside the vocabulary")
    }
}
