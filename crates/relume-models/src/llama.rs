//! Llama, and its near kin Mistral, Qwen2 and Phi-3: attention, then a gated MLP, each after an RMS norm.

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
    mlp_norm: Norm<B>,
    gate_up: Linear<B>,
    activations: [Activation; 2],
    down: Linear<B>,
}

impl<B: Backend> causal::Layer<B> for Layer<B> {
    fn bind(c: &Config, w: &mut Weights<B>, index: usize) -> Self {
        let scope = format!("{index}.");
        Self {
            norm: Self::bind_norm(c, w, &format!("{scope}norm")),
            attention: SelfAttention::bind(c, w, index),
            mlp_norm: Self::bind_norm(c, w, &format!("{scope}mlp_norm")),
            gate_up: w.linear(&scope, &["gate", "up"]),
            activations: [c.activation.0, Activation::Identity],
            down: w.linear(&scope, &["down"]),
        }
    }

    fn bind_norm(c: &Config, w: &mut Weights<B>, name: &str) -> Norm<B> {
        w.rms_norm(name, c.epsilon)
    }

    fn forward(&self, b: &B, pass: &mut Pass<'_, B>, s: &mut Scratch<B>) {
        b.norm(&self.norm, &s.stream, &mut s.normed);
        self.attention.forward(b, pass, s);

        b.norm(&self.mlp_norm, &s.stream, &mut s.normed);
        b.linear(&self.gate_up, &s.normed, Apply(&self.activations, &mut s.hidden));
        b.linear(&self.down, &s.hidden, AddTo(&mut s.stream));
    }
}

pub const TRANSFORMERS: Names = Names {
    embedding: "model.embed_tokens",
    layer: "model.layers.",
    norm: "input_layernorm",
    qkv: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    fused_qkv: "self_attn.qkv_proj",
    out: "self_attn.o_proj",
    mlp_norm: "post_attention_layernorm",
    gate: "mlp.gate_proj",
    up: "mlp.up_proj",
    fused_gate_up: "mlp.gate_up_proj",
    down: "mlp.down_proj",
    final_norm: "model.norm",
    head: "lm_head",
    ..Names::NONE
};

pub const GGUF: Names = Names { mlp_norm: "ffn_norm", gate: "ffn_gate", fused_gate_up: "ffn_up", ..Names::GGUF };

const DEFAULTS: Defaults = Defaults {
    activation: Activation::Silu,
    epsilon: 1e-6,
    context: 2048,
    rotary_share: None,
    rotary_size: None,
    has_window: false,
    window: None,
    window_is_optional: false,
    qkv_bias: false,
    other_biases: false,
};

pub struct Llama;

impl Member for Llama {
    const NAME: &'static str = "llama";

    fn detect(checkpoint: &Checkpoint, model_type: Option<&str>) -> Option<(&'static str, Names, Defaults)> {
        // Gemma and others have the same names and other maths, so an unknown type is never taken for a Llama.
        let (title, defaults) = match model_type {
            Some("llama") => ("Llama", DEFAULTS),
            Some("mistral") => {
                ("Mistral", Defaults { has_window: true, window: Some(4096), context: 131_072, ..DEFAULTS })
            }
            Some("qwen2") => {
                let (has_window, window) = (true, Some(4096));
                (
                    "Qwen2",
                    Defaults {
                        has_window,
                        window,
                        window_is_optional: true,
                        qkv_bias: true,
                        context: 32_768,
                        ..DEFAULTS
                    },
                )
            }
            Some("phi3") => (
                "Phi-3",
                Defaults { has_window: true, rotary_share: Some(1.0), epsilon: 1e-5, context: 4096, ..DEFAULTS },
            ),
            None if TRANSFORMERS.finds(checkpoint, TRANSFORMERS.down) => ("named like a Llama", DEFAULTS),
            _ => return None,
        };
        let gguf = Names { interleaved: model_type == Some("llama"), ..GGUF };
        Some((title, if checkpoint.settings.header.is_some() { gguf } else { TRANSFORMERS }, defaults))
    }

    fn architecture(config: Config) -> Architecture {
        Architecture::Llama(config)
    }
}
