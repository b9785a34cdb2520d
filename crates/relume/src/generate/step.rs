//! One step of a batch: the next token of each answer that is under way, and a part of the prompts that are not read.

use relume_compute::Result;
use relume_models::{Feed, Output, Session};

use super::Workload;
use super::answer::Answer;
use super::prefixes::Prefixes;
use super::processors::Processors;
use super::sampler::Sampler;
use super::speculate::{MOST_GUESSES, Speculator};

/// With nobody waiting for a token, a step reads so many times more of the prompts.
const UNHURRIED: usize = 4;

/// An answer's part in a step.
pub struct Part {
    pub answer: usize,
    /// Of its work before the next token.
    pub tokens: usize,
    /// What its sequence held before.
    fed: usize,
}

/// A token whose result is reported.
enum Row {
    Token { answer: usize, position: usize, id: u32 },
    Beam { answer: usize, beam: usize },
}

/// The working memory of steps.
pub struct Stepper<'m> {
    /// The tokens of prompts in a step.
    chunk: usize,
    pub speculator: Option<Speculator<'m>>,
    pub parts: Vec<Part>,
    feeds: Vec<Feed>,
    ids: Vec<u32>,
    rows: Vec<Row>,
    chosen: Vec<u32>,
    processors: Processors,
    sampler: Sampler,
}

impl<'m> Stepper<'m> {
    pub fn new(chunk: usize, speculator: Option<Speculator<'m>>) -> Self {
        let (parts, feeds, chosen, sampler) =
            (Vec::new(), Vec::new(), Vec::with_capacity(MOST_GUESSES + 1), Sampler::default());
        let (ids, rows) = (Vec::with_capacity(MOST_GUESSES + 1), Vec::with_capacity(MOST_GUESSES + 1));
        Self { chunk, speculator, parts, feeds, ids, rows, chosen, processors: Processors::default(), sampler }
    }

