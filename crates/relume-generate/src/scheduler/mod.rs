//! Continuous batching: each step runs one pass over all active requests, which come and go between steps.

mod admission;

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::sync::Arc;

use relume_diagnostic::{Diagnostic, Kind, Result};
use relume_models::Session;

use self::admission::Waiting;
use crate::answer::{Answer, Request};
use crate::batch::Batch;
use crate::budget::Budget;
use crate::prefix_cache::PrefixCache;
use crate::rules::Rules;
use crate::speculation::Speculator;
use crate::{Completion, Delta, GenerateOptions};
use crate::{Generator, check_ids};

/// How a [`Scheduler`] divides time and memory. Nothing here changes an answer's tokens.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SchedulerOptions {
    /// The most answers under way at once, each beam counting as one. Further requests wait, in order. A search that
    /// takes every place still lets one other answer run.
    pub batch: NonZeroUsize,
    /// Chunked prefill: the prompt tokens in a step that also decodes. Any other step reads four times as many. An
    /// encoder does as much work, in whole layers.
    pub chunk: NonZeroUsize,
    /// The size of the prefix cache: the most tokens whose keys and values are kept after their answers, in up to
    /// twice `batch` sequences. An encoder needs the whole prompt to be the same. Zero turns reuse off.
    pub cached_tokens: usize,
    /// The most bytes of keys and values, of the answers and the prefix cache together. Requests wait until they fit.
    /// When answers outgrow it, the newest is preempted, and later reads its tokens again. One that outgrows it alone
    /// ends there. By default there is no limit.
    pub cache_bytes: Option<usize>,
}

