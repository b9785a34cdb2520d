//! Works out Gemma's config: from `config.json`, from a GGUF header, or from the shapes of an Orbax tree.

use relume_compute::Activation;
use relume_diagnostic::{Diagnostic, Result};
use relume_formats::Checkpoint;
use serde_json::{Value, json};

use super::config::{Gemma, ROPE_THETA, every, usual_period, usual_query_scalar};
use super::orbax::Tree;
use crate::contract::{ConfigBuilder, Fields, MOST_LAYERS, SettingsFile, check, object};
use crate::layers::causal::{self, Defaults, Names};

const DEFAULTS: Defaults = Defaults {
    activation: Activation::GeluTanh,
    context: 8192,
    switches: &["attention_bias"],
    has_window: true,
    ..Defaults::USUAL
};

/// Gemma 3's published models by their layers and width, with what no shape tells: window, RoPE factor and context.
const GEMMA_3: [([usize; 2], [usize; 3]); 5] = [
    ([18, 640], [512, 1, 32_768]),
    ([26, 1152], [512, 1, 32_768]),
    ([34, 2560], [1024, 8, 131_072]),
    ([48, 3840], [1024, 8, 131_072]),
    ([62, 5376], [1024, 8, 131_072]),
];
/// Gemma 2's, which all have a window of 4096.
const GEMMA_2: [[usize; 2]; 3] = [[26, 2304], [42, 3584], [46, 4608]];
/// The pieces of the smaller published vocabulary. A model with fewer rows has no `<end_of_turn>` that we know of.
const PIECES: usize = 256_000;

pub fn from_settings(
    generation: u8,
    names: &Names,
    checkpoint: &Checkpoint,
    builder: &mut ConfigBuilder<'_>,
) -> Result<Gemma> {
    if checkpoint.settings.header.is_some() {
        read_gguf(generation, names, checkpoint, builder)?;
    } else {
        read_json(generation, text_keys(checkpoint), names, checkpoint, builder)?;
    }
    Gemma::finish(generation, builder)
}

/// The keys of `config.json` that are about the text model.
fn text_keys(checkpoint: &Checkpoint) -> Fields {
    let whole = SettingsFile::config_json(checkpoint);
    let text = whole.raw("text_config").and_then(Value::as_object).or(checkpoint.settings.config.as_ref());
    let mut keys = text.cloned().unwrap_or_default();
    // Beside a vision tower, these stand at the top level.
    for key in ["eos_token_id", "tie_word_embeddings"] {
        keys.extend(whole.raw(key).filter(|value| !value.is_null()).map(|value| (key.into(), value.clone())));
    }
    keys
}

