//! Continuous batching: each step runs one pass over all active requests, which come and go between steps.

use std::collections::VecDeque;
use std::num::NonZeroUsize;

use relume_diagnostic::{Diagnostic, Kind, Result};
use relume_models::Session;

use crate::answer::{Answer, Request};
use crate::batch::Batch;
use crate::prefix_cache::PrefixCache;
use crate::rules::Rules;
use crate::speculation::Speculator;
use crate::{Completion, Delta, GenerateOptions};
use crate::{Generator, check_ids};

/// How a [`Scheduler`] divides time and memory. Nothing here changes an answer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SchedulerOptions {
    /// The most answers under way at once, each beam counting as one. Further requests wait, in order. A search with
    /// more beams than this runs alone.
    pub batch: NonZeroUsize,
    /// Chunked prefill: the prompt tokens in a step that also decodes. Any other step reads four times as many. An
    /// encoder does as much work, in whole layers.
    pub chunk: NonZeroUsize,
    /// The size of the prefix cache: the most tokens whose keys and values are kept after their answers, in up to
    /// twice `batch` sequences. An encoder needs the whole prompt to be the same. Zero turns reuse off.
    pub cached_tokens: usize,
}

impl Default for SchedulerOptions {
    fn default() -> Self {
        let [batch, chunk] = [16, 128].map(|count| NonZeroUsize::new(count).expect("it is not zero"));
        Self { batch, chunk, cached_tokens: 4096 }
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
    /// All the draft tokens of speculative decoding.
    pub guessed_tokens: u64,
    /// The draft tokens that were accepted.
    pub confirmed_tokens: u64,
}

/// Answers requests together as they come, each with its own options, and each exactly as it would be alone.
pub struct Scheduler<'m> {
    model: Generator<'m>,
    session: Box<dyn Session + 'm>,
    max_batch: usize,
    issued: u64,
    waiting: VecDeque<Request<'m>>,
    /// The oldest first.
    running: Vec<Answer<'m>>,
    prefix_cache: PrefixCache,
    batch: Batch<'m>,
    workload: Workload,
}

impl<'m> Generator<'m> {
    /// A scheduler with no requests yet. It fails if the model has no decoder.
    pub fn scheduler(self, options: &SchedulerOptions) -> Result<Scheduler<'m>> {
        self.decoder_start()?;
        Ok(Scheduler {
            model: self,
            session: self.network.session(self.cancellation.clone()),
            max_batch: options.batch.get(),
            issued: 0,
            waiting: VecDeque::new(),
            running: Vec::new(),
            prefix_cache: PrefixCache::new(options.batch.get().saturating_mul(2), options.cached_tokens),
            batch: Batch::new(options.chunk.get(), self.speculation.map(|kind| Speculator::new(self, kind))),
            workload: Workload::default(),
        })
    }
}

impl<'m> Scheduler<'m> {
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
        check_ids(self.model.network.facts(), "the prompt", prompt)?;
        self.issued += 1;
        let (ticket, scope) = (Ticket(self.issued), scope.map(str::to_owned));
        self.waiting.push_back(Request { ticket, prompt: prompt.to_vec(), scope, rules });
        Ok(ticket)
    }

    /// Frees what the prefix cache holds for a scope, as when its client has gone.
    pub fn clear_scope(&mut self, scope: &str) {
        self.prefix_cache.clear(&mut *self.session, scope);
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
        Workload { running, waiting, cached_tokens: self.prefix_cache.tokens(), ..self.workload }
    }

    /// Admits what fits, reads a chunk of the new prompts, and advances every answer that is under way.
    ///
    /// When a step of several requests fails, each is tried alone, and only one that fails then ends with the error.
    /// The step itself fails only if it is interrupted, and can then be taken again.
    pub fn step(&mut self, mut on_progress: impl FnMut(Ticket, Progress<'_>)) -> Result<()> {
        self.admit(&mut on_progress);
        let outcome =
            self.batch.step(&mut *self.session, &mut self.running, &mut self.prefix_cache, &mut self.workload);
        for answer in &mut self.running {
            let ticket = answer.request.ticket;
            answer.delta().into_iter().for_each(|delta| on_progress(ticket, Progress::Grew(delta)));
        }
        let outcome = outcome.map_err(Diagnostic::from).or_else(|error| self.isolate_failure(error, &mut on_progress));
        while let Some(index) = self.running.iter().position(|answer| answer.finish.is_some()) {
            let ticket = self.running[index].request.ticket;
            on_progress(ticket, Progress::Ended(Ok(self.retire(index))));
        }
        outcome
    }

    fn admit(&mut self, on_progress: &mut impl FnMut(Ticket, Progress<'_>)) {
        // A request whose prompt another is prefilling waits for that prefix. Its place is kept, and others may pass it.
        let mut passed = 0;
        while let Some(next) = self.waiting.get(passed) {
            let placed = self.running.iter().map(|answer| &answer.request).chain(self.waiting.range(..passed));
            let taken: usize = placed.map(|request| request.rules.options.beams).sum();
            if taken > 0 && taken + next.rules.options.beams > self.max_batch {
                break;
            }
            if self.prefix_cache.is_being_prefilled(next, &self.running) {
                passed += 1;
                continue;
            }
            let request = self.waiting.remove(passed).expect("it was just seen");
            let ticket = request.ticket;
            match self.prefix_cache.start(&mut *self.session, request, &self.running) {
                Ok((answer, cached_tokens)) => {
                    self.running.push(answer);
                    on_progress(ticket, Progress::Started { cached_tokens });
                }
                Err(error) => on_progress(ticket, Progress::Ended(Err(Diagnostic::from(error)))),
            }
        }
    }

    /// After a failed step: ends a request that was alone in it, or marks each of several to be tried alone.
    fn isolate_failure(&mut self, error: Diagnostic, on_progress: &mut impl FnMut(Ticket, Progress<'_>)) -> Result<()> {
        match &self.batch.scheduled[..] {
            _ if error.kind() == Kind::Interrupted => return Err(error),
            [alone] => {
                let answer = self.remove(alone.answer);
                self.session.release(answer.cursor.sequence);
                on_progress(answer.request.ticket, Progress::Ended(Err(error)));
            }
            several => several.iter().for_each(|entry| self.running[entry.answer].runs_alone = true),
        }
        Ok(())
    }

    fn remove(&mut self, index: usize) -> Answer<'m> {
        let mut answer = self.running.remove(index);
        self.batch.speculator.iter_mut().for_each(|speculator| speculator.forget(&mut answer.draft));
        answer.search.iter_mut().for_each(|search| search.end(&mut *self.session));
        answer
    }

    fn retire(&mut self, index: usize) -> Completion {
        let answer = self.remove(index);
        self.prefix_cache.keep(&mut *self.session, &answer);
        answer.into_completion()
    }
}
