//! Answers to prompts: one, streamed, or many in order.

pub(crate) mod answer;
mod beam;
mod options;
mod sampler;
mod text;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::ops::ControlFlow;

use relume_models::Session;
use serde::Serialize;

use self::answer::{Answer, Rules, Stepper};
pub use self::options::GenerateOptions;
use crate::{Error, Model, Result};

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
}

/// What a step adds to an answer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Delta<'a> {
    /// The new ids.
    pub tokens: &'a [u32],
    /// The text that they made certain, which may be none.
    pub text: &'a str,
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
        mut on_delta: impl FnMut(Delta<'_>) -> ControlFlow<()>,
    ) -> Result<Completion> {
        let (rules, session) = (Rules::new(self, options)?, &mut *self.network.session());
        self.check("the prompt", prompt)?;
        if options.beams > 1 {
            let completion = beam::search(session, prompt, &rules)?;
            let _ =
                on_delta(Delta { tokens: &completion.tokens, text: completion.text.as_deref().unwrap_or_default() });
            return Ok(completion);
        }
        let sequence = session.begin(&[prompt], rules.limit(prompt)).map_err(Error::compute)?[0];
        let mut answer = Answer::new(&rules, prompt, 0, sequence);
        stream(session, &mut answer, &rules, on_delta)?;
        Ok(answer.into_completion(prompt))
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
        let (rules, session) = (Rules::new(self, options)?, &mut *self.network.session());
        prompts.iter().try_for_each(|prompt| self.check("a prompt", prompt))?;
        if options.beams > 1 {
            for prompt in prompts {
                if on_answer(beam::search(session, prompt, &rules)?).is_break() {
                    break;
                }
            }
            return Ok(());
        }

        let mut order: Vec<usize> = (0..prompts.len()).collect();
        for run in order.chunks_mut(batch.get().saturating_mul(SORTED_BATCHES)) {
            run.sort_by_key(|&index| std::cmp::Reverse(prompts[index].len()));
        }
        let (mut waiting, mut active, mut stepper) = (&order[..], Vec::new(), Stepper::default());
        let (mut ready, mut delivered) = (BTreeMap::new(), 0);
        while delivered < prompts.len() {
            let admitted;
            (admitted, waiting) = waiting.split_at(waiting.len().min(batch.get() - active.len()));
            active.extend(begin(session, prompts, admitted, &rules)?);
            stepper.step(session, &mut active, &rules)?;
            for answer in active.extract_if(.., |answer| answer.finish.is_some()) {
                session.end(answer.sequence);
                let index = answer.index;
                ready.insert(index, answer.into_completion(&prompts[index]));
            }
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

/// Starts answers to the prompts at `indices`.
pub(crate) fn begin<'a>(
    session: &mut dyn Session,
    prompts: &[Vec<u32>],
    indices: &[usize],
    rules: &Rules<'a>,
) -> Result<Vec<Answer<'a>>> {
    let chosen: Vec<&[u32]> = indices.iter().map(|&index| &prompts[index][..]).collect();
    let limit = chosen.iter().map(|prompt| rules.limit(prompt)).max().unwrap_or(0);
    let sequences = session.begin(&chosen, limit).map_err(Error::compute)?;
    Ok(indices
        .iter()
        .zip(sequences)
        .map(|(&index, sequence)| Answer::new(rules, &prompts[index], index, sequence))
        .collect())
}

/// Runs one answer until it finishes or `on_delta` breaks it off.
pub(crate) fn stream(
    session: &mut dyn Session,
    answer: &mut Answer<'_>,
    rules: &Rules<'_>,
    mut on_delta: impl FnMut(Delta<'_>) -> ControlFlow<()>,
) -> Result<()> {
    let mut stepper = Stepper::default();
    loop {
        stepper.step(session, std::slice::from_mut(answer), rules)?;
        let text = answer.text.as_mut().map_or("", |text| text.release());
        if on_delta(Delta { tokens: &answer.seen[answer.fed..], text }).is_break() || answer.finish.is_some() {
            return Ok(());
        }
    }
}
