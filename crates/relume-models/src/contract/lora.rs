//! Reads an adapter's tensors and settings as updates of named modules, or refuses its variant.

use regex_lite::Regex;
use relume_diagnostic::Result;
use relume_formats::{Adapter, Checkpoint};
use serde_json::Value;

use super::config::{SettingsFile, check, model_type};
use super::naming::shape_of;

/// The key that only the configs of IPEX-LLM's own trainer have.
pub const IPEX_TRAINING_MODE: &str = "training_mode";
/// PEFT's keys that change the maths if they are set. So does any other variant's `…_config`.
const VARIANTS: [&str; 9] = [
    "use_dora",
    "lora_bias",
    "use_qalora",
    "use_bdlora",
    "fan_in_fan_out",
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
];
/// The `…_config` keys that bear only on how the factors were first drawn, or on how they ran.
const HARMLESS: [&str; 3] = ["eva_config", "megatron_config", "runtime_config"];
/// These initialisations start by changing the base, so the adapter does not fit the original.
const ALTERING: [&str; 5] = ["pissa", "olora", "corda", "loftq", "lora_ga"];
/// How a module's two factors end. An embedding's A picks the row, so it is the one with the outputs.
const ENDINGS: [(&str, &str, bool); 3] = [
    (".lora_A.weight", ".lora_B.weight", false),
    (".lora_embedding_A", ".lora_embedding_B", true),
    (".weight.lora_a", ".weight.lora_b", false),
];

/// What an adapter does to one tensor of its base.
pub struct Update {
    /// That tensor, as transformers or GGUF names it.
    pub target: String,
    pub effect: Effect,
}

pub enum Effect {
    /// Adds `scale` times the product of two tensors.
    Factors { inputs: Factor, outputs: Factor, rank: usize, scale: f32 },
    /// Puts this tensor in its place. A `copy` was trained apart from whatever the original is tied to.
    Replaces { tensor: String, is_copy: bool },
}

/// `[rank, inputs]` or `[outputs, rank]`, unless it is transposed.
pub struct Factor {
    pub tensor: String,
    pub transposed: bool,
}

pub fn updates(adapter: &Adapter, checkpoint: &Checkpoint) -> Result<Vec<Update>> {
    let name = if adapter.is_gguf { "the adapter's header" } else { "adapter_config.json" };
    let settings = SettingsFile::new(name, Some(&adapter.config));
    if adapter.is_gguf { check_gguf(settings, checkpoint) } else { check_peft(adapter, settings) }?;
    let copies = settings
        .get::<Vec<String>>("modules_to_save")?
        .filter(|_| settings.raw("ensure_weight_tying") != Some(&Value::Bool(true)));
    let mut updates = Vec::new();
    for tensor in &adapter.tensors {
        let a_of = |(first, second, _)| Some(format!("{}{first}", tensor.strip_suffix::<&str>(second)?));
        if let Some(a) = ENDINGS.into_iter().find_map(a_of) {
            check(adapter.tensors.contains(&a), format!("its factor {a} is missing"))?;
            continue;
        }
        let own = tensor.strip_prefix("base_model.model.").unwrap_or(tensor);
        let Some((first, second, is_embedding)) = ENDINGS.into_iter().find(|(first, ..)| own.ends_with(first)) else {
            check(
                !own.contains("lora_"),
                format!("its tensor {tensor} is of a variant of LoRA that relume does not implement"),
            )?;
            let module = own.rsplit_once('.').map_or(own, |(module, _)| module);
            let is_copy = copies.iter().flatten().any(|copy| module.ends_with(copy));
            updates.push(Update {
                target: own.replace(".base_layer.", "."),
                effect: Effect::Replaces { tensor: tensor.clone(), is_copy },
            });
            continue;
        };
        let (module, partner) = (own.trim_end_matches(first), format!("{}{second}", tensor.trim_end_matches(first)));
        let Some(&[_, rank @ 1..=usize::MAX]) = shape_of(checkpoint, &partner) else {
            return Err(format!("its factor {partner} is missing, or is not a matrix").into());
        };
        let factor = |tensor: &String, transposed| Factor { tensor: tensor.clone(), transposed };
        let (inputs, outputs) = match is_embedding || module == "token_embd" {
            true => (factor(&partner, true), factor(tensor, !adapter.is_gguf)),
            false => (factor(tensor, false), factor(&partner, false)),
        };
        let scale =
            if adapter.is_gguf { gguf_scale(settings, rank) } else { peft_scale(settings, module, rank) }? as f32;
        updates.push(Update {
            target: format!("{module}.weight"),
            effect: Effect::Factors { inputs, outputs, rank, scale },
        });
    }
    Ok(updates)
}

fn check_gguf(header: SettingsFile<'_>, checkpoint: &Checkpoint) -> Result<()> {
    let kind = header.need::<String>("adapter.type")?;
    check(kind == "lora", format!("it is an adapter of the type {kind:?}, and relume implements only LoRA"))?;
    check(header.raw("adapter.alora.invocation_tokens").is_none(), "it is an aLoRA, which relume does not implement")?;
    let own = header.need::<String>("general.architecture")?;
    let base = model_type(checkpoint).filter(|&base| checkpoint.settings.header.is_some() && base != own);
    base.map_or(Ok(()), |base| Err(format!("it is an adapter for a {own}, and the model is a {base}").into()))
}

fn check_peft(adapter: &Adapter, json: SettingsFile<'_>) -> Result<()> {
    let kind = json.need::<String>("peft_type")?;
    check(kind == "LORA", format!("it is an adapter of the type {kind}, and relume implements only LORA"))?;
    for (key, value) in &adapter.config {
        let is_variant = VARIANTS.contains(&&**key) || (key.ends_with("_config") && !HARMLESS.contains(&&**key));
        let is_set = match value {
            Value::Null | Value::Bool(false) => false,
            Value::Array(items) => !items.is_empty(),
            Value::Object(keys) => !keys.is_empty(),
            _ => true,
        };
        let word = value.as_str().unwrap_or_default();
        let is_other = (key == IPEX_TRAINING_MODE && word == "qalora")
            || (key == "init_lora_weights" && ALTERING.iter().any(|start| word.starts_with(start)));
        let cause = format!("{} sets {key} = {value}, a variant of LoRA that relume does not implement", json.name);
        check(!((is_variant && is_set) || is_other), cause)?;
    }
    Ok(())
}

fn gguf_scale(header: SettingsFile<'_>, rank: usize) -> Result<f64> {
    Ok(header.get("adapter.lora.alpha")?.filter(|&alpha| alpha != 0.0).map_or(1.0, |alpha: f64| alpha / rank as f64))
}

fn peft_scale(json: SettingsFile<'_>, module: &str, rank: usize) -> Result<f64> {
    let mut alpha = json.get::<f64>("lora_alpha")?.unwrap_or(8.0);
    for (key, value) in json.raw("alpha_pattern").and_then(Value::as_object).into_iter().flatten() {
        let unreadable = |cause: &dyn std::fmt::Display| format!("{}: alpha_pattern: {key:?}: {cause}", json.name);
        if Regex::new(&format!(r"^(.*\.)?({key})$")).map_err(|error| unreadable(&error))?.is_match(module) {
            alpha = value.as_f64().ok_or_else(|| unreadable(&"it is not a number"))?;
            break;
        }
    }
    Ok(alpha / if json.get("use_rslora")? == Some(true) { (rank as f64).sqrt() } else { rank as f64 })
}
