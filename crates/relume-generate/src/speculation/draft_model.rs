//! Draft tokens from a smaller model of the same vocabulary.

use std::mem::discriminant;

use relume_compute::{Error, Result};
use relume_models::{Facts, Feed, LanguageModel, Output, Session};

use super::{Draft, MAX_DRAFT_TOKENS};
use crate::Generator;
use crate::answer::Answer;
use crate::cursor::Cursor;

impl Generator<'_> {
    /// Why `draft` cannot be this model's draft model. Without two tokenizers, only the sizes can be compared.
    pub fn draft_mismatch(&self, draft: &Generator<'_>) -> Option<String> {
        let (facts, draft_facts) = (self.network.facts(), draft.network.facts());
        if discriminant(&facts.kind) != discriminant(&draft_facts.kind) {
            return Some("they do not both have a decoder alone, or both an encoder and a decoder".into());
        }
        let tokenizers = self.tokenizer.ok().zip(draft.tokenizer.ok());
        let (ours, its) = tokenizers.map_or((facts.vocabulary, draft_facts.vocabulary), |(a, b)| (a.len(), b.len()));
        if ours != its {
            return Some(format!("its vocabulary has {its} ids and not {ours}"));
        }
        let (a, b) = tokenizers?;
        let id = (0..ours as u32).find(|&id| a.bytes(id) != b.bytes(id))?;
        let [ours, its] = [a, b].map(|tokenizer| String::from_utf8_lossy(&tokenizer.bytes(id)).into_owned());
        Some(format!("its vocabulary has {its:?} and not {ours:?} for the id {id}"))
    }
}

pub struct DraftModel<'m> {
    session: Box<dyn Session + 'm>,
    facts: &'m Facts,
    /// The target model's. Either model's embedding may be padded further than the other.
    vocabulary: usize,
    feeds: Vec<Feed>,
    ids: Vec<u32>,
    /// The index of the answer that each output is for.
    drafting: Vec<usize>,
    chosen: Vec<u32>,
}

impl<'m> DraftModel<'m> {
    pub fn new(model: Generator<'_>, draft: &'m dyn LanguageModel) -> Self {
        let (feeds, ids, drafting, chosen) = Default::default();
        let (session, vocabulary) = (draft.session(model.cancellation.clone()), model.network.facts().vocabulary);
        Self { session, facts: draft.facts(), vocabulary, feeds, ids, drafting, chosen }
    }

    pub fn token_bytes(&self) -> usize {
        self.session.token_bytes()
    }

    /// Proposes the draft tokens that are wanted. If the draft model fails, those answers go on without it.
    pub fn propose(&mut self, answers: &mut [Answer<'_>], chunk: usize) -> Result<()> {
        let Err(failure) = (0..MAX_DRAFT_TOKENS).try_for_each(|round| self.round(answers, round, chunk)) else {
            return Ok(());
        };
        let is_interrupted = matches!(failure, Error::Interrupted);
        for draft in answers.iter_mut().map(|answer| &mut answer.draft).filter(|draft| draft.wanted > 0) {
            self.forget(draft);
            (draft.count, draft.pause) = (0, if is_interrupted { 0 } else { usize::MAX });
        }
        if is_interrupted { Err(failure) } else { Ok(()) }
    }

    /// Adds a draft token for each answer that has `round` of them and wants more.
    fn round(&mut self, answers: &mut [Answer<'_>], round: usize, chunk: usize) -> Result<()> {
        self.feeds.clear();
        self.ids.clear();
        self.drafting.clear();
        self.chosen.clear();
        for (index, Answer { request, seen, span, draft, .. }) in answers.iter_mut().enumerate() {
            let fits = request.prompt.len().max(seen.len() + round) <= self.facts.context;
            if draft.count != round || draft.wanted <= round || !fits {
                continue;
            }
            let is_known = |ids: &[u32]| ids.iter().all(|&id| (id as usize) < self.facts.vocabulary);
            let cursor = match &mut draft.cursor {
                Some(cursor) => cursor,
                None if !is_known(&request.prompt) => continue,
                none => {
                    let cursor = none.insert(Cursor::new(self.session.open(request.prompt.len(), span.len())?, 0));
                    self.session.encode(&[cursor.sequence], &[&request.prompt[..]])?;
                    cursor
                }
            };
            let pending = if round == 0 { &seen[cursor.fed..] } else { &draft.tokens[round - 1..round] };
            let (ids, is_caught_up) = (&pending[..pending.len().min(chunk)], pending.len() <= chunk);
            if !is_known(ids) {
                continue;
            }
            if round > 0 {
                cursor.save(&mut *self.session)?;
            }
            self.ids.extend_from_slice(ids);
            self.feeds.push(cursor.feed(ids.len(), is_caught_up.into()));
            self.drafting.extend(is_caught_up.then_some(index));
        }
        self.session.step(&self.feeds, &self.ids, Output::Argmax(&mut self.chosen))?;
        let proposed = self.drafting.iter().zip(&self.chosen).filter(|&(_, &id)| (id as usize) < self.vocabulary);
        proposed.for_each(|(&index, &id)| answers[index].draft.push(id));
        Ok(())
    }

    /// Takes back what it was fed beyond the first `tokens`.
    pub fn rewind(&mut self, draft: &mut Draft, tokens: usize) {
        draft.cursor.iter_mut().for_each(|cursor| cursor.rewind(&mut *self.session, tokens));
    }

    pub fn forget(&mut self, draft: &mut Draft) {
        self.rewind(draft, usize::MAX);
        draft.cursor.take().into_iter().for_each(|cursor| self.session.release(cursor.sequence));
    }
}
