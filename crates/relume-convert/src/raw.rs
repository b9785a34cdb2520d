//! Every stored tensor into one file.

use std::path::Path;

use relume_diagnostic::{Diagnostic, Result, message};
use relume_formats::write::TensorFile;

use crate::{Progress, Source, advance};

/// How to export.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct ExportOptions {
    /// Leaves optimizer state out.
    pub params_only: bool,
    /// Replaces an existing file.
    pub force: bool,
}

/// Writes each tensor under its own name and in its logical shape.
pub fn export_raw(source: &Source<'_>, out: &Path, options: &ExportOptions, progress: &mut Progress<'_>) -> Result<()> {
    let Source { stored, host, .. } = *source;
    stored.check_output(out)?;
    let format = TensorFile::named(out)?;
    drop(relume_formats::AtomicFile::create(out, options.force)?);
    // Unshaped bytes need the family and its config; any other tensor is exported whatever it belongs to.
    let needs_family = stored.parameters().any(|tensor| tensor.is_unshaped());
    let is_harmless = |problem: &Diagnostic| {
        !needs_family && !stored.tensors.is_empty() && stored.side_file_problems.contains(problem)
    };
    let problems = if needs_family { host.problems() } else { stored.problems.clone() };
    if let Some(problem) = problems.iter().find(|problem| !is_harmless(problem)) {
        return Err(Diagnostic::file(problem));
    }
    problems.iter().for_each(|problem| host.tell(&Diagnostic::note(message!("{} (no tensor needs it)", problem))));
    let wanted = stored.tensors.iter().filter(|tensor| !(tensor.is_state && options.params_only));
    let (tensors, absent): (Vec<_>, Vec<_>) = wanted.partition(|tensor| !tensor.is_state || tensor.has_data());
    if !absent.is_empty() {
        host.tell(&Diagnostic::note(format!("{} optimizer tensors are not on disk, and are left out", absent.len())));
    }

    let entry = |tensor: &&relume_formats::StoredTensor| match (tensor.dtype, &tensor.shape) {
        (Some(dtype), Some(shape)) => Ok((tensor.name.clone(), dtype, shape.clone())),
        _ => Err(source.about(format!("nothing gives the shape of {}", tensor.name))),
    };
    let layout = tensors.iter().map(entry).collect::<Result<Vec<_>>>()?;
    stored.describe_absent_chunks(false).into_iter().for_each(|absent| host.tell(&Diagnostic::warning(absent)));
    source.prepare(out, tensors.len(), progress)?;
    let mut next = |index| advance(progress, index, tensors.len(), out).and_then(|()| tensors[index].read());
    format.write(out, options.force, &layout, &mut next)
}
