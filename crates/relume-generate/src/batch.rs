//! One step of a batch: the next token of each answer that is under way, and a part of the prompts that are not read.

use relume_compute::Result;
use relume_models::{Feed, Output, Session};

use crate::Workload;
use crate::answer::Answer;
use crate::prefix_cache::PrefixCache;
use crate::processors::Processors;
use crate::sampler::Sampler;
use crate::speculation::{MAX_DRAFT_TOKENS, Speculator};

/// A step in which nothing is being decoded prefills so many chunks.
const PREFILL_ONLY_CHUNKS: usize = 4;

/// An answer that is scheduled in a step.
pub struct Scheduled {
    pub answer: usize,
    /// How many tokens it is fed, or their worth of an encoder's work.
    pub tokens: usize,
    /// How many tokens its sequence held before the step.
    fed: usize,
}

/// What a row of logits follows.
enum Row {
    Token { answer: usize, position: usize, id: u32 },
    Beam { answer: usize, beam: usize },
}

/// Who is in the current step and what they are fed. Its memory is reused, so that decoding allocates nothing.
pub struct Batch<'m> {
    /// The budget of prompt tokens in a step.
    chunk: usize,
    pub speculator: Option<Speculator<'m>>,
    pub scheduled: Vec<Scheduled>,
    feeds: Vec<Feed>,
    ids: Vec<u32>,
    rows: Vec<Row>,
    chosen: Vec<u32>,
    processors: Processors,
    sampler: Sampler,
}

impl<'m> Batch<'m> {
    pub fn new(chunk: usize, speculator: Option<Speculator<'m>>) -> Self {
        // Room for an answer's longest draft, which may come late.
        let room = MAX_DRAFT_TOKENS + 1;
        Self {
            chunk,
            speculator,
            scheduled: Vec::new(),
            feeds: Vec::new(),
            ids: Vec::with_capacity(room),
            rows: Vec::with_capacity(room),
            chosen: Vec::with_capacity(room),
            processors: Processors::default(),
            sampler: Sampler::default(),
        }
    }

