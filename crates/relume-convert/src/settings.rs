//! What an output's loaders want to know besides the family's config: the weights' types, and the rules of generation.

use relume_diagnostic::Diagnostic;
use relume_generate::{GGUF_SUPPRESS_TOKENS, StatedRules};
use relume_models::export::SideFile;
use relume_tensor::BlockType::*;
use relume_tensor::DType::{self, BF16, Blocks, F16};
use serde_json::{Map, Value};

use crate::plan::Plan;

const GENERATION: &str = "generation_config.json";

pub fn for_transformers(plan: &mut Plan<'_>, of_matrices: DType) {
    let (mut rules, files) = (StatedRules::new(&plan.source.stored.settings).keys, &mut plan.extras.files);
    let has_rules = rules.is_empty() || files.iter().any(|(name, _)| *name == GENERATION);
    let Some((_, SideFile::Json(config))) = files.iter_mut().find(|(name, _)| *name == "config.json") else { return };
    let is_uniform = plan.layout.iter().all(|(_, dtype, _)| *dtype == of_matrices);
    config["torch_dtype"] = Value::from(match of_matrices {
        F16 if is_uniform => "float16",
        BF16 if is_uniform => "bfloat16",
        _ => "float32",
    });
    if let Some(blocks) = plan.precision.blocks {
        config["bigdl_transformers_low_bit"] = blocks.name().into();
    }
    // Rules that an older `config.json` holds move to where transformers now wants them.
    if !has_rules {
        let tokens = config.as_object().into_iter().flatten().filter(|(key, _)| key.ends_with("_token_id"));
        rules.extend(tokens.map(|(key, id)| (key.clone(), id.clone())));
        files.push((GENERATION, SideFile::Json(rules.into())));
    }
}

pub fn for_gguf(plan: &mut Plan<'_>, of_matrices: DType) {
    let (mut rules, header) = (StatedRules::new(&plan.source.stored.settings).keys, &mut plan.extras.header);
    header.extend(rules.remove("suppress_tokens").map(|ids| (GGUF_SUPPRESS_TOKENS.into(), ids)));
    header.insert("general.file_type".into(), gguf_file_type(of_matrices).into());
    header.insert("general.quantization_version".into(), 2.into());
    header.extend(plan.tokenizer.header.clone());
    warn_of_lost(&rules, plan);
}

pub fn for_others(plan: &mut Plan<'_>, _: DType) {
    if !plan.extras.files.iter().any(|(name, _)| *name == GENERATION) {
        warn_of_lost(&StatedRules::new(&plan.source.stored.settings).keys, plan);
    }
}

fn warn_of_lost(rules: &Map<String, Value>, plan: &mut Plan<'_>) {
    let (format, names) = (plan.writer.format, Vec::from_iter(rules.keys().map(String::as_str)).join(", "));
    let cause = format!("{format} cannot hold the rules {names}, so the output decodes without them");
    plan.extras.notes.extend((!rules.is_empty()).then(|| Diagnostic::warning(cause)));
}

/// llama.cpp's number for a file whose matrices are mostly of this type.
fn gguf_file_type(dtype: DType) -> u32 {
    match dtype {
        F16 => 1,
        Blocks(Q4_0) => 2,
        Blocks(Q4_1) => 3,
        Blocks(Q8_0) => 7,
        Blocks(Q5_0) => 8,
        Blocks(Q5_1) => 9,
        Blocks(Q2K) => 10,
        Blocks(Q3K) => 12,
        Blocks(Iq4Nl) => 25,
        Blocks(Iq4Xs) => 30,
        Blocks(Q4K) => 15,
        Blocks(Q5K) => 17,
        Blocks(Q6K) => 18,
        BF16 => 32,
        _ => 0,
    }
}
