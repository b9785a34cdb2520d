//! Guesses by a smaller model of the same vocabulary.

use std::mem::discriminant;

use relume_compute::{Error, Result};
use relume_models::{Facts, Feed, LanguageModel, Output, Session};

use super::{Guess, MOST_GUESSES};
use crate::Model;
use crate::generate::answer::Answer;
use crate::generate::cursor::Cursor;

/// Why one model cannot guess for another. Without two tokenizers, only the sizes can be compared.
pub fn misfit(model: &Model, draft: &Model) -> Option<String> {
    if discriminant(&model.facts().kind) != discriminant(&draft.facts().kind) {
        return Some("they do not both have a decoder alone, or both an encoder and a decoder".into());
    }
    let tokenizers = model.tokenizer().ok().zip(draft.tokenizer().ok());
    let (ours, its) =
        tokenizers.map_or((model.facts().vocabulary, draft.facts().vocabulary), |(a, b)| (a.len(), b.len()));
    if ours != its {
        return Some(format!("its vocabulary has {its} ids and not {ours}"));
    }
    let (a, b) = tokenizers?;
    let id = (0..ours as u32).find(|&id| a.bytes(id) != b.bytes(id))?;
    let [ours, its] = [a, b].map(|tokenizer| String::from_utf8_lossy(&tokenizer.bytes(id)).into_owned());
    Some(format!("its vocabulary has {its:?} and not {ours:?} for the id {id}"))
}

pub struct Drafter<'m> {
    session: Box<dyn Session + 'm>,
    facts: &'m Facts,
    /// That of the model which checks the guesses. Either may be padded further than the other.
    vocabulary: usize,
    feeds: Vec<Feed>,
    ids: Vec<u32>,
    /// The answer of each output.
    guessing: Vec<usize>,
    chosen: Vec<u32>,
}

impl<'m> Drafter<'m> {
    pub fn new(model: &Model, draft: &'m dyn LanguageModel) -> Self {
        let (feeds, ids, guessing, chosen) = Default::default();
        let (session, vocabulary) = (model.session_of(draft), model.facts().vocabulary);
        Self { session, facts: draft.facts(), vocabulary, feeds, ids, guessing, chosen }
    }

    /// Makes the guesses that are wanted. If the draft model fails, those answers go on without it.
    pub fn guess(&mut self, answers: &mut [Answer<'_>], chunk: usize) -> Result<()> {
        let Err(failure) = (0..MOST_GUESSES).try_for_each(|round| self.round(answers, round, chunk)) else {
            return Ok(());
        };
        let is_interrupted = matches!(failure, Error::Interrupted);
        for guess in answers.iter_mut().map(|answer| &mut answer.guess).filter(|guess| guess.wanted > 0) {
            self.forget(guess);
            (guess.count, guess.pause) = (0, if is_interrupted { 0 } else { usize::MAX });
        }
        if is_interrupted { Err(failure) } else { Ok(()) }
    }

    /// Adds a guess for each answer that has `round` of them and wants more.
    fn round(&mut self, answers: &mut [Answer<'_>], round: usize, chunk: usize) -> Result<()> {
        self.feeds.clear();
        self.ids.clear();
        self.guessing.clear();
        self.chosen.clear();
        for (index, Answer { request, seen, span, guess, .. }) in answers.iter_mut().enumerate() {
            let fits = request.prompt.len().max(seen.len() + round) <= self.facts.context;
            if guess.count != round || guess.wanted <= round || !fits {
                continue;
            }
            let is_known = |ids: &[u32]| ids.iter().all(|&id| (id as usize) < self.facts.vocabulary);
            let cursor = match &mut guess.draft {
                Some(cursor) => cursor,
                None if !is_known(&request.prompt) => continue,
                none => {
                    let cursor = none.insert(Cursor::new(self.session.open(request.prompt.len(), span.len())?, 0));
                    self.session.encode(&[cursor.sequence], &[&request.prompt])?;
                    cursor
                }
            };
            let unread = if round == 0 { &seen[cursor.fed..] } else { &guess.tokens[round - 1..round] };
            let (ids, is_caught_up) = (&unread[..unread.len().min(chunk)], unread.len() <= chunk);
            if !is_known(ids) {
                continue;
            }
            if round > 0 {
                cursor.save(&mut *self.session)?;
            }
            self.ids.extend_from_slice(ids);
            self.feeds.push(cursor.feed(ids.len(), is_caught_up.into()));
            self.guessing.extend(is_caught_up.then_some(index));
        }
        self.session.step(&self.feeds, &self.ids, Output::Best(&mut self.chosen))?;
        let guessed = self.guessing.iter().zip(&self.chosen).filter(|&(_, &id)| (id as usize) < self.vocabulary);
        guessed.for_each(|(&index, &id)| answers[index].guess.push(id));
        Ok(())
    }

    /// Takes back what it was fed beyond the first `tokens`.
    pub fn settle(&mut self, guess: &mut Guess, tokens: usize) {
        guess.draft.iter_mut().for_each(|cursor| cursor.settle(&mut *self.session, tokens));
    }

    pub fn forget(&mut self, guess: &mut Guess) {
        self.settle(guess, usize::MAX);
        guess.draft.take().into_iter().for_each(|cursor| self.session.release(cursor.sequence));
    }
}
