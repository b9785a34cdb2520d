//! Phi-1, Phi-1.5 and Phi-2. Attention and the MLP read the same normalised input, and both add to the stream.

use relume_compute::Epilogue::{AddTo, Apply};
use relume_compute::{Activation, Backend, Linear, Norm, Site};
use relume_diagnostic::Result;
use relume_formats::{Checkpoint, Format};

use crate::contract::outline::{Block, Outline};
use crate::contract::{
    ConfigBuilder, Extras, Family, Fields, Info, Initialiser, Member, Naming, Network, Parameter, ParameterReader,
    Spec, Target, Weights, add_transformers_files, check, model_type,
};
use crate::layers::causal::{self, Config, Defaults, Names, SelfAttention, export};
use crate::layers::stack::{Pass, Scratch};

struct Layer<B: Backend> {
    norm: Norm<B>,
    attention: SelfAttention<B>,
    up: Linear<B>,
    activation: [Activation; 1],
    down: Linear<B>,
}

impl<B: Backend> causal::Layer<B> for Layer<B> {
    fn bind(c: &Config, w: &mut Weights<B>, index: usize) -> Self {
        let scope = format!("{index}.");
        let mut attention = SelfAttention::bind(c, w, index, Self::bind_norm);
        attention.out.dropout = Some(Site::Branch);
        Self {
            norm: Self::bind_norm(c, w, &format!("{scope}norm")),
            attention,
            up: w.linear(&scope, &["up"]),
            activation: [c.activation.0],
            down: w.linear(&scope, &["down"]).dropping(Site::Branch),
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

const TRANSFORMERS: Names = Names {
    head_norms: ["self_attn.q_layernorm", "self_attn.k_layernorm"],
    out: "self_attn.dense",
    mlp_norm: "",
    gate: "",
    up: "mlp.fc1",
    fused_gate_up: "",
    down: "mlp.fc2",
    final_norm: "model.final_layernorm",
    norms_have_biases: true,
    ..Names::TRANSFORMERS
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

const GGUF: Names = Names { mlp_norm: "", gate: "", fused_gate_up: "", norms_have_biases: true, ..Names::GGUF };

const DEFAULTS: Defaults = Defaults {
    activation: Activation::GeluTanh,
    epsilon: 1e-5,
    epsilon_keys: &["layer_norm_eps", "layer_norm_epsilon"],
    switches: &["qk_layernorm"],
    rotary_fraction: Some(0.5),
    qkv_bias: true,
    other_biases: true,
    ..Defaults::USUAL
};

#[derive(Clone, Debug)]
pub struct Phi(Config);

impl Family for Phi {
    const INFO: Info = Info { name: "phi", members: "Phi", dropout_key: Some("resid_pdrop"), ..Info::LANGUAGE_MODEL };

    fn recognise(checkpoint: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Option<Result<Member<Self>>> {
        let old = Defaults { rotary_size: Some(32), ..DEFAULTS };
        let origins = [(TRANSFORMERS.as_in(checkpoint), DEFAULTS), (MSFT, old), (MIXFORMER, old)];
        let found = origins
            .into_iter()
            .find(|(names, _)| names.finds(checkpoint, names.out) && names.finds(checkpoint, names.up));
        let (names, defaults) = match model_type(checkpoint) {
            Some("phi2") => (GGUF, DEFAULTS),
            Some("phi" | "phi-msft" | "mixformer-sequential") => found.unwrap_or(origins[0]),
            Some(_) => return None,
            None => found?,
        };
        let config = causal::infer(&names, defaults, checkpoint, builder).and_then(|()| Config::finish(builder));
        let title = "Phi-1, Phi-1.5 or Phi-2".into();
        Some(config.map(|config| Member { naming: names.enumerate(&config, checkpoint), spec: Self(config), title }))
    }

    fn bind<B: Backend>(&self, weights: Weights<B>) -> Result<Network> {
        causal::bind::<B, Layer<B>>(&self.0, weights)
    }
}

impl Spec for Phi {
    fn maths(&self) -> Fields {
        self.0.maths()
    }

    fn lay_out(&mut self, from: &mut ParameterReader<'_>, target: Target<'_>, extras: &mut Extras) -> Result<Naming> {
        let c = &mut self.0;
        export::check_biases(c, "phi", [true; 4])?;
        check(c.canonical().window.is_none(), "its phi has no sliding window")?;
        if target.format == Format::Gguf {
            check(!c.head_norms, "llama.cpp's Phi has no norms on its queries and keys")?;
            // llama.cpp's Phi always reads a head.
            c.tied = false;
            export::describe_for_gguf(c, "phi2", "attention.layer_norm_epsilon", extras);
            return Ok(export::naming(c, GGUF, target.format));
        }
        let naming = export::naming(c, TRANSFORMERS, target.format);
        let mut config = export::transformers_config(c, "phi", "layer_norm_eps");
        config["partial_rotary_factor"] = export::rotary_fraction(c).into();
        config["qk_layernorm"] = c.head_norms.into();
        add_transformers_files(config, &c.end_tokens, from.source, extras);
        Ok(naming)
    }

    fn adapter_namings(&self, format: Format, _: &Checkpoint) -> Vec<Naming> {
        export::adapter_namings(&self.0, if format == Format::Gguf { GGUF } else { TRANSFORMERS }, format)
    }

    fn untie(&mut self) {
        self.0.tied = false;
    }

    fn initialiser(&self, source: &Checkpoint, parameter: &Parameter) -> Initialiser {
        Config::initialiser(source, parameter)
    }

    fn outline(&self) -> Outline {
        self.0.outline("Layer norm", "MLP", |branches| vec![Block::norm("Layer norm", "#.norm").before(branches)])
    }
}
