//! Works out T5's config: sizes from the shapes, and the rest from `config.gin`, `config.json` or a GGUF's header.

use relume_compute::Activation;
use relume_diagnostic::{Diagnostic, Result};
use relume_formats::Checkpoint;

use super::config::Side;
use super::gin;
use super::naming::{Key, Origin};
use crate::contract::{ConfigBuilder, SettingsFile, check, check_causal, decimal, model_type};
use crate::layers::activation::Named;

/// Relative positions set no limit of their own. This one keeps a stray file from attending for hours.
const CONTEXT: usize = 4096;

/// What the shapes tell, or a config in their place.
pub struct Sizes {
    pub vocabulary: usize,
    pub width: usize,
    pub heads: usize,
    pub head_size: usize,
    pub hidden: usize,
    /// The encoder's and the decoder's.
    pub layers: [usize; 2],
    pub buckets: usize,
    pub is_gated: bool,
    pub tied: bool,
    pub bias_per_layer: bool,
}

pub fn from_shapes(origin: Origin, checkpoint: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Result<()> {
    let first = (Side::Encoder, 0);
    let has = |key| checkpoint.get(&origin.name(key)).is_some();
    let is_gated = has(Key::Matrix(first, 1, "wi_0"));
    let is_t5x = matches!(origin, Origin::T5x(_));
    // transformers keeps the shared table in the first layer.
    let bias_per_layer = has(Key::PositionBias(Side::Encoder, Some(usize::from(!is_t5x))))
        || (!is_t5x && has(Key::PositionBias(Side::Decoder, Some(1))));
    let sizes = |key| {
        let shape = origin.shape(checkpoint, key).filter(|shape| shape.len() >= 2);
        let (&last, rest) = shape
            .as_deref()
            .and_then(<[usize]>::split_last)
            .ok_or_else(|| format!("the parameter {} is missing or is not a matrix", origin.name(key)))?;
        Ok::<_, Diagnostic>((rest.iter().fold(1, |product: usize, &size| product.saturating_mul(size)), last))
    };
    if is_t5x {
        gin::check_network(checkpoint.settings.gin.as_ref())?;
    }
    check_kind(origin, checkpoint)?;
    let (vocabulary, width) = sizes(Key::Embedding)?;
    let (heads, buckets) = sizes(Key::PositionBias(Side::Encoder, bias_per_layer.then_some(0)))?;
    let (joined, _) = sizes(Key::Matrix(first, 0, "query"))?;
    let (_, hidden) = sizes(Key::Matrix(first, 1, "wo"))?;
    let layers = [Side::Encoder, Side::Decoder].map(|side| origin.layers(checkpoint, side));
    let (head_size, tied) = (joined / heads.max(1), !has(Key::Head));
    let sizes = Sizes { vocabulary, width, heads, head_size, hidden, layers, buckets, is_gated, tied, bias_per_layer };
    complete(sizes, is_t5x, checkpoint, builder)
}

/// Other types keep most of T5's names, and would otherwise be refused for a parameter that they lack.
fn check_kind(origin: Origin, checkpoint: &Checkpoint) -> Result<()> {
    let kind = model_type(checkpoint).filter(|_| matches!(origin, Origin::Torch { .. } | Origin::Flax));
    if let Some(kind) = kind.filter(|kind| !["t5", "mt5", "umt5"].contains(kind)) {
        return Err(format!(
            "config.json describes a {kind:?} model, which relume does not implement with tensors named like a T5's"
        )
        .into());
    }
    let is_long = |name: &str| ["LocalSelfAttention", "TransientGlobal"].iter().any(|part| name.contains(part));
    check(
        !checkpoint.parameters().any(|tensor| is_long(&tensor.name)),
        "it is a LongT5, which relume does not implement",
    )
}

/// Adds what the side files say.
pub fn complete(sizes: Sizes, is_t5x: bool, checkpoint: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Result<()> {
    let Sizes { vocabulary, width, heads, head_size, hidden, layers, buckets, is_gated, tied, bias_per_layer } = sizes;
    let [encoder_layers, decoder_layers] = layers;
    builder.set("vocabulary", vocabulary);
    builder.set("width", width);
    builder.set("heads", heads);
    builder.set("head_size", head_size);
    builder.set("hidden", hidden);
    builder.set("encoder_layers", encoder_layers);
    builder.set("decoder_layers", decoder_layers);
    builder.set("activations", [(); 0]);
    builder.set("tied", tied);
    builder.set("scale_output", tied);
    builder.set("bias_per_layer", bias_per_layer);
    builder.set("buckets", buckets);
    builder.set("max_distance", 128);
    builder.set("epsilon", 1e-6);
    builder.set("context", CONTEXT);
    builder.set("start_token", 0);
    builder.set("end_tokens", [1]);
    builder.set("extra_ids", ());

    let usual = if is_gated { &[Activation::GeluTanh, Activation::Identity][..] } else { &[Activation::Relu] };
    let usual: Vec<_> = usual.iter().copied().map(Named).collect();
    if checkpoint.settings.header.is_some() {
        // llama.cpp has no others.
        builder.set("activations", usual);
        return read_gguf(checkpoint, &sizes, builder);
    }
    let json = SettingsFile::config_json(checkpoint);
    let activations = match &checkpoint.settings.gin {
        Some(bindings) if is_t5x => gin::read(bindings, decoder_layers > 0, builder),
        _ if json.exists() && !is_t5x => read_json(json, checkpoint, &sizes, builder)?,
        _ => None,
    };
    match activations {
        Some(activations) => builder.accept("activations", activations),
        None => builder.assume("activations", usual, "as is usual for these shapes; no config says"),
    }
    if !is_t5x && !json.exists() {
        builder.assume("scale_output", tied || !is_gated, "as is usual for these shapes; there is no config.json");
    }
    Ok(())
}

/// Returns the activations, if it settles them.
fn read_json(
    json: SettingsFile<'_>,
    checkpoint: &Checkpoint,
    found: &Sizes,
    builder: &mut ConfigBuilder,
) -> Result<Option<Result<Vec<Named>>>> {
    let (has_decoder, lacks_head) = (found.layers[1] > 0, found.tied);
    let model_type: String = json.get("model_type")?.unwrap_or_else(|| "t5".into());
    let sizes = [
        ("vocabulary", "vocab_size"),
        ("width", "d_model"),
        ("heads", "num_heads"),
        ("head_size", "d_kv"),
        ("hidden", "d_ff"),
        ("encoder_layers", "num_layers"),
        ("buckets", "relative_attention_num_buckets"),
    ];
    for (field, key) in sizes {
        builder.compare(field, json.name, key, json.get::<usize>(key)?);
    }
    // transformers 5 writes `tie_word_embeddings: true` for every T5, and says the rest in a key of its own.
    let tie = json.get::<bool>("tie_word_embeddings")?;
    if has_decoder {
        check_causal(json)?;
        let layers = json.any::<usize>(&["num_decoder_layers", "num_layers"])?;
        builder.compare("decoder_layers", json.name, "num_decoder_layers", layers);
        builder.set("tied", lacks_head && tie != Some(false));
    }
    let scale = match &*model_type {
        // transformers 4 scales a tied mT5, as it does a T5. Version 5 calls every mT5 tied, and scales none.
        "mt5" => tie == Some(true) && !is_from_transformers_5(json)?,
        _ => json.get("scale_decoder_outputs")?.or(tie).unwrap_or(true),
    };
    builder.set("scale_output", scale);
    if let Some(distance) = json.get::<usize>("relative_attention_max_distance")? {
        builder.set("max_distance", distance);
    }
    if let Some(epsilon) = json.get::<f64>("layer_norm_epsilon")? {
        builder.set("epsilon", epsilon);
    }
    for source in [json, SettingsFile::generation_json(checkpoint)] {
        if let Some(start) = source.get::<u32>("decoder_start_token_id")? {
            builder.set("start_token", start);
        }
        if let Some(ends) = source.tokens("eos_token_id")? {
            builder.set("end_tokens", ends);
        }
    }

    let default = if model_type == "t5" { "relu" } else { "gated-gelu" };
    let projection: String = json.get("feed_forward_proj")?.unwrap_or_else(|| default.into());
    let gate = projection.strip_prefix("gated-");
    // Where the two keys disagree, transformers' versions differ in which counts, and the tensors tell which did.
    let is_gated = match json.get::<bool>("is_gated_act")? {
        Some(stated) if stated != gate.is_some() && !checkpoint.tensors.is_empty() => found.is_gated,
        stated => stated.unwrap_or(gate.is_some()),
    };
    let implied = if projection == "gated-gelu" { "gelu_new" } else { gate.unwrap_or(&projection) };
    let name: String = json.get("dense_act_fn")?.unwrap_or_else(|| implied.into());
    let first = Named::parse(&name, Activation::GeluErf, json.name);
    Ok(Some(first.map(|first| [first].into_iter().chain(is_gated.then_some(Named(Activation::Identity))).collect())))
}

fn read_gguf(checkpoint: &Checkpoint, found: &Sizes, builder: &mut ConfigBuilder<'_>) -> Result<()> {
    let (whole, header) = (SettingsFile::gguf_header(checkpoint), SettingsFile::gguf_architecture(checkpoint));
    for (field, key) in
        [("width", "embedding_length"), ("heads", "attention.head_count"), ("encoder_layers", "block_count")]
    {
        builder.compare(field, header.name, key, header.get::<usize>(key)?);
    }
    if model_type(checkpoint) == Some("t5") {
        let layers = header.get::<usize>("decoder_block_count")?;
        builder.compare("decoder_layers", header.name, "decoder_block_count", layers);
    }
    if let Some(epsilon) = header.any(&["attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"])? {
        builder.set("epsilon", decimal(epsilon));
    }
    builder.set("context", header.get::<usize>("context_length")?.map_or(CONTEXT, |stated| stated.max(CONTEXT)));
    builder.set("start_token", header.get::<u32>("decoder_start_token_id")?.unwrap_or(0));
    builder.set("end_tokens", whole.tokens("tokenizer.ggml.eos_token_id")?.unwrap_or(vec![1]));
    match header.get::<f32>("logit_scale")? {
        Some(scale) => {
            let is_usual = scale == 1.0 || (scale * (found.width as f32).sqrt() - 1.0).abs() < 1e-5;
            let refusal = format!("{} sets logit_scale = {scale}, which no T5 has", header.name);
            builder.accept("scale_output", check(is_usual, refusal).map(|()| scale != 1.0));
        }
        // llama.cpp's converter keeps a tied head if the source stored a copy.
        None if !found.tied && !found.is_gated => {
            builder.assume("scale_output", true, "as T5 1.0 has it; the GGUF header does not say");
        }
        None => {}
    }
    Ok(())
}

fn is_from_transformers_5(json: SettingsFile<'_>) -> Result<bool> {
    let version = json.get::<String>("transformers_version")?.unwrap_or_default();
    Ok(version.split('.').next().and_then(|major| major.parse::<u32>().ok()).is_some_and(|major| major >= 5))
}
