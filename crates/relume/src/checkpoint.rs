use std::path::{Path, PathBuf};
use std::sync::Arc;

use relume_formats::{Adapter, Format, StoredTensor};
use relume_models::Recognised;

use crate::graph::Interpreted;
use crate::{Diagnostic, Error, Result, Tensor, command, locate, message, setting};

/// Something that a person may want to see while they wait.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A choice that was made for them, or a warning: see [`Diagnostic::kind`].
    Note(&'a Diagnostic),
    /// A file is on its way from the hub.
    Download {
        /// Its name in the repository.
        file: &'a str,
        /// The bytes so far.
        done: u64,
        /// Its size.
        total: u64,
    },
}

/// Is told of [`Event`]s.
pub type Observer = Arc<dyn Fn(Event<'_>) + Send + Sync>;

/// How to find and understand a checkpoint.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct OpenOptions {
    /// The step of a training run, if not its newest finished one.
    pub step: Option<u64>,
    /// The container to read, where a folder holds several.
    pub format: Option<String>,
    /// A hub model's branch, tag or commit.
    pub revision: Option<String>,
    /// Whether a hub model's optimizer state is downloaded too.
    pub optimizer_state: bool,
    /// Fields of the config, and the values to use for them.
    pub overrides: Vec<(String, String)>,
    /// Whether an ncnn graph runs layer by layer even if it is exactly a model of a known family.
    pub interpret: bool,
    /// Whether a matrix of an old Orbax tree may lack chunks, which then read as zeros. Such a tree does not tell a lost
    /// chunk from one of zeros.
    pub allow_absent_chunks: bool,
    /// A file with a tuned first state for a recurrent model: its `time_state` tensors, which replace any of the model's.
    pub time_state: Option<PathBuf>,
    /// The path or hub name of a LoRA adapter to apply: a PEFT folder, or a GGUF of llama.cpp's.
    pub adapter: Option<PathBuf>,
    /// The path or hub name of the tokenizer, if not the checkpoint's own.
    pub tokenizer: Option<String>,
    /// Is told of downloads and notes, now and while loading.
    pub observer: Option<Observer>,
}

impl OpenOptions {
    /// Whether the user has overruled what the model's own files say of its network or its vocabulary.
    pub(crate) fn is_overridden(&self) -> bool {
        !self.overrides.is_empty() || self.tokenizer.is_some()
    }

    pub(crate) fn note(&self, note: impl Into<Diagnostic>) {
        self.tell(Event::Note(&Diagnostic::note(note)));
    }

    pub(crate) fn warn(&self, warning: impl Into<Diagnostic>) {
        self.tell(Event::Note(&Diagnostic::warning(warning)));
    }

    pub(crate) fn tell(&self, event: Event<'_>) {
        self.observer.iter().for_each(|observer| observer(event));
    }
}

/// Named tensors, not yet read, and what they were recognised as.
///
/// ```
/// # let fixtures = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
/// # let run = fixtures.join("t5-train-v11/model");
/// let mut options = relume::OpenOptions::default();
/// options.step = Some(7);
/// let checkpoint = relume::Checkpoint::open(run, &options)?;
///
/// let report = checkpoint.report();
/// assert_eq!((report.format, report.family, report.runnable), ("t5x", Some("t5"), true));
/// for tensor in checkpoint.tensors().iter().filter(|tensor| !tensor.is_state) {
///     let statistics = checkpoint.statistics(&tensor.name)?.expect("it has its data");
///     assert_eq!(statistics.nan, 0, "{} {:?} is damaged", tensor.name, tensor.shape);
/// }
/// assert!(checkpoint.manifest(relume::Manifest::ModelInfo)?.contains("token_embedder"));
/// # Ok::<(), relume::Error>(())
/// ```
pub struct Checkpoint {
    /// The path or hub name that it was opened by.
    pub(crate) name: PathBuf,
    pub(crate) stored: relume_formats::Checkpoint,
    pub(crate) recognised: Option<Recognised>,
    pub(crate) options: OpenOptions,
}

