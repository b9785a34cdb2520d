//! Answers to prompts: one, streamed, or many in order. `relume-generate` does the work.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;

use relume_generate::{Speculation, answer, offline};

use crate::{
    Checkpoint, Completion, Delta, Error, GenerateOptions, LoadOptions, Model, Result, Scheduler, SchedulerOptions,
};

impl Model {
    /// Answers a prompt.
    pub fn generate(&self, prompt: &[u32], options: &GenerateOptions) -> Result<Completion> {
        self.stream(prompt, options, |_| ControlFlow::Continue(()))
    }

    /// Answers a prompt, calling `on_delta` as it grows.
    /// Beam search has nothing certain until it ends, and calls it once.
    pub fn stream(
        &self,
        prompt: &[u32],
        options: &GenerateOptions,
        on_delta: impl FnMut(Delta<'_>) -> ControlFlow<()>,
    ) -> Result<Completion> {
        answer(&mut self.scheduler(&offline(1, 0))?, prompt, options, on_delta)
    }

    /// Whether options suit this model, which every call checks too. A constraint is compiled now, and not again, so a
    /// server can do that away from its scheduler's thread.
    pub fn check_options(&self, options: &GenerateOptions) -> Result<()> {
        self.generator().check_options(options)
    }

    /// Whether the context has no room for an answer to go on.
    pub fn fills_context(&self, completion: &Completion) -> bool {
        let opening =
            if matches!(self.generator().decoder_start(), Ok(None)) { completion.prompt_tokens.len() } else { 1 };
        opening + completion.tokens.len() > self.context()
    }

    /// Answers many prompts, up to `batch` at a time, and hands the answers to `on_answer` in the prompts' order.
    /// Each is what its prompt would get alone. A finished answer's place goes to the next prompt at once.
    pub fn generate_all(
        &self,
        prompts: &[Vec<u32>],
        options: &GenerateOptions,
        batch: NonZeroUsize,
        on_answer: impl FnMut(Completion) -> ControlFlow<()>,
    ) -> Result<()> {
        self.generator().generate_all(prompts, options, batch, on_answer)
    }

    /// A scheduler with no requests yet. It fails if the model cannot generate.
    ///
    /// ```
    /// use relume::{GenerateOptions, Progress, SchedulerOptions};
    ///
    /// # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/t5-x-scanned/model");
    /// # let model = relume::Checkpoint::open(folder, &Default::default())?.load(&Default::default())?;
    /// let mut scheduler = model.scheduler(&SchedulerOptions::default())?;
    /// let mut options = GenerateOptions::default();
    /// let unwanted = scheduler.submit(&[5, 6, 1], &options)?;
    /// scheduler.step(|_, _| {})?;
    ///
    /// options.max_tokens = 3;
    /// let wanted = scheduler.submit(&[17, 48, 18, 77, 40, 49, 68, 53, 49, 63, 36, 1], &options)?;
    /// scheduler.cancel(unwanted);
    /// let mut tokens = Vec::new();
    /// while !scheduler.is_idle() {
    ///     scheduler.step(|ticket, progress| match progress {
    ///         Progress::Grew(delta) if ticket == wanted => tokens.extend_from_slice(delta.tokens),
    ///         _ => {}
    ///     })?;
    /// }
    /// assert_eq!(tokens, [29, 6, 76]);
    /// # Ok::<(), relume::Error>(())
    /// ```
    pub fn scheduler(&self, options: &SchedulerOptions) -> Result<Scheduler<'_>> {
        self.generator().scheduler(options)
    }

    /// The same model, with speculative decoding by prompt lookup: the draft is what followed an answer's last few
    /// tokens earlier, in the prompt or in the answer. That is faster where text is copied, as in editing. No answer
    /// changes, greedy or sampled; beam search and [`Self::bench`] never speculate.
    ///
    /// ```
    /// # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/rwkv6-pth/model");
    /// # let model = relume::Checkpoint::open(folder, &Default::default())?.load(&Default::default())?;
    /// # let (prompt, mut options) = ([5, 6, 7, 5, 6], relume::GenerateOptions::default());
    /// # options.max_tokens = 20;
    /// assert_eq!(model.with_lookup().generate(&prompt, &options)?, model.generate(&prompt, &options)?);
    /// # Ok::<(), relume::Error>(())
    /// ```
    pub fn with_lookup(&self) -> Self {
        self.speculating(Speculation::Lookup)
    }

    /// The same model, with speculative decoding by a smaller one, which is loaded now and shares its threads. No answer
    /// changes. The two must have one vocabulary, and both or neither an encoder.
    pub fn with_draft(&self, draft: &Checkpoint, options: &LoadOptions) -> Result<Self> {
        let loaded = draft.load_beside(Some(self), options)?;
        let Some(cause) = self.generator().draft_mismatch(&loaded.generator()) else {
            return Ok(self.speculating(Speculation::DraftModel(loaded.network)));
        };
        let error = draft.about(format!("it cannot draft for this model, as {cause}"));
        Err(Error::input(error).remedy("choose a smaller model of the same series"))
    }

    fn speculating(&self, speculation: Speculation) -> Self {
        let mut model = self.clone();
        model.speculation = Some(speculation);
        model
    }
}
