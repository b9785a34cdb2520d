//! Llama, and its near kin Mistral, Qwen2 and Phi-3: attention, then a gated MLP, each after an RMS norm.

use std::any::Any;

use relume_compute::{Backend, Norm};
use relume_diagnostic::Result;
use relume_formats::{Checkpoint, Format};
use serde_json::{Value, json};

use crate::contract::outline::{Block, Outline};
use crate::contract::{
    ConfigBuilder, Extras, Family, Fields, IPEX_TRAINING_MODE, Info, Initialiser, Member, Naming, Network, Parameter,
    ParameterReader, SettingsFile, Spec, Target, Weights, add_transformers_files, model_type,
};
use crate::layers::causal::{self, Config, Defaults, GatedMlp, Names, SelfAttention, export};
use crate::layers::stack::{Pass, Scratch};

pub struct Layer<B: Backend> {
    norm: Norm<B>,
    attention: SelfAttention<B>,
    mlp_norm: Norm<B>,
    mlp: GatedMlp<B>,
}

impl<B: Backend> causal::Layer<B> for Layer<B> {
    fn bind(c: &Config, w: &mut Weights<B>, index: usize) -> Self {
        Self {
            norm: Self::bind_norm(c, w, &format!("{index}.norm")),
            attention: SelfAttention::bind(c, w, index, Self::bind_norm),
            mlp_norm: Self::bind_norm(c, w, &format!("{index}.mlp_norm")),
            mlp: GatedMlp::bind(c, w, index),
        }
    }

    fn bind_norm(c: &Config, w: &mut Weights<B>, name: &str) -> Norm<B> {
        w.rms_norm(name, c.epsilon)
    }

    fn forward(&self, b: &B, pass: &mut Pass<'_, B>, s: &mut Scratch<B>) {
        b.norm(&self.norm, &s.stream, &mut s.normed);
        self.attention.forward(b, pass, s);

        b.norm(&self.mlp_norm, &s.stream, &mut s.normed);
        self.mlp.forward(b, s);
    }
}

pub fn outline(c: &Config) -> Outline {
    let norm = |name| Block::norm("RMS norm", name);
    c.outline("RMS norm", "Gated MLP", |[attention, mlp]| {
        vec![norm("#.norm").before([attention]), norm("#.mlp_norm").before([mlp])]
    })
}

const LLAMA: Defaults = Defaults { switches: &["attention_bias", "mlp_bias"], end_token: Some(2), ..Defaults::USUAL };
const MISTRAL: Defaults = Defaults { has_window: true, window: Some(4096), context: 131_072, switches: &[], ..LLAMA };
const QWEN2: Defaults =
    Defaults { window_is_optional: true, qkv_bias: true, context: 32_768, end_token: None, ..MISTRAL };
const PHI3: Defaults = Defaults {
    has_window: true,
    rotary_fraction: Some(1.0),
    epsilon: 1e-5,
    context: 4096,
    end_token: Some(32_000),
    ..Defaults::USUAL
};
/// IPEX-LLM pads a Qwen2's MLP with zeros to a multiple of this as it loads, and leaves the config as it was.
const MLP_PADDING: usize = 256;

#[derive(Clone, Debug)]
pub struct Llama(Config);

impl Family for Llama {
    const INFO: Info = Info { name: "llama", members: "Llama, Mistral, Qwen2, Phi-3", ..Info::LANGUAGE_MODEL };

    fn recognise(checkpoint: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Option<Result<Member<Self>>> {
        let (kind, mut names) = (model_type(checkpoint), Names::usual(checkpoint.format).as_in(checkpoint));
        // Many types have the same names and other maths, so an unknown one is never taken for a Llama.
        let (title, defaults) = match kind {
            Some("llama") => ("Llama", LLAMA),
            Some("mistral") => ("Mistral", MISTRAL),
            Some("qwen2") => ("Qwen2", QWEN2),
            Some("phi3") => ("Phi-3", PHI3),
            None if names.finds(checkpoint, names.down) => ("named like a Llama", LLAMA),
            _ => return None,
        };
        names.interleaved = kind == Some("llama") && checkpoint.settings.header.is_some();
        Some(causal::infer(&names, defaults, checkpoint, builder).and_then(|()| {
            if let Some(hidden) = padded_hidden(checkpoint, &names, &builder.fields).filter(|_| kind == Some("qwen2")) {
                builder.set("hidden", hidden);
            }
            let config = Config::finish(builder)?;
            Ok(Member { naming: names.enumerate(&config, checkpoint), spec: Self(config), title: title.into() })
        }))
    }

    fn bind<B: Backend>(&self, weights: Weights<B>) -> Result<Network> {
        causal::bind::<B, Layer<B>>(&self.0, weights)
    }
}

/// The width of the MLP, if IPEX-LLM has fused this model and padded it.
fn padded_hidden(checkpoint: &Checkpoint, names: &Names, fields: &Fields) -> Option<usize> {
    let size = |field: &str| usize::try_from(fields[field].as_u64()?).ok();
    let up =
        checkpoint.get(&names.in_layer(0, names.up, "weight")).filter(|_| names.finds(checkpoint, names.fused_qkv))?;
    let shape = [size("hidden")?.checked_next_multiple_of(MLP_PADDING)?, size("width")?];
    let fits = if up.is_unshaped() { up.with_shape(&shape).is_ok() } else { up.shape.as_deref() == Some(&shape) };
    fits.then_some(shape[0])
}

impl Spec for Llama {
    fn maths(&self) -> Fields {
        self.0.maths()
    }

