//! Speculative decoding: some tokens are guessed cheaply, and one pass checks them all.
//!
//! Every token is still chosen from the model's own logits, with the answer's own random numbers; a guess only decides
//! whether the next row of the pass is of any use. A row's bits do not depend on its batch, so no answer changes.

mod draft;
mod lookup;

use std::sync::Arc;

use relume_models::{LanguageModel, Session};

use self::draft::Drafter;
use super::Workload;
use super::answer::Answer;
use super::cursor::Cursor;
use super::step::Part;
use crate::{Checkpoint, Error, LoadOptions, Model, Result};

/// For one answer in one step. With the token before them, they are as many rows as a pass has nearly for free.
pub const MOST_GUESSES: usize = 7;
/// A batch with more rows is bound by arithmetic, and a wrong guess then costs as much as a right one saves.
const CHEAP_ROWS: usize = 16;
/// The most steps that an answer goes without guesses, after many wrong ones.
const LONGEST_PAUSE: usize = 32;

/// Where guesses come from.
#[derive(Clone)]
pub enum Speculation {
    Lookup,
    Draft(Arc<dyn LanguageModel>),
}

impl Model {
    /// The same model, which guesses that an answer goes on as its last few tokens did earlier, in the prompt or in
    /// the answer. That is faster where text is copied, as in editing. No answer changes, greedy or sampled; beam search
    /// and [`Self::bench`] never guess.
    ///
    /// ```
    /// # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/rwkv6-pth/model");
    /// # let model = relume::Checkpoint::open(folder, &Default::default())?.load(&Default::default())?;
    /// # let (prompt, mut options) = ([5, 6, 7, 5, 6], relume::GenerateOptions::default());
    /// # options.max_tokens = 20;
    /// assert_eq!(model.with_lookup().generate(&prompt, &options)?, model.generate(&prompt, &options)?);
    /// # Ok::<(), relume::Error>(())
    /// ```
    pub fn with_lookup(&self) -> Self {
        self.speculating(Speculation::Lookup)
    }

    /// The same model, with guesses from a smaller one, which is loaded now and shares its threads. No answer changes.
    /// The two must have one vocabulary, and both or neither an encoder.
    pub fn with_draft(&self, draft: &Checkpoint, options: &LoadOptions) -> Result<Self> {
        let loaded = draft.load_beside(Some(self), options)?;
        match draft::misfit(self, &loaded) {
            Some(cause) => Err(Error::input(draft.about(&format!(
                "it cannot draft for this model, as {cause}; choose a smaller model of the same series"
            )))),
            None => Ok(self.speculating(Speculation::Draft(loaded.network))),
        }
    }

    fn speculating(&self, speculation: Speculation) -> Self {
        let mut model = self.clone();
        model.speculation = Some(speculation);
        model
    }
}

/// An answer's guesses for this step, and how its earlier ones fared.
pub struct Guess {
    tokens: [u32; MOST_GUESSES],
    count: usize,
    /// Where the first would stand among the tokens seen.
    position: usize,
    /// How many may be made in this step.
    wanted: usize,
    /// How many the record so far is worth.
    reach: usize,
    /// The steps until the next are made, and what that will be if those fail too.
    pause: usize,
    next_pause: usize,
    /// The draft model's sequence.
    draft: Option<Cursor>,
}

impl Default for Guess {
    fn default() -> Self {
        Self { tokens: [0; _], count: 0, position: 0, wanted: 0, reach: 3, pause: 0, next_pause: 0, draft: None }
    }
}

impl Guess {
    pub fn tokens(&self) -> &[u32] {
        &self.tokens[..self.count]
    }

    fn push(&mut self, id: u32) {
        self.tokens[self.count] = id;
        self.count += 1;
    }

    fn learn(&mut self, right: usize) {
        self.reach = if right == self.count {
            self.reach.max(right + 2)
        } else {
            (self.reach + right).div_ceil(2).min(self.reach - 1)
        };
        self.reach = self.reach.clamp(1, MOST_GUESSES);
        (self.pause, self.next_pause) = match right {
            0 => (self.next_pause, (2 * self.next_pause + 1).min(LONGEST_PAUSE)),
            _ => (0, self.next_pause / 4),
        };
    }
}

pub struct Speculator<'m> {
    /// Without one, guesses are looked up.
    drafter: Option<Drafter<'m>>,
}

impl<'m> Speculator<'m> {
    pub fn new(model: &'m Model, speculation: &'m Speculation) -> Self {
        match speculation {
            Speculation::Lookup => Self { drafter: None },
            Speculation::Draft(draft) => Self { drafter: Some(Drafter::new(model, &**draft)) },
        }
    }

    /// Guesses for those that have a part in this step. A draft model reads up to `chunk` tokens of each to catch up.
    pub fn guess(
        &mut self,
        session: &dyn Session,
        answers: &mut [Answer<'_>],
        parts: &[Part],
        chunk: usize,
    ) -> relume_compute::Result<()> {
        let rows: usize = parts.iter().map(|part| part.tokens).sum();
        let share = CHEAP_ROWS.saturating_sub(rows) / parts.len().max(1);
        for part in parts {
            let answer = &mut answers[part.answer];
            // One that has tokens to feed again catches up first, so that a recurrent model's saved state is recent.
            if answer.tokens().is_empty() || answer.unread() > 1 {
                continue;
            }
            let room = (answer.span.end - answer.seen.len()).min(session.lookahead(answer.cursor.sequence));
            let guess = &mut answer.guess;
            guess.wanted = if guess.pause > 0 { 0 } else { guess.reach.min(share).min(room.saturating_sub(1)) };
            (guess.position, guess.pause) = (answer.seen.len(), guess.pause.saturating_sub(1));
            if self.drafter.is_none() && guess.wanted > 0 {
                let source = answer.request.rules.start.map_or(&[][..], |_| &answer.request.prompt);
                lookup::continuation(source, &answer.seen).iter().take(guess.wanted).for_each(|&id| guess.push(id));
            }
        }
        self.drafter.as_mut().map_or(Ok(()), |drafter| drafter.guess(answers, chunk))
    }

    /// Learns from the step that an answer has just taken.
    pub fn review(&mut self, Answer { guess, seen, .. }: &mut Answer<'_>, workload: &mut Workload) {
        if guess.count > 0 {
            let right = guess.tokens().iter().zip(&seen[guess.position..]).take_while(|(a, b)| a == b).count();
            workload.guessed_tokens += guess.count as u64;
            workload.confirmed_tokens += right as u64;
            guess.learn(right);
        }
        (guess.count, guess.wanted) = (0, 0);
        self.drafter.iter_mut().for_each(|drafter| drafter.settle(guess, seen.len() - 1));
    }

    /// Frees what was kept for an answer that has ended.
    pub fn forget(&mut self, guess: &mut Guess) {
        self.drafter.iter_mut().for_each(|drafter| drafter.forget(guess));
    }
}
