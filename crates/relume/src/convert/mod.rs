//! From a checkpoint, or a config, to another framework's files.

mod init;
mod manifest;
mod plan;
mod precision;
mod text;
mod write;

use std::ops::ControlFlow;
use std::path::Path;

use relume_formats::{Format, extension};
use relume_models::FAMILIES;
use relume_models::export::Parameters;

pub use self::init::{InitOptions, init};
pub use self::manifest::Manifest;
use self::plan::Plan;
use crate::{Checkpoint, Error, Result, graph};

/// What to write.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// `hf`, `gguf`, `t5x`, `ipex-low-bit`, `ncnn`, `orbax` or `pytorch`. An output's extension can also name it.
    pub format: Option<String>,
    /// `f32`, `f16` or `bf16`. By default each tensor keeps its type, or gets one that holds it exactly.
    pub dtype: Option<String>,
    /// A block type of GGUF's or IPEX-LLM's for the matrices, or `q4` or `q8` for the usual one.
    pub quantize: Option<String>,
    /// The most bytes of weights in one file. By default 5 GB, and 50 GB for GGUF.
    pub shard_bytes: Option<u64>,
    /// Leaves out the optimizer state that a T5X output would have.
    pub params_only: bool,
    /// Replaces an earlier output.
    pub force: bool,
}

/// Is given how many steps are done and how many there are, and may end the work.
type Progress<'a> = dyn FnMut(usize, usize) -> ControlFlow<()> + 'a;

impl Checkpoint {
    /// Writes the model for another framework, by default transformers, with its config and tokenizer.
    ///
    /// The output is read back before it takes its name, and appears whole or not at all. `progress` is given how many
    /// steps are done and how many there are, and may break off. A setting that the format cannot record is an error.
    ///
    /// ```
    /// use std::ops::ControlFlow::Continue;
    ///
    /// # let fixtures = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
    /// # let (run, folder) = (fixtures.join("t5-train-v11/model"), tempfile::tempdir().unwrap());
    /// # let folder = folder.path();
    /// let original = relume::Checkpoint::open(run, &Default::default())?;
    /// let mut options = relume::ConvertOptions::default();
    /// options.dtype = Some("bf16".into());
    /// original.convert(&folder.join("my-t5"), &options, |_done, _all| Continue(()))?;
    ///
    /// let rounded = relume::Checkpoint::open(folder.join("my-t5"), &Default::default())?;
    /// assert!(!original.diff(&rounded, 0.0, |_, _| Continue(()))?.equal);
    /// assert!(original.diff(&rounded, 0.01, |_, _| Continue(()))?.equal);
    ///
    /// // What is not a model for a framework:
    /// original.export_raw(&folder.join("all.safetensors"), &Default::default(), |_, _| Continue(()))?;
    /// original.write_html(&folder.join("page.html"), false, |_, _| Continue(()))?;
    /// # Ok::<(), relume::Error>(())
    /// ```
    pub fn convert(
        &self,
        out: &Path,
        options: &ConvertOptions,
        mut progress: impl FnMut(usize, usize) -> ControlFlow<()>,
    ) -> Result<()> {
        self.protect_from_replacing(out)?;
        let problems = if self.interpreted().is_some() { self.stored.problems.clone() } else { self.problems() };
        if let Some(problem) = problems.into_iter().chain(self.stored.missing_data()).next() {
            return Err(Error::file(problem));
        }
        let Some(recognised) = &self.recognised else {
            choose_format(graph::FAMILY, out, options, None)?;
            return Plan::of_graph(self, options)?.write(out, options, &mut progress);
        };
        let format = choose_format(recognised.info.name, out, options, Some(Format::Safetensors))?;
        let parameters = Parameters::stored(recognised, &self.stored).map_err(|cause| self.about(cause))?;
        Plan::with_tokenizer(self, parameters, format, options)?.write(out, options, &mut progress)
    }

    fn protect_from_replacing(&self, out: &Path) -> Result<()> {
        let holds = |path: &str| Some(Path::new(path).canonicalize().ok()?.starts_with(out.canonicalize().ok()?));
        if self.stored.lies_in(out) || self.options.tokenizer.as_deref().and_then(holds) == Some(true) {
            return Err(Error::input(format!("{}: the input is in it; choose another output", out.display())));
        }
        self.protect(out)
    }
}

/// As `--to` takes it.
fn flag_name(format: Format) -> &'static str {
    if format == Format::Safetensors { "hf" } else { format.name() }
}

/// The format that is asked for, or else `usual` if the family has it, or else the family's own.
fn choose_format(family: &str, out: &Path, options: &ConvertOptions, usual: Option<Format>) -> Result<Format> {
    let pairs =
        FAMILIES.iter().rev().map(|info| (info.name, info.formats)).chain([(graph::FAMILY, &[Format::Ncnn][..])]);
    let own = pairs.clone().find(|(name, _)| *name == family).map(|(_, formats)| formats).expect("each has a pair");
    let wanted = match (options.format.as_deref(), extension::of(out)) {
        (_, Some("safetensors" | "npz" | "npy")) => {
            let remedy = "name a folder, or pass --raw to `relume convert` for one file of the stored tensors";
            return Err(Error::input(format!("{}: a model is more than that one file; {remedy}", out.display())));
        }
        (asked, Some(extension @ ("gguf" | "pth" | "pt"))) => {
            let named = if extension == "gguf" { Format::Gguf } else { Format::Pytorch };
            if let Some(asked) = asked.filter(|asked| asked.parse() != Ok(named)) {
                let cause = format!("its name says {named}, and --to says {asked}; change one of them");
                return Err(Error::input(format!("{}: {cause}", out.display())));
            }
            named.name()
        }
        (_, Some(other)) => {
            let remedy = "leave the extension out for a folder, or end the name in .gguf or .pth";
            return Err(
                Error::input(Error::at(out, format!("relume writes no model as a .{other} file"))).remedy(remedy)
            );
        }
        (Some(name), _) => name,
        (None, _) => return Ok(usual.filter(|usual| own.contains(usual)).unwrap_or(own[0])),
    };
    wanted.parse().ok().filter(|format| own.contains(format)).ok_or_else(|| {
        let names = |formats: &[Format]| formats.iter().copied().map(flag_name).collect::<Vec<_>>().join(", ");
        let others =
            pairs.filter(|(name, _)| *name != family).map(|(name, formats)| format!("{name}: {}", names(formats)));
        let others = others.collect::<Vec<_>>().join("; ");
        Error::input(format!("{family} cannot be written as {wanted}; --to takes {} for it ({others})", names(own)))
    })
}
