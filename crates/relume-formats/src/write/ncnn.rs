//! An ncnn graph, and its weights in the order in which its layers read them.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;

use relume_diagnostic::{At, Diagnostic, Result};
use relume_tensor::{DType, element_count};

use super::{Entry, Next, byte_count, create, file, finish, put};
use crate::containers::ncnn::weights::{HALF_TAG, INT8_TAG};
use crate::ncnn::Graph;

/// Writes the text of a graph as `model.ncnn.param`, and `model.ncnn.bin`, into a folder that exists.
/// The layout has each of the graph's tensors, under the name that [`Graph::parse`] gives it.
pub fn ncnn(folder: &Path, text: &str, layout: &[Entry], next: &mut Next<'_>) -> Result<()> {
    let (graph_path, path) = (folder.join("model.ncnn.param"), folder.join("model.ncnn.bin"));
    let graph = Graph::parse(text).at(&graph_path)?;
    file(&graph_path, text.as_bytes())?;

    let places: HashMap<_, _> = layout.iter().map(|(name, ..)| name).zip(0..).collect();
    let mut out = create(&path)?;
    for layer in &graph.layers {
        let unknown = || Diagnostic::at(&path, format!("the weights of {} are not known", layer.title()));
        for (name, array) in layer.tensors.iter().zip(layer.arrays().at(&graph_path)?.ok_or_else(unknown)?) {
            let misfit = || Diagnostic::at(&path, format!("no tensor that ncnn can hold is given for {name:?}"));
            let index: usize = *places.get(name).ok_or_else(misfit)?;
            let entry @ (_, dtype, shape) = &layout[index];
            let tag = match (dtype, array.is_tagged) {
                _ if element_count(shape) != element_count(&array.shape) => return Err(misfit()),
                (DType::F32, is_tagged) => is_tagged.then_some(0),
                (DType::F16, true) => Some(HALF_TAG),
                (DType::I8, true) => Some(INT8_TAG),
                _ => return Err(misfit()),
            };
            tag.iter().try_for_each(|tag| out.write_all(&tag.to_le_bytes())).at(&path)?;
            put(&mut out, next(index)?, entry, &path)?;
            out.write_all(&[0; 4][..byte_count(entry).wrapping_neg() as usize % 4]).at(&path)?;
        }
    }
    finish(out, &path)
}
