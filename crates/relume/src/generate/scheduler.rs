//! Continuous batching: requests come and go between steps.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::ops::ControlFlow;

use relume_models::Session;

use super::answer::{Answer, Request};
use super::prefixes::Prefixes;
use super::rules::Rules;
use super::speculate::{Speculation, Speculator};
use super::step::Stepper;
use super::{Completion, Delta, GenerateOptions};
use crate::{Error, ErrorKind, Model, Result};

/// How a [`Scheduler`] shares out time and memory. Nothing here changes an answer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SchedulerOptions {
    /// The most answers under way at once, each beam counting as one. Further requests wait, in order. A search with
    /// more beams than this runs alone.
    pub batch: NonZeroUsize,
    /// How many tokens of new prompts a step reads while other answers wait for it, and a quarter of what it reads
    /// otherwise. T5's encoder does as much work, in whole layers.
    pub chunk: NonZeroUsize,
    /// The most tokens whose keys and values are kept after their answers, for prompts that start alike, in up to
    /// twice `batch` sequences. T5 needs the whole prompt to be the same. Zero turns reuse off.
    pub cached_tokens: usize,
}

impl Default for SchedulerOptions {
    fn default() -> Self {
        let [batch, chunk] = [16, 128].map(|count| NonZeroUsize::new(count).expect("it is not zero"));
        Self { batch, chunk, cached_tokens: 4096 }
    }
}

impl SchedulerOptions {
    /// For a caller who has all the prompts, and waits for all the answers.
    pub(crate) fn offline(batch: usize) -> Self {
        Self { batch: batch.try_into().unwrap_or(NonZeroUsize::MIN), chunk: NonZeroUsize::MAX, cached_tokens: 0 }
    }
}

/// Names a request to its [`Scheduler`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(u64);

/// What a step tells of a request.
#[derive(Debug)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// It has a place in the batch.
    Started {
        /// The tokens of its prompt that need not be read.
        cached_tokens: usize,
    },
    /// Its answer has grown.
    Grew(Delta<'a>),
    /// It has left the scheduler, with its answer or with a failure of its own.
    Ended(Result<Completion>),
}

/// What a [`Scheduler`] holds now, and has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Workload {
    /// The answers under way.
    pub running: usize,
    /// The requests that have no place in the batch yet.
    pub waiting: usize,
    /// What counts against [`SchedulerOptions::cached_tokens`].
    pub cached_tokens: usize,
    /// All the tokens that speculation has guessed.
    pub guessed_tokens: u64,
    /// Those that were right.
    pub confirmed_tokens: u64,
}

/// Answers requests together as they come, each with its own options, and each exactly as it would be alone.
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
pub struct Scheduler<'m> {
    model: &'m Model,
    session: Box<dyn Session + 'm>,
    batch: usize,
    issued: u64,
    waiting: VecDeque<Request<'m>>,
    /// The oldest first.
    running: Vec<Answer<'m>>,
    prefixes: Prefixes,
    stepper: Stepper<'m>,
    workload: Workload,
}

impl Model {
    /// A scheduler with no requests yet. It fails if the model cannot generate.
    pub fn scheduler(&self, options: &SchedulerOptions) -> Result<Scheduler<'_>> {
        Scheduler::new(self, options, self.speculation.as_ref())
    }
}

impl<'m> Scheduler<'m> {
    pub(crate) fn new(
        model: &'m Model,
        options: &SchedulerOptions,
        speculation: Option<&'m Speculation>,
    ) -> Result<Self> {
        model.decoder_start()?;
        Ok(Self {
            model,
            session: model.session(),
            batch: options.batch.get(),
            issued: 0,
            waiting: VecDeque::new(),
            running: Vec::new(),
            prefixes: Prefixes::new(options.batch.get().saturating_mul(2), options.cached_tokens),
            stepper: Stepper::new(options.chunk.get(), speculation.map(|kind| Speculator::new(model, kind))),
            workload: Workload::default(),
        })
    }

    /// Queues a prompt, or says at once what is wrong with it or its options.
    ///
    /// All prompts that come this way share the prefix cache. For those of several clients, use [`Self::submit_in`].
    pub fn submit(&mut self, prompt: &[u32], options: &GenerateOptions) -> Result<Ticket> {
        self.submit_in(Some(""), prompt, options)
    }

    /// Like [`Self::submit`], whose scope is the empty one. A prompt reuses only what was read under the same `scope`,
    /// so neither its cached tokens nor its timing tell what others asked. Without a scope, it neither reads the prefix
    /// cache nor adds to it.
    pub fn submit_in(&mut self, scope: Option<&str>, prompt: &[u32], options: &GenerateOptions) -> Result<Ticket> {
        let rules = Rules::new(self.model, options)?;
        self.model.check("the prompt", prompt)?;
        self.issued += 1;
        let (ticket, scope) = (Ticket(self.issued), scope.map(str::to_owned));
        self.waiting.push_back(Request { ticket, prompt: prompt.to_vec(), scope, rules });
        Ok(ticket)
    }

    /// Frees what the prefix cache holds for a scope, as when its client has gone.
    pub fn clear_scope(&mut self, scope: &str) {
        self.prefixes.clear(&mut *self.session, scope);
    }

