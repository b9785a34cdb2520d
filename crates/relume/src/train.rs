//! Training a language model, whole or through an adapter, or a robot policy.

use std::path::Path;
use std::sync::Arc;

use relume_formats::Format;
use relume_models::export::Parameters;
use relume_tensor::Tensor;
use relume_text::{Message, Tokenizer, TokenizerFiles};
use relume_train::{Evaluation, Gradients, Job, ModelWriter, Run, TrainOptions, TrainPlan, TrainStep, is_ready_batch};

use crate::vocabulary::Source;
use crate::{Checkpoint, Error, Event, LoadOptions, OpenOptions, Result, chat, message, setting};

/// A run of training. It makes a step when it is told to, and may be dropped or killed at any moment.
///
/// ```
/// use relume::{Checkpoint, OpenOptions, TrainOptions};
///
/// # let case = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/t5-train-v11");
/// # let (model, data, scratch) = (case.join("model"), case.join("batch.safetensors"), tempfile::tempdir().unwrap());
/// # let out = scratch.path().join("run");
/// let mut options = TrainOptions::default();
/// options.steps = 3.try_into().ok();
/// let mut training = Checkpoint::open(model, &OpenOptions::default())?.train(data, &out, &options)?;
/// while let Some(step) = training.step()? {
///     println!("step {}: loss {:.3}", step.step, step.mean_loss);
/// }
/// assert_eq!(Checkpoint::open(&out, &OpenOptions::default())?.report().step, Some(10));
/// # Ok::<(), relume::Error>(())
/// ```
pub struct Training(Run);

impl Checkpoint {
    /// Starts to train on `data`, into the folder `out`. If that holds the same run, it goes on from there.
    ///
    /// With [`lora`](TrainOptions::lora), or if the model was opened with an adapter, `out` becomes a PEFT adapter.
    /// Otherwise it is a whole model of the family's own framework. A policy's `data` is the folder of a robot dataset.
    ///
    /// A hub model's optimizer state is at hand only if it was opened with
    /// [`optimizer_state`](crate::OpenOptions::optimizer_state).
    pub fn train(&self, data: impl AsRef<Path>, out: impl AsRef<Path>, options: &TrainOptions) -> Result<Training> {
        if let Some(problem) = self.problems().first() {
            return Err(Error::file(problem));
        }
        let refusal = || Error::input(self.about("it is a graph of no known family, which relume does not train"));
        let (recognised, data, out) = (self.recognised.as_ref().ok_or_else(refusal)?, data.as_ref(), out.as_ref());

        let has_text = [data].into_iter().chain(options.evaluation.as_deref()).any(|file| !is_ready_batch(file));
        // Only its dataset tells whether a policy needs one.
        let is_required = (has_text && !recognised.info.is_policy) || self.options.tokenizer.is_some();
        let (tokenizer, tokenizer_files) = match self.tokenizer_with_files(has_text || is_required) {
            Ok((tokenizer, files)) => (Ok(Arc::new(tokenizer)), files),
            Err(error) if is_required => return Err(error),
            Err(error) => (Err(error), TokenizerFiles::default()),
        };
        let has_encoder = recognised.info.formats.contains(&Format::T5x);
        let encode_chat = |messages: &[Message], opens_answer| {
            let tokenizer = tokenizer.as_deref().expect("text is read only with one");
            chat::encode(tokenizer, has_encoder, usize::MAX, messages, opens_answer)
        };
        // An adapter that was given as the model has a revision of its own.
        let revision = match self.stored.adapter.as_ref().filter(|_| self.options.adapter.is_none()) {
            Some(adapter) => adapter.revision(),
            None => self.options.revision.as_deref(),
        };
        let job = Job {
            checkpoint: &self.stored,
            recognised,
            base: (&self.base_name()?, revision),
            overrides: &self.options.overrides,
            is_overridden: self.options.is_overridden(),
            tokenizer: tokenizer.as_ref(),
            tokenizer_files: &tokenizer_files,
            encode_chat: &encode_chat,
            data,
            out,
            options,
            note: &|note| self.options.tell(Event::Note(note)),
        };
        let cpu = LoadOptions { threads: options.threads, exact: options.exact, ..LoadOptions::default() }.cpu()?;
        // Without its observer, as each save would repeat the same notes.
        let model = Self {
            name: self.name.clone(),
            stored: self.stored.clone(),
            recognised: self.recognised.clone(),
            options: OpenOptions { observer: None, ..self.options.clone() },
        };
        self.assumption_notes().for_each(|note| self.options.tell(Event::Note(&note)));
        let writer = Box::new(Whole { model, format: Format::Safetensors });
        job.start(Arc::into_inner(cpu).expect("it was just made"), writer).map(Training)
    }

