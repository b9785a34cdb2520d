//! Freshly initialised models: a conversion whose parameters are drawn and not read.

use std::ops::ControlFlow;
use std::path::Path;

use relume_formats::gin::Gin;
use relume_formats::{Format, Settings};
use relume_models::export::Parameters;

use super::plan::Plan;
use super::{ConvertOptions, choose_format};
use crate::{Checkpoint, Error, Observer, OpenOptions, Result};

/// How to initialise.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct InitOptions {
    /// The same seed gives the same weights, in every format.
    pub seed: u64,
    /// The path or hub name of a tokenizer to go with the model, if not the one beside the config.
    pub tokenizer: Option<String>,
    /// Fields of the config, and the values to use for them.
    pub overrides: Vec<(String, String)>,
    /// What to write. The format is by default that of the family's own framework.
    pub output: ConvertOptions,
    /// Is told of downloads and notes.
    pub observer: Option<Observer>,
}

/// Writes a model with its framework's initialisers, as [`Checkpoint::convert`] writes one.
///
/// `config` is a JSON config, a gin file, or a manifest or checkpoint whose shapes describe the model.
///
/// ```
/// # let fixtures = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
/// # let (config, folder) = (fixtures.join("llama-3-tied/model/config.json"), tempfile::tempdir().unwrap());
/// # let out = folder.path().join("fresh");
/// let mut options = relume::InitOptions::default();
/// options.seed = 7;
/// relume::init(&config, &out, &options, |_, _| std::ops::ControlFlow::Continue(()))?;
/// assert!(relume::Checkpoint::open(out, &Default::default())?.report().runnable);
/// # Ok::<(), relume::Error>(())
/// ```
pub fn init(
    config: &Path,
    out: &Path,
    options: &InitOptions,
    mut progress: impl FnMut(usize, usize) -> ControlFlow<()>,
) -> Result<()> {
    let stored = open(config).map_err(Error::file)?;
    let described = relume_models::describe(&stored, &options.overrides).map_err(|cause| Error::at(config, cause))?;
    let (tokenizer, observer) = (options.tokenizer.clone(), options.observer.clone());
    let source = Checkpoint {
        stored,
        recognised: Some(described),
        options: OpenOptions { tokenizer, observer, overrides: options.overrides.clone(), ..Default::default() },
    };
    source.protect_from_replacing(out)?;

    let described = source.recognised.as_ref().expect("it was just given");
    let format = choose_format(described.info.name, out, &options.output, None)?;
    let parameters = Parameters::fresh(described, &source.stored, options.seed);
    let mut plan = Plan::with_tokenizer(&source, parameters, format, &options.output)?;
    if plan.text.note.is_some() {
        plan.text.note = Some(Error::note("the output has no tokenizer; --tokenizer adds one"));
    }
    plan.write(out, &options.output, &mut progress)
}

fn open(path: &Path) -> Result<relume_formats::Checkpoint> {
    let mut settings = Settings::default();
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("gin") => {
            let gin = Gin::parse(&relume_formats::read_text(path)?);
            settings.gin = Some(gin.map_err(|cause| Error::at(path, cause))?);
        }
        Some("json") if !path.ends_with("load_keys.json") => settings.config = Some(relume_formats::read_json(path)?),
        _ if path.is_dir() && path.join("config.json").is_file() => {
            // Shapes tell what a config may not, but the weights can be absent or incomplete.
            let is_whole = |found: &relume_formats::Checkpoint| found.problems.is_empty() || found.is_manifest();
            let whole = relume_formats::open(path, &Default::default()).ok().filter(is_whole);
            return whole.map_or_else(|| open(&path.join("config.json")), Ok);
        }
        _ => return relume_formats::open(path, &Default::default()),
    }
    Ok(relume_formats::Checkpoint::of_settings(path, Format::Safetensors, settings))
}