    fn lay_out(&mut self, from: &mut ParameterReader<'_>, target: Target<'_>, extras: &mut Extras) -> Result<Naming> {
        let (c, format) = (&mut self.0, target.format);
        let kind = match model_type(from.source) {
            Some(kind @ ("qwen2" | "phi3" | "mistral")) => kind,
            _ if c.canonical().window.is_some() => "mistral",
            _ => "llama",
        };
        let biases = match kind {
            "llama" => [c.out_bias, c.out_bias, c.mlp_bias, false],
            _ => [kind == "qwen2", false, false, false],
        };
        export::check_biases(c, kind, biases)?;
        let mut names = Names::usual(format);
        if kind == "phi3" {
            (names.qkv, names.always_fuses_mlp) = ([""; 3], format != Format::IpexLowBit);
        } else {
            export::check_whole_rope(c, kind)?;
        }
        let true_hidden = c.hidden;
        if (kind, format) == ("qwen2", Format::IpexLowBit) {
            c.hidden = c.hidden.next_multiple_of(MLP_PADDING);
        }
        names.interleaved = format == Format::Gguf && matches!(kind, "llama" | "mistral");
        let naming = export::naming(c, names, format);
        if format == Format::Gguf {
            let architecture = if kind == "mistral" { "llama" } else { kind };
            export::describe_for_gguf(c, architecture, "attention.layer_norm_rms_epsilon", extras);
        } else {
            let mut config = transformers_config(c, kind);
            config["intermediate_size"] = true_hidden.into();
            add_transformers_files(config, &c.end_tokens, from.source, extras);
        }
        Ok(naming)
    }

    fn align(&mut self, own: &mut ParameterReader<'_>, other: &dyn Any, its: &ParameterReader<'_>) {
        let (narrow, wide) = (self.0.hidden, self.0.hidden.next_multiple_of(MLP_PADDING));
        if model_type(its.source) == Some("qwen2") && other.downcast_ref().is_some_and(|Self(c)| c.hidden == wide) {
            let fits = |(&from, &to): (&usize, &usize)| from == to || (from, to) == (narrow, wide);
            for Parameter { name, shape, .. } in &own.naming.parameters {
                let wider = its.shape(name).filter(|wider| wider != shape && shape.iter().zip(*wider).all(fits));
                own.padded.extend(wider.map(|wider| (name.clone(), wider.to_vec())));
            }
            self.0.hidden = wide;
        }
    }

    fn adapter_namings(&self, format: Format, source: &Checkpoint) -> Vec<Naming> {
        let (kind, mut names) = (model_type(source), Names::usual(format));
        if format == Format::Gguf {
            names.interleaved = !matches!(kind, Some("qwen2" | "phi3"));
            names.always_fuses_mlp = kind == Some("phi3");
        }
        // IPEX-LLM's own QLoRA trains the padded MLP, and any other trainer the original.
        let (mut c, json) = (self.0.clone(), SettingsFile::config_json(source));
        let is_foreign = source.adapter.as_ref().is_none_or(|adapter| !adapter.config.contains_key(IPEX_TRAINING_MODE));
        let stated = json.get("intermediate_size").ok().flatten().filter(|&stated| is_foreign && stated <= c.hidden);
        c.hidden = stated.unwrap_or(c.hidden);
        export::adapter_namings(&c, names, format)
    }

    fn untie(&mut self) {
        self.0.tied = false;
    }

    fn initialiser(&self, source: &Checkpoint, parameter: &Parameter) -> Initialiser {
        Config::initialiser(source, parameter)
    }

    fn outline(&self) -> Outline {
        outline(&self.0)
    }
}

fn transformers_config(c: &Config, kind: &str) -> Value {
    let mut config = export::transformers_config(c, kind, "rms_norm_eps");
    match kind {
        "llama" => (config["attention_bias"], config["mlp_bias"]) = (c.qkv_bias.into(), c.mlp_bias.into()),
        "qwen2" => export::add_optional_window(c, &mut config),
        _ => config["sliding_window"] = c.window.into(),
    }
    if kind == "phi3" {
        config["partial_rotary_factor"] = export::rotary_fraction(c).into();
    }
    if kind == "phi3" && config["rope_scaling"]["rope_type"] == "longrope" {
        // The Phi3Config of transformers 4 counts the keys, and takes the original context from the top level.
        let mut full = config["rope_scaling"].take();
        config["original_max_position_embeddings"] = full["original_max_position_embeddings"].take();
        config["rope_scaling"] =
            json!({"type": "longrope", "short_factor": full["short_factor"], "long_factor": full["long_factor"]});
        if let Some(magnitude) = full.get("attention_factor") {
            config["rope_scaling"]["attention_factor"] = magnitude.clone();
        }
    }
    config
}
