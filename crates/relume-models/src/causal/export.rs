//! Phi and Llama for transformers, IPEX-LLM and llama.cpp.

use relume_diagnostic::Diagnostic;
use relume_formats::{Checkpoint, Format, Settings};
use relume_tensor::Tensor;
use serde_json::{Value, json};

use super::rotary::{FACTOR_TENSORS, Scaling, implied_magnitude};
use super::{Config, Names};
use crate::draft::{Result, check};
use crate::export::{Extras, Parameters, add_transformers_files, decimal};
use crate::family::Architecture;
use crate::naming::Naming;
use crate::{llama, model_type, phi};

pub fn lay_out(mut c: Config, from: &mut Parameters<'_>, format: Format, extras: &mut Extras) -> Result<Naming> {
    let is_phi = matches!(from.architecture, Architecture::Phi(_));
    let kind = match model_type(from.source) {
        _ if is_phi => "phi",
        Some(kind @ ("qwen2" | "phi3" | "mistral")) => kind,
        _ if c.canonical().window.is_some() => "mistral",
        _ => "llama",
    };
    check_member(&c, kind)?;
    // IPEX-LLM quantises the head and not the embedding, and llama.cpp's Phi always reads a head.
    c.tied &= format == Format::Safetensors || (format == Format::Gguf && !is_phi);
    let mut names = match format {
        Format::Gguf => {
            check(!c.head_norms, "llama.cpp's Phi has no norms on its queries and keys")?;
            describe_for_gguf(&c, kind, extras);
            if is_phi { phi::GGUF } else { Names { interleaved: matches!(kind, "llama" | "mistral"), ..llama::GGUF } }
        }
        _ => {
            add_transformers_files(transformers_config(&c, kind), &c.end_tokens, from.source, extras);
            if is_phi { phi::TRANSFORMERS } else { llama::TRANSFORMERS }
        }
    };
    if kind == "phi3" || format == Format::IpexLowBit {
        names.qkv = [""; 3];
    }
    names.always_fuses_mlp = kind == "phi3" && format != Format::IpexLowBit;
    if (kind, format) == ("qwen2", Format::IpexLowBit) {
        // IPEX-LLM pads the MLP as it loads, so its config keeps the true width.
        c.hidden = padded_hidden(&c);
    }
    let naming = names.enumerate(&c, &Checkpoint::of_settings(&from.source.path, format, Settings::default()));
    from.architecture = if is_phi { Architecture::Phi(c) } else { Architecture::Llama(c) };
    Ok(naming)
}

/// The width that IPEX-LLM gives a Qwen2's MLP.
pub fn padded_hidden(c: &Config) -> usize {
    c.hidden.next_multiple_of(256)
}

/// relume runs any mix of these options. The other tools have only those of a named model, and pass over the rest.
fn check_member(c: &Config, kind: &str) -> Result<()> {
    let biases_fit = match kind {
        "phi" => c.qkv_bias && c.out_bias && c.mlp_bias && c.head_bias,
        "llama" => c.qkv_bias == c.out_bias && !c.head_bias,
        _ => c.qkv_bias == (kind == "qwen2") && !(c.out_bias || c.mlp_bias || c.head_bias),
    };
    check(biases_fit, format!("its {kind} has other biases than this model"))?;
    let turns_all = c.rotary_size() == c.head_size();
    check(turns_all || kind.starts_with("phi"), format!("its {kind} rotates the whole of each head"))?;
    check(kind != "phi" || c.canonical().window.is_none(), "its phi has no sliding window")
}

