//! A causal transformer's config, from `config.json` or a GGUF header. Shapes cannot tell its heads or rotation.

use relume_compute::Activation;
use relume_formats::Checkpoint;

use super::naming::Names;
use super::rotary::Scaling;
use crate::activation::Named;
use crate::draft::{Draft, Result, Source, check};
use crate::model_type;
use crate::naming::shape_of;

/// What a model type means by a key that its `config.json` leaves out.
#[derive(Clone, Copy)]
pub struct Defaults {
    pub activation: Activation,
    pub epsilon: f64,
    pub context: usize,
    /// The share of a head that is turned, or else its size. With `None` it is all, whatever a config says.
    pub rotary_share: Option<f64>,
    pub rotary_size: Option<usize>,
    /// Whether the type knows of windows at all.
    pub has_window: bool,
    pub window: Option<usize>,
    /// Whether a window counts only with `use_sliding_window`.
    pub window_is_optional: bool,
    pub qkv_bias: bool,
    /// Whether every other matrix has a bias.
    pub other_biases: bool,
}

/// The sizes that a side file states.
struct Stated {
    width: Option<usize>,
    layers: Option<usize>,
    hidden: Option<usize>,
    vocabulary: Option<usize>,
    tied: bool,
}

pub fn infer(names: &Names, defaults: Defaults, checkpoint: &Checkpoint, draft: &mut Draft) -> Result<()> {
    if let Some(order) = checkpoint.parameters().find(|tensor| tensor.name.ends_with(".g_idx_map")) {
        return Err(format!(
            "{} reorders a GPTQ layer's inputs (act-order), which relume does not implement",
            order.name
        ));
    }
    // For their order.
    ["vocabulary", "width", "layers", "hidden"].into_iter().for_each(|field| draft.set(field, ()));
    let stated = match &checkpoint.settings.header {
        Some(_) => read_gguf(defaults, checkpoint, draft)?,
        None => read_json(defaults, checkpoint, draft)?,
    };

    let embedding = shape_of(checkpoint, &[&names.embedding(checkpoint)]).filter(|shape| shape.len() == 2);
    let width = stated.width.or(embedding.map(|shape| shape[1]));
    let down = names.in_layer(0, names.down, "weight");
    let hidden = stated.hidden.or(shape_of(checkpoint, &[&down]).and_then(|shape| shape.get(1).copied()));
    let layers = names.count_layers(checkpoint);
    draft.require("vocabulary", embedding.map(|shape| shape[0]).or(stated.vocabulary));
    draft.require("width", width);
    draft.set("layers", stated.layers.unwrap_or(layers));
    draft.require("hidden", padded_width(checkpoint, names, width, hidden).or(hidden));

    let json = Source::new("config.json", checkpoint.settings.config.as_ref());
    let has = |module: &str, leaf: &str| checkpoint.get(&names.in_layer(0, module, leaf)).is_some();
    let attention_bias = json.get("attention_bias")? == Some(true) || defaults.other_biases;
    let has_qkv_bias = has(names.qkv[0], "bias") || has(names.fused_qkv, "bias");
    draft.set("qkv_bias", defaults.qkv_bias || attention_bias || has_qkv_bias);
    draft.set("out_bias", attention_bias || has(names.out, "bias"));
    draft.set("mlp_bias", defaults.other_biases || json.get("mlp_bias")? == Some(true) || has(names.down, "bias"));
    let has_head = |leaf: &str| checkpoint.get(&names.last(names.head, layers, leaf)).is_some();
    draft.set("head_bias", defaults.other_biases || has_head("bias"));
    draft.set("head_norms", json.get("qk_layernorm")? == Some(true));
    draft.set("tied", stated.tied && !has_head("weight"));
    Ok(())
}

/// IPEX-LLM pads a fused Qwen2's MLP with zeros, and leaves the config as it was.
fn padded_width(checkpoint: &Checkpoint, names: &Names, width: Option<usize>, hidden: Option<usize>) -> Option<usize> {
    checkpoint
        .get(&names.in_layer(0, names.fused_qkv, "weight"))
        .filter(|_| model_type(checkpoint) == Some("qwen2"))?;
    let up = checkpoint.get(&names.in_layer(0, names.up, "weight"))?;
    let shape = [hidden?.checked_next_multiple_of(256)?, width?];
    let fits = if up.is_unshaped() { up.with_shape(&shape).is_ok() } else { up.shape.as_deref() == Some(&shape) };
    fits.then_some(shape[0])
}

