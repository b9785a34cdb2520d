//! The prefix cache: sequences that are kept after their answers, so that a prompt which starts alike skips that prefill.

use std::collections::VecDeque;

use relume_compute::Result;
use relume_models::{Sequence, Session};

use crate::answer::{Answer, Request};
use crate::cursor::Cursor;

/// A sequence counts as at least so many tokens. That is also more than a recurrent state takes.
const MIN_COST: usize = 64;

struct Entry {
    scope: Option<String>,
    sequence: Sequence,
    /// The encoder's prompt, or else all that the decoder was fed.
    ids: Vec<u32>,
    /// How many of `ids` were the prompt.
    prompt: usize,
    /// What it counts against the limit, in tokens.
    cost: usize,
}

pub struct PrefixCache {
    /// The least recently used first.
    entries: VecDeque<Entry>,
    max_entries: usize,
    max_tokens: usize,
}

impl PrefixCache {
    pub fn new(max_entries: usize, max_tokens: usize) -> Self {
        Self { entries: VecDeque::new(), max_entries, max_tokens }
    }

    /// Whether what a request reads is kept for later ones.
    pub fn keeps(&self, request: &Request<'_>) -> bool {
        self.max_tokens > 0 && request.scope.is_some()
    }

    pub fn clear(&mut self, session: &mut dyn Session, scope: &str) {
        let is_own = |entry: &Entry| entry.scope.as_deref() == Some(scope);
        self.entries.iter().filter(|entry| is_own(entry)).for_each(|entry| session.release(entry.sequence));
        self.entries.retain(|entry| !is_own(entry));
    }

    pub fn tokens(&self) -> usize {
        self.entries.iter().map(|entry| entry.cost).sum()
    }

    /// Whether a request had better wait for a running answer that is reading the same prompt.
    pub fn is_being_prefilled(&self, request: &Request<'_>, running: &[Answer<'_>]) -> bool {
        let reads_it = |answer: &Answer<'_>| answer.is_prefilling() && answer.request.prompt == request.prompt;
        self.serves(request) && running.iter().filter(|answer| answer.request.scope == request.scope).any(reads_it)
    }

    fn serves(&self, request: &Request<'_>) -> bool {
        self.keeps(request) && !request.rules.options.prompt_logprobs
    }

    /// Starts an answer from the longest start of its prompt that is at hand, and says how many tokens that has.
    pub fn start<'m>(
        &mut self,
        session: &mut dyn Session,
        request: Request<'m>,
        running: &[Answer<'_>],
    ) -> Result<(Answer<'m>, usize)> {
        let (prompt, has_encoder) = (&request.prompt, request.rules.start.is_some());
        let kept = self.entries.iter().enumerate().filter(|(_, entry)| entry.scope == request.scope);
        let kept = kept.map(|(index, entry)| (Some(index), entry.sequence, &entry.ids[..]));
        let live = running.iter().filter(|answer| answer.request.scope == request.scope);
        let live = live.map(|answer| (None, answer.cursor.sequence, held(answer)));
        let best = (live.chain(kept).filter(|_| self.serves(&request)))
            .map(|(index, sequence, ids)| (reusable(session, &request, sequence, ids), index, sequence))
            .max_by_key(|&(tokens, ..)| tokens);
        let Some((tokens @ 1.., index, source)) = best else {
            let sequence = session.open(prompt.len(), request.rules.limit(prompt))?;
            return Ok((Answer::new(request, Cursor::new(sequence, 0)), 0));
        };

        let fed = if has_encoder { 0 } else { tokens };
        let (sequence, inherited) = match index.and_then(|index| self.entries.remove(index)) {
            // The same prompt or its next turn, which leaves nothing in the entry that is worth a copy.
            Some(entry) if tokens + 1 >= entry.prompt && !session.is_recurrent() => (source, entry.cost),
            entry => {
                self.entries.extend(entry);
                (session.fork(source, fed)?, 0)
            }
        };
        let mut answer = Answer::new(request, Cursor::new(sequence, session.rewind(sequence, fed)));
        (answer.unencoded, answer.inherited) = (0, inherited);
        Ok((answer, tokens))
    }

    /// Takes the sequence of an answer that has ended.
    pub fn keep(&mut self, session: &mut dyn Session, answer: &Answer<'_>) {
        if self.keeps(&answer.request) {
            self.insert(session, answer.cursor.sequence, answer);
        } else {
            session.end(answer.cursor.sequence);
        }
    }

    /// A recurrent model cannot go back to the end of its prompt, so its state there is kept apart.
    pub fn keep_copy(&mut self, session: &mut dyn Session, answer: &Answer<'_>) -> Result<()> {
        let copy = session.fork(answer.cursor.sequence, answer.cursor.fed)?;
        self.insert(session, copy, answer);
        Ok(())
    }

    fn insert(&mut self, session: &mut dyn Session, sequence: Sequence, answer: &Answer<'_>) {
        let (ids, Request { scope, prompt, .. }) = (held(answer), &answer.request);
        let encoded = answer.request.rules.start.map_or(0, |_| ids.len());
        let grown = if session.is_recurrent() { 0 } else { answer.inherited.max(encoded + answer.seen.len()) };
        let cost = grown.max(MIN_COST);
        let is_known = self.entries.iter().any(|entry| entry.scope == *scope && entry.ids == ids);
        if ids.is_empty() || cost > self.max_tokens || is_known {
            return session.release(sequence);
        }
        self.entries.push_back(Entry { scope: scope.clone(), sequence, ids: ids.to_vec(), prompt: prompt.len(), cost });
        while self.entries.len() > self.max_entries || self.tokens() > self.max_tokens {
            self.entries.pop_front().into_iter().for_each(|entry| session.release(entry.sequence));
        }
    }
}

/// The ids by which an answer's sequence is found.
fn held<'a>(answer: &'a Answer<'_>) -> &'a [u32] {
    match answer.request.rules.start {
        Some(_) if answer.unencoded > 0 => &[],
        Some(_) => &answer.request.prompt,
        None => &answer.seen[..answer.cursor.fed],
    }
}

/// How many tokens of a prompt a sequence that holds `ids` would spare. The last is always fed, for its logits.
fn reusable(
    session: &dyn Session,
    Request { prompt, rules, .. }: &Request<'_>,
    sequence: Sequence,
    ids: &[u32],
) -> usize {
    if rules.start.is_some() {
        return if ids == prompt { ids.len() } else { 0 };
    }
    let agreeing = ids.iter().zip(&prompt[..prompt.len() - 1]).take_while(|(a, b)| a == b).count();
    let is_reachable = agreeing == ids.len() || !session.is_recurrent();
    if is_reachable && session.suits(sequence, prompt.len()) { agreeing } else { 0 }
}