    /// After an error, `parts` tells who took part, and each can go on from where it was.
    pub fn step(
        &mut self,
        session: &mut dyn Session,
        answers: &mut [Answer<'_>],
        prefixes: &mut Prefixes,
        workload: &mut Workload,
    ) -> Result<()> {
        self.share(answers);
        let outcome = self.encode(session, answers).and_then(|()| self.decode(session, answers, prefixes));
        for part in &self.parts {
            let answer = &mut answers[part.answer];
            if outcome.is_ok() {
                answer.commit(session)
            } else {
                answer.roll_back(session, part.fed)
            }
            if let Some(speculator) = &mut self.speculator {
                speculator.review(answer, workload);
            }
        }
        outcome
    }

    /// Decides who takes part, and with how much.
    fn share(&mut self, answers: &[Answer<'_>]) {
        let suspect = answers.iter().position(|answer| answer.is_suspect);
        let chosen = (0..answers.len()).filter(|&index| suspect.is_none_or(|suspect| index == suspect));
        self.parts.clear();
        self.parts.extend(chosen.map(|answer| Part { answer, tokens: 0, fed: answers[answer].cursor.fed }));

        let unread = |part: &Part| answers[part.answer].unread();
        let is_reading = |part: &Part| answers[part.answer].is_prefilling() || unread(part) > MOST_GUESSES + 1;
        let is_hurried = !self.parts.iter().all(is_reading);
        let mut budget = self.chunk.saturating_mul(if is_hurried { 1 } else { UNHURRIED });
        // Short prompts go first, but the oldest is sure of half.
        if let Some(oldest) = self.parts.iter_mut().find(|part| is_reading(part)) {
            oldest.tokens = unread(oldest).min(budget / 2);
            budget -= oldest.tokens;
        }
        self.parts.sort_unstable_by_key(|part| (unread(part), part.answer));
        for part in &mut self.parts {
            if is_reading(part) {
                let more = budget.min(unread(part) - part.tokens);
                (part.tokens, budget) = (part.tokens + more, budget - more);
            } else {
                part.tokens = unread(part);
            }
        }
        self.parts.retain(|part| part.tokens > 0);
    }

    /// Spends the parts' tokens on the encoder, as far as it needs them. Whole prompts share their passes.
    fn encode(&mut self, session: &mut dyn Session, answers: &mut [Answer<'_>]) -> Result<()> {
        let mut whole = Vec::new();
        for part in &mut self.parts {
            let Answer { request, cursor, unencoded, .. } = &mut answers[part.answer];
            if *unencoded == request.prompt.len() && part.tokens >= *unencoded {
                whole.push(part.answer);
            } else if *unencoded > 0 {
                *unencoded = session.encode_part(cursor.sequence, &request.prompt, part.tokens)?;
            }
        }
        let (sequences, prompts): (Vec<_>, Vec<_>) =
            whole.iter().map(|&index| (answers[index].cursor.sequence, &answers[index].request.prompt[..])).unzip();
        session.encode(&sequences, &prompts)?;
        whole.into_iter().for_each(|index| answers[index].unencoded = 0);
        Ok(())
    }

    fn decode(&mut self, session: &mut dyn Session, answers: &mut [Answer<'_>], prefixes: &mut Prefixes) -> Result<()> {
        if let Some(speculator) = &mut self.speculator {
            speculator.guess(session, answers, &self.parts, self.chunk.saturating_mul(UNHURRIED))?;
        }
        let needs_logits = self.gather(session, answers, prefixes)?;
        let Self { feeds, ids, rows, chosen, processors, sampler, .. } = self;
        let mut rows = rows.iter();
        if needs_logits {
            let mut consider = |logits: &[f32]| match *rows.next().expect("there is a row for each output") {
                Row::Token { answer, position, id } => {
                    answers[answer].consider(position, id, logits, processors, sampler)
                }
                Row::Beam { answer, beam } => answers[answer].consider_beam(beam, logits, processors),
            };
            return session.step(feeds, ids, Output::Logits(&mut consider));
        }
        chosen.clear();
        session.step(feeds, ids, Output::Best(chosen))?;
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
        prefixes: &mut Prefixes,
    ) -> Result<bool> {
        self.feeds.clear();
        self.ids.clear();
        self.rows.clear();
        let mut needs_logits = false;
        for part in &self.parts {
            let answer = &mut answers[part.answer];
            if let Some(search) = answer.search.as_mut().filter(|search| search.has_begun()) {
                for (beam, (cursor, seen)) in search.prepare(session)?.enumerate() {
                    self.ids.extend(&seen[cursor.fed..]);
                    self.rows.push(Row::Beam { answer: part.answer, beam });
                    self.feeds.push(cursor.feed(seen.len() - cursor.fed, 1));
                }
                needs_logits = true;
                continue;
            }
            let (first, length) = (answer.cursor.fed, answer.seen.len());
            let mut end = length.min(first + part.tokens);
            if answer.unencoded > 0 {
                continue;
            }
            let ends_prompt = end == answer.span.start && answer.tokens().is_empty();
            if ends_prompt && session.is_recurrent() && prefixes.keeps(&answer.request) {
                // The state before the prompt's last token is what the same prompt can start from.
                if first + 1 == end { prefixes.keep_copy(session, answer)? } else { end -= 1 }
            }
            let (guesses, options) = (answer.guess.tokens(), &answer.request.rules.options);
            if !guesses.is_empty() {
                answer.cursor.save(session)?;
            }
            let is_scored = options.prompt_logprobs && answer.tokens().is_empty();
            let silent = if is_scored { 0 } else { end.min(length - 1) - first };
            let fed = answer.seen[first..end].iter().chain(guesses);
            self.ids.extend(fed.clone());
            let rows = fed.zip(first..).map(|(&id, position)| Row::Token { answer: part.answer, position, id });
            self.rows.extend(rows.skip(silent));
            let tokens = end - first + guesses.len();
            self.feeds.push(answer.cursor.feed(tokens, tokens - silent));
            needs_logits |= tokens > silent && answer.request.rules.needs_logits();
        }
        Ok(needs_logits)
    }
}
