//! A request that is waiting, and one that is running.

use std::sync::Arc;

use oorandom::Rand64;
use relume_diagnostic::{Diagnostic, Result};
use relume_models::{Sequence, Session};

use crate::beam::{BeamSearch, Path};
use crate::constraint::{Guide, Step};
use crate::cursor::Cursor;
use crate::detokenizer::{Detokenizer, Parts};
use crate::processors::{History, Processors};
use crate::rules::Rules;
use crate::sampler::{Sampler, random_source};
use crate::speculation::Draft;
use crate::{Completion, Delta, FinishReason, Hypothesis, Logprob, Ticket};

/// A prompt that waits for its answer.
#[derive(Clone)]
pub struct Request<'m> {
    pub ticket: Ticket,
    /// The first of the tickets that were submitted together. Places and memory are divided between such groups.
    pub group: Ticket,
    /// Siblings, which are choices for one prompt, share this allocation and are known by it.
    pub prompt: Arc<[u32]>,
    /// The part of the prefix cache that it reads and adds to, if any.
    pub scope: Option<Arc<str>>,
    pub seed: Option<u64>,
    pub rules: Rules<'m>,
}

impl Request<'_> {
    /// The answer of a request that was cancelled before it began.
    pub fn withdraw(self) -> Completion {
        Completion {
            text: self.rules.text(&self.prompt).map(|_| String::new()),
            reasoning: None,
            tool_calls: Vec::new(),
            prompt_tokens: self.prompt.to_vec(),
            tokens: Vec::new(),
            finish_reason: FinishReason::Interrupted,
            logprobs: Vec::new(),
            prompt_logprobs: Vec::new(),
            beams: Vec::new(),
        }
    }

    pub fn has_siblings(&self) -> bool {
        Arc::strong_count(&self.prompt) > 1
    }
}

pub struct Answer<'m> {
    pub request: Request<'m>,
    pub cursor: Cursor,
    /// The encoder's work that is left, in tokens.
    pub unencoded: usize,
    /// All that the decoder has been fed or is about to be.
    pub seen: Vec<u32>,
    /// Where the answer starts in `seen`, and where it must end.
    pub span: std::ops::Range<usize>,
    /// The most tokens that its sequence's memory held for earlier answers.
    pub inherited: usize,
    pub draft: Draft,
    /// With beams, the answer stays empty until this has ended.
    pub search: Option<BeamSearch>,
    /// Whether it was in a step that failed, and must run alone to show that it was not the cause.
    pub runs_alone: bool,
    /// Whether it has given its place to another group's answer. It keeps its sequence.
    pub is_paused: bool,
    pub finish: Option<FinishReason>,
    /// Why it could not go on within its constraint.
    pub failure: Option<Diagnostic>,
    guide: Option<Guide>,
    /// What a search found.
    beams: Vec<Hypothesis>,
    /// How many of its tokens have been handed out.
    reported: usize,
    text: Option<Detokenizer<'m>>,
    random: Rand64,
    logprobs: Vec<Logprob>,
    prompt_logprobs: Vec<Logprob>,
}

impl<'m> Answer<'m> {
    pub fn new(request: Request<'m>, cursor: Cursor) -> Self {
        let Request { prompt, rules, seed, .. } = &request;
        let (mut seen, room) = (rules.opening(prompt).to_vec(), rules.room(prompt));
        seen.reserve(room);
        Self {
            cursor,
            unencoded: rules.source(prompt).len(),
            span: seen.len()..seen.len() + rules.limit(prompt),
            search: (rules.options.beams > 1).then(|| BeamSearch::new(&seen, rules.guide(prompt))),
            seen,
            inherited: 0,
            draft: Draft::default(),
            runs_alone: false,
            is_paused: false,
            finish: None,
            failure: None,
            guide: rules.guide(prompt),
            beams: Vec::new(),
            reported: 0,
            text: rules.text(prompt),
            random: random_source(*seed),
            logprobs: Vec::with_capacity(rules.options.logprobs.map_or(0, |_| room)),
            prompt_logprobs: Vec::new(),
            request,
        }
    }

    /// Goes on in a new sequence, after it lost its own. A search starts over, as it has told nothing yet.
    pub fn restart(&mut self, cursor: Cursor) {
        let Request { prompt, rules, .. } = &self.request;
        (self.cursor, self.is_paused) = (cursor, false);
        self.unencoded = rules.source(prompt).len();
        self.search.iter_mut().for_each(|search| *search = BeamSearch::new(&self.seen, rules.guide(prompt)));
    }

    pub fn tokens(&self) -> &[u32] {
        &self.seen[self.span.start..]
    }

    fn has_beams(&self) -> bool {
        self.search.as_ref().is_some_and(BeamSearch::has_begun)
    }

    /// Whether its prompt has yet to be read to the end.
    pub fn is_prefilling(&self) -> bool {
        self.tokens().is_empty() && !self.has_beams()
    }

    /// The work before its next token, in tokens.
    pub fn pending(&self) -> usize {
        if self.has_beams() { 1 } else { self.unencoded + self.seen.len() - self.cursor.fed }
    }

    /// Whether a result that follows `id` at `position` decides its next token: not so after a rejected draft token.
    pub fn awaits(&self, position: usize, id: u32) -> bool {
        self.finish.is_none() && self.seen[position.min(self.seen.len())..] == [id]
    }

