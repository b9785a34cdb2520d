//! The way to `relume-convert`.

use std::ops::ControlFlow;
use std::path::Path;

use relume_formats::gin::Gin;
use relume_formats::{Format, Settings};
use relume_text::Tokenizer;

use crate::vocabulary::Source;
use crate::{
    Checkpoint, Comparison, ConvertOptions, Error, Event, ExportOptions, Manifest, Observer, OpenOptions, Result,
};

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
        relume_convert::convert(&self.source(), out, options, &mut progress)
    }

    /// Writes each tensor under its own name and in its logical shape. Quantised ones become f32.
    ///
    /// The file is safetensors, unless its name ends in `.npz`, `.npy`, `.pth` or `.pt`, or the options ask for an Orbax tree.
    ///
    /// `progress` is given how many tensors are done and how many there are, and may break off. The file appears whole
    /// or not at all. [`Self::convert`] has an example.
    pub fn export_raw(
        &self,
        out: &Path,
        options: &ExportOptions,
        mut progress: impl FnMut(usize, usize) -> ControlFlow<()>,
    ) -> Result<()> {
        relume_convert::export_raw(&self.source(), out, options, &mut progress)
    }

    /// Compares it with `other`, across formats. [`Self::convert`] has an example.
    ///
    /// `progress` is given how many tensors are done and how many there are, and may break off.
    pub fn diff(
        &self,
        other: &Self,
        tolerance: f64,
        mut progress: impl FnMut(usize, usize) -> ControlFlow<()>,
    ) -> Result<Comparison> {
        relume_convert::diff(&self.source(), &other.source(), tolerance, &mut progress)
    }

    /// The text of a manifest: of these tensors if they are that framework's, and else of what converting would write.
    pub fn manifest(&self, manifest: Manifest) -> Result<String> {
        relume_convert::manifest(&self.source(), manifest)
    }

    pub(crate) fn source(&self) -> relume_convert::Source<'_> {
        let (stored, recognised, named_tokenizer) =
            (&self.stored, self.recognised.as_ref(), self.options.tokenizer.as_deref());
        relume_convert::Source {
            stored,
            recognised,
            is_overridden: self.options.is_overridden(),
            named_tokenizer,
            host: self,
        }
    }
}

#[doc(hidden)]
impl relume_convert::Host for Checkpoint {
    fn problems(&self) -> Vec<Error> {
        self.problems()
    }

    fn has_tokenizer(&self) -> bool {
        self.find_tokenizer(false).is_ok()
    }

    fn tokenizer(&self) -> Result<(Tokenizer, bool)> {
        let found = self.find_tokenizer(true)?;
        Ok((self.read_tokenizer(&found)?, matches!(found, Source::Embedded)))
    }

    fn tokenizer_of(&self, mut stored: relume_formats::Checkpoint) -> Result<Tokenizer> {
        let recognised = relume_models::recognise(&mut stored, &[]);
        let output = Self { name: stored.path.clone(), stored, recognised, options: OpenOptions::default() };
        output.read_tokenizer(&output.find_tokenizer(false)?)
    }

    fn tell(&self, note: &Error) {
        self.options.tell(Event::Note(note));
    }
}

/// Writes any named tensors as [`Checkpoint::export_raw`] writes a checkpoint's: one file, or an Orbax tree.
///
/// ```
/// # let folder = tempfile::tempdir().unwrap();
/// # let out = folder.path().join("tree");
/// let mut options = relume::ExportOptions::default();
/// options.format = Some("orbax".into());
/// let bias = relume::Tensor::from_f32(&[2], vec![0.5, 1.5])?;
/// relume::save(&[("params/dense/bias", bias)], &out, &options, |_, _| std::ops::ControlFlow::Continue(()))?;
/// assert_eq!(relume::Checkpoint::open(out, &Default::default())?.read("params/dense/bias")?.to_f32(), [0.5, 1.5]);
/// # Ok::<(), relume::Error>(())
/// ```
pub fn save(
    tensors: &[(&str, crate::Tensor)],
    out: &Path,
    options: &ExportOptions,
    mut progress: impl FnMut(usize, usize) -> ControlFlow<()>,
) -> Result<()> {
    relume_convert::save(&crate::tensor::unwrapped(tensors)?, out, options, &mut progress)
}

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
    let InitOptions { seed, tokenizer, overrides, output, observer } = options.clone();
    let stored = open_config(config)?;
    let recognised = Some(relume_models::describe(&stored, &overrides).map_err(|cause| Error::at(config, cause))?);
    let source = Checkpoint {
        name: config.into(),
        stored,
        recognised,
        options: OpenOptions { tokenizer, observer, overrides, ..Default::default() },
    };
    relume_convert::init(&source.source(), seed, out, &output, &mut progress)
}

fn open_config(path: &Path) -> Result<relume_formats::Checkpoint> {
    let mut settings = Settings::default();
    let which = relume_formats::OpenOptions { side_files: relume_models::side_files(), ..Default::default() };
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("gin") => settings.gin = Some(Gin::open(path)?),
        Some("json") if !path.ends_with("load_keys.json") => settings.config = Some(relume_formats::read_json(path)?),
        _ if path.is_dir() && path.join("config.json").is_file() => {
            // Shapes tell what a config may not, but the weights can be absent or incomplete.
            let is_whole = |found: &relume_formats::Checkpoint| found.problems.is_empty() || found.is_manifest();
            let whole = relume_formats::open(path, &which).ok().filter(is_whole);
            return whole.map_or_else(|| open_config(&path.join("config.json")), Ok);
        }
        _ => return relume_formats::open(path, &which),
    }
    Ok(relume_formats::Checkpoint::of_settings(path, Format::Safetensors, settings))
}
