//! Drives a scheduler for a caller who has all the prompts, and waits for all the answers.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::ops::ControlFlow;

use relume_diagnostic::Result;

use crate::{Completion, Delta, GenerateOptions, Generator, Progress, Scheduler, SchedulerOptions, Ticket, check_ids};

/// Prompts are sorted by length within runs of so many batches, so that the first answers need not wait for the last.
const SORTED_BATCHES: usize = 8;

/// Options with no chunked prefill, which only serves latency.
pub fn offline(batch: usize, cached_tokens: usize) -> SchedulerOptions {
    SchedulerOptions {
        batch: batch.try_into().unwrap_or(NonZeroUsize::MIN),
        chunk: NonZeroUsize::MAX,
        cached_tokens,
        cache_bytes: None,
    }
}

/// A step for a caller to whom one request's failure is the end of all.
pub fn step_all(scheduler: &mut Scheduler<'_>, mut on_answer: impl FnMut(Ticket, Completion)) -> Result<()> {
    let mut outcome = Ok(());
    scheduler.step(|ticket, progress| match progress {
        Progress::Ended(Ok(completion)) => on_answer(ticket, completion),
        Progress::Ended(Err(error)) => outcome = Err(error),
        _ => {}
    })?;
    outcome
}

/// Runs a request on an idle scheduler until it ends or `on_delta` breaks it off.
pub fn answer(
    scheduler: &mut Scheduler<'_>,
    prompt: &[u32],
    options: &GenerateOptions,
    mut on_delta: impl FnMut(Delta<'_>) -> ControlFlow<()>,
) -> Result<Completion> {
    let ticket = scheduler.submit(prompt, options)?;
    loop {
        let (mut flow, mut end) = (ControlFlow::Continue(()), None);
        let outcome = scheduler.step(|_, progress| match progress {
            Progress::Started { .. } => {}
            Progress::Grew(delta) => flow = on_delta(delta),
            Progress::Ended(completion) => end = Some(completion),
        });
        if end.is_none() && (flow.is_break() || outcome.is_err()) {
            end = scheduler.cancel(ticket).map(Ok);
        }
        if let Some(end) = end {
            return outcome.and(end);
        }
    }
}

impl Generator<'_> {
    /// Answers prompts, up to `batch` at a time, and hands the answers to `on_answer` in the prompts' order.
    pub fn generate_all(
        self,
        prompts: &[Vec<u32>],
        options: &GenerateOptions,
        batch: NonZeroUsize,
        mut on_answer: impl FnMut(Completion) -> ControlFlow<()>,
    ) -> Result<()> {
        self.check_options(options)?;
        prompts.iter().try_for_each(|prompt| check_ids(self.network.facts(), "a prompt", prompt))?;

        let mut order: Vec<usize> = (0..prompts.len()).collect();
        for run in order.chunks_mut(batch.get().saturating_mul(SORTED_BATCHES)) {
            run.sort_by_key(|&index| std::cmp::Reverse(prompts[index].len()));
        }
        let (mut scheduler, mut waiting) = (self.scheduler(&offline(batch.get(), 0))?, order.into_iter());
        let (mut indices, mut ready, mut delivered) = (BTreeMap::new(), BTreeMap::new(), 0);
        while delivered < prompts.len() {
            for index in waiting.by_ref().take(batch.get() - indices.len()) {
                let seed = options.seed.map(|seed| seed.wrapping_add(index as u64));
                indices.insert(scheduler.submit(&prompts[index], &GenerateOptions { seed, ..options.clone() })?, index);
            }
            step_all(&mut scheduler, |ticket, completion| ready.extend(indices.remove(&ticket).zip(Some(completion))))?;
            while let Some(completion) = ready.remove(&delivered) {
                delivered += 1;
                if on_answer(completion).is_break() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}