    /// Drops a request, and returns its answer as far as it got. `None` if it has ended already.
    pub fn cancel(&mut self, ticket: Ticket) -> Option<Completion> {
        if let Some(index) = self.running.iter().position(|answer| answer.request.ticket == ticket) {
            return Some(self.retire(index));
        }
        let index = self.waiting.iter().position(|request| request.ticket == ticket)?;
        self.waiting.remove(index).map(Request::withdraw)
    }

    /// Whether every request has ended.
    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// What it holds now, and has done so far.
    pub fn workload(&self) -> Workload {
        let (running, waiting) = (self.running.len(), self.waiting.len());
        Workload { running, waiting, cached_tokens: self.prefixes.tokens(), ..self.workload }
    }

    /// Admits what fits, reads a chunk of the new prompts, and advances every answer that is under way.
    ///
    /// When a step of several requests fails, each is tried alone, and only one that fails then ends with the error.
    /// The step itself fails only if it is [interrupted](Model::interruptible), and can then be taken again.
    pub fn step(&mut self, mut on_progress: impl FnMut(Ticket, Progress<'_>)) -> Result<()> {
        self.admit(&mut on_progress);
        let outcome = self.stepper.step(&mut *self.session, &mut self.running, &mut self.prefixes, &mut self.workload);
        for answer in &mut self.running {
            let ticket = answer.request.ticket;
            answer.delta().into_iter().for_each(|delta| on_progress(ticket, Progress::Grew(delta)));
        }
        let outcome = outcome.map_err(Error::from).or_else(|error| self.blame(error, &mut on_progress));
        while let Some(index) = self.running.iter().position(|answer| answer.finish.is_some()) {
            let ticket = self.running[index].request.ticket;
            on_progress(ticket, Progress::Ended(Ok(self.retire(index))));
        }
        outcome
    }

    fn admit(&mut self, on_progress: &mut impl FnMut(Ticket, Progress<'_>)) {
        // One that waits for another to read its prompt keeps its place in the batch, but holds nobody up.
        let mut passed = 0;
        while let Some(next) = self.waiting.get(passed) {
            let placed = self.running.iter().map(|answer| &answer.request).chain(self.waiting.range(..passed));
            let taken: usize = placed.map(|request| request.rules.options.beams).sum();
            if taken > 0 && taken + next.rules.options.beams > self.batch {
                break;
            }
            if self.prefixes.is_coming(next, &self.running) {
                passed += 1;
                continue;
            }
            let request = self.waiting.remove(passed).expect("it was just seen");
            let ticket = request.ticket;
            match self.prefixes.start(&mut *self.session, request, &self.running) {
                Ok((answer, cached_tokens)) => {
                    self.running.push(answer);
                    on_progress(ticket, Progress::Started { cached_tokens });
                }
                Err(error) => on_progress(ticket, Progress::Ended(Err(Error::from(error)))),
            }
        }
    }

    fn blame(&mut self, error: Error, on_progress: &mut impl FnMut(Ticket, Progress<'_>)) -> Result<()> {
        match &self.stepper.parts[..] {
            _ if error.kind() == ErrorKind::Interrupted => return Err(error),
            [alone] => {
                let answer = self.remove(alone.answer);
                self.session.release(answer.cursor.sequence);
                on_progress(answer.request.ticket, Progress::Ended(Err(error)));
            }
            several => several.iter().for_each(|part| self.running[part.answer].is_suspect = true),
        }
        Ok(())
    }

    fn remove(&mut self, index: usize) -> Answer<'m> {
        let mut answer = self.running.remove(index);
        self.stepper.speculator.iter_mut().for_each(|speculator| speculator.forget(&mut answer.guess));
        answer.search.iter_mut().for_each(|search| search.end(&mut *self.session));
        answer
    }

    fn retire(&mut self, index: usize) -> Completion {
        let answer = self.remove(index);
        self.prefixes.keep(&mut *self.session, &answer);
        answer.into_completion()
    }

    /// A step for a caller to whom one request's failure is the end of all.
    pub(crate) fn step_all(&mut self, mut on_answer: impl FnMut(Ticket, Completion)) -> Result<()> {
        let mut outcome = Ok(());
        self.step(|ticket, progress| match progress {
            Progress::Ended(Ok(completion)) => on_answer(ticket, completion),
            Progress::Ended(Err(error)) => outcome = Err(error),
            _ => {}
        })?;
        outcome
    }

    /// Runs the only request until it ends or `on_delta` breaks it off.
    pub(crate) fn answer(
        &mut self,
        prompt: &[u32],
        options: &GenerateOptions,
        mut on_delta: impl FnMut(Delta<'_>) -> ControlFlow<()>,
    ) -> Result<Completion> {
        let ticket = self.submit(prompt, options)?;
        loop {
            let (mut flow, mut end) = (ControlFlow::Continue(()), None);
            let outcome = self.step(|_, progress| match progress {
                Progress::Started { .. } => {}
                Progress::Grew(delta) => flow = on_delta(delta),
                Progress::Ended(completion) => end = Some(completion),
            });
            if end.is_none() && (flow.is_break() || outcome.is_err()) {
                end = self.cancel(ticket).map(Ok);
            }
            if let Some(end) = end {
                return outcome.and(end);
            }
        }
    }
}
