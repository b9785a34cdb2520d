//! A causal transformer's config, from `config.json` or a GGUF header. Shapes cannot tell its heads or rotation.

use relume_compute::Activation;
use relume_diagnostic::{Diagnostic, Result};
use relume_formats::Checkpoint;

use super::naming::Names;
use crate::contract::{ConfigBuilder, SettingsFile, check, check_causal, decimal, shape_of};
use crate::layers::activation::Named;
use crate::layers::rope::Scaling;

/// What a model type means by a key that its `config.json` leaves out.
#[derive(Clone, Copy)]
pub struct Defaults {
    pub activation: Activation,
    pub epsilon: f64,
    /// The keys that can give it. Another type's key is ignored, as transformers ignores it.
    pub epsilon_keys: &'static [&'static str],
    /// The switches that the type has, of `attention_bias`, `mlp_bias` and `qk_layernorm`.
    pub switches: &'static [&'static str],
    pub end_token: Option<u32>,
    pub context: usize,
    /// With `None` it is `width / heads`.
    pub head_size: Option<usize>,
    /// The fraction of a head that is rotated, or else its size. With `None` it is all, whatever a config says.
    pub rotary_fraction: Option<f64>,
    pub rotary_size: Option<usize>,
    /// Whether the type knows of windows at all.
    pub has_window: bool,
    pub window: Option<usize>,
    /// Whether a window counts only with `use_sliding_window`.
    pub window_is_optional: bool,
    pub qkv_bias: bool,
    /// Whether every other matrix has a bias.
    pub other_biases: bool,
    /// Whether the queries and keys are always normalised, head by head.
    pub head_norms: bool,
}

impl Defaults {
    /// What most types in transformers have.
    pub const USUAL: Self = Self {
        activation: Activation::Silu,
        epsilon: 1e-6,
        epsilon_keys: &["rms_norm_eps"],
        switches: &[],
        end_token: None,
        context: 2048,
        head_size: None,
        rotary_fraction: None,
        rotary_size: None,
        has_window: false,
        window: None,
        window_is_optional: false,
        qkv_bias: false,
        other_biases: false,
        head_norms: false,
    };
}

/// The sizes that a side file states.
struct Stated {
    width: Option<usize>,
    layers: Option<usize>,
    hidden: Option<usize>,
    vocabulary: Option<usize>,
    tied: bool,
}

pub fn infer(
    names: &Names,
    defaults: Defaults,
    checkpoint: &Checkpoint,
    builder: &mut ConfigBuilder<'_>,
) -> Result<()> {
    infer_from(SettingsFile::config_json(checkpoint), names, defaults, checkpoint, builder)
}

/// The same, with `json` in the place of the checkpoint's `config.json`.
pub fn infer_from(
    json: SettingsFile<'_>,
    names: &Names,
    defaults: Defaults,
    checkpoint: &Checkpoint,
    builder: &mut ConfigBuilder<'_>,
) -> Result<()> {
    if let Some(order) = checkpoint.parameters().find(|tensor| tensor.name.ends_with(".g_idx_map")) {
        return Err(format!(
            "{} reorders a GPTQ layer's inputs (act-order), which relume does not implement",
            order.name
        )
        .into());
    }
    // `inspect` shows fields in the order in which they are first set.
    ["vocabulary", "width", "layers", "hidden"].into_iter().for_each(|field| builder.set(field, ()));
    let stated = match &checkpoint.settings.header {
        Some(_) => read_gguf(defaults, checkpoint, builder)?,
        None => read_json(json, defaults, checkpoint, builder)?,
    };

    let embedding = shape_of(checkpoint, &names.embedding(checkpoint)).filter(|shape| shape.len() == 2);
    let width = stated.width.or(embedding.map(|shape| shape[1]));
    let down = names.in_layer(0, names.down, "weight");
    let hidden = stated.hidden.or(shape_of(checkpoint, &down).and_then(|shape| shape.get(1).copied()));
    let layers = names.count_layers(checkpoint);
    builder.require("vocabulary", embedding.map(|shape| shape[0]).or(stated.vocabulary));
    builder.require("width", width);
    builder.set("layers", stated.layers.unwrap_or(layers));
    builder.require("hidden", hidden);

    let has = |module: &str, leaf: &str| checkpoint.get(&names.in_layer(0, module, leaf)).is_some();
    let is_on = |key| Ok::<_, Diagnostic>(defaults.switches.contains(&key) && json.get(key)? == Some(true));
    let attention_bias = is_on("attention_bias")? || defaults.other_biases;
    let has_qkv_bias = has(names.qkv[0], "bias") || has(names.fused_qkv, "bias");
    builder.set("qkv_bias", defaults.qkv_bias || attention_bias || has_qkv_bias);
    builder.set("out_bias", attention_bias || has(names.out, "bias"));
    builder.set("mlp_bias", defaults.other_biases || is_on("mlp_bias")? || has(names.down, "bias"));
    let has_head = |leaf: &str| checkpoint.get(&names.last(names.head, layers, leaf)).is_some();
    builder.set("head_bias", defaults.other_biases || has_head("bias"));
    builder.set("head_norms", defaults.head_norms || is_on("qk_layernorm")?);
    builder.set("tied", stated.tied && !has_head("weight"));
    Ok(())
}

