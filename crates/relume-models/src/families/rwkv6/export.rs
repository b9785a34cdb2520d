//! RWKV-6 for ncnn, for its trainer and for transformers.

use relume_diagnostic::{Result, message, setting};
use relume_formats::Format;
use serde_json::json;

use super::config::Config;
use super::lowering::lower;
use super::naming::enumerate;
use crate::contract::{Change, Extras, Naming, ParameterReader, add_transformers_files, check, no_tensors};
use crate::families::rwkv::export::{add_graph, check_unfolded, fold_embedding_norm};
use crate::families::rwkv::naming::{Origin, TRAINER, TRANSFORMERS};
use crate::families::rwkv::stack::{EPSILON, HEAD_EPSILON};

pub fn lay_out(c: &mut Config, from: &mut ParameterReader<'_>, format: Format, extras: &mut Extras) -> Result<Naming> {
    if format == Format::Ncnn {
        fold(c, from);
        return Ok(enumerate(&add_graph(6, c.stack, lower(c), extras)?, c, &no_tensors(format)));
    }
    check_unfolded(c.stack)?;
    check(
        !c.key_clamp,
        message!("it cannot record the key clamp, so it would be run without; use {}", setting("to").to("ncnn")),
    )?;
    if format == Format::Safetensors {
        let config = json!({
            "architectures": ["Rwkv6ForCausalLM"], "model_type": "rwkv6", "vocab_size": c.vocabulary,
            "hidden_size": c.width, "attention_hidden_size": c.width, "num_hidden_layers": c.layers,
            "head_size": c.head_size, "intermediate_size": c.hidden, "layer_norm_epsilon": 1e-5,
            "head_size_divisor": (c.head_epsilon / EPSILON).sqrt().round() as u32, "tie_word_embeddings": false,
        });
        add_transformers_files(config, &c.end_tokens, from.source, extras);
    }
    let names = if format == Format::Safetensors { TRANSFORMERS } else { TRAINER };
    Ok(enumerate(&Origin::Tensors(names), c, &no_tensors(format)))
}

/// Makes the model what a graph holds: the same function, without ln0, and with heads' outputs an eighth of the size.
pub fn fold(c: &mut Config, from: &mut ParameterReader<'_>) {
    fold_embedding_norm(&mut c.stack, from);
    if (c.head_epsilon / HEAD_EPSILON - 1.0).abs() < 1e-6 {
        from.changes.extend(c.graph_scales().map(|(name, scale)| (name, Change::Scaled(scale))));
        c.stack.head_epsilon = EPSILON;
    }
}
