//! Converts, initialises, exports and compares checkpoints.
//!
//! A family lays its parameters out for a format; a `Plan` gives each tensor its type and its origin; and that format's
//! row of the table in `writers` writes them, one at a time.

mod diff;
mod manifest;
mod plan;
mod precision;
mod raw;
mod settings;
mod tokenizer;
mod trained;
mod write;
mod writers;

use std::ops::ControlFlow;
use std::path::Path;

use relume_diagnostic::{Diagnostic, Result, message, setting};
use relume_formats::{Checkpoint, Format};
use relume_models::Recognised;
use relume_models::export::Parameters;
use relume_text::Tokenizer;

pub use self::diff::{Comparison, ConfigDifference, TensorDifference, diff};
pub use self::manifest::{Manifest, manifest};
use self::plan::Plan;
pub use self::raw::{ExportOptions, export_raw, save};
pub use self::trained::{trained_format, write_trained};
use self::writers::Writer;

/// A checkpoint to read from.
pub struct Source<'a> {
    /// Its tensors and side files.
    pub stored: &'a Checkpoint,
    /// Its family and config.
    pub recognised: Option<&'a Recognised>,
    /// Whether the user has overruled what its own files say of its network or its vocabulary.
    pub is_overridden: bool,
    /// The path or hub name that the user gave for its tokenizer.
    pub named_tokenizer: Option<&'a str>,
    /// What needs the rest of the library.
    pub host: &'a dyn Host,
}

/// What is asked of whoever opened a [`Source`].
pub trait Host {
    /// Why it cannot be loaded.
    fn problems(&self) -> Vec<Diagnostic>;
    /// Whether it has a tokenizer without a download.
    fn has_tokenizer(&self) -> bool;
    /// Its tokenizer, and whether that is in its own header.
    fn tokenizer(&self) -> Result<(Tokenizer, bool)>;
    /// The tokenizer that opening an output would find.
    fn tokenizer_of(&self, output: Checkpoint) -> Result<Tokenizer>;
    /// Passes a note or a warning on to the user.
    fn tell(&self, note: &Diagnostic);
}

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
pub type Progress<'a> = dyn FnMut(usize, usize) -> ControlFlow<()> + 'a;

/// Writes a model, or an interpreted graph, for another framework.
pub fn convert(source: &Source<'_>, out: &Path, options: &ConvertOptions, progress: &mut Progress<'_>) -> Result<()> {
    source.check_output(out)?;
    let (stored, asked) = (source.stored, options.format.as_deref());
    // A graph is copied even if some of its layers cannot run.
    let is_graph = source.recognised.is_none() && stored.graph.is_some();
    let problems = if is_graph { stored.problems.clone() } else { source.host.problems() };
    if let Some(problem) = problems.into_iter().chain(stored.missing_data()).next() {
        return Err(Diagnostic::file(problem));
    }
    let Some(recognised @ Recognised { info, .. }) = source.recognised else {
        let writer = Writer::choose("graph", &[Format::Ncnn], out, asked, Format::Ncnn)?;
        return Plan::of_graph(source, writer, options)?.write(out, progress);
    };
    let writer = Writer::choose(info.name, info.formats, out, asked, Format::Safetensors)?;
    let parameters = Parameters::stored(recognised, stored).map_err(|cause| source.about(cause))?;
    Plan::with_tokenizer(source, parameters, writer, options)?.write(out, progress)
}

/// Writes a fresh model of the config that [`relume_models::describe`] made of the source.
pub fn init(
    source: &Source<'_>,
    seed: u64,
    out: &Path,
    options: &ConvertOptions,
    progress: &mut Progress<'_>,
) -> Result<()> {
    source.check_output(out)?;
    let described @ Recognised { info, .. } = source.recognised.expect("it was described");
    let writer = Writer::choose(info.name, info.formats, out, options.format.as_deref(), info.formats[0])?;
    let mut plan = Plan::with_tokenizer(source, Parameters::fresh(described, source.stored, seed), writer, options)?;
    if let Some(note) = &mut plan.tokenizer.note {
        *note = Diagnostic::note(message!("the output has no tokenizer; {} adds one", setting("tokenizer")));
    }
    plan.write(out, progress)
}

impl Source<'_> {
    fn about(&self, cause: impl Into<Diagnostic>) -> Diagnostic {
        Diagnostic::at(&self.stored.path, cause)
    }

    /// Refuses a file or a folder that would replace an input.
    fn check_output(&self, out: &Path) -> Result<()> {
        let holds = |path: &str| Some(Path::new(path).canonicalize().ok()?.starts_with(out.canonicalize().ok()?));
        if self.stored.lies_in(out) || self.named_tokenizer.and_then(holds) == Some(true) {
            return Err(Diagnostic::input(Diagnostic::at(out, "the input is in it; choose another output")));
        }
        self.stored.check_output(out)
    }

    /// Readies the weights for copying. The first call of `progress` is after any download, so that a front which
    /// starts to catch signals there lets them end a download at once.
    fn prepare(&self, out: &Path, steps: usize, progress: &mut Progress<'_>) -> Result<()> {
        self.stored.download()?;
        self.stored.check_links()?;
        advance(progress, 0, steps, out)
    }
}

fn advance(progress: &mut Progress<'_>, done: usize, steps: usize, out: &Path) -> Result<()> {
    progress(done, steps).continue_value().ok_or_else(|| Diagnostic::at(out, "interrupted; nothing was written"))
}