    /// After an error, `scheduled` tells who was in the step, and each can go on from where it was.
    pub fn step(
        &mut self,
        session: &mut dyn Session,
        answers: &mut [Answer<'_>],
        prefix_cache: &mut PrefixCache,
        workload: &mut Workload,
    ) -> Result<()> {
        self.schedule(answers);
        let outcome = self.encode(session, answers).and_then(|()| self.decode(session, answers, prefix_cache));
        for entry in &self.scheduled {
            let answer = &mut answers[entry.answer];
            if outcome.is_ok() {
                answer.commit(session)
            } else {
                answer.roll_back(session, entry.fed)
            }
            if let Some(speculator) = &mut self.speculator {
                speculator.review(answer, workload);
            }
        }
        outcome
    }

    /// Gives each decoding answer its token, and divides the prefill budget among the others.
    fn schedule(&mut self, answers: &[Answer<'_>]) {
        let active = || (0..answers.len()).filter(|&index| !answers[index].is_paused);
        let isolated = active().find(|&index| answers[index].runs_alone);
        let chosen = active().filter(|&index| isolated.is_none_or(|isolated| index == isolated));
        self.scheduled.clear();
        self.scheduled.extend(chosen.map(|answer| Scheduled { answer, tokens: 0, fed: answers[answer].cursor.fed }));

        let pending = |entry: &Scheduled| answers[entry.answer].pending();
        let is_prefilling =
            |entry: &Scheduled| answers[entry.answer].is_prefilling() || pending(entry) > MAX_DRAFT_TOKENS + 1;
        let is_decoding = !self.scheduled.iter().all(is_prefilling);
        let mut budget = self.chunk.saturating_mul(if is_decoding { 1 } else { PREFILL_ONLY_CHUNKS });
        // Short prompts go first, but the oldest is sure of half.
        if let Some(oldest) = self.scheduled.iter_mut().find(|entry| is_prefilling(entry)) {
            oldest.tokens = pending(oldest).min(budget / 2);
            budget -= oldest.tokens;
        }
        self.scheduled.sort_unstable_by_key(|entry| (pending(entry), entry.answer));
        for entry in &mut self.scheduled {
            if is_prefilling(entry) {
                let more = budget.min(pending(entry) - entry.tokens);
                (entry.tokens, budget) = (entry.tokens + more, budget - more);
            } else {
                entry.tokens = pending(entry);
            }
        }
        self.scheduled.retain(|entry| entry.tokens > 0);
    }

    /// Spends the scheduled tokens on the encoder, as far as it needs them. Whole prompts are encoded together.
    fn encode(&mut self, session: &mut dyn Session, answers: &mut [Answer<'_>]) -> Result<()> {
        let mut whole = Vec::new();
        for entry in &mut self.scheduled {
            let Answer { request, cursor, unencoded, .. } = &mut answers[entry.answer];
            if *unencoded == request.prompt.len() && entry.tokens >= *unencoded {
                whole.push(entry.answer);
            } else if *unencoded > 0 {
                *unencoded = session.encode_part(cursor.sequence, &request.prompt, entry.tokens)?;
            }
        }
        let (sequences, prompts): (Vec<_>, Vec<_>) =
            whole.iter().map(|&index| (answers[index].cursor.sequence, &answers[index].request.prompt[..])).unzip();
        session.encode(&sequences, &prompts)?;
        whole.into_iter().for_each(|index| answers[index].unencoded = 0);
        Ok(())
    }

    fn decode(
        &mut self,
        session: &mut dyn Session,
        answers: &mut [Answer<'_>],
        prefix_cache: &mut PrefixCache,
    ) -> Result<()> {
        if let Some(speculator) = &mut self.speculator {
            speculator.propose(session, answers, &self.scheduled, self.chunk.saturating_mul(PREFILL_ONLY_CHUNKS))?;
        }
        let needs_logits = self.gather(session, answers, prefix_cache)?;
        let Self { feeds, ids, rows, chosen, processors, sampler, .. } = self;
        let mut rows = rows.iter();
        if needs_logits {
            let mut take_logits = |logits: &[f32]| match *rows.next().expect("there is a row for each output") {
                Row::Token { answer, position, id } => {
                    answers[answer].take_logits(position, id, logits, processors, sampler)
                }
                Row::Beam { answer, beam } => answers[answer].take_beam_logits(beam, logits, processors),
            };
            return session.step(feeds, ids, Output::Logits(&mut take_logits));
        }
        chosen.clear();
        session.step(feeds, ids, Output::Argmax(chosen))?;
        for (row, &next) in rows.zip(&*chosen) {
            if let Row::Token { answer, position, id } = *row
                && answers[answer].awaits(position, id)
            {
                answers[answer].accept(next);
            }
        }
        Ok(())
    }

    /// Lists what the decoder is fed, and returns whether any answer needs more than the likeliest token.
    fn gather(
        &mut self,
        session: &mut dyn Session,
        answers: &mut [Answer<'_>],
        prefix_cache: &mut PrefixCache,
    ) -> Result<bool> {
        self.feeds.clear();
        self.ids.clear();
        self.rows.clear();
        let mut needs_logits = false;
        for entry in &self.scheduled {
            let answer = &mut answers[entry.answer];
            if let Some(search) = answer.search.as_mut().filter(|search| search.has_begun()) {
                for (beam, (cursor, seen)) in search.prepare(session)?.enumerate() {
                    self.ids.extend(&seen[cursor.fed..]);
                    self.rows.push(Row::Beam { answer: entry.answer, beam });
                    self.feeds.push(cursor.feed(seen.len() - cursor.fed, 1));
                }
                needs_logits = true;
                continue;
            }
            let (first, length) = (answer.cursor.fed, answer.seen.len());
            let mut end = length.min(first + entry.tokens);
            if answer.unencoded > 0 {
                continue;
            }
            let ends_prompt = end == answer.span.start && answer.tokens().is_empty();
            if ends_prompt && session.is_recurrent() && prefix_cache.shares(&answer.request) {
                // The state before the prompt's last token is what the same prompt can start from.
                if first + 1 == end { prefix_cache.keep_copy(session, answer)? } else { end -= 1 }
            }
            let (draft_tokens, options) = (answer.draft.tokens(), &answer.request.rules.options);
            if !draft_tokens.is_empty() {
                answer.cursor.save(session)?;
            }
            let is_scored = options.prompt_logprobs && answer.tokens().is_empty();
            let silent = if is_scored { 0 } else { end.min(length - 1) - first };
            let fed = answer.seen[first..end].iter().chain(draft_tokens);
            self.ids.extend(fed.clone());
            let rows = fed.zip(first..).map(|(&id, position)| Row::Token { answer: entry.answer, position, id });
            self.rows.extend(rows.skip(silent));
            let tokens = end - first + draft_tokens.len();
            self.feeds.push(answer.cursor.feed(tokens, tokens - silent));
            needs_logits |= tokens > silent && answer.request.rules.needs_logits();
        }
        Ok(needs_logits)
    }
}
