//! A fresh T5, with T5X's initialisers.

use relume_diagnostic::{Diagnostic, Result};
use relume_formats::Checkpoint;
use relume_formats::gin::Value;

use super::config::Config;
use super::gin;
use super::infer::{self, Sizes};
use super::naming::{self, Origin, T5xLayout};
use crate::contract::Initialiser::{self, Constant, Normal, TruncatedNormal, Uniform};
use crate::contract::{ConfigBuilder, Naming, Parameter, SettingsFile, check, model_type};

/// With all of these at hand, an included file that is not found can only be about the run.
const SHAPING: [&str; 9] = [
    "vocab_size",
    "emb_dim",
    "num_heads",
    "head_dim",
    "mlp_dim",
    "num_encoder_layers",
    "num_decoder_layers",
    "mlp_activations",
    "logits_via_embedding",
];

/// From `config.json` or `config.gin` alone. `None` if neither is a T5's.
pub fn config(source: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Option<Result<Config>> {
    let sizes = match (&source.settings.gin, model_type(source)) {
        (Some(bindings), _) => gin::check_network(Some(bindings)).and_then(|()| of_gin(bindings)),
        (_, Some(kind @ ("t5" | "mt5" | "umt5"))) => of_json(source, kind),
        _ => return None,
    };
    Some(sizes.and_then(|sizes| {
        infer::complete(sizes, source.settings.gin.is_some(), source, builder)?;
        // transformers 5 calls every T5 tied, and only the scaling tells which are.
        builder.set("tied", builder.fields["scale_output"].clone());
        Config::finish(builder)
    }))
}

fn of_gin(gin: &relume_formats::gin::Gin) -> Result<Sizes> {
    if let Some(lost) = gin.includes().first() {
        let remedy = "run this from the folder that the path starts at, such as a clone of T5X, or put the file there";
        let is_whole = SHAPING.iter().all(|option| gin.get(&format!("T5Config.{option}")).is_some());
        check(is_whole, Diagnostic::file(format!("it includes {lost:?}, which is not found")).remedy(remedy))?;
    }
    let size = |option: &str, default: Option<usize>| match gin.get(&format!("T5Config.{option}")) {
        Some(&Value::Int(size)) => usize::try_from(size).map_err(|_| format!("T5Config.{option} is negative")),
        Some(other) => Err(format!("T5Config.{option} is {other}, and must be a number")),
        None => default.ok_or_else(|| format!("T5Config.{option} is missing")),
    };
    Ok(Sizes {
        vocabulary: size("vocab_size", None)?,
        width: size("emb_dim", Some(512))?,
        heads: size("num_heads", Some(8))?,
        head_size: size("head_dim", Some(64))?,
        hidden: size("mlp_dim", Some(2048))?,
        layers: [size("num_encoder_layers", Some(6))?, size("num_decoder_layers", Some(6))?],
        buckets: 32,
        is_gated: false,
        tied: gin.get("T5Config.logits_via_embedding") == Some(&Value::Bool(true)),
        bias_per_layer: gin.imports().iter().any(|module| module.contains("scalable_t5")),
    })
}

fn of_json(source: &Checkpoint, model_type: &str) -> Result<Sizes> {
    let json = SettingsFile::new("the config", source.settings.config.as_ref());
    let layers = json.need("num_layers")?;
    let classes = json.get::<Vec<String>>("architectures")?.unwrap_or_default();
    let has_decoder = !classes.iter().any(|class| class.ends_with("EncoderModel"));
    Ok(Sizes {
        vocabulary: json.need("vocab_size")?,
        width: json.need("d_model")?,
        heads: json.need("num_heads")?,
        head_size: json.need("d_kv")?,
        hidden: json.need("d_ff")?,
        layers: [layers, if has_decoder { json.get("num_decoder_layers")?.unwrap_or(layers) } else { 0 }],
        buckets: json.get("relative_attention_num_buckets")?.unwrap_or(32),
        is_gated: false,
        tied: true,
        bias_per_layer: model_type == "umt5",
    })
}

pub fn naming(c: &Config) -> Naming {
    naming::parameters(Origin::T5x(T5xLayout::usual(false)), c)
}

pub fn initialiser(c: &Config, Parameter { name, shape, .. }: &Parameter) -> Initialiser {
    let over_root = |fan: usize| (fan as f32).sqrt().recip();
    match name.rsplit('.').next().unwrap_or_default() {
        "norm" => Constant(1.0),
        "embedding" => Normal(1.0),
        "position_bias" => Uniform((6.0 / (c.heads + c.buckets) as f32).sqrt()),
        // This stands in for the division that T5's attention omits.
        "query" => Normal(over_root(c.width * c.head_size)),
        "key" | "value" | "out" => Normal(over_root(shape[1])),
        _ => TruncatedNormal(over_root(shape[1])),
    }
}
