//! Fine-tuning, pre-training and carrying on a T5X run.

use std::path::Path;
use std::sync::Arc;

use relume_train::{Evaluation, Gradients, Run, Start, TrainOptions, TrainPlan, TrainStep, is_ready_batch};

use crate::{Checkpoint, Error, Event, LoadOptions, Result};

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
    /// Starts to train a T5 on `data`, into the T5X folder `out`. If that holds the same run, it goes on from there.
    ///
    /// A hub model's optimizer state is at hand only if it was opened with
    /// [`optimizer_state`](crate::OpenOptions::optimizer_state).
    pub fn train(&self, data: impl AsRef<Path>, out: impl AsRef<Path>, options: &TrainOptions) -> Result<Training> {
        let recognised = match (self.problems().first(), &self.recognised) {
            (_, Some(other)) if !other.info.formats.contains(&relume_formats::Format::T5x) => {
                Err(format!("it is of the family {}", other.info.name))
            }
            (Some(problem), _) => return Err(Error::file(problem)),
            (None, recognised) => recognised.as_ref().ok_or("it is a graph".into()),
        };
        let recognised =
            recognised.map_err(|what| Error::input(self.about(format!("{what}, and relume trains only T5"))))?;

        let (data, out) = (data.as_ref(), out.as_ref());
        let has_text = [data].into_iter().chain(options.evaluation.as_deref()).any(|file| !is_ready_batch(file));
        let is_required = has_text || self.options.tokenizer.is_some();
        let tokenizer = match self.find_tokenizer(is_required).and_then(|source| self.read_tokenizer(&source)) {
            Err(error) if is_required => return Err(error),
            found => found.ok().map(Arc::new),
        };
        let cpu = LoadOptions { threads: options.threads, ..LoadOptions::default() }.cpu()?;
        let start = Start {
            checkpoint: &self.stored,
            recognised,
            is_overridden: self.options.is_overridden(),
            tokenizer: tokenizer.as_ref(),
            data,
            out,
            options,
            note: &|note| self.options.tell(Event::Note(note)),
        };
        start.run(Arc::into_inner(cpu).expect("it was just made")).map(Training)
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
