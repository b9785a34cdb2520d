//! Answers in the making, and the step that advances a batch of them.

use oorandom::Rand64;
use relume_models::{Feed, Output, Sequence, Session};

use super::sampler::{Sampler, random_source};
use super::text::Text;
use super::{Completion, FinishReason, GenerateOptions};
use crate::{Error, Model, Result};

/// Memory is set aside for an answer of up to this length, so that decoding does not allocate.
const USUAL_LENGTH: usize = 4096;

/// What follows from a model and its options, for every prompt.
pub struct Rules<'a> {
    pub model: &'a Model,
    pub options: &'a GenerateOptions,
    start: Option<u32>,
    pub end_tokens: Vec<u32>,
}

impl<'a> Rules<'a> {
    pub fn new(model: &'a Model, options: &'a GenerateOptions) -> Result<Self> {
        options.check()?;
        let tokenizer = if options.stop.is_empty() { model.tokenizer().ok() } else { Some(model.tokenizer()?) };
        let mut end_tokens = [&model.facts().end_tokens[..], tokenizer.map_or(&[], |t| t.end_tokens())].concat();
        end_tokens.retain(|_| !options.ignore_eos);
        end_tokens.sort_unstable();
        end_tokens.dedup();
        Ok(Self { model, options, start: model.decoder_start()?, end_tokens })
    }

    /// What the decoder is fed before its first token.
    pub fn opening<'p>(&'p self, prompt: &'p [u32]) -> &'p [u32] {
        self.start.as_ref().map_or(prompt, std::slice::from_ref)
    }

    /// The most tokens of an answer. The last is never fed, and so needs no place in the context.
    pub fn limit(&self, prompt: &[u32]) -> usize {
        self.options.max_tokens.min(self.model.context() + 1 - self.opening(prompt).len())
    }

    /// With `continues`, the text goes on from the prompt's, where the decoder has seen that.
    pub fn text(&self, prompt: &[u32], continues: bool) -> Option<Text<'a>> {
        let stream = self.model.tokenizer().ok()?.stream(if continues && self.start.is_none() { prompt } else { &[] });
        Some(Text::new(stream, &self.options.stop, self.limit(prompt).min(USUAL_LENGTH)))
    }
}

pub struct Answer<'a> {
    /// The prompt's place in its batch.
    pub index: usize,
    pub sequence: Sequence,
    /// All that the decoder has been fed or is about to be.
    pub seen: Vec<u32>,
    pub fed: usize,
    /// Where the answer starts in `seen`, and where it must end.
    span: std::ops::Range<usize>,
    pub text: Option<Text<'a>>,
    random: Rand64,
    pub finish: Option<FinishReason>,
}

impl<'a> Answer<'a> {
    pub fn new(rules: &Rules<'a>, prompt: &[u32], index: usize, sequence: Sequence) -> Self {
        let (mut seen, limit) = (rules.opening(prompt).to_vec(), rules.limit(prompt));
        seen.reserve(limit.min(USUAL_LENGTH));
        let (span, random) = (seen.len()..seen.len() + limit, random_source(rules.options, index));
        Self { index, sequence, seen, fed: 0, span, text: rules.text(prompt, true), random, finish: None }
    }

    fn accept(&mut self, id: u32, rules: &Rules<'_>) {
        self.seen.push(id);
        if rules.end_tokens.contains(&id) || self.text.as_mut().is_some_and(|text| text.push(id)) {
            self.finish = Some(FinishReason::Stop);
        } else if self.seen.len() == self.span.end {
            self.finish = Some(FinishReason::Length);
        }
        if let (Some(text), Some(_)) = (&mut self.text, self.finish) {
            text.close();
        }
    }

    pub fn into_completion(self, prompt: &[u32]) -> Completion {
        Completion {
            prompt_tokens: prompt.to_vec(),
            tokens: self.seen[self.span.start..].to_vec(),
            text: self.text.map(Text::into_string),
            finish_reason: self.finish.unwrap_or(FinishReason::Interrupted),
        }
    }
}

/// The working memory of steps.
#[derive(Default)]
pub struct Stepper {
    feeds: Vec<Feed>,
    ids: Vec<u32>,
    chosen: Vec<u32>,
    sampler: Sampler,
}

impl Stepper {
    /// Gives each answer one more token.
    pub fn step(&mut self, session: &mut dyn Session, answers: &mut [Answer<'_>], rules: &Rules<'_>) -> Result<()> {
        let Self { feeds, ids, chosen, sampler } = self;
        feeds.clear();
        ids.clear();
        chosen.clear();
        for answer in answers.iter_mut() {
            feeds.push(Feed { sequence: answer.sequence, tokens: answer.seen.len() - answer.fed });
            ids.extend_from_slice(&answer.seen[answer.fed..]);
            answer.fed = answer.seen.len();
        }
        let outcome = if rules.options.is_plain_greedy() {
            session.step(feeds, ids, Output::Best(chosen))
        } else {
            let mut choose = |logits: &[f32]| {
                let answer = &mut answers[chosen.len()];
                chosen.push(sampler.choose(logits, &answer.seen, rules.options, &mut answer.random));
            };
            session.step(feeds, ids, Output::LastLogits(&mut choose))
        };
        outcome.map_err(Error::compute)?;
        answers.iter_mut().zip(chosen).for_each(|(answer, id)| answer.accept(*id, rules));
        Ok(())
    }
}
