//! Answers to prompts: one, streamed, or many in order.

mod answer;
mod beam;
mod config;
mod cursor;
mod logprob;
mod options;
mod prefixes;
mod processors;
mod rules;
mod sampler;
mod scheduler;
mod speculate;
mod step;
mod text;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::ops::ControlFlow;

use serde::Serialize;

pub use self::config::{GGUF_SUPPRESS_TOKENS, GenerationConfig, StatedRules};
pub use self::logprob::Logprob;
pub use self::options::{EarlyStopping, GenerateOptions};
use self::rules::Rules;
pub use self::scheduler::{Progress, Scheduler, SchedulerOptions, Ticket, Workload};
pub use self::speculate::Speculation;
use crate::{Model, Result};

/// Prompts are sorted by length within runs of so many batches, so that the first answers need not wait for the last.
const SORTED_BATCHES: usize = 8;

/// An answer.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Completion {
    /// The ids of the prompt.
    pub prompt_tokens: Vec<u32>,
    /// The generated ids, with the end token if one came.
    pub tokens: Vec<u32>,
    /// Their text, without any stop string. `None` without a tokenizer.
    pub text: Option<String>,
    /// Why it ends here.
    pub finish_reason: FinishReason,
    /// One for each of `tokens`, if they were asked for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub logprobs: Vec<Logprob>,
    /// One for each of `prompt_tokens` but the first, if they were asked for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub prompt_logprobs: Vec<Logprob>,
}

/// What a step adds to an answer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Delta<'a> {
    /// The new ids.
    pub tokens: &'a [u32],
    /// The text that they made certain, which may be none.
    pub text: &'a str,
    /// One for each new id, if they were asked for.
    pub logprobs: &'a [Logprob],
    /// In an answer's first delta, [`Completion::prompt_logprobs`].
    pub prompt_logprobs: &'a [Logprob],
}

/// Why an answer ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FinishReason {
    /// An end token or a stop string came.
    Stop,
    /// It reached `max_tokens`, or the end of the context.
    Length,
    /// The caller broke it off.
    Interrupted,
}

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
        self.scheduler(&SchedulerOptions::offline(1))?.answer(prompt, options, on_delta)
    }

    /// Whether the context has no room for an answer to go on.
    pub fn fills_context(&self, completion: &Completion) -> bool {
        let opening = if matches!(self.decoder_start(), Ok(None)) { completion.prompt_tokens.len() } else { 1 };
        opening + completion.tokens.len() > self.context()
    }

    /// Answers many prompts, up to `batch` at a time, and hands the answers to `on_answer` in the prompts' order.
    /// Each is what its prompt would get alone. A finished answer's place goes to the next prompt at once.
    pub fn generate_all(
        &self,
        prompts: &[Vec<u32>],
        options: &GenerateOptions,
        batch: NonZeroUsize,
        mut on_answer: impl FnMut(Completion) -> ControlFlow<()>,
    ) -> Result<()> {
        Rules::new(self, options)?;
        prompts.iter().try_for_each(|prompt| self.check("a prompt", prompt))?;

        let mut order: Vec<usize> = (0..prompts.len()).collect();
        for run in order.chunks_mut(batch.get().saturating_mul(SORTED_BATCHES)) {
            run.sort_by_key(|&index| std::cmp::Reverse(prompts[index].len()));
        }
        let (mut scheduler, mut waiting) =
            (self.scheduler(&SchedulerOptions::offline(batch.get()))?, order.into_iter());
        let (mut indices, mut ready, mut delivered) = (BTreeMap::new(), BTreeMap::new(), 0);
        while delivered < prompts.len() {
            for index in waiting.by_ref().take(batch.get() - indices.len()) {
                let seed = options.seed.map(|seed| seed.wrapping_add(index as u64));
                indices.insert(scheduler.submit(&prompts[index], &GenerateOptions { seed, ..options.clone() })?, index);
            }
            scheduler.step_all(|ticket, completion| ready.extend(indices.remove(&ticket).zip(Some(completion))))?;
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
