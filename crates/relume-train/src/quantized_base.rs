//! The record that an adapter was trained over a base which was quantised as it loaded.
//!
//! As in PEFT, whoever loads an adapter chooses its base's precision, so the record only gives a note. It has a file of
//! its own because PEFT warns of, or refuses, a key of `adapter_config.json` that it does not know.

use relume_diagnostic::{Diagnostic, message, setting};
use relume_formats::Checkpoint;
use relume_models::training::{Frozen, Trainable};
use relume_tensor::{DType, Quantization};
use serde_json::json;

const FILE: &str = "relume-adapter.json";

fn name(quantization: Quantization) -> &'static str {
    match quantization {
        Quantization::Q8 => "q8",
        Quantization::Q4 => "q4",
    }
}

/// The file's name and content, if quantising takes bits from any frozen matrix.
pub fn record(model: &Trainable<'_>) -> Option<(String, Vec<u8>)> {
    let bits = |dtype: DType| {
        let (weights, bytes) = dtype.unit();
        8.0 * bytes as f64 / weights as f64
    };
    let applied = |frozen: &Frozen| frozen.quantize.filter(|to| bits(DType::Blocks(to.blocks())) < bits(frozen.dtype));
    let quantize = model.frozen().iter().find_map(applied)?;
    Some((FILE.into(), format!("{:#}\n", json!({ "quantize": name(quantize) })).into_bytes()))
}

/// A note, if the checkpoint's adapter was trained with another quantisation of its base than `quantize`.
pub fn quantized_base_note(checkpoint: &Checkpoint, quantize: Option<Quantization>) -> Option<Diagnostic> {
    let fields = relume_formats::read_json(&checkpoint.adapter.as_ref()?.path.with_file_name(FILE)).ok()?;
    let recorded = fields.get("quantize")?;
    let trained = [Quantization::Q8, Quantization::Q4].into_iter().find(|&known| recorded == name(known))?;
    let cause = message!("the adapter was trained with {}", setting("quantize").to(name(trained)));
    (quantize != Some(trained))
        .then(|| Diagnostic::note(cause).remedy("give that again for the base that it learned on"))
}
