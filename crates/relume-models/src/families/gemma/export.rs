//! Gemma for transformers and llama.cpp.

use relume_diagnostic::{Diagnostic, Result};
use relume_formats::Format;
use serde_json::{Value, json};

use super::config::{Gemma, ROPE_THETA, every, usual_period, usual_query_scalar};
use super::naming;
use crate::contract::{
    Change, Extras, Naming, ParameterReader, add_transformers_files, check, decimal, no_tensors, object,
};
use crate::layers::causal::{Config, export};

/// What transformers and llama.cpp call each generation.
const TYPES: [&str; 3] = ["gemma", "gemma2", "gemma3"];

pub fn lay_out(c: &mut Gemma, from: &mut ParameterReader<'_>, format: Format, extras: &mut Extras) -> Result<Naming> {
    let has_bias = c.decoder.out_bias && format != Format::Gguf;
    export::check_biases(&c.decoder, "gemma", [has_bias, has_bias, false, false])?;
    export::check_whole_rope(&c.decoder, "gemma")?;
    if naming::vision_tensors(from.source).next().is_some() {
        extras.notes.push(Diagnostic::note("the vision tower is left out, as the output is a model for text"));
    }
    if format == Format::Gguf {
        // Only Gemma 3 can have a head of its own there. IPEX-LLM and some trainers store a copy of the embedding.
        if !c.decoder.tied && c.generation < 3 {
            c.decoder.tied = from.get("head")?.to_f32() == from.get("embedding")?.to_f32();
        }
        check(c.decoder.tied || c.generation == 3, "llama.cpp's Gemma has no head of its own")?;
        let earlier = from.naming.folded.values().next().copied().unwrap_or(1.0);
        let factor = earlier * fold_for_gguf(c, from);
        if factor != 1.0 {
            extras.header.insert(naming::FOLDED.into(), decimal(factor).into());
            extras
                .notes
                .push(Diagnostic::note("GGUF cannot record this query_scalar, so it is folded into the queries"));
        }
        describe_for_gguf(c, extras);
    } else {
        add_transformers_files(transformers_config(c), &c.decoder.end_tokens, from.source, extras);
    }
    Ok(naming::enumerate(&naming::names_in(c.generation, format), c, &no_tensors(format)))
}

/// Makes the model what a GGUF holds. That cannot record `query_scalar`, so any other than the usual one is folded
/// into the queries; and its norms are rounded as they are with their one added. Returns the factor.
pub fn fold_for_gguf(c: &mut Gemma, from: &mut ParameterReader<'_>) -> f32 {
    let d = &c.decoder;
    let usual = usual_query_scalar(c.generation, [d.layers, d.width, d.heads, d.head_size()]);
    let factor = (usual / c.query_scalar).sqrt() as f32;
    for name in from.naming.parameters.iter().map(|parameter| &parameter.name) {
        let change = match name.rsplit('.').next() {
            Some("query") if factor != 1.0 && !d.head_norms => Change::Scaled(factor),
            Some("query_norm") => Change::ScaledAboveOne(factor),
            _ if name.ends_with("norm") => Change::ScaledAboveOne(1.0),
            _ => continue,
        };
        from.changes.insert(name.clone(), change);
    }
    c.own.query_scalar = usual;
    factor
}

/// The period with which layers are global, if there is one.
fn period(c: &Gemma) -> Option<usize> {
    let (global, layers) = (c.canonical().global_layers, c.decoder.layers);
    [usual_period(c.generation)].into_iter().chain(1..=layers + 1).find(|&period| every(period, layers) == global)
}

fn describe_for_gguf(c: &Gemma, extras: &mut Extras) {
    let architecture = TYPES[usize::from(c.generation) - 1];
    let mut decoder: Config = c.decoder.clone();
    let window = decoder.window.take();
    export::describe_for_gguf(&decoder, architecture, "attention.layer_norm_rms_epsilon", extras);
    let period = period(c).filter(|&period| window.is_some() && period != usual_period(c.generation));
    let local_theta = c.local_rope_theta.filter(|&theta| theta != ROPE_THETA);
    if period.is_some() || local_theta.is_some() || (c.generation == 3 && c.logit_cap.is_some()) {
        let caveat =
            "older releases of llama.cpp ignore this model's pattern of local layers, their RoPE base, or its soft cap";
        extras.notes.push(Diagnostic::warning(caveat));
    }
    let keys = object(json!({
        "attention.sliding_window": window, "attention.sliding_window_pattern": period,
        "rope.freq_base_swa": local_theta, "attn_logit_softcapping": c.attention_cap.map(decimal),
        "final_logit_softcapping": c.logit_cap.map(decimal),
    }));
    extras.describe_architecture(architecture, keys.into_iter().filter(|(_, value)| !value.is_null()));
}

/// With the keys of transformers 4, which version 5 reads too.
fn transformers_config(c: &Gemma) -> Value {
    let (d, generation) = (&c.decoder, usize::from(c.generation));
    let mut config = export::transformers_config(d, TYPES[generation - 1], "rms_norm_eps");
    let activation =
        if d.activation.in_transformers() == "gelu_new" { "gelu_pytorch_tanh" } else { d.activation.in_transformers() };
    let mut own = json!({
        "head_dim": d.head_size(), "attention_bias": d.qkv_bias, "hidden_act": activation,
        "hidden_activation": activation, "pad_token_id": 0, "bos_token_id": 2,
    });
    if generation > 1 {
        let kind = |layer| if c.is_global(layer) { "full_attention" } else { "sliding_attention" };
        own["layer_types"] = (0..d.layers).map(kind).collect();
        own["sliding_window"] = d.window.into();
        // transformers wants an integer.
        own["query_pre_attn_scalar"] = (c.query_scalar as u64).into();
        own["attn_logit_softcapping"] = c.attention_cap.map(decimal).into();
        own["final_logit_softcapping"] = c.logit_cap.map(decimal).into();
    }
    if generation == 3 {
        own["model_type"] = "gemma3_text".into();
        own["rope_local_base_freq"] = c.local_rope_theta.into();
        own["sliding_window_pattern"] = period(c).unwrap_or(usual_period(3)).into();
    }
    object(own).into_iter().for_each(|(key, value)| config[key] = value);
    if let Some(scaling) = config["rope_scaling"].as_object_mut() {
        scaling.insert("rope_type".into(), "linear".into());
    }
    config
}
