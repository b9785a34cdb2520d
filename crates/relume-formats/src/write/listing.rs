//! A checkpoint that is on no disk yet, so that what a reader would make of it is known before it is written.

use std::path::Path;
use std::sync::Arc;

use relume_tensor::Tensor;

use super::Entry;
use crate::files::paths::parent;
use crate::stored::Source;
use crate::{Checkpoint, Format, Settings, StoredTensor};

impl Checkpoint {
    /// A checkpoint with these settings and no tensors.
    pub fn of_settings(path: &Path, format: Format, settings: Settings) -> Self {
        Self { settings, ..Self::new(path, format, vec![parent(path)]) }
    }

    /// Lists one more tensor. Without `data`, it cannot be read.
    pub fn announce(&mut self, (name, dtype, shape): &Entry, data: Option<&Tensor>) {
        let source = match data {
            Some(tensor) => Source::Whole(tensor.bytes().clone()),
            None => Source::Absent("it is not written yet".into()),
        };
        let named = StoredTensor::named(name.clone(), &Arc::from(&*self.path), source);
        self.tensors.push(StoredTensor { dtype: Some(*dtype), shape: Some(shape.clone()), ..named });
    }
}
