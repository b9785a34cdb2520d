//! What writing any version involves: a graph has ln0 folded into its embedding, and other containers do not.

use relume_diagnostic::{Diagnostic, Result, config_field, message, setting};
use relume_formats::ncnn::Graph;
use relume_tensor::Tensor;

use super::graph::Lifted;
use super::naming::Origin;
use super::stack::{EPSILON, Stack};
use crate::contract::{Change, Extras, ParameterReader, check};

/// Folds ln0 into the embedding, if there is one.
pub fn fold_embedding_norm(stack: &mut Stack, from: &mut ParameterReader<'_>) {
    if std::mem::take(&mut stack.embedding_norm) {
        from.changes.insert("embedding".into(), Change::Normalised("embedding_norm", EPSILON));
    }
}

pub fn check_unfolded(stack: Stack) -> Result<()> {
    let cause = "a graph has ln0 folded into its embedding, and no ln0 leaves that as it is";
    check(stack.embedding_norm, message!("{cause}; use the model's own .pth, or {} for the tensors", setting("raw")))
}

/// Adds a lowered graph to an output, with its constants, and returns where that graph keeps the parameters.
pub fn add_graph(version: usize, stack: Stack, lowered: String, extras: &mut Extras) -> Result<Origin> {
    let remedy = message!(
        "use {}, or leave the state out with {}",
        setting("to").to("pytorch"),
        config_field("time_state", false)
    );
    check(
        !stack.time_state,
        Diagnostic::file("a graph starts from zeros, and cannot hold the tuned time_state").remedy(remedy),
    )?;
    let lifted = Lifted::of(&Graph::parse(&lowered)?, &lowered).expect("a graph equals itself");
    let facts = [version, stack.layers, stack.heads(), stack.head_size, stack.vocabulary].map(|fact| fact as f32);
    let name = lifted.tensor("model_info", 0).expect("every lowering has it");
    extras.tensors.push((name.into(), Tensor::from_f32(vec![facts.len()], facts.into())));
    extras.graph = Some(lowered);
    Ok(Origin::Graph(lifted))
}
