//! A checkpoint's tensors, as far as its metadata tells.

use relume_formats::{Checkpoint, StoredTensor};
use serde::Serialize;

/// An optimizer's state.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Optimizer {
    /// Its name, if the layout of its state tells it.
    pub name: Option<&'static str>,
    /// How many tensors it has.
    pub tensors: usize,
    /// How many of them are listed without their data.
    pub absent: usize,
    /// How many elements they have, if their shapes are known.
    pub elements: Option<u64>,
}

/// One stored tensor.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Its own name, with tree paths joined by `/`.
    pub name: String,
    /// The type of its elements, if known.
    pub dtype: Option<String>,
    /// Its logical shape, if known.
    pub shape: Option<Vec<usize>>,
    /// Its size without compression, if known.
    pub bytes: Option<usize>,
    /// Whether it is optimizer state.
    pub is_state: bool,
    /// The shape of the pieces that it is stored in.
    pub chunks: Option<Vec<usize>>,
    /// The mesh axis that each of its axes was partitioned over.
    pub partition: Option<Vec<Option<String>>>,
}

/// Every stored tensor, optimizer state included, in the container's order.
pub fn tensors(stored: &Checkpoint) -> Vec<TensorInfo> {
    let describe = |tensor: &StoredTensor| TensorInfo {
        name: tensor.name.clone(),
        dtype: tensor.dtype.map(|dtype| dtype.to_string()).or_else(|| tensor.unsupported_type.clone()),
        shape: tensor.shape.clone(),
        bytes: tensor.byte_count(),
        is_state: tensor.is_state,
        chunks: tensor.chunks.clone(),
        partition: tensor.partition.clone(),
    };
    stored.tensors.iter().map(describe).collect()
}

/// The optimizer's state, if any is listed.
pub fn optimizer(stored: &Checkpoint) -> Option<Optimizer> {
    let state = stored.tensors.iter().filter(|tensor| tensor.is_state && !tensor.name.ends_with("/step"));
    let has = |slot: &str| state.clone().any(|tensor| tensor.name.split('/').any(|part| part == slot));
    let kinds = [("v_row", "Adafactor"), ("grad_sq_ema", "Adam"), ("nu", "Adam")];
    state.clone().next().map(|_| Optimizer {
        name: kinds.into_iter().find(|(slot, _)| has(slot)).map(|(_, name)| name),
        tensors: state.clone().count(),
        absent: state.clone().filter(|tensor| !tensor.has_data()).count(),
        elements: state.clone().try_fold(0u64, |sum, tensor| sum.checked_add(tensor.elements()?)),
    })
}
