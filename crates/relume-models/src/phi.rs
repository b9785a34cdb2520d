//! Phi-1, Phi-1.5 and Phi-2. Attention and the MLP read the same normalised input, and both add to the stream.

use relume_compute::Epilogue::{AddTo, Apply};
use relume_compute::{Activation, Backend, Linear, Norm};
use relume_formats::Checkpoint;

use crate::causal::{self, Config, Defaults, Member, Names, SelfAttention};
use crate::family::Architecture;
use crate::transformer::{Pass, Scratch};
use crate::weights::Weights;

pub struct Layer<B: Backend> {
    norm: Norm<B>,
    attention: SelfAttention<B>,
    up: Linear<B>,
    activation: [Activation; 1],
    down: Linear<B>,
}

impl<B: Backend> causal::Layer<B> for Layer<B> {
    fn bind(c: &Config, w: &mut Weights<B>, index: usize) -> Self {
        let scope = format!("{index}.");
        Self {
            norm: Self::bind_norm(c, w, &format!("{scope}norm")),
            attention: SelfAttention::bind(c, w, index),
            up: w.linear(&scope, &["up"]),
            activation: [c.activation.0],
            down: w.linear(&scope, &["down"]),
        }
    }

    fn bind_norm(c: &Config, w: &mut Weights<B>, name: &str) -> Norm<B> {
        w.layer_norm(name, c.epsilon)
    }

    fn forward(&self, b: &B, pass: &mut Pass<'_, B>, s: &mut Scratch<B>) {
        b.norm(&self.norm, &s.stream, &mut s.normed);
        self.attention.forward(b, pass, s);
        b.linear(&self.up, &s.normed, Apply(&self.activation, &mut s.hidden));
        b.linear(&self.down, &s.hidden, AddTo(&mut s.stream));
    }
}

pub const TRANSFORMERS: Names = Names {
    embedding: "model.embed_tokens",
    layer: "model.layers.",
    norm: "input_layernorm",
    qkv: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    fused_qkv: "self_attn.qkv_proj",
    head_norms: ["self_attn.q_layernorm", "self_attn.k_layernorm"],
    out: "self_attn.dense",
    up: "mlp.fc1",
    down: "mlp.fc2",
    final_norm: "model.final_layernorm",
    head: "lm_head",
    norms_have_biases: true,
    ..Names::NONE
};

/// Microsoft's own code of 2023.
const MSFT: Names = Names {
    embedding: "transformer.embd.wte",
    layer: "transformer.h.",
    norm: "ln",
    qkv: [""; 3],
    fused_qkv: "mixer.Wqkv",
    out: "mixer.out_proj",
    final_norm: "lm_head.ln",
    head: "lm_head.linear",
    ..TRANSFORMERS
};

/// The first release, in which everything is one numbered list.
const MIXFORMER: Names = Names {
    embedding: "layers.0.wte",
    layer: "layers.",
    first_layer: 1,
    final_norm: "layers.{}.ln",
    head: "layers.{}.linear",
    ..MSFT
};

pub const GGUF: Names = Names { norms_have_biases: true, ..Names::GGUF };

const DEFAULTS: Defaults = Defaults {
    activation: Activation::GeluTanh,
    epsilon: 1e-5,
    context: 2048,
    rotary_share: Some(0.5),
    rotary_size: None,
    has_window: false,
    window: None,
    window_is_optional: false,
    qkv_bias: true,
    other_biases: true,
};

pub struct Phi;

impl Member for Phi {
    const NAME: &'static str = "phi";

    fn detect(checkpoint: &Checkpoint, model_type: Option<&str>) -> Option<(&'static str, Names, Defaults)> {
        let old = Defaults { rotary_size: Some(32), ..DEFAULTS };
        let origins = [(TRANSFORMERS, DEFAULTS), (MSFT, old), (MIXFORMER, old)];
        let found = origins
            .into_iter()
            .find(|(names, _)| names.finds(checkpoint, names.out) && names.finds(checkpoint, names.up));
        let (names, defaults) = match model_type {
            Some("phi2") => (GGUF, DEFAULTS),
            Some("phi" | "phi-msft" | "mixformer-sequential") => found.unwrap_or(origins[0]),
            Some(_) => return None,
            None => found?,
        };
        Some(("Phi-1, Phi-1.5 or Phi-2", names, defaults))
    }

    fn architecture(config: Config) -> Architecture {
        Architecture::Phi(config)
    }
}
