//! A causal transformer for transformers, IPEX-LLM and llama.cpp.

use relume_diagnostic::{Diagnostic, Result};
use relume_formats::Format;
use relume_tensor::Tensor;
use serde_json::{Value, json};

use super::config::Config;
use super::naming::Names;
use crate::contract::{Extras, Naming, check, decimal, no_tensors, object};
use crate::layers::rope::{FACTOR_TENSORS, Scaling, YARN_KEYS, Yarn, implied_magnitude};

/// The parameters under `names`, as `format` has them. IPEX-LLM fuses attention's inputs, and never ties the head.
pub fn naming(c: &mut Config, mut names: Names, format: Format) -> Naming {
    let is_low_bit = format == Format::IpexLowBit;
    if is_low_bit {
        (c.tied, names.qkv) = (false, [""; 3]);
    }
    let mut naming = names.enumerate(c, &no_tensors(format));
    if is_low_bit {
        sort_as_modules(&mut naming.parameters, |parameter| &parameter.stored.name);
    }
    naming
}

/// The parameters under `names` with a head of their own: with every matrix apart, fused, and without their scope.
pub fn adapter_namings(c: &Config, names: Names, format: Format) -> Vec<Naming> {
    let mut c = c.clone();
    c.tied = false;
    // GGUF has one name for `up` and for the fused pair, so there only attention's inputs can be told apart.
    let fused = Names { qkv: [""; 3], always_fuses_mlp: format != Format::Gguf && !names.gate.is_empty(), ..names };
    [names, fused, names.without_scope()].map(|names| naming(&mut c, names, format)).into()
}

/// relume runs any mix of options. The other tools have only those of a named model, and would pass over the rest.
pub fn check_biases(c: &Config, model_type: &str, [qkv, out, mlp, head]: [bool; 4]) -> Result<()> {
    let fits = [c.qkv_bias, c.out_bias, c.mlp_bias, c.head_bias] == [qkv, out, mlp, head];
    check(fits, format!("its {model_type} has other biases than this model"))
}

/// For a type whose RoPE cannot leave a part of each head alone.
pub fn check_whole_rope(c: &Config, model_type: &str) -> Result<()> {
    check(c.rotary_size() == c.head_size(), format!("its {model_type} rotates the whole of each head"))
}

/// The keys of `config.json` that the types have in common.
pub fn transformers_config(c: &Config, model_type: &str, epsilon_key: &str) -> Value {
    let class = format!("{}{}ForCausalLM", model_type[..1].to_uppercase(), &model_type[1..]);
    let mut config = json!({
        "architectures": [class], "model_type": model_type, "vocab_size": c.vocabulary, "hidden_size": c.width,
        "num_hidden_layers": c.layers, "num_attention_heads": c.heads, "num_key_value_heads": c.key_value_heads(),
        "intermediate_size": c.hidden, "hidden_act": c.activation.in_transformers(), "rope_theta": c.rope_theta,
        "max_position_embeddings": c.context, "tie_word_embeddings": c.tied, "bos_token_id": null, "pad_token_id": null,
        epsilon_key: decimal(c.epsilon),
        "rope_scaling": c.rope_scaling.as_ref().map(|scaling| rope_scaling(scaling, c.context)),
    });
    if let Some(Scaling::Dynamic { original_context, .. }) = c.rope_scaling {
        config["max_position_embeddings"] = original_context.into();
    }
    if c.head_size() * c.heads != c.width {
        config["head_dim"] = c.head_size().into();
    }
    config
}

/// The `partial_rotary_factor`. Readers round its product with the head's size down, so one just short is raised.
pub fn rotary_fraction(c: &Config) -> f64 {
    let (rotated, whole) = (c.rotary_size() as f64, c.head_size() as f64);
    let is_short = (rotated / whole * whole).trunc() < rotated;
    (if is_short { rotated + 0.5 } else { rotated }) / whole
}

/// For a type whose window starts at some layer, and only if it is switched on.
pub fn add_optional_window(c: &Config, config: &mut Value) {
    config["sliding_window"] = c.window.into();
    config["use_sliding_window"] = c.window.is_some().into();
    config["max_window_layers"] = c.window_from_layer.into();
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
        Scaling::Dynamic { factor, .. } => json!({"rope_type": "dynamic", "factor": factor}),
        Scaling::Yarn(Yarn { factor, original_context, beta_fast, beta_slow, truncate, attention_factor }) => {
            let mut scaling = json!({
                "rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original_context,
                "beta_fast": beta_fast, "beta_slow": beta_slow,
            });
            attention_factor.iter().for_each(|&own| scaling["attention_factor"] = own.into());
            if !truncate {
                scaling["truncate"] = false.into();
            }
            scaling
        }
        // GGUF keeps Llama 3's scaling only as its result, which this states exactly.
        Scaling::Factors { factors } => longrope(factors, factors, context, 1.0),
        Scaling::Longrope { short, long, original_context, magnitude } => {
            longrope(short, long, *original_context, *magnitude)
        }
    }
}

/// Writes a GGUF's header and its RoPE factors, for an architecture that llama.cpp runs without a sliding window.
pub fn describe_for_gguf(c: &Config, architecture: &str, epsilon_key: &str, extras: &mut Extras) {
    let c = c.canonical();
    let mut keys = json!({
        "vocab_size": c.vocabulary, "context_length": c.context, "embedding_length": c.width, "block_count": c.layers,
        "feed_forward_length": c.hidden, "attention.head_count": c.heads,
        "attention.head_count_kv": c.key_value_heads(), "attention.key_length": c.head_size(),
        "attention.value_length": c.head_size(), epsilon_key: decimal(c.epsilon),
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
        // GGUF has no key for dynamic NTK, which the dry run then refuses.
        None | Some(Scaling::Dynamic { .. }) => {}
        Some(Scaling::Yarn(Yarn { factor, original_context, beta_fast, beta_slow, attention_factor, .. })) => {
            (keys["rope.scaling.type"], keys["rope.scaling.factor"]) = ("yarn".into(), factor.into());
            keys["rope.scaling.original_context_length"] = original_context.into();
            (keys[YARN_KEYS[0]], keys[YARN_KEYS[1]]) = (beta_fast.into(), beta_slow.into());
            attention_factor.iter().for_each(|&own| keys[YARN_KEYS[2]] = own.into());
            if [beta_fast, beta_slow] != Yarn::BETAS || attention_factor.is_some() {
                let caveat =
                    "llama.cpp ignores yarn's betas and attention factor in this header, and takes them as options";
                extras.notes.push(Diagnostic::warning(caveat));
            }
        }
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
    extras.describe_architecture(architecture, object(keys));
}

/// Sorts by tensor names as PyTorch lists the modules of a model that IPEX-LLM has changed: fusing appends `qkv_proj`.
pub fn sort_as_modules<T>(items: &mut [T], name: impl Fn(&T) -> &str) {
    #[rustfmt::skip]
    const MODULES: [&str; 21] = [
        "embed_tokens", "q_proj", "k_proj", "v_proj", "dense", "o_proj", "q_layernorm", "k_layernorm", "q_norm",
        "k_norm", "qkv_proj", "fc1", "fc2", "gate_proj", "up_proj", "down_proj", "input_layernorm",
        "post_attention_layernorm", "final_layernorm", "norm", "lm_head",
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
