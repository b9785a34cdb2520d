//! What `config.gin` says of the network.

use relume_compute::Activation;
use relume_formats::gin::{Gin, Value};

use crate::activation::Named;
use crate::draft::{Draft, Result};

const FILE: &str = "config.gin";

/// Our field for each size of `T5Config`.
const SIZES: [(&str, &str); 7] = [
    ("vocabulary", "vocab_size"),
    ("width", "emb_dim"),
    ("heads", "num_heads"),
    ("head_size", "head_dim"),
    ("hidden", "mlp_dim"),
    ("encoder_layers", "num_encoder_layers"),
    ("decoder_layers", "num_decoder_layers"),
];

/// The other fields of `T5Config` that are read, or that leave the f32 result alone.
const UNDERSTOOD: [&str; 8] = [
    "mlp_activations",
    "logits_via_embedding",
    "scan_layers",
    "param_scan_axis",
    "dtype",
    "dropout_rate",
    "float32_attention_logits",
    "remat_policy",
];

/// The classes of the network. The rest of a gin file is about data, training and devices.
const NETWORK: [&str; 12] = [
    "T5Config",
    "Transformer",
    "Encoder",
    "Decoder",
    "EncoderLayer",
    "DecoderLayer",
    "MultiHeadDotProductAttention",
    "MlpBlock",
    "DenseGeneral",
    "Embed",
    "LayerNorm",
    "RelativePositionBiases",
];

/// Refuses a network other than T5X's own, as it comes.
pub fn check_network(gin: Option<&Gin>) -> Result<()> {
    let Some(gin) = gin else { return Ok(()) };
    if gin.imports().iter().chain(gin.includes()).any(|name| name.starts_with("flaxformer")) {
        return Err(format!("{FILE} builds its network with flaxformer, which relume does not implement"));
    }
    for (key, value) in gin.bindings() {
        let (class, option) = key.split_once('.').unwrap_or_default();
        let is_other = |wanted: &str| matches!(value, Value::Reference(name) if name.trim_end_matches("()").rsplit(['.', '/']).next() != Some(wanted));
        if (class.ends_with("Model") && option == "module" && is_other("Transformer"))
            || (key == "Transformer.config" && is_other("T5Config"))
        {
            return Err(format!(
                "{FILE} sets {key} = {value}, a network other than T5X's own, which relume does not implement"
            ));
        }
        let is_known = match class {
            "T5Config" => UNDERSTOOD.contains(&option) || SIZES.iter().any(|&(_, size)| size == option),
            _ => ["config", "dtype"].contains(&option) || option.ends_with("_init") || option.ends_with("dropout_rate"),
        };
        if NETWORK.contains(&class) && !is_known {
            return Err(format!(
                "{FILE} sets {key} = {value}, which relume does not implement; remove it if it leaves the maths alone"
            ));
        }
    }
    Ok(())
}

/// Holds the file against the shapes, and returns the activations if it names them.
pub fn read(gin: &Gin, has_decoder: bool, draft: &mut Draft) -> Option<Result<Vec<Named>>> {
    let option = |name: &str| gin.get(&format!("T5Config.{name}"));
    for (field, key) in SIZES.into_iter().filter(|&(field, _)| has_decoder || field != "decoder_layers") {
        if let Some(Value::Int(size)) = option(key) {
            draft.compare(field, FILE, key, Some(size));
        }
    }
    if let (Some(Value::Bool(tied)), true) = (option("logits_via_embedding"), has_decoder) {
        draft.compare("tied", FILE, "logits_via_embedding", Some(tied));
    }
    if let Some(Value::Int(count)) = gin.get("SentencePieceVocabulary.extra_ids") {
        draft.set("extra_ids", count);
    } else if gin.bindings().any(|(_, value)| value.to_string().contains("get_default_vocabulary")) {
        draft.set("extra_ids", 100);
    }

    let activation = |value: &Value| match value {
        Value::Text(name) => Named::parse(name, Activation::GeluTanh).map_err(|error| format!("{FILE}: {error}")),
        other => Err(format!("{FILE}: the activation {other} is not a name; give it with --set activations=…")),
    };
    option("mlp_activations").map(|value| match value {
        Value::List(names) => names.iter().map(activation).collect(),
        other => Err(format!("{FILE}: mlp_activations = {other} is not a list; give it with --set activations=…")),
    })
}
