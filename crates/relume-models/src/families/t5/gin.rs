//! What `config.gin` says of the network, and the file that says it of a config.

use relume_compute::Activation;
use relume_diagnostic::{Diagnostic, Result, config_field, message};
use relume_formats::gin::{Gin, Value};

use super::config::Config;
use super::naming::T5xLayout;
use crate::contract::ConfigBuilder;
use crate::layers::activation::Named;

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
        return Err(format!("{FILE} builds its network with flaxformer, which relume does not implement").into());
    }
    for (key, value) in gin.bindings() {
        let (class, option) = key.split_once('.').unwrap_or_default();
        let is_other = |wanted: &str| matches!(value, Value::Reference(name) if name.trim_end_matches("()").rsplit(['.', '/']).next() != Some(wanted));
        if (class.ends_with("Model") && option == "module" && is_other("Transformer"))
            || (key == "Transformer.config" && is_other("T5Config"))
        {
            return Err(format!(
                "{FILE} sets {key} = {value}, a network other than T5X's own, which relume does not implement"
            )
            .into());
        }
        let is_known = match class {
            "T5Config" => UNDERSTOOD.contains(&option) || SIZES.iter().any(|&(_, size)| size == option),
            _ => ["config", "dtype"].contains(&option) || option.ends_with("_init") || option.ends_with("dropout_rate"),
        };
        if NETWORK.contains(&class) && !is_known {
            return Err(format!(
                "{FILE} sets {key} = {value}, which relume does not implement; remove it if it leaves the maths alone"
            )
            .into());
        }
    }
    Ok(())
}

/// Holds the file against the shapes, and returns the activations if it names them.
pub fn read(gin: &Gin, has_decoder: bool, builder: &mut ConfigBuilder<'_>) -> Option<Result<Vec<Named>>> {
    let option = |name: &str| gin.get(&format!("T5Config.{name}"));
    for (field, key) in SIZES.into_iter().filter(|&(field, _)| has_decoder || field != "decoder_layers") {
        if let Some(Value::Int(size)) = option(key) {
            builder.compare(field, FILE, key, Some(size));
        }
    }
    if let (Some(Value::Bool(tied)), true) = (option("logits_via_embedding"), has_decoder) {
        builder.compare("tied", FILE, "logits_via_embedding", Some(tied));
    }
    if let Some(Value::Int(count)) = gin.get("SentencePieceVocabulary.extra_ids") {
        builder.set("extra_ids", count);
    } else if gin.bindings().any(|(_, value)| value.to_string().contains("get_default_vocabulary")) {
        builder.set("extra_ids", 100);
    }

    let remedy = || message!("give it with {}", config_field("activations", "…"));
    let unreadable = |cause: String| Diagnostic::file(format!("{FILE}: {cause}")).remedy(remedy());
    let activation = |value: &Value| match value {
        Value::Text(name) => Named::parse(name, Activation::GeluTanh, FILE),
        other => Err(unreadable(format!("the activation {other} is not a name"))),
    };
    option("mlp_activations").map(|value| match value {
        Value::List(names) => names.iter().map(activation).collect(),
        other => Err(unreadable(format!("mlp_activations = {other} is not a list"))),
    })
}

const MODEL: &str = "\
MODEL = @models.EncoderDecoderModel()
OPTIMIZER = @adafactor.Adafactor()
VOCABULARY = @seqio.SentencePieceVocabulary()
Z_LOSS = 0.0001

adafactor.Adafactor.decay_rate = 0.8
adafactor.Adafactor.logical_factor_rules = @adafactor.standard_logical_factor_rules()
adafactor.Adafactor.step_offset = 0

models.EncoderDecoderModel.input_vocabulary = %VOCABULARY
models.EncoderDecoderModel.module = @network.Transformer()
models.EncoderDecoderModel.optimizer_def = %OPTIMIZER
models.EncoderDecoderModel.output_vocabulary = %VOCABULARY
models.EncoderDecoderModel.z_loss = %Z_LOSS

network.Transformer.config = @network.T5Config()
network.T5Config.dropout_rate = %DROPOUT_RATE
network.T5Config.dtype = 'float32'
";

/// The model's part of a run's file. `vocabulary` is a SentencePiece file, or "" for bytes, and the sentinels after it.
pub fn write(c: &Config, layout: T5xLayout, vocabulary: Option<(&str, usize)>, dropout: f64) -> Result<String> {
    let sizes = [c.vocabulary, c.width, c.heads, c.head_size, c.hidden, c.encoder_layers, c.decoder_layers];
    let mut options: Vec<_> = SIZES.iter().zip(sizes).map(|((_, option), size)| format!("{option} = {size}")).collect();
    options.push(format!("logits_via_embedding = {}", Value::Bool(c.tied)));
    if layout.split_heads {
        options.push(format!("scan_layers = {}", Value::Bool(layout.stacked.is_some())));
    }
    options.extend(layout.stacked.map(|axis| format!("param_scan_axis = {axis}")));

    let network = if layout.split_heads { "scalable_t5" } else { "t5" };
    let mut text = format!(
        "from __gin__ import dynamic_registration\nimport seqio\nfrom t5x import adafactor\n\
         from t5x.examples.{network} import network\nfrom t5x import models\n\nDROPOUT_RATE = {dropout:?}\n{MODEL}"
    );
    text.extend(options.iter().map(|option| format!("network.T5Config.{option}\n")));
    Ok(text + &choices(c, vocabulary)?)
}

/// The bindings that shapes cannot tell. At the end of a file, they overrule any before them.
pub fn choices(c: &Config, vocabulary: Option<(&str, usize)>) -> Result<String> {
    let activation = |&named: &Named| match named.0 {
        Activation::GeluErf => Err("T5X has only the tanh form of gelu".into()),
        Activation::GeluTanh => Ok("'gelu'".into()),
        _ => Ok(format!("'{}'", <&str>::from(named))),
    };
    let activations = c.activations.iter().map(activation).collect::<Result<Vec<_>>>()?;
    let comma = if activations.len() == 1 { "," } else { "" };
    let mut text = format!("network.T5Config.mlp_activations = ({}{comma})\n", activations.join(", "));
    if vocabulary.is_some_and(|(file, _)| file.is_empty()) {
        text += "\nVOCABULARY = @seqio.ByteVocabulary()\n";
    } else if let Some((file, extra_ids)) = vocabulary {
        text += &format!("\nseqio.SentencePieceVocabulary.sentencepiece_model_file = '{file}'\n");
        text += &format!("seqio.SentencePieceVocabulary.extra_ids = {extra_ids}\n");
    }
    Ok(text)
}