impl Checkpoint {
    /// Opens a file, a folder or a Hugging Face `owner/name`. One that cannot run still opens: see [`Self::report`].
    pub fn open(model: impl AsRef<Path>, options: &OpenOptions) -> Result<Self> {
        let model = model.as_ref();
        let format = options.format.as_deref().map(str::parse::<Format>).transpose().map_err(Error::input)?;
        if options.revision.is_some() && model.exists() {
            return Err(Error::input(Error::at(
                model,
                message!("{} is for hub models, and this is local", setting("revision")),
            )));
        }
        let mut options = OpenOptions { format: format.map(|format| format.name().into()), ..options.clone() };
        let which = relume_formats::OpenOptions { step: options.step, format, side_files: relume_models::side_files() };
        let mut stored = locate::with_adapter(model, &which, &options)?;
        // The user's own come last, and so win.
        options.overrides.splice(..0, stored.adapter.iter().flat_map(Adapter::overrides));
        if let Some(path) = &options.time_state {
            add_time_state(&mut stored, path)?;
        }
        stored.notes.iter().for_each(|note| options.tell(Event::Note(note)));
        let recognised = match (options.interpret, &stored.graph) {
            (false, _) if stored.is_adapter() => None,
            (false, _) => relume_models::recognise(&mut stored, &options.overrides),
            (true, Some(_)) => None,
            (true, None) => {
                return Err(Error::input(Error::at(model, message!("{} is for ncnn graphs", setting("interpret")))));
            }
        };
        Ok(Self { name: model.into(), recognised, stored, options })
    }

    /// Fetches a hub model's weights now. Otherwise they come when they are first read, as loading does.
    pub fn download(&self) -> Result<()> {
        self.stored.download()
    }

    /// Reads one of its [`tensors`](Self::tensors) in its stored type: a view of the file where the container allows.
    ///
    /// ```
    /// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/t5-x-scanned/model");
    /// # let checkpoint = relume::Checkpoint::open(path, &Default::default())?;
    /// let embedding = checkpoint.read("target/token_embedder/embedding")?;
    /// assert_eq!((embedding.dtype().as_str(), embedding.shape()[1]), ("f32", 24));
    /// # Ok::<(), relume::Error>(())
    /// ```
    pub fn read(&self, name: &str) -> Result<Tensor> {
        self.listed(name)?.read().map(Tensor)
    }

    pub(crate) fn listed(&self, name: &str) -> Result<&StoredTensor> {
        self.stored.get(name).ok_or_else(|| Error::input(self.about(format!("there is no tensor {name}"))))
    }

    /// Why it cannot be loaded, as far as that shows without touching its data. The container's faults come first.
    pub(crate) fn problems(&self) -> Vec<Diagnostic> {
        let of_family = match (&self.recognised, relume_models::model_type(&self.stored)) {
            // A manifest without shapes lacks its config too, which goes without saying.
            (Some(recognised), _) if self.stored.is_manifest() && recognised.title.is_empty() => Vec::new(),
            (Some(recognised), _) => recognised.problems.clone(),
            (None, _) if self.stored.graph.is_some() => {
                self.interpreted().iter().flat_map(Interpreted::problems).collect()
            }
            (None, _) if self.stored.is_adapter() => Vec::new(),
            (None, Some(name)) => vec![unknown_family(&format!("it is a {name:?} model,"))],
            (None, None) => vec![unknown_family("its tensors are those of a family")],
        };
        let located = of_family.into_iter().map(|problem| self.about(problem));
        let absent =
            self.stored.describe_absent_chunks(true).filter(|_| !self.options.allow_absent_chunks).map(|absent| {
                absent.remedy(message!("copy it again, or pass {} if they are zeros", setting("allow_absent_chunks")))
            });
        self.stored.problems.iter().cloned().chain(absent).chain(located).chain(self.statistics_problem()).collect()
    }

    /// A note for each field of the config that had to be guessed.
    pub(crate) fn assumption_notes(&self) -> impl Iterator<Item = Diagnostic> {
        self.recognised
            .iter()
            .flat_map(|model| &model.assumptions)
            .map(|assumption| Diagnostic::note(message!("assuming {}", assumption)))
    }

    pub(crate) fn about(&self, cause: impl Into<Diagnostic>) -> Diagnostic {
        Diagnostic::at(&self.stored.path, cause)
    }
}

fn unknown_family(start: &str) -> Diagnostic {
    Diagnostic::file(format!("{start} which relume cannot run (it runs {})", relume_models::members()))
        .remedy(message!("{} with {} still exports the tensors", command("convert"), setting("raw")))
}

fn add_time_state(model: &mut relume_formats::Checkpoint, path: &Path) -> Result<()> {
    if model.graph.is_some() {
        let error = Error::at(&model.path, message!("a graph takes no {}", setting("time_state")));
        return Err(Error::input(error).remedy("use the model's .pth"));
    }
    let state = relume_formats::open(path, &Default::default())?;
    if let Some(problem) = state.problems.first() {
        return Err(problem.clone());
    }
    if state.tensors.is_empty() || !state.tensors.iter().all(|tensor| tensor.name.ends_with(".time_state")) {
        return Err(Error::at(path, "it is not a tuned state, which holds only tensors named time_state"));
    }
    model.tensors.retain(|tensor| !tensor.name.ends_with(".time_state"));
    model.tensors.extend(state.tensors);
    Ok(())
}
