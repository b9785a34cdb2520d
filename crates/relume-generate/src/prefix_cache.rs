//! The prefix cache: sequences that are kept after their answers, so that a prompt which starts alike skips that prefill.
//! A running answer's sequence can be forked too, and siblings share theirs even where nothing else is kept.

use std::collections::VecDeque;
use std::sync::Arc;

use relume_compute::Result;
use relume_models::{Sequence, Session};

use crate::answer::{Answer, Request};
use crate::cursor::Cursor;

/// A sequence counts as at least so many tokens. That is also more than a recurrent state takes.
const MIN_COST: usize = 64;

/// Who may start from an entry.
enum Readers {
    Scope(Arc<str>),
    /// The waiting requests with this very prompt. The entry goes with the last of them, and counts against no limit.
    Siblings(Arc<[u32]>),
}

struct Entry {
    readers: Readers,
    sequence: Sequence,
    /// The encoder's prompt, or else all that the decoder was fed.
    ids: Vec<u32>,
    /// How many of `ids` were the prompt.
    prompt: usize,
    /// What it counts against the limit, in tokens.
    cost: usize,
}

/// The longest start of a prompt that is at hand.
#[derive(Clone, Copy)]
pub struct Prefix {
    pub tokens: usize,
    /// All the tokens of the sequence that has it.
    pub source_tokens: usize,
    sequence: Sequence,
    /// Its index in the cache. A running answer's sequence has none.
    entry: Option<usize>,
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

    /// The scope in which what a request reads is kept for later ones, if it is.
    fn scope<'r>(&self, request: &'r Request<'_>) -> Option<&'r Arc<str>> {
        request.scope.as_ref().filter(|_| self.max_tokens > 0)
    }

    /// Whether another request may start from what this one reads.
    pub fn shares(&self, request: &Request<'_>) -> bool {
        self.scope(request).is_some() || request.has_siblings()
    }

    fn release_where(&mut self, session: &mut dyn Session, is_unwanted: impl Fn(&Readers) -> bool) {
        self.entries
            .iter()
            .filter(|entry| is_unwanted(&entry.readers))
            .for_each(|entry| session.release(entry.sequence));
        self.entries.retain(|entry| !is_unwanted(&entry.readers));
    }

    pub fn clear(&mut self, session: &mut dyn Session, scope: &str) {
        self.release_where(session, |readers| matches!(readers, Readers::Scope(own) if **own == *scope));
    }

    /// Frees what was kept for siblings, of which none `is_waiting` any more.
    pub fn clear_siblings(&mut self, session: &mut dyn Session, is_waiting: impl Fn(&Arc<[u32]>) -> bool) {
        self.release_where(session, |readers| matches!(readers, Readers::Siblings(prompt) if !is_waiting(prompt)));
    }

    /// Frees the entry that was used least recently, and returns whether there was one.
    pub fn evict(&mut self, session: &mut dyn Session) -> bool {
        self.entries.pop_front().map(|entry| session.release(entry.sequence)).is_some()
    }

    pub fn tokens(&self) -> usize {
        self.entries.iter().map(|entry| entry.cost).sum()
    }

