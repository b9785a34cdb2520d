//! Any named tensors, stored or in memory, into one file or an Orbax tree.

use std::path::Path;

use glob::Pattern;
use relume_diagnostic::{Diagnostic, Result, message, setting};
use relume_formats::write::{Entry, Next, Output, TensorFile};
use relume_formats::{Format, StoredTensor};
use relume_tensor::{DType, Tensor};

use crate::plan::entry_of;
use crate::{Progress, Source, advance};

/// How to export.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ExportOptions {
    /// `orbax` for a tree in a folder, whose levels are the parts of the names between slashes. By default it is one file.
    pub format: Option<String>,
    /// `f32`, `f16` or `bf16`, for the floats and the quantised tensors. Integers stay as they are.
    pub dtype: Option<String>,
    /// If there are any, only the tensors whose whole name matches one of these. `*` stands for any text, `?` for a
    /// character, and `[0-3]` for one of some.
    pub only: Vec<String>,
    /// Leaves optimizer state out.
    pub params_only: bool,
    /// Replaces an existing file.
    pub force: bool,
}

/// A checked place and form for the tensors.
struct Destination<'a> {
    path: &'a Path,
    /// A tree has none.
    file: Option<TensorFile>,
    dtype: Option<DType>,
    force: bool,
}

impl<'a> Destination<'a> {
    fn new(path: &'a Path, options: &ExportOptions) -> Result<Self> {
        let refusal = |name, cause: &str| Diagnostic::of_setting(setting(name), cause);
        let file = match options.format.as_deref() {
            None => Some(TensorFile::named(path)?),
            Some(name) if name.parse() == Ok(Format::Orbax) => None,
            Some(_) => {
                return Err(refusal("to", "can only be orbax for loose tensors; a file's extension says its format"));
            }
        };
        let dtype = options.dtype.as_deref().map(|name| {
            let found = [DType::F32, DType::F16, DType::BF16].into_iter().find(|dtype| dtype.to_string() == name);
            match found.ok_or_else(|| refusal("dtype", "must be f32, f16 or bf16"))? {
                dtype if file.is_none_or(|file| file.holds(dtype)) => Ok(dtype),
                dtype => Err(Diagnostic::input(Diagnostic::at(path, format!("NumPy has no {dtype}")))
                    .remedy(message!("use {}, or end the name in .safetensors", setting("dtype").to("f16")))),
            }
        });
        // For its refusals, which should not wait for a download.
        drop(if file.is_some() { Output::file } else { Output::folder }(path, options.force)?);
        Ok(Self { path, file, dtype: dtype.transpose()?, force: options.force })
    }

    fn write(&self, mut layout: Vec<Entry>, next: &mut Next<'_>) -> Result<()> {
        for (_, dtype, _) in &mut layout {
            let is_float = dtype.is_real() || matches!(dtype, DType::F8E4M3 | DType::F8E5M2);
            let own = if matches!(dtype, DType::Blocks(_)) { DType::F32 } else { *dtype };
            *dtype = self.dtype.filter(|_| is_float).unwrap_or(own);
        }
        let mut recoded = |index: usize| {
            let ((name, dtype, _), tensor) = (&layout[index], next(index)?);
            let recoded = tensor.recoded(*dtype).map_err(|cause| {
                let error =
                    Diagnostic::input(Diagnostic::at(self.path, format!("{name} cannot become {dtype}: {cause}")));
                error.remedy(message!("use {}", setting("dtype").to("bf16")))
            });
            if tensor.dtype() != *dtype {
                tensor.bytes().release();
            }
            recoded
        };
        if let Some(file) = self.file {
            return file.write(self.path, self.force, &layout, &mut recoded);
        }
        let (output, names) =
            (Output::folder(self.path, self.force)?, Vec::from_iter(layout.iter().map(|(name, ..)| &**name)));
        output.check(&["checkpoint", "_METADATA"])?;
        relume_formats::write_orbax(&output.temporary_path(), &names, recoded)
            .map_err(|error| output.with_final_path(error))?;
        output.commit()
    }
}

/// Keeps the things whose names the patterns ask for. A pattern that matches none is a mistake.
fn select<T>(things: &mut Vec<T>, name: impl Fn(&T) -> &str, patterns: &[String]) -> Result<()> {
    let mut matchers = Vec::new();
    for pattern in patterns {
        let refusal = |cause: String| Diagnostic::of_setting(setting("only"), format!("{pattern:?} {cause}"));
        let matcher = Pattern::new(pattern).map_err(|error| refusal(format!("is no pattern: {}", error.msg)))?;
        if !things.iter().any(|thing| matcher.matches(name(thing))) {
            let inside = format!("*{pattern}*");
            return Err(match things.iter().any(|thing| name(thing).contains(pattern)) {
                true => refusal("matches no whole name".into()).remedy(message!("use {}", setting("only").to(inside))),
                false => refusal(format!("matches no name; they are like {:?}", things.first().map_or("", &name))),
            });
        }
        matchers.push(matcher);
    }
    things.retain(|thing| matchers.is_empty() || matchers.iter().any(|matcher| matcher.matches(name(thing))));
    Ok(())
}

/// Writes tensors that are in memory.
pub fn save(
    tensors: &[(String, Tensor)],
    out: &Path,
    options: &ExportOptions,
    progress: &mut Progress<'_>,
) -> Result<()> {
    let (destination, mut tensors) = (Destination::new(out, options)?, Vec::from_iter(tensors));
    select(&mut tensors, |(name, _)| name, &options.only)?;
    if tensors.is_empty() {
        return Err(Diagnostic::input(Diagnostic::at(out, "there are no tensors to write")));
    }
    let layout = tensors.iter().map(|(name, tensor)| (name.clone(), tensor.dtype(), tensor.shape().to_vec())).collect();
    destination
        .write(layout, &mut |index| advance(progress, index, tensors.len(), out).map(|()| tensors[index].1.clone()))
}

/// Writes each tensor under its own name and in its logical shape.
pub fn export_raw(source: &Source<'_>, out: &Path, options: &ExportOptions, progress: &mut Progress<'_>) -> Result<()> {
    let Source { stored, host, .. } = *source;
    if out.is_dir() { source.check_output(out) } else { stored.check_output(out) }?;
    let destination = Destination::new(out, options)?;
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
    let mut wanted: Vec<_> = stored.tensors.iter().filter(|tensor| !(tensor.is_state && options.params_only)).collect();
    select(&mut wanted, |tensor| &tensor.name, &options.only)?;
    let (tensors, absent): (Vec<_>, Vec<_>) =
        wanted.into_iter().partition(|tensor| !tensor.is_state || tensor.has_data());
    if !absent.is_empty() {
        host.tell(&Diagnostic::note(format!("{} optimizer tensors are not on disk, and are left out", absent.len())));
    }

    let entry = |tensor: &&StoredTensor| {
        entry_of(tensor).ok_or_else(|| source.about(format!("nothing gives the shape of {}", tensor.name)))
    };
    let layout = tensors.iter().map(entry).collect::<Result<Vec<_>>>()?;
    stored.describe_absent_chunks(false).into_iter().for_each(|absent| host.tell(&Diagnostic::warning(absent)));
    source.prepare(out, tensors.len(), progress)?;
    let mut next = |index| advance(progress, index, tensors.len(), out).and_then(|()| tensors[index].read());
    destination.write(layout, &mut next)
}
