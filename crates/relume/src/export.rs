//! Every stored tensor into one file.

use std::ops::ControlFlow;
use std::path::Path;

use relume_formats::write::TensorFile;

use crate::{Checkpoint, Error, Result, message};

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
    /// The file is safetensors, unless its name ends in `.npz`, `.npy`, `.pth` or `.pt`.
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
        let format = TensorFile::named(out)?;
        drop(relume_formats::AtomicFile::create(out, options.force)?);
        // Unshaped bytes need the family and its config; any other tensor is exported whatever it belongs to.
        let needs_family = self.stored.parameters().any(|tensor| tensor.is_unshaped());
        let is_harmless = |problem: &Error| {
            !needs_family && !self.stored.tensors.is_empty() && self.stored.side_file_problems.contains(problem)
        };
        let problems = if needs_family { self.problems() } else { self.stored.problems.clone() };
        if let Some(problem) = problems.iter().find(|problem| !is_harmless(problem)) {
            return Err(Error::file(problem));
        }
        problems.iter().for_each(|problem| self.options.note(message!("{} (no tensor needs it)", problem)));
        let wanted = self.stored.tensors.iter().filter(|tensor| !(tensor.is_state && options.params_only));
        let (tensors, absent): (Vec<_>, Vec<_>) = wanted.partition(|tensor| !tensor.is_state || tensor.has_data());
        if !absent.is_empty() {
            self.options.note(format!("{} optimizer tensors are not on disk, and are left out", absent.len()));
        }

        let entry = |tensor: &&relume_formats::StoredTensor| match (tensor.dtype, &tensor.shape) {
            (Some(dtype), Some(shape)) => Ok((tensor.name.clone(), dtype, shape.clone())),
            _ => Err(self.about(format!("nothing gives the shape of {}", tensor.name))),
        };
        let layout = tensors.iter().map(entry).collect::<Result<Vec<_>>>()?;
        self.absent_chunks(false).into_iter().for_each(|absent| self.options.warn(absent));
        self.stored.download()?;
        self.stored.check_links()?;
        let mut advance =
            |done| progress(done, tensors.len()).continue_value().ok_or_else(|| Error::at(out, INTERRUPTED));
        advance(0)?;
        format.write(out, options.force, &layout, &mut |index| advance(index).and_then(|()| tensors[index].read()))
    }

    /// Refuses an output that would replace one of the checkpoint's own files.
    pub(crate) fn protect(&self, out: &Path) -> Result<()> {
        if self.stored.owns(out) {
            return Err(Error::input(Error::at(out, "it is part of the checkpoint; choose another name")));
        }
        Ok(())
    }
}