impl Default for SchedulerOptions {
    fn default() -> Self {
        let [batch, chunk] = [16, 128].map(|count| NonZeroUsize::new(count).expect("it is not zero"));
        Self { batch, chunk, cached_tokens: 4096, cache_bytes: None }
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
    /// Those that have no place in the batch.
    pub waiting: usize,
    /// What counts against [`SchedulerOptions::cached_tokens`].
    pub cached_tokens: usize,
    /// What counts against [`SchedulerOptions::cache_bytes`], without a draft model's.
    pub cache_bytes: usize,
    /// How often an answer has lost its keys and values for lack of memory.
    pub preemptions: u64,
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
    /// By their tickets.
    waiting: VecDeque<Waiting<'m>>,
    /// The answers that have a sequence, in the order in which they got it.
    running: Vec<Answer<'m>>,
    prefix_cache: PrefixCache,
    budget: Option<Budget>,
    batch: Batch<'m>,
    workload: Workload,
}

impl<'m> Generator<'m> {
    /// A scheduler with no requests yet. It fails if the model has no decoder.
    pub fn scheduler(self, options: &SchedulerOptions) -> Result<Scheduler<'m>> {
        self.decoder_start()?;
        let session = self.network.session(self.cancellation.clone());
        let speculator = self.speculation.map(|kind| Speculator::new(self, kind));
        Ok(Scheduler {
            model: self,
            budget: Budget::new(options.cache_bytes, &*session, speculator.as_ref().map_or(0, Speculator::token_bytes)),
            session,
            max_batch: options.batch.get(),
            issued: 0,
            waiting: VecDeque::new(),
            running: Vec::new(),
            prefix_cache: PrefixCache::new(options.batch.get().saturating_mul(2), options.cached_tokens),
            batch: Batch::new(options.chunk.get(), speculator),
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
        Ok(self.submit_group(scope, &[prompt], NonZeroUsize::MIN, options)?[0])
    }

    /// Queues `n` answers to each prompt for one client, or none if anything is wrong. Answer `i` draws with `seed + i`.
    ///
    /// The answers to a prompt read it once, and share its keys and values. Where places or memory are short, a group
    /// that has more than another gives way, so none keeps others out.
    pub fn submit_group(
        &mut self,
        scope: Option<&str>,
        prompts: &[&[u32]],
        n: NonZeroUsize,
        options: &GenerateOptions,
    ) -> Result<Vec<Ticket>> {
        let (common, scope) = (Rules::new(self.model, options)?, scope.map(Arc::<str>::from));
        let (group, mut requests) = (Ticket(self.issued + 1), Vec::new());
        for prompt in prompts {
            check_ids(self.model.network.facts(), "the prompt", prompt)?;
            let mut rules = common.clone();
            let prompt = Arc::<[u32]>::from(rules.take_started_answer(prompt));
            if let Some(budget) = &self.budget {
                rules.affordable = budget.affordable(&rules, &prompt)?;
            }
            for _ in 0..n.get() {
                let index = requests.len() as u64;
                let (ticket, seed) = (Ticket(group.0 + index), options.seed.map(|seed| seed.wrapping_add(index)));
                requests.push(Request {
                    ticket,
                    group,
                    prompt: prompt.clone(),
                    scope: scope.clone(),
                    seed,
                    rules: rules.clone(),
                });
            }
        }
        self.issued += requests.len() as u64;
        let tickets = requests.iter().map(|request| request.ticket).collect();
        self.waiting.extend(requests.into_iter().map(Box::new).map(Waiting::New));
        Ok(tickets)
    }

    /// Frees what the prefix cache holds for a scope, as when its client has gone.
    pub fn clear_scope(&mut self, scope: &str) {
        self.prefix_cache.clear(&mut *self.session, scope);
    }

    /// Drops a request, and returns its answer as far as it got. `None` if it has ended already.
    pub fn cancel(&mut self, ticket: Ticket) -> Option<Completion> {
        let completion = match self.running.iter().position(|answer| answer.request.ticket == ticket) {
            Some(index) => self.retire(index).into_completion(),
            None => {
                let index = self.waiting.binary_search_by_key(&ticket, |waiting| waiting.request().ticket).ok()?;
                self.waiting.remove(index)?.withdraw()
            }
        };
        self.clear_siblings();
        Some(completion)
    }

    /// Whether every request has ended.
    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// What it holds now, and has done so far.
    pub fn workload(&self) -> Workload {
        let running = self.active().count();
        Workload {
            running,
            waiting: self.waiting.len() + self.running.len() - running,
            cached_tokens: self.prefix_cache.tokens(),
            cache_bytes: self.session.cached_tokens() * self.session.token_bytes(),
            ..self.workload
        }
    }

    /// Admits what fits, reads a chunk of the new prompts, and advances every answer that is under way.
    ///
    /// When a step of several requests fails, each is tried alone, and only one that fails then ends with the error.
    /// The step itself fails only if it is interrupted, and can then be taken again.
    pub fn step(&mut self, mut on_progress: impl FnMut(Ticket, Progress<'_>)) -> Result<()> {
        self.keep_within_budget();
        self.admit(&mut on_progress);
        let outcome =
            self.batch.step(&mut *self.session, &mut self.running, &mut self.prefix_cache, &mut self.workload);
        for answer in &mut self.running {
            let ticket = answer.request.ticket;
            answer.delta().into_iter().for_each(|delta| on_progress(ticket, Progress::Grew(delta)));
        }
        let outcome = outcome.map_err(Diagnostic::from).or_else(|error| self.isolate_failure(error, &mut on_progress));
        while let Some(index) = self.running.iter().position(|answer| answer.finish.is_some()) {
            let mut answer = self.retire(index);
            let (ticket, failure) = (answer.request.ticket, answer.failure.take());
            on_progress(ticket, Progress::Ended(failure.map_or_else(|| Ok(answer.into_completion()), Err)));
        }
        self.clear_siblings();
        outcome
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

    fn retire(&mut self, index: usize) -> Answer<'m> {
        let answer = self.remove(index);
        self.prefix_cache.keep(&mut *self.session, &answer);
        answer
    }

    fn clear_siblings(&mut self) {
        let is_waiting = |prompt: &Arc<[u32]>| self.waiting.iter().any(|it| Arc::ptr_eq(&it.request().prompt, prompt));
        self.prefix_cache.clear_siblings(&mut *self.session, is_waiting);
    }
}
