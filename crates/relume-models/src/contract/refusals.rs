//! The keys of `config.json` with which transformers changes any model, and which relume does not implement.

use relume_diagnostic::{Diagnostic, Result};
use relume_formats::{Checkpoint, Format};

use super::config::{SettingsFile, check};

/// Refuses a quantisation that transformers would undo or apply as it loads, and layers with configs of their own.
pub fn check_loading_keys(checkpoint: &Checkpoint) -> Result<()> {
    let json = SettingsFile::config_json(checkpoint);
    if checkpoint.settings.header.is_some() {
        return Ok(());
    }
    check(
        !json.section("per_layer_config").has_keys(),
        "config.json has a per_layer_config, which relume does not implement",
    )?;
    // IPEX-LLM repacks a GPTQ or AWQ model into its own blocks, and leaves the key behind.
    if checkpoint.format == Format::IpexLowBit {
        return Ok(());
    }
    let stated = json.section("quantization_config");
    let has_tensor = |suffix: &str| checkpoint.parameters().any(|tensor| tensor.name.ends_with(suffix));
    let method = match stated.get::<String>("quant_method")? {
        Some(method) if matches!(&*method, "gptq" | "awq") => method.to_uppercase(),
        Some(method) => method,
        None if stated.raw("load_in_4bit").or(stated.raw("load_in_8bit")).is_some() => "bitsandbytes".into(),
        None if has_tensor(".qzeros") => "GPTQ or AWQ".into(),
        None if stated.has_keys() => "a method that its quantization_config does not name".into(),
        None => return Ok(()),
    };
    Err(Diagnostic::file(format!("it is quantised with {method}, which relume does not implement")).remedy(
        "use the model that it was made from, or a GGUF of it; if its weights are floats again, remove \
         quantization_config from config.json",
    ))
}

/// Refuses a decoder that was turned into an encoder, as embedding models are.
pub fn check_causal(settings: SettingsFile<'_>) -> Result<()> {
    for (key, bidirectional) in
        [("is_causal", false), ("attention.causal", false), ("use_bidirectional_attention", true)]
    {
        let cause = format!(
            "{} sets {key} = {bidirectional}, so that tokens see those after them, which relume does not implement",
            settings.name
        );
        check(settings.get(key)? != Some(bidirectional), cause)?;
    }
    Ok(())
}