fn read_json(
    json: SettingsFile<'_>,
    defaults: Defaults,
    checkpoint: &Checkpoint,
    builder: &mut ConfigBuilder<'_>,
) -> Result<Stated> {
    check_causal(json)?;
    // The older key replaces the newer one whole, and what is inside either outranks the top level.
    let rope = json.section(if json.section("rope_scaling").has_keys() { "rope_scaling" } else { "rope_parameters" });
    let anywhere = |key| Ok::<_, Diagnostic>(rope.get::<f64>(key)?.or(json.get(key)?));
    let width = json.any::<usize>(&["hidden_size", "n_embd"])?;
    let heads = json.any::<usize>(&["num_attention_heads", "n_head"])?;
    let head_size = json
        .get("head_dim")?
        .or(defaults.head_size)
        .or(width.zip(heads).and_then(|(width, heads)| width.checked_div(heads)));
    let fraction = anywhere("partial_rotary_factor")?;
    let fraction = defaults.rotary_fraction.map_or(1.0, |usual| fraction.unwrap_or(usual));
    let rotary_size = json
        .get("rotary_dim")?
        .filter(|_| defaults.rotary_fraction.is_some())
        .or(defaults.rotary_size.zip(head_size).map(|(size, head)| size.min(head)));
    let context = json.any(&["max_position_embeddings", "n_positions"])?.unwrap_or(defaults.context);

    builder.require("heads", heads);
    builder.set("key_value_heads", json.any(&["num_key_value_heads", "n_head_kv"])?.or(heads));
    builder.set("head_size", head_size);
    let activation = match json.any::<String>(&["hidden_act", "activation_function"])? {
        Some(name) => Named::parse(&name, Activation::GeluErf, json.name),
        None => Ok(Named(defaults.activation)),
    };
    builder.accept("activation", activation);
    builder.set("epsilon", json.any(defaults.epsilon_keys)?.unwrap_or(defaults.epsilon));
    let rotary_size = rotary_size.or(head_size.map(|size| (size as f64 * fraction) as usize));
    if fraction == 1.0 {
        builder.set("rotary_size", rotary_size)
    } else {
        builder.require("rotary_size", rotary_size)
    }
    builder.set("rope_theta", anywhere("rope_theta")?.unwrap_or(10_000.0));
    let scaling = Scaling::from_json(json, rope, context);
    let context = scaling.iter().flatten().fold(context, |stated, scaling| scaling.context(stated));
    builder.accept("rope_scaling", scaling);
    read_window(json, defaults, builder)?;
    builder.set("context", context);
    let ends = SettingsFile::generation_json(checkpoint).tokens("eos_token_id")?.or(json.tokens("eos_token_id")?);
    let usual_end = defaults.end_token.filter(|_| json.exists() && json.raw("eos_token_id").is_none());
    builder.set("end_tokens", ends.unwrap_or(Vec::from_iter(usual_end)));

    for field in ["activation", "epsilon", "rope_theta", "context"].into_iter().filter(|_| !json.exists()) {
        builder.assume(field, builder.fields[field].clone(), "the usual value; there is no config.json");
    }

    let implied_hidden = json.get::<usize>("n_embd")?.map(|width| width.saturating_mul(4));
    Ok(Stated {
        width,
        layers: json.any(&["num_hidden_layers", "n_layer"])?,
        hidden: json.any(&["intermediate_size", "n_inner"])?.or(implied_hidden),
        vocabulary: json.get("vocab_size")?,
        tied: json.get("tie_word_embeddings")?.unwrap_or(false),
    })
}