    /// Takes the logits that follow `id` at `position`.
    pub fn take_logits(
        &mut self,
        position: usize,
        id: u32,
        logits: &[f32],
        processors: &mut Processors,
        sampler: &mut Sampler,
    ) {
        let Request { prompt, rules, .. } = &self.request;
        let options = &rules.options;
        if self.awaits(position, id) && self.search.is_some() {
            self.take_beam_logits(0, logits, processors);
        } else if self.awaits(position, id) {
            let mask = match self.guide.as_mut().map(Guide::mask).transpose() {
                Ok(mask) => mask,
                Err(error) => return self.fail(error),
            };
            let scores = processors.apply(rules, History { prompt, seen: &self.seen }, logits, 0.0, mask.as_ref());
            let id = sampler.choose(scores, options, &mut self.random);
            self.logprobs.extend(options.logprobs.map(|top| Logprob::new(id, logits, top)));
            self.accept(id);
        } else if options.prompt_logprobs && position + 1 < self.span.start && position == self.prompt_logprobs.len() {
            self.prompt_logprobs.extend(options.logprobs.map(|top| Logprob::new(self.seen[position + 1], logits, top)));
        }
    }

    /// Takes the logits that follow a beam.
    pub fn take_beam_logits(&mut self, beam: usize, logits: &[f32], processors: &mut Processors) {
        let (Request { prompt, rules, .. }, search) = (&self.request, self.search.as_mut().expect("it has beams"));
        search.take_logits(beam, logits, prompt, rules, processors);
    }

    /// Ends a step that did not fail, and takes back the draft tokens that were rejected.
    pub fn commit(&mut self, session: &mut dyn Session) {
        let Some(search) = &mut self.search else { return self.cursor.rewind(session, self.seen.len() - 1) };
        if self.cursor.fed < self.seen.len() {
            return;
        }
        self.runs_alone = false;
        match search.advance(session, self.cursor.sequence, &self.request.prompt, &self.request.rules) {
            Some(Ok(paths)) => {
                let n_best = self.request.rules.options.n_best;
                self.beams =
                    paths.iter().take(n_best).filter(|_| n_best > 1).map(|path| self.hypothesis(path)).collect();
                self.follow(&paths[0]);
            }
            Some(Err(error)) => self.fail(error),
            None => {}
        }
    }

    /// Takes all the tokens of a beam.
    fn follow(&mut self, path: &Path) {
        path.seen[self.span.start..].iter().for_each(|&id| self.accept(id));
        self.logprobs.clone_from(&path.logprobs);
    }

    fn hypothesis(&self, path: &Path) -> Hypothesis {
        let mut answer = Self::new(self.request.clone(), Cursor::new(Sequence(0), 0));
        answer.follow(path);
        let Completion { tokens, text, reasoning, tool_calls, finish_reason, logprobs, .. } = answer.into_completion();
        Hypothesis { tokens, text, reasoning, tool_calls, finish_reason, logprobs, score: path.score }
    }

    fn fail(&mut self, error: Diagnostic) {
        (self.failure, self.finish) = (Some(error), Some(FinishReason::Interrupted));
    }

    /// Takes back a step that failed, which may have left anything in the positions after the first `fed`.
    pub fn roll_back(&mut self, session: &mut dyn Session, fed: usize) {
        self.cursor.rewind(session, fed);
        self.search.iter_mut().for_each(|search| search.rewind(session));
    }

    pub fn accept(&mut self, id: u32) {
        let step: Result<Step> = match &mut self.guide {
            Some(guide) => guide.advance(id),
            None => Ok(if self.request.rules.end_tokens.contains(&id) { Step::Ends } else { Step::Continues }),
        };
        let step = match step {
            Ok(step) => step,
            Err(error) => return self.fail(error),
        };
        self.seen.push(id);
        self.runs_alone = false;
        if step == Step::Ends || self.text.as_mut().is_some_and(|text| text.push(id)) || step == Step::Completes {
            self.finish = Some(FinishReason::Stop);
        } else if self.seen.len() == self.span.end {
            self.finish = Some(FinishReason::Length);
        }
        if let (Some(text), Some(_)) = (&mut self.text, self.finish) {
            text.close();
        }
    }

    /// What is new since the last call.
    pub fn delta(&mut self) -> Option<Delta<'_>> {
        let reported = std::mem::replace(&mut self.reported, self.seen.len() - self.span.start);
        if reported >= self.reported {
            return None;
        }
        let Parts { reasoning, text, calls } = self.text.as_mut().map(Detokenizer::release).unwrap_or_default();
        Some(Delta {
            tokens: &self.seen[self.span.start + reported..],
            text,
            reasoning,
            tool_calls: calls,
            logprobs: self.logprobs.get(reported..).unwrap_or_default(),
            prompt_logprobs: if reported == 0 { &self.prompt_logprobs } else { &[] },
        })
    }

    pub fn into_completion(self) -> Completion {
        let tokens = self.tokens().to_vec();
        let has_text = self.text.is_some();
        let Parts { reasoning, text, calls } = self.text.map(Detokenizer::finish).unwrap_or_default();
        Completion {
            tokens,
            prompt_tokens: self.request.prompt.to_vec(),
            text: has_text.then_some(text),
            reasoning,
            finish_reason: match self.finish {
                Some(FinishReason::Stop) if !calls.is_empty() => FinishReason::ToolCalls,
                other => other.unwrap_or(FinishReason::Interrupted),
            },
            tool_calls: calls,
            logprobs: self.logprobs,
            prompt_logprobs: self.prompt_logprobs,
            beams: self.beams,
        }
    }
}
