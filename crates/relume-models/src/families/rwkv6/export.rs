//! RWKV-6 for ncnn, for its trainer and for transformers.

use std::collections::HashMap;

use relume_diagnostic::{Result, message, setting};
use relume_formats::ncnn::Graph;
use relume_formats::{Checkpoint, Format, Settings};
use relume_tensor::Tensor;
use serde_json::json;

use super::config::Config;
use super::lifting::Lifted;
use super::lowering::lower;
use super::naming::{self, Origin, TRAINER, TRANSFORMERS};
use crate::contract::{Change, Extras, Naming, ParameterReader, add_transformers_files, check};

/// That of every norm in a graph.
const GRAPH_EPSILON: f32 = 1e-5;

pub fn lay_out(c: &mut Config, from: &mut ParameterReader<'_>, format: Format, extras: &mut Extras) -> Result<Naming> {
    let blank = Checkpoint::of_settings(&from.source.path, format, Settings::default());
    if format == Format::Ncnn {
        fold(c, &mut from.changes);
        let text = extras.graph.insert(lower(c));
        let lifted = Lifted::of(&Graph::parse(text)?).ok_or("its graph would not be recognised as RWKV-6")?;
        let facts = [6, c.layers, c.width / c.head_size, c.head_size, c.vocabulary].map(|fact| fact as f32);
        let name = lifted.tensor("model_info", 0).expect("the lowering has it");
        extras.tensors.push((name.into(), Tensor::from_f32(vec![facts.len()], facts.into())));
        return Ok(naming::enumerate(&Origin::Graph(Box::new(lifted)), c, &blank));
    }
    let folded = message!(
        "a graph has ln0 folded into its embedding, and no ln0 leaves that as it is; \
                  use the model's own .pth, or {} for the tensors",
        setting("raw")
    );
    check(c.embedding_norm, folded)?;
    check(
        !c.key_clamp,
        message!("it cannot record the key clamp, so it would be run without; use {}", setting("to").to("ncnn")),
    )?;
    if format == Format::Safetensors {
        let config = json!({
            "architectures": ["Rwkv6ForCausalLM"], "model_type": "rwkv6", "vocab_size": c.vocabulary,
            "hidden_size": c.width, "attention_hidden_size": c.width, "num_hidden_layers": c.layers,
            "head_size": c.head_size, "intermediate_size": c.hidden, "layer_norm_epsilon": 1e-5,
            "head_size_divisor": (c.head_epsilon / GRAPH_EPSILON).sqrt().round() as u32, "tie_word_embeddings": false,
        });
        add_transformers_files(config, &c.end_tokens, from.source, extras);
    }
    let names = if format == Format::Safetensors { TRANSFORMERS } else { TRAINER };
    let mut naming = naming::enumerate(&Origin::Tensors(names), c, &blank);
    for stored in naming.parameters.iter_mut().map(|parameter| &mut parameter.stored) {
        // The trainer gives these the axes of a batch and of time.
        if stored.shape.len() == 1 && stored.name.contains(".time_") {
            stored.shape.splice(..0, [1, 1]);
        }
    }
    Ok(naming)
}

/// Makes the model what a graph holds: the same function, without ln0, and with heads' outputs an eighth of the size.
pub fn fold(c: &mut Config, changes: &mut HashMap<String, Change>) {
    if std::mem::take(&mut c.embedding_norm) {
        changes.insert("embedding".into(), Change::Normalised("embedding_norm", GRAPH_EPSILON));
    }
    if (c.head_epsilon / Config::usual().head_epsilon - 1.0).abs() < 1e-6 {
        for layer in 0..c.layers {
            changes.insert(format!("{layer}.time.key"), Change::Scaled(0.5));
            changes.insert(format!("{layer}.time.value"), Change::Scaled(0.25));
        }
        c.head_epsilon = GRAPH_EPSILON;
    }
}
