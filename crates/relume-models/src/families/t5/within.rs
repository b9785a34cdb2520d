//! A T5 encoder within another family's model, as transformers' Flax module stores it.

use relume_compute::Activation::{GeluTanh, Identity, Relu};
use relume_diagnostic::Result;
use relume_formats::Checkpoint;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::config::{Config, Side};
use super::naming::{self, Key, Origin};
use crate::contract::{Naming, count_layers, shape_of};
use crate::layers::activation::Named;

/// All that differs between the published encoders.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct EncoderSizes {
    pub vocabulary: usize,
    pub width: usize,
    pub heads: usize,
    pub head_size: usize,
    pub hidden: usize,
    pub layers: usize,
    pub buckets: usize,
    /// Whether the MLP is gated, as in T5 1.1 and Flan-T5.
    pub gated: bool,
}

impl EncoderSizes {
    /// Those of t5-base.
    pub const BASE: Self = Self {
        vocabulary: 32128,
        width: 768,
        heads: 12,
        head_size: 64,
        hidden: 3072,
        layers: 12,
        buckets: 32,
        gated: false,
    };

    /// Those of one of Google's models, by its name on the hub.
    pub fn published(name: &str) -> Option<Self> {
        let name = name.strip_prefix("google/").or(name.strip_prefix("google-t5/")).unwrap_or(name);
        let ([width, heads, hidden, layers], gated) = match name {
            "t5-efficient-tiny" => ([256, 4, 1024, 4], false),
            "t5-small" => ([512, 8, 2048, 6], false),
            "t5-base" => return Some(Self::BASE),
            "t5-large" => ([1024, 16, 4096, 24], false),
            "flan-t5-small" | "t5-v1_1-small" => ([512, 6, 1024, 8], true),
            "flan-t5-base" | "t5-v1_1-base" => ([768, 12, 2048, 12], true),
            "flan-t5-large" | "t5-v1_1-large" => ([1024, 16, 2816, 24], true),
            _ => return None,
        };
        Some(Self { width, heads, hidden, layers, gated, ..Self::BASE })
    }

    /// From the shapes of the tensors whose names start with `scope`.
    pub fn of_flax(checkpoint: &Checkpoint, scope: &str) -> Result<Self> {
        let (first, name) = ((Side::Encoder, 0), |key| format!("{scope}{}", Origin::Flax.name(key)));
        let sizes = |key| match shape_of(checkpoint, &name(key)) {
            Some(&[rows, columns]) => Ok((rows, columns)),
            _ => Err(format!("the parameter {} is missing or is not a matrix", name(key))),
        };
        let ((vocabulary, width), (buckets, heads)) =
            (sizes(Key::Embedding)?, sizes(Key::PositionBias(Side::Encoder, None))?);
        Ok(Self {
            vocabulary,
            width,
            heads,
            head_size: sizes(Key::Matrix(first, 0, "query"))?.1 / heads.max(1),
            hidden: sizes(Key::Matrix(first, 1, "wo"))?.0,
            layers: count_layers(checkpoint, &format!("{scope}encoder/block/")),
            buckets,
            gated: checkpoint.get(&name(Key::Matrix(first, 1, "wi_0"))).is_some(),
        })
    }

    pub fn config(&self) -> Config {
        let activations = if self.gated { vec![Named(GeluTanh), Named(Identity)] } else { vec![Named(Relu)] };
        let fields = json!({
            "vocabulary": self.vocabulary, "width": self.width, "heads": self.heads, "head_size": self.head_size,
            "hidden": self.hidden, "encoder_layers": self.layers, "buckets": self.buckets, "activations": activations,
            "decoder_layers": 0, "tied": true, "scale_output": true, "bias_per_layer": false, "max_distance": 128,
            "epsilon": 1e-6, "context": 4096, "start_token": 0, "end_tokens": [1],
        });
        serde_json::from_value(fields).expect("these are the config's fields")
    }

    /// The family's own names stay as they are.
    pub fn flax_naming(&self, scope: &str) -> Naming {
        let mut naming = naming::parameters(Origin::Flax, &self.config());
        naming.parameters.iter_mut().for_each(|parameter| parameter.stored.name.insert_str(0, scope));
        naming
    }
}
