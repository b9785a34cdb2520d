//! The f32 masters, end to end in one run of floats, and their way from and to a model's tensors.

use std::ops::Range;

use relume_diagnostic::{Diagnostic, Result};
use relume_formats::write::Entry;
use relume_models::training::{Master, Trainable};
use relume_tensor::Tensor;

/// Each master starts on a cache line.
const ALIGNMENT: usize = 16;

/// Where each master is among the weights, and its gradient among the gradients.
pub struct Layout {
    /// Each with its place.
    pub masters: Vec<(Master, Range<usize>)>,
    /// The stored arrays, each with its masters: one, or one for each of its parts, such as the layers of a stack.
    pub arrays: Vec<(Entry, Vec<usize>)>,
    /// The floats in all, with the gaps between masters.
    pub len: usize,
}

impl Layout {
    pub(crate) fn new(model: &Trainable<'_>) -> Self {
        let mut layout = Self { masters: Vec::new(), arrays: Vec::new(), len: 0 };
        for (index, master) in model.masters().into_iter().enumerate() {
            match layout.arrays.iter_mut().find(|(array, _)| *array == master.array) {
                Some((_, layers)) => layers.push(index),
                None => layout.arrays.push((master.array.clone(), vec![index])),
            }
            let range = layout.len..layout.len + master.rows * master.columns;
            layout.len = range.end.next_multiple_of(ALIGNMENT);
            layout.masters.push((master, range));
        }
        layout
    }

    /// Reads each master from the `model` that this is the layout of.
    pub(crate) fn read(&self, model: &Trainable<'_>, weights: &mut [f32]) -> Result<()> {
        for (master, range) in &self.masters {
            let tensor = model.read(master)?;
            let out = &mut weights[range.clone()];
            tensor.dtype().decode(tensor.bytes(), out);
            if !is_finite(out) {
                let message = format!("{} holds NaN or infinity; start from an earlier checkpoint", master.array.0);
                return Err(Diagnostic::at(model.path(), message));
            }
        }
        Ok(())
    }

    /// A master in its family's shape, by its name or that of the head that it is tied to.
    pub fn named(&self, name: &str, weights: &[f32]) -> Tensor {
        let found = self.masters.iter().find(|(master, _)| master.name == name || master.tied.as_deref() == Some(name));
        let (master, range) = found.expect("the name is one of the model's");
        let tensor = Tensor::from_f32(vec![master.rows, master.columns], weights[range.clone()].to_vec());
        let upright = if master.transposed { tensor.turned() } else { tensor };
        upright.reshape(&master.shape).expect("it has as many elements")
    }

    /// One of `arrays`.
    pub fn tensor(&self, array: usize, weights: &[f32]) -> Tensor {
        let ((_, _, shape), layers) = &self.arrays[array];
        let outer = self.masters[layers[0]].0.layer_axis.map_or(1, |axis| shape[..axis].iter().product());
        let layers: Vec<_> = layers.iter().map(|&layer| &weights[self.masters[layer].1.clone()]).collect();
        Tensor::from_f32(shape.clone(), stack(&layers, outer))
    }
}

pub fn is_finite(values: &[f32]) -> bool {
    values.iter().fold(true, |all, value| all & value.is_finite())
}

/// Joins layers along an axis, before which there are `outer` elements.
pub fn stack<'a>(layers: &[&'a [f32]], outer: usize) -> Vec<f32> {
    let piece = |at: usize, layer: &'a [f32]| &layer[at * layer.len() / outer..][..layer.len() / outer];
    let pieces = (0..outer).flat_map(|at| layers.iter().map(move |layer| piece(at, layer)));
    pieces.collect::<Vec<_>>().concat()
}

/// Undoes [`stack`] for one of `count` layers.
pub fn unstack(all: &[f32], outer: usize, layer: usize, count: usize) -> Vec<f32> {
    all.chunks_exact(all.len() / outer / count).skip(layer).step_by(count).collect::<Vec<_>>().concat()
}