    fn tokenizer_with_files(&self, may_download: bool) -> Result<(Tokenizer, TokenizerFiles)> {
        let source = self.find_tokenizer(may_download)?;
        let tokenizer = self.read_tokenizer(&source)?;
        let files = match (source, &self.stored.settings.header) {
            (Source::Embedded, Some(header)) => {
                relume_text::files_of_gguf(header, &self.stored.path)?.unwrap_or_default()
            }
            _ => tokenizer.files()?,
        };
        Ok((tokenizer, files))
    }

    /// The hub name, or the path from any folder, that opens this model without its adapter.
    fn base_name(&self) -> Result<String> {
        let Self { name, stored, options, .. } = self;
        let mut name = &**name;
        if let Some(adapter) = &stored.adapter {
            let folder = |path: &Path| {
                path.canonicalize()
                    .ok()
                    .and_then(|own| if own.is_dir() { Some(own) } else { Some(own.parent()?.into()) })
            };
            if !adapter.is_gguf && folder(&adapter.path) == folder(&stored.path) {
                return Err(Error::at(
                    &adapter.path,
                    "it lies in its base's folder, so what is trained from it would have two adapters",
                )
                .remedy(message!(
                    "move the adapter_* files to a folder of their own, and give that with {}",
                    setting("adapter")
                )));
            }
            name = adapter.base().filter(|_| options.adapter.is_none()).map_or(name, Path::new);
        }
        // A run may gain steps, and a folder may hold several containers.
        let is_chosen = name.exists() && (stored.step.is_some() || options.format.is_some());
        let name = if is_chosen { &stored.path } else { name };
        let name = if name.exists() {
            std::path::absolute(name).map_err(|cause| Error::io(name, cause))?
        } else {
            name.into()
        };
        Ok(name.to_string_lossy().into())
    }
}

/// Saves a whole model through the converter.
struct Whole {
    model: Checkpoint,
    format: Format,
}

impl ModelWriter for Whole {
    fn choose_format(&mut self) -> Result<&'static str> {
        self.format = relume_convert::trained_format(&self.model.source())?;
        Ok(match self.format {
            Format::Pytorch => "a folder with a .pth",
            Format::Ncnn => "an ncnn graph",
            _ => "a transformers folder",
        })
    }

    fn write(&self, values: &dyn Fn(&str) -> Tensor, folder: &Path) -> Result<()> {
        let source = self.model.source();
        let parameters = Parameters::stored(source.recognised.expect("it is trained"), source.stored)?;
        relume_convert::write_trained(&source, parameters.with_values(values), self.format, folder)
    }
}

impl Training {
    /// What it restored, and what it is about to do.
    pub fn plan(&self) -> &TrainPlan {
        self.0.plan()
    }

    /// Makes an update, then evaluates and saves if that is due. `None` once the last step is done and saved.
    pub fn step(&mut self) -> Result<Option<TrainStep>> {
        self.0.step()
    }

    /// The first half of a [`step`](Self::step), for workers that each have a [`Share`](crate::Share) of the batch.
    /// They sum what this gives, by any means, and then all [`apply`](Self::apply). `None` once the last step is done.
    ///
    /// ```
    /// # let case = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/t5-train-v11");
    /// # let checkpoint = relume::Checkpoint::open(case.join("model"), &Default::default())?;
    /// # let (data, out) = (case.join("batch.safetensors"), tempfile::tempdir().unwrap());
    /// fn sum<T: Copy + std::ops::Add<Output = T>>(ours: &mut [T], theirs: &mut [T]) {
    ///     ours.iter_mut().zip(theirs).for_each(|(a, b)| (*a, *b) = (*a + *b, *a + *b));
    /// }
    ///
    /// let start = |worker| {
    ///     let mut options = relume::TrainOptions::default();
    ///     (options.steps, options.share) = (3.try_into().ok(), relume::Share { worker, workers: 2 });
    ///     checkpoint.train(&data, &out, &options)
    /// };
    /// let (mut first, mut second) = (start(0)?, start(1)?);
    /// while let Some((ours, theirs)) = first.gradients()?.zip(second.gradients()?) {
    ///     sum(ours.values, theirs.values);
    ///     sum(ours.totals, theirs.totals);
    ///     assert_eq!(first.apply()?.loss, second.apply()?.loss);
    /// }
    /// # Ok::<(), relume::Error>(())
    /// ```
    pub fn gradients(&mut self) -> Result<Option<Gradients<'_>>> {
        self.0.gradients()
    }

    /// The second half of a step: updates the weights, then evaluates and saves if that is due.
    pub fn apply(&mut self) -> Result<TrainStep> {
        self.0.apply()
    }

    /// Scores the held-out examples now, if there are any.
    pub fn evaluate(&mut self) -> Result<Option<Evaluation>> {
        self.0.evaluate()
    }

    /// Makes sure that the present step is on disk, and returns its number.
    pub fn save(&mut self) -> Result<u64> {
        self.0.save()
    }
}
