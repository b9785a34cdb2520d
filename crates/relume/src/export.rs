//! Every stored tensor into one safetensors file.

use std::ops::ControlFlow;
use std::path::Path;

use relume_tensor::{DType, Tensor};

use crate::{Checkpoint, Error, Result};

pub(crate) const INTERRUPTED: &str = "interrupted; nothing was written";

/// How to export.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct ExportOptions {
    /// Leaves optimizer state out.
    pub params_only: bool,
    /// Replaces an existing file.
    pub force: bool,
}

impl Checkpoint {
    /// Writes each tensor under its own name and in its logical shape. Quantised ones become f32.
    ///
    /// `progress` is given how many tensors are done and how many there are, and may break off. The file appears whole
    /// or not at all. [`Self::convert`] has an example.
    pub fn export_raw(
        &self,
        out: &Path,
        options: &ExportOptions,
        mut progress: impl FnMut(usize, usize) -> ControlFlow<()>,
    ) -> Result<()> {
        self.protect(out)?;
        // Unshaped bytes need the family and its config; any other tensor is exported whatever it belongs to.
        let needs_family = self.stored.parameters().any(|tensor| tensor.is_unshaped());
        let is_harmless = |problem: &Error| {
            !needs_family && !self.stored.tensors.is_empty() && self.stored.side_file_problems.contains(problem)
        };
        let problems = if needs_family { self.problems() } else { self.stored.problems.clone() };
        if let Some(problem) = problems.iter().find(|problem| !is_harmless(problem)) {
            return Err(Error::file(problem));
        }
        problems.iter().for_each(|problem| self.options.note(format!("{problem} (no tensor needs it)")));
        let wanted = self.stored.tensors.iter().filter(|tensor| !(tensor.is_state && options.params_only));
        let (tensors, absent): (Vec<_>, Vec<_>) = wanted.partition(|tensor| !tensor.is_state || tensor.has_data());
        if !absent.is_empty() {
            self.options.note(format!("{} optimizer tensors are not on disk, and are left out", absent.len()));
        }

        let entry = |tensor: &&relume_formats::StoredTensor| match (tensor.dtype, &tensor.shape) {
            (Some(DType::Blocks(_)), Some(shape)) => Ok((tensor.name.clone(), DType::F32, shape.clone())),
            (Some(dtype), Some(shape)) => Ok((tensor.name.clone(), dtype, shape.clone())),
            _ => Err(Error::file(self.about(format!("nothing gives the shape of {}", tensor.name)))),
        };
        let layout = tensors.iter().map(entry).collect::<Result<Vec<_>>>()?;
        let mut done = 0;
        let next = |index: usize| {
            if progress(done, tensors.len()).is_break() {
                return Err(Error::at(out, INTERRUPTED));
            }
            done += 1;
            let tensor = tensors[index].read()?;
            if !matches!(tensor.dtype(), DType::Blocks(_)) {
                return Ok(tensor);
            }
            let widened = Tensor::from_f32(tensor.shape().to_vec(), tensor.to_f32());
            tensor.bytes().release();
            Ok(widened)
        };
        relume_formats::write_safetensors(out, options.force, &layout, next).map_err(Error::file)
    }

    /// Refuses an output that would replace one of the checkpoint's own files.
    pub(crate) fn protect(&self, out: &Path) -> Result<()> {
        if self.stored.owns(out) {
            return Err(Error::input(format!("{}: it is part of the checkpoint; choose another name", out.display())));
        }
        Ok(())
    }
}