fn read_gguf(generation: u8, names: &Names, checkpoint: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Result<()> {
    causal::infer(names, Defaults { head_norms: generation == 3, ..DEFAULTS }, checkpoint, builder)?;
    let header = SettingsFile::gguf_architecture(checkpoint);
    let sizes = ["layers", "width", "heads", "head_size"].map(|field| size(builder, field));
    let (is_2, is_3) = (generation == 2, generation == 3);
    if is_2 && builder.fields["window"].is_null() {
        builder.set("window", 4096);
    }
    let period = header.get("attention.sliding_window_pattern")?.unwrap_or(usual_period(generation));
    let cap =
        |key, usual: f64| Ok::<_, Diagnostic>(header.get(key)?.or(is_2.then_some(usual)).filter(|&cap| cap != 0.0));
    builder.set("global_layers", every(period, sizes[0].min(MOST_LAYERS)));
    builder.set("query_scalar", usual_query_scalar(generation, sizes));
    move_rope_scaling(builder);
    // llama.cpp writes Gemma 2's one base under both keys, and scales its local layers too.
    let local = header.get::<f64>("rope.freq_base_swa")?.filter(|&theta| is_3 || builder.fields["rope_theta"] != theta);
    builder.set("local_rope_theta", local.or(is_3.then_some(ROPE_THETA)));
    builder.set("attention_cap", cap("attn_logit_softcapping", 50.0)?.filter(|_| is_2));
    builder.set("logit_cap", cap("final_logit_softcapping", 30.0)?);
    Ok(())
}

/// An Orbax tree has no config, so one is made up from its shapes and the published models.
pub fn from_tree(tree: &Tree<'_>, builder: &mut ConfigBuilder<'_>) -> Result<Gemma> {
    let (generation, sizes) = (tree.generation()?, tree.sizes()?);
    let (model, head_size) = ([sizes.layers, sizes.width], sizes.head_size);
    let published = GEMMA_3.into_iter().find(|(own, _)| generation == 3 && *own == model).map(|(_, settings)| settings);
    let is_known = generation == 1 || published.is_some() || (generation == 2 && GEMMA_2.contains(&model));
    let [window, rope_factor, context] = published.unwrap_or([if generation == 3 { 1024 } else { 4096 }, 1, 8192]);
    let end_of_turn = (sizes.vocabulary >= PIECES).then_some(if generation == 3 { 106 } else { 107 });
    let end_tokens: Vec<u32> = [1].into_iter().chain(end_of_turn).collect();
    let usual_scalar = usual_query_scalar(generation, [sizes.layers, sizes.width, sizes.heads, head_size]);
    let stated = json!({
        "vocab_size": sizes.vocabulary, "hidden_size": sizes.width, "num_hidden_layers": sizes.layers,
        "intermediate_size": sizes.hidden, "num_attention_heads": sizes.heads, "head_dim": head_size,
        "num_key_value_heads": sizes.key_value_heads, "max_position_embeddings": context, "sliding_window": window,
        "query_pre_attn_scalar": if is_known { usual_scalar } else { head_size as f64 },
        "eos_token_id": end_tokens,
        "rope_scaling": {"rope_type": "linear", "factor": rope_factor},
    });
    read_json(generation, object(stated), &Names::TRANSFORMERS, tree.checkpoint, builder)?;
    let guessed = ["window", "query_scalar", "rope_factor"].into_iter().take(generation.into());
    for field in guessed.filter(|_| !is_known) {
        let because = "as the tree has no config, and its shapes are those of no published Gemma";
        builder.assume(field, builder.fields[field].clone(), because);
    }
    let c = Gemma::finish(generation, builder)?;
    let has_biases = [c.decoder.qkv_bias, c.decoder.out_bias, c.decoder.mlp_bias, c.decoder.head_bias].contains(&true);
    check(!has_biases, "its config asks for biases, and the gemma library's tree has none").map(|()| c)
}

/// What transformers means by the keys that a config leaves out, as the `text_config` of the published ones does.
fn usual_keys(generation: u8) -> Fields {
    let mut keys = object(json!({
        "vocab_size": 256_000, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "eos_token_id": 1,
        "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window": 4096,
    }));
    let own = match generation {
        1 => json!({
            "hidden_size": 3072, "intermediate_size": 24_576, "num_hidden_layers": 28, "num_attention_heads": 16,
            "num_key_value_heads": 16,
        }),
        2 => json!({"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}),
        _ => json!({"vocab_size": 262_208, "max_position_embeddings": 131_072, "rope_theta": 1e6}),
    };
    keys.extend(object(own));
    keys
}

fn read_json(
    generation: u8,
    stated: Fields,
    names: &Names,
    checkpoint: &Checkpoint,
    builder: &mut ConfigBuilder<'_>,
) -> Result<()> {
    let mut keys = usual_keys(generation);
    keys.extend(stated);
    // Only Gemma 1 reads `hidden_act`, and its `gelu` has always meant the tanh form.
    let old = keys.shift_remove("hidden_act").filter(|name| generation == 1 && name != "gelu");
    let activation = keys.shift_remove("hidden_activation").filter(|name| !name.is_null()).or(old);
    keys.extend(activation.map(|name| ("hidden_act".into(), name)));
    let layer_types = keys.shift_remove("layer_types").filter(|kinds| !kinds.is_null());
    let local_rope = if generation == 3 { split_rope(&mut keys) } else { None };

    let json = SettingsFile::new("config.json", Some(&keys));
    let defaults = Defaults { head_norms: generation == 3, has_window: generation > 1, ..DEFAULTS };
    causal::infer_from(json, names, defaults, checkpoint, builder)?;
    let (layers, period) = (size(builder, "layers").min(MOST_LAYERS), json.get("sliding_window_pattern")?);
    let period = period.filter(|_| generation == 3).unwrap_or(usual_period(generation));
    builder.set("global_layers", every(period, layers));
    if let Some(kinds) = layer_types.filter(|_| generation > 1) {
        builder.accept("global_layers", global_layers(&kinds, layers));
    }
    builder.set("query_scalar", json.get::<f64>(if generation == 1 { "head_dim" } else { "query_pre_attn_scalar" })?);
    move_rope_scaling(builder);
    let local = SettingsFile::new("config.json", local_rope.as_ref());
    let is_plain = local.any::<String>(&["rope_type", "type"])?.is_none_or(|kind| kind == "default");
    check(is_plain, "config.json scales the RoPE of the local layers, which relume does not implement")?;
    let theta = local.get("rope_theta")?.or(json.get("rope_local_base_freq")?).unwrap_or(ROPE_THETA);
    builder.set("local_rope_theta", (generation == 3).then_some(theta));
    // transformers' Gemma 3 has the key for the scores, and never applies it.
    builder.set("attention_cap", json.get::<f64>("attn_logit_softcapping")?.filter(|_| generation == 2));
    builder.set("logit_cap", json.get::<f64>("final_logit_softcapping")?.filter(|_| generation > 1));
    Ok(())
}

/// transformers 5 has RoPE settings for each kind of layer. Leaves the global ones in `keys`, and returns the local.
fn split_rope(keys: &mut Fields) -> Option<Fields> {
    let both = keys.shift_remove("rope_parameters")?;
    let [global, local] = ["full_attention", "sliding_attention"].map(|kind| both.get(kind)?.as_object().cloned());
    let mut global = global.unwrap_or_default();
    global.extend(keys.get("rope_scaling").and_then(Value::as_object).cloned().unwrap_or_default());
    keys.insert("rope_scaling".into(), global.into());
    local
}

fn global_layers(kinds: &Value, layers: usize) -> Result<Vec<usize>> {
    let is_known = |kind: &Value| kind == "full_attention" || kind == "sliding_attention";
    let kinds = kinds.as_array().filter(|kinds| kinds.len() == layers && kinds.iter().all(is_known));
    let kinds = kinds.ok_or("config.json: layer_types must call each layer full_attention or sliding_attention")?;
    Ok((0..layers).filter(|&layer| kinds[layer] == "full_attention").collect())
}

/// Gemma says these two things its own way: by `rope_factor`, and by `global_layers`.
fn move_rope_scaling(builder: &mut ConfigBuilder<'_>) {
    builder.fields.shift_remove("window_from_layer");
    let factor = match builder.fields.shift_remove("rope_scaling").unwrap_or_default() {
        Value::Null => Ok(Value::from(1.0)),
        scaling if scaling["type"] == "linear" => Ok(scaling["factor"].clone()),
        scaling => {
            Err(format!("it asks for the rope scaling {}, and relume's Gemma has only linear", scaling["type"]).into())
        }
    };
    builder.accept("rope_factor", factor);
}

fn size(builder: &ConfigBuilder<'_>, field: &str) -> usize {
    builder.fields[field].as_u64().map_or(0, |size| size as usize)
}