fn read_window(json: SettingsFile<'_>, defaults: Defaults, builder: &mut ConfigBuilder<'_>) -> Result<()> {
    let stated = if json.raw("sliding_window").is_some() { json.get("sliding_window")? } else { defaults.window };
    let is_used =
        defaults.has_window && (!defaults.window_is_optional || json.get("use_sliding_window")? == Some(true));
    builder.set("window", stated.filter(|_| is_used));
    let from_layer = match json.get::<Vec<String>>("layer_types")? {
        Some(kinds) => {
            let full = kinds.iter().take_while(|kind| *kind == "full_attention").count();
            let then_sliding = kinds[full..].iter().all(|kind| kind == "sliding_attention");
            check(then_sliding, "config.json: layer_types must be full layers, then sliding ones").map(|()| full)
        }
        None if defaults.window_is_optional => Ok(json.get("max_window_layers")?.unwrap_or(28)),
        None => Ok(0),
    };
    builder.accept("window_from_layer", from_layer);
    Ok(())
}

fn read_gguf(defaults: Defaults, checkpoint: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Result<Stated> {
    let (whole, header) = (SettingsFile::gguf_header(checkpoint), SettingsFile::gguf_architecture(checkpoint));
    check_causal(header)?;
    check_gguf_attention(header)?;
    let (width, heads) = (header.need::<usize>("embedding_length")?, header.need::<usize>("attention.head_count")?);
    let head_size = header.get("attention.key_length")?.or(width.checked_div(heads));
    let epsilon = header.any::<f32>(&["attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"])?;

    builder.set("heads", heads);
    builder.set("key_value_heads", header.get("attention.head_count_kv")?.unwrap_or(heads));
    builder.set("head_size", head_size);
    builder.set("activation", Named(defaults.activation));
    builder.set("epsilon", epsilon.map_or(defaults.epsilon, decimal));
    let rotary_size = header.get("rope.dimension_count")?.or(head_size);
    let context = header.get("context_length")?.unwrap_or(defaults.context);
    builder.set("rotary_size", rotary_size);
    builder.set("rope_theta", header.get("rope.freq_base")?.unwrap_or(10_000.0));
    let scaling = Scaling::from_gguf(header, checkpoint, rotary_size.unwrap_or(0), context);
    let context = scaling.iter().flatten().fold(context, |stated, scaling| scaling.context(stated));
    builder.accept("rope_scaling", scaling);
    builder.set("window", header.get::<usize>("attention.sliding_window")?.filter(|&window| window > 0));
    builder.set("window_from_layer", 0);
    builder.set("context", context);
    builder.set("end_tokens", whole.tokens("tokenizer.ggml.eos_token_id")?.unwrap_or_default());
    let (layers, hidden) = (header.get("block_count")?, header.get("feed_forward_length")?);
    Ok(Stated { width: Some(width), layers, hidden, vocabulary: None, tied: true })
}

/// Refuses the keys with which llama.cpp's attention would differ from ours.
fn check_gguf_attention(header: SettingsFile<'_>) -> Result<()> {
    for key in ["attention.max_alibi_bias", "attention.clamp_kqv", "attention.scale", "expert_count"] {
        let value = header.get::<f64>(key)?.unwrap_or(0.0);
        check(value == 0.0, format!("{} sets {key} = {value}, which relume does not implement", header.name))?;
    }
    let sizes = header.get::<usize>("attention.key_length")?.zip(header.get::<usize>("attention.value_length")?);
    check(
        sizes.is_none_or(|(keys, values)| keys == values),
        "its keys and values differ in size, which relume does not implement",
    )
}