fn transformers_config(c: &Config, kind: &str) -> Value {
    let class = format!("{}{}ForCausalLM", kind[..1].to_uppercase(), &kind[1..]);
    let mut config = json!({
        "architectures": [class], "model_type": kind, "vocab_size": c.vocabulary, "hidden_size": c.width,
        "num_hidden_layers": c.layers, "num_attention_heads": c.heads, "num_key_value_heads": c.key_value_heads(),
        "intermediate_size": c.hidden, "hidden_act": c.activation.in_transformers(), "rope_theta": c.rope_theta,
        "max_position_embeddings": c.context, "tie_word_embeddings": c.tied, "bos_token_id": null, "pad_token_id": null,
    });
    config[if kind == "phi" { "layer_norm_eps" } else { "rms_norm_eps" }] = decimal(c.epsilon).into();
    if c.head_size() * c.heads != c.width {
        config["head_dim"] = c.head_size().into();
    }
    if kind.starts_with("phi") {
        // Readers round the product down, so a share that comes out just short is raised.
        let (turned, whole) = (c.rotary_size() as f64, c.head_size() as f64);
        let is_short = (turned / whole * whole).trunc() < turned;
        config["partial_rotary_factor"] = (if is_short { turned + 0.5 } else { turned } / whole).into();
    }
    match kind {
        "phi" => config["qk_layernorm"] = c.head_norms.into(),
        "llama" => (config["attention_bias"], config["mlp_bias"]) = (c.qkv_bias.into(), c.mlp_bias.into()),
        _ => config["sliding_window"] = c.window.into(),
    }
    if kind == "qwen2" {
        config["use_sliding_window"] = c.window.is_some().into();
        config["max_window_layers"] = c.window_from_layer.into();
    }
    config["rope_scaling"] = c.rope_scaling.as_ref().map(|scaling| rope_scaling(scaling, c.context)).into();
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

fn rope_scaling(scaling: &Scaling, context: usize) -> Value {
    let longrope = |short: &[f32], long: &[f32], original_context: usize, magnitude: f64| {
        let [short, long] = [short, long].map(|factors| factors.iter().copied().map(decimal).collect::<Vec<_>>());
        let stretch = context as f64 / original_context as f64;
        let mut scaling = json!({
            "rope_type": "longrope", "short_factor": short, "long_factor": long, "factor": stretch,
            "original_max_position_embeddings": original_context,
        });
        if magnitude as f32 != implied_magnitude(stretch, original_context) as f32 {
            scaling["attention_factor"] = magnitude.into();
        }
        scaling
    };
    match scaling {
        Scaling::Linear { factor } => json!({"type": "linear", "factor": factor}),
        Scaling::Llama3 { factor, low_freq_factor, high_freq_factor, original_context } => json!({
            "rope_type": "llama3", "factor": factor, "low_freq_factor": low_freq_factor,
            "high_freq_factor": high_freq_factor, "original_max_position_embeddings": original_context,
        }),
        // GGUF keeps Llama 3's scaling only as its result, which this states exactly.
        Scaling::Factors { factors } => longrope(factors, factors, context, 1.0),
        Scaling::Longrope { short, long, original_context, magnitude } => {
            longrope(short, long, *original_context, *magnitude)
        }
    }
}

fn describe_for_gguf(c: &Config, kind: &str, extras: &mut Extras) {
    let c = c.canonical();
    let (architecture, epsilon) = match kind {
        "phi" => ("phi2", "attention.layer_norm_epsilon"),
        "mistral" => ("llama", "attention.layer_norm_rms_epsilon"),
        _ => (kind, "attention.layer_norm_rms_epsilon"),
    };
    let mut keys = json!({
        "vocab_size": c.vocabulary, "context_length": c.context, "embedding_length": c.width, "block_count": c.layers,
        "feed_forward_length": c.hidden, "attention.head_count": c.heads,
        "attention.head_count_kv": c.key_value_heads(), "attention.key_length": c.head_size(),
        "attention.value_length": c.head_size(), epsilon: decimal(c.epsilon),
        "rope.dimension_count": c.rotary_size(), "rope.freq_base": c.rope_theta,
    });
    if let Some(window) = c.window {
        keys["attention.sliding_window"] = window.into();
        let caveat = format!("llama.cpp ignores the sliding window, so it differs after {window} tokens");
        extras.notes.extend((window < c.context).then_some(Diagnostic::warning(caveat)));
    }
    let mut factors = |which: usize, factors: Vec<f32>| {
        extras.tensors.push((FACTOR_TENSORS[which].into(), Tensor::from_f32(vec![factors.len()], factors)));
    };
    match c.rope_scaling {
        None => {}
        Some(Scaling::Linear { factor }) => {
            (keys["rope.scaling.type"], keys["rope.scaling.factor"]) = ("linear".into(), factor.into());
        }
        Some(Scaling::Factors { factors: divisors }) => factors(0, divisors),
        Some(Scaling::Longrope { short, long, original_context, magnitude }) => {
            factors(1, short);
            factors(2, long);
            keys["rope.scaling.type"] = "longrope".into();
            keys["rope.scaling.original_context_length"] = original_context.into();
            keys["rope.scaling.attn_factor"] = magnitude.into();
        }
        Some(Scaling::Llama3 { .. }) => unreachable!("a canonical config has its factors"),
    }
    extras.header.insert("general.architecture".into(), architecture.into());
    let keys = keys.as_object().into_iter().flatten();
    extras.header.extend(keys.map(|(key, value)| (format!("{architecture}.{key}"), value.clone())));
}

/// Sorts by tensor names as PyTorch lists the modules of a model that IPEX-LLM has changed: fusing appends `qkv_proj`.
pub fn sort_as_modules<T>(items: &mut [T], name: impl Fn(&T) -> &str) {
    #[rustfmt::skip]
    const MODULES: [&str; 19] = [
        "embed_tokens", "q_proj", "k_proj", "v_proj", "dense", "o_proj", "q_layernorm", "k_layernorm", "qkv_proj", "fc1",
        "fc2", "gate_proj", "up_proj", "down_proj", "input_layernorm", "post_attention_layernorm", "final_layernorm",
        "norm", "lm_head",
    ];
    let key = |name: &str| {
        let (module, leaf) = name.rsplit_once('.')?;
        let rank = MODULES.iter().position(|known| module.rsplit('.').next() == Some(known))?;
        let layer = name.split('.').find_map(|part| part.parse::<usize>().ok());
        Some((rank > 0, layer.unwrap_or(usize::MAX), rank, leaf != "weight"))
    };
    // Under other names, the stored order is the best there is.
    if items.iter().all(|item| key(name(item)).is_some()) {
        items.sort_by_cached_key(|item| key(name(item)));
    }
}