    /// Whether a request had better wait for a running answer that is reading the same prompt.
    pub fn is_being_prefilled(&self, request: &Request<'_>, running: &[Answer<'_>]) -> bool {
        let is_reading = |answer: &&Answer<'_>| !answer.is_paused && answer.is_prefilling() && answer.pending() > 1;
        let has_it =
            |answer: &Answer<'_>| self.may_share(&answer.request, request) && answer.request.prompt == request.prompt;
        !request.rules.options.prompt_logprobs && running.iter().filter(is_reading).any(has_it)
    }

    fn may_share(&self, running: &Request<'_>, request: &Request<'_>) -> bool {
        Arc::ptr_eq(&running.prompt, &request.prompt)
            || self.scope(request).is_some_and(|scope| running.scope.as_ref() == Some(scope))
    }

    fn may_read(&self, entry: &Entry, request: &Request<'_>) -> bool {
        match &entry.readers {
            Readers::Scope(scope) => self.scope(request) == Some(scope),
            Readers::Siblings(prompt) => Arc::ptr_eq(prompt, &request.prompt),
        }
    }

    pub fn find(&self, session: &dyn Session, request: &Request<'_>, running: &[Answer<'_>]) -> Option<Prefix> {
        let kept = self.entries.iter().enumerate().filter(|(_, entry)| self.may_read(entry, request));
        let kept = kept.map(|(index, entry)| (Some(index), entry.sequence, &entry.ids[..]));
        let live = running.iter().filter(|answer| self.may_share(&answer.request, request));
        let live = live.map(|answer| (None, answer.cursor.sequence, held(answer)));
        let prefix = |(entry, sequence, ids): (_, _, &[u32])| Prefix {
            tokens: reusable(session, request, sequence, ids),
            source_tokens: ids.len(),
            sequence,
            entry,
        };
        let best = live.chain(kept).map(prefix).max_by_key(|prefix| prefix.tokens);
        best.filter(|prefix| prefix.tokens > 0 && !request.rules.options.prompt_logprobs)
    }

    /// A sequence for a request, which holds the `prefix` that was just found for it. Also returns the most tokens that
    /// its memory held for earlier answers.
    pub fn open(
        &mut self,
        session: &mut dyn Session,
        request: &Request<'_>,
        prefix: Option<Prefix>,
    ) -> Result<(Cursor, usize)> {
        let Request { prompt, rules, .. } = request;
        let Some(Prefix { tokens, sequence: source, entry, .. }) = prefix else {
            return Ok((Cursor::new(session.open(prompt.len(), rules.limit(prompt))?, 0), 0));
        };
        let fed = if rules.start.is_some() { 0 } else { tokens };
        let (sequence, inherited) = match entry.and_then(|index| self.entries.remove(index)) {
            // The same prompt or its next turn, which leaves nothing in the entry that is worth a copy.
            Some(entry) if tokens + 1 >= entry.prompt && !session.is_recurrent() => (source, entry.cost),
            entry => {
                self.entries.extend(entry);
                (session.fork(source, fed)?, 0)
            }
        };
        Ok((Cursor::new(sequence, session.rewind(sequence, fed)), inherited))
    }

    /// Takes the sequence of an answer that has ended.
    pub fn keep(&mut self, session: &mut dyn Session, answer: &Answer<'_>) {
        if self.shares(&answer.request) {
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
        let (ids, request) = (held(answer), &answer.request);
        let encoded = request.rules.start.map_or(0, |_| ids.len());
        let grown = if session.is_recurrent() { 0 } else { answer.inherited.max(encoded + answer.seen.len()) };
        let cost = grown.max(MIN_COST);
        let is_known = self.entries.iter().any(|entry| self.may_read(entry, request) && entry.ids == ids);
        let at_hand = || self.find(&*session, request, &[]).map_or(0, |prefix| prefix.tokens);
        let (readers, cost) = match self.scope(request) {
            _ if ids.is_empty() || is_known => return session.release(sequence),
            Some(scope) if cost <= self.max_tokens => (Readers::Scope(scope.clone()), cost),
            _ if request.has_siblings() && reusable(&*session, request, sequence, ids) > at_hand() => {
                (Readers::Siblings(request.prompt.clone()), 0)
            }
            _ => return session.release(sequence),
        };
        self.entries.push_back(Entry { readers, sequence, ids: ids.to_vec(), prompt: request.prompt.len(), cost });
        while self.entries.len() > self.max_entries || self.tokens() > self.max_tokens {
            self.evict(session);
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
        return if *ids == **prompt { ids.len() } else { 0 };
    }
    let agreeing = ids.iter().zip(&prompt[..prompt.len() - 1]).take_while(|(a, b)| a == b).count();
    let is_reachable = agreeing == ids.len() || !session.is_recurrent();
    if is_reachable && session.suits(sequence, prompt.len()) { agreeing } else { 0 }
}