fn read_json(defaults: Defaults, checkpoint: &Checkpoint, draft: &mut Draft) -> Result<Stated> {
    let json = Source::new("config.json", checkpoint.settings.config.as_ref());
    let is_scaled =
        json.raw("rope_scaling").and_then(|scaling| scaling.as_object()).is_some_and(|keys| !keys.is_empty());
    let rope = json.section(if is_scaled { "rope_scaling" } else { "rope_parameters" });
    let anywhere = |key| Ok::<_, String>(json.section("rope_parameters").get::<f64>(key)?.or(json.get(key)?));
    let width = json.any::<usize>(&["hidden_size", "n_embd"])?;
    let heads = json.any::<usize>(&["num_attention_heads", "n_head"])?;
    let head_size = json.get("head_dim")?.or(width.zip(heads).and_then(|(width, heads)| width.checked_div(heads)));
    let share = anywhere("partial_rotary_factor")?;
    let share = defaults.rotary_share.map_or(1.0, |usual| share.unwrap_or(usual));
    let rotary_size = json
        .get("rotary_dim")?
        .filter(|_| defaults.rotary_share.is_some())
        .or(defaults.rotary_size.zip(head_size).map(|(size, head)| size.min(head)));
    let context = json.any(&["max_position_embeddings", "n_positions"])?.unwrap_or(defaults.context);

    draft.require("heads", heads);
    draft.set("key_value_heads", json.any(&["num_key_value_heads", "n_head_kv"])?.or(heads));
    draft.set("head_size", head_size);
    let activation = match json.any::<String>(&["hidden_act", "activation_function"])? {
        Some(name) => Named::parse(&name, Activation::GeluErf).map_err(|error| format!("config.json: {error}")),
        None => Ok(Named(defaults.activation)),
    };
    draft.accept("activation", activation);
    draft.set(
        "epsilon",
        json.any(&["rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"])?.unwrap_or(defaults.epsilon),
    );
    let rotary_size = rotary_size.or(head_size.map(|size| (size as f64 * share) as usize));
    if share == 1.0 {
        draft.set("rotary_size", rotary_size)
    } else {
        draft.require("rotary_size", rotary_size)
    }
    draft.set("rope_theta", anywhere("rope_theta")?.unwrap_or(10_000.0));
    draft.accept("rope_scaling", Scaling::from_json(json, rope, context));
    read_window(json, defaults, draft)?;
    draft.set("context", context);
    let generation = Source::new("generation_config.json", checkpoint.settings.generation.as_ref());
    draft.set("end_tokens", generation.tokens("eos_token_id")?.or(json.tokens("eos_token_id")?).unwrap_or_default());

    for field in ["activation", "epsilon", "rope_theta", "context"].into_iter().filter(|_| !json.exists()) {
        draft.assume(field, draft.fields[field].clone(), "the usual value; there is no config.json");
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

fn read_window(json: Source<'_>, defaults: Defaults, draft: &mut Draft) -> Result<()> {
    let stated = if json.raw("sliding_window").is_some() { json.get("sliding_window")? } else { defaults.window };
    let is_used =
        defaults.has_window && (!defaults.window_is_optional || json.get("use_sliding_window")? == Some(true));
    draft.set("window", stated.filter(|_| is_used));
    let from_layer = match json.get::<Vec<String>>("layer_types")? {
        Some(kinds) => {
            let full = kinds.iter().take_while(|kind| *kind == "full_attention").count();
            let then_sliding = kinds[full..].iter().all(|kind| kind == "sliding_attention");
            check(then_sliding, "config.json: layer_types must be full layers, then sliding ones").map(|()| full)
        }
        None if defaults.window_is_optional => Ok(json.get("max_window_layers")?.unwrap_or(28)),
        None => Ok(0),
    };
    draft.accept("window_from_layer", from_layer);
    Ok(())
}

fn read_gguf(defaults: Defaults, checkpoint: &Checkpoint, draft: &mut Draft) -> Result<Stated> {
    let whole = Source::new("the GGUF header", checkpoint.settings.header.as_ref());
    let prefix = format!("{}.", model_type(checkpoint).unwrap_or_default());
    let header = whole.with_prefix(&prefix);
    let (width, heads) = (header.need::<usize>("embedding_length")?, header.need::<usize>("attention.head_count")?);
    let head_size = header.get("attention.key_length")?.or(width.checked_div(heads));
    let epsilon = header.any::<f32>(&["attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"])?;

    draft.set("heads", heads);
    draft.set("key_value_heads", header.get("attention.head_count_kv")?.unwrap_or(heads));
    draft.set("head_size", head_size);
    draft.set("activation", Named(defaults.activation));
    // By way of its shortest decimal form, so that 1e-5 does not show as 9.999999747378752e-6.
    draft.set("epsilon", epsilon.and_then(|epsilon| epsilon.to_string().parse().ok()).unwrap_or(defaults.epsilon));
    draft.set("rotary_size", header.get("rope.dimension_count")?.or(head_size));
    draft.set("rope_theta", header.get("rope.freq_base")?.unwrap_or(10_000.0));
    draft.accept("rope_scaling", Scaling::from_gguf(header, checkpoint));
    draft.set("window", header.get::<usize>("attention.sliding_window")?.filter(|&window| window > 0));
    draft.set("window_from_layer", 0);
    draft.set("context", header.get("context_length")?.unwrap_or(defaults.context));
    draft.set("end_tokens", whole.tokens("tokenizer.ggml.eos_token_id")?.unwrap_or_default());
    let (layers, hidden) = (header.get("block_count")?, header.get("feed_forward_length")?);
    Ok(Stated { width: Some(width), layers, hidden, vocabulary: None, tied: true })
}
