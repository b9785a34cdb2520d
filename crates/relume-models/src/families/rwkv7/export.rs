//! RWKV-7 for ncnn and for its trainer.

use relume_diagnostic::Result;
use relume_formats::Format;
use relume_tensor::Tensor;

use super::config::{Config, GRAPH_KEY_EPSILON, KEY_EPSILON};
use super::lowering::{lower, scales};
use super::naming::{VALUE_RESIDUAL, enumerate};
use crate::contract::{Extras, Naming, ParameterReader, no_tensors};
use crate::families::rwkv::export::{add_graph, check_unfolded, fold_embedding_norm};
use crate::families::rwkv::naming::{Origin, TRAINER};

pub fn lay_out(c: &mut Config, from: &mut ParameterReader<'_>, format: Format, extras: &mut Extras) -> Result<Naming> {
    if format == Format::Ncnn {
        fold(c, from);
        let origin = add_graph(7, c.stack, lower(c), extras)?;
        if let Origin::Graph(lifted) = &origin {
            extras.tensors.extend(scales(lifted, c).map(|name| (name.into(), Tensor::from_f32(vec![1], vec![1.0]))));
        }
        return Ok(enumerate(&origin, c, &no_tensors(format)));
    }
    check_unfolded(c.stack)?;
    // The trainer loads strictly, and wants the first layer's unused LoRA if its own model has one.
    let shapes = [vec![1, 1, c.width], vec![c.width, c.value_rank], vec![c.value_rank, c.width]];
    for (leaf, shape) in VALUE_RESIDUAL.into_iter().zip(shapes) {
        let name = TRAINER.time_tensor(0, leaf);
        if from.is_fresh() {
            extras.tensors.push((name, Tensor::from_f32(shape.clone(), vec![0.0; shape.iter().product()])));
        } else if let Some(stored) = from.source.get(&name) {
            extras.tensors.push((name, stored.read()?));
        }
    }
    Ok(enumerate(&Origin::Tensors(TRAINER), c, &no_tensors(format)))
}

/// Makes the model what a graph holds: without ln0, and with the graph's guard against dividing by zero.
pub fn fold(c: &mut Config, from: &mut ParameterReader<'_>) {
    fold_embedding_norm(&mut c.stack, from);
    if c.key_epsilon == KEY_EPSILON {
        c.key_epsilon = GRAPH_KEY_EPSILON;
    }
}
