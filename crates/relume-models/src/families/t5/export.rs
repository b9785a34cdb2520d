//! T5 for T5X, transformers and llama.cpp.

use relume_compute::Activation;
use relume_diagnostic::{Diagnostic, Result};
use relume_formats::Format;
use relume_formats::gin::Value;
use serde_json::json;

use super::config::Config;
use super::gin;
use super::naming::{self, Origin, T5xLayout};
use crate::contract::{
    Change, Extras, Naming, ParameterReader, SideFile, Target, add_transformers_files, beside, check, decimal,
    model_type, object,
};

pub fn lay_out(
    c: &mut Config,
    from: &mut ParameterReader<'_>,
    target: Target<'_>,
    extras: &mut Extras,
) -> Result<Naming> {
    settle_head(c, from, extras)?;
    let origin = match target.format {
        Format::Safetensors => for_transformers(c, from, extras)?,
        Format::Gguf => for_gguf(c, extras),
        _ => for_t5x(c, from, target, extras)?,
    };
    Ok(naming::parameters(origin, c))
}

/// T5X and transformers scale the head's input exactly when it is tied, so any other combination is brought to that.
fn settle_head(c: &mut Config, from: &mut ParameterReader<'_>, extras: &mut Extras) -> Result<()> {
    if c.decoder_layers > 0 && c.scale_output && !c.tied {
        let (head, embedding) = (from.get("head")?, from.get("embedding")?);
        if (head.dtype(), &head.bytes()[..]) != (embedding.dtype(), &embedding.bytes()[..]) {
            fold(c, from);
            extras
                .notes
                .push(Diagnostic::note("the head is untied, so the scaling of its input is folded into its weights"));
        }
    }
    c.tied = c.scale_output;
    Ok(())
}

/// Moves the scaling of an untied head's input into its weights.
pub fn fold(c: &mut Config, from: &mut ParameterReader<'_>) {
    from.changes.insert("head".into(), Change::Scaled((c.width as f32).sqrt().recip()));
    c.scale_output = false;
}

fn for_transformers(c: &Config, from: &ParameterReader<'_>, extras: &mut Extras) -> Result<Origin> {
    let is_gated = c.activations.len() == 2;
    check(!is_gated || c.activations[1].0 == Activation::Identity, "it has no MLP with two activations")?;
    let activation = c.activations[0].in_transformers();
    let projection = match (is_gated, activation) {
        (true, "gelu_new") => "gated-gelu".into(),
        // Its `gated-gelu` is the tanh form.
        (true, "gelu") => "gated-gelu_python".into(),
        (true, _) => format!("gated-{activation}"),
        (false, _) => activation.to_owned(),
    };
    let kind = match model_type(from.source) {
        _ if c.bias_per_layer => "umt5",
        Some("mt5") if !c.tied => "mt5",
        _ => "t5",
    };
    let class = if c.decoder_layers == 0 { "EncoderModel" } else { "ForConditionalGeneration" };
    let config = json!({
        "architectures": [format!("{}{class}", kind.to_uppercase())], "model_type": kind,
        "vocab_size": c.vocabulary, "d_model": c.width, "d_kv": c.head_size, "d_ff": c.hidden, "num_heads": c.heads,
        "num_layers": c.encoder_layers, "num_decoder_layers": c.decoder_layers, "feed_forward_proj": projection,
        "relative_attention_num_buckets": c.buckets, "relative_attention_max_distance": c.max_distance,
        "layer_norm_epsilon": decimal(c.epsilon), "tie_word_embeddings": c.tied, "dropout_rate": dropout(from),
        "is_encoder_decoder": c.decoder_layers > 0, "decoder_start_token_id": c.start_token, "pad_token_id": 0,
    });
    add_transformers_files(config, &c.end_tokens, from.source, extras);
    Ok(Origin::Torch { embedding: "shared.weight" })
}

fn for_gguf(c: &Config, extras: &mut Extras) -> Origin {
    let architecture = if c.decoder_layers == 0 { "t5encoder" } else { "t5" };
    let mut keys = json!({
        "vocab_size": c.vocabulary, "context_length": c.context, "embedding_length": c.width,
        "feed_forward_length": c.hidden, "block_count": c.encoder_layers, "attention.head_count": c.heads,
        "attention.key_length": c.head_size, "attention.value_length": c.head_size,
        "attention.layer_norm_epsilon": decimal(c.epsilon), "attention.layer_norm_rms_epsilon": decimal(c.epsilon),
        "attention.relative_buckets_count": c.buckets, "decoder_start_token_id": c.start_token,
        "logit_scale": if c.scale_output { (c.width as f64).sqrt().recip() } else { 1.0 },
    });
    if c.decoder_layers > 0 {
        keys["decoder_block_count"] = c.decoder_layers.into();
        let caveat = "llama.cpp does not scale a tied head's input, so only its greedy answers will be the same";
        extras.notes.extend(c.scale_output.then(|| Diagnostic::note(caveat)));
    }
    extras.describe_architecture(architecture, object(keys));
    Origin::Gguf
}

fn for_t5x(c: &Config, from: &ParameterReader<'_>, target: Target<'_>, extras: &mut Extras) -> Result<Origin> {
    let own = match Origin::of(from.source) {
        Some(Origin::T5x(layout)) => Some(layout),
        _ => None,
    };
    // The source's layout is kept, so that its optimizer state and its gin file still fit.
    let layout = own.unwrap_or(T5xLayout::usual(c.bias_per_layer));
    let kept = beside(from.source, "config.gin").filter(|_| own.is_some());
    if own.is_none() {
        check(c.decoder_layers > 0, "T5X has no encoder without a decoder")?;
        check(c.buckets == 32, format!("T5X has 32 position buckets, and this model {}", c.buckets))?;
    }
    let file = match kept {
        Some(SideFile::Copy(path)) if target.is_overridden => {
            let own = relume_formats::read_text(&path)?;
            SideFile::Text(format!(
                "{own}\n# Set on conversion.\nimport seqio\n{}",
                gin::choices(c, target.vocabulary)?
            ))
        }
        Some(file) => file,
        None => SideFile::Text(gin::write(c, layout, target.vocabulary, dropout(from))?),
    };
    extras.files.push(("config.gin", file));
    extras.is_t5x_run = true;
    Ok(Origin::T5x(layout))
}

/// The source's rate. Without one, that of pre-training.
fn dropout(from: &ParameterReader<'_>) -> f64 {
    let settings = &from.source.settings;
    match settings.gin.as_ref().and_then(|gin| gin.get("T5Config.dropout_rate")) {
        Some(&Value::Float(rate)) => rate,
        _ => settings.config.as_ref().and_then(|config| config.get("dropout_rate")?.as_f64()).unwrap_or(0.0),
    }
}
