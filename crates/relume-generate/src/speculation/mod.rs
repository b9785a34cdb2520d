//! Speculative decoding: a few tokens are drafted cheaply, and one pass verifies them all.
//!
//! Every token is still chosen from the model's own logits, with the answer's own random numbers; a draft token only
//! decides whether the pass's next row is used. A row's bits do not depend on its batch, so no answer changes.

mod draft_model;
mod lookup;

use std::sync::Arc;

use relume_models::{LanguageModel, Session};

use self::draft_model::DraftModel;
use crate::Generator;
use crate::Workload;
use crate::answer::Answer;
use crate::batch::Scheduled;
use crate::cursor::Cursor;

/// The longest draft. With the token before it, that is as many rows as a pass computes nearly for free.
pub const MAX_DRAFT_TOKENS: usize = 7;
/// A batch with more rows is bound by arithmetic, and a rejected token then costs as much as an accepted one saves.
const CHEAP_ROWS: usize = 16;
/// The most steps that an answer goes without a draft, after many were rejected.
const LONGEST_PAUSE: usize = 32;

/// Where draft tokens come from.
#[derive(Clone)]
pub enum Speculation {
    /// Prompt lookup.
    Lookup,
    /// A smaller model.
    DraftModel(Arc<dyn LanguageModel>),
}

/// An answer's draft tokens for this step, and how its earlier drafts fared.
pub struct Draft {
    tokens: [u32; MAX_DRAFT_TOKENS],
    count: usize,
    /// The position of its first token among the decoder's inputs.
    position: usize,
    /// How many tokens may be drafted in this step.
    wanted: usize,
    /// The length that the acceptance rate so far justifies.
    length: usize,
    /// The steps until the next draft.
    pause: usize,
    /// The pause after the next draft, if all of that is rejected.
    next_pause: usize,
    /// The draft model's sequence.
    cursor: Option<Cursor>,
}

impl Default for Draft {
    fn default() -> Self {
        Self { tokens: [0; _], count: 0, position: 0, wanted: 0, length: 3, pause: 0, next_pause: 0, cursor: None }
    }
}

impl Draft {
    pub fn tokens(&self) -> &[u32] {
        &self.tokens[..self.count]
    }

    fn push(&mut self, id: u32) {
        self.tokens[self.count] = id;
        self.count += 1;
    }

    fn adapt(&mut self, accepted: usize) {
        self.length = if accepted == self.count {
            self.length.max(accepted + 2)
        } else {
            (self.length + accepted).div_ceil(2).min(self.length - 1)
        };
        self.length = self.length.clamp(1, MAX_DRAFT_TOKENS);
        (self.pause, self.next_pause) = match accepted {
            0 => (self.next_pause, (2 * self.next_pause + 1).min(LONGEST_PAUSE)),
            _ => (0, self.next_pause / 4),
        };
    }
}

pub struct Speculator<'m> {
    /// Without one, drafts come from prompt lookup.
    draft_model: Option<DraftModel<'m>>,
}

impl<'m> Speculator<'m> {
    pub fn new(model: Generator<'m>, speculation: &'m Speculation) -> Self {
        match speculation {
            Speculation::Lookup => Self { draft_model: None },
            Speculation::DraftModel(draft) => Self { draft_model: Some(DraftModel::new(model, &**draft)) },
        }
    }

    /// The bytes that a draft model keeps for each token of an answer.
    pub fn token_bytes(&self) -> usize {
        self.draft_model.as_ref().map_or(0, DraftModel::token_bytes)
    }

    /// Drafts for the answers that are scheduled. A draft model reads up to `chunk` tokens of each to catch up.
    pub fn propose(
        &mut self,
        session: &dyn Session,
        answers: &mut [Answer<'_>],
        scheduled: &[Scheduled],
        chunk: usize,
    ) -> relume_compute::Result<()> {
        let rows: usize = scheduled.iter().map(|entry| entry.tokens).sum();
        let spare = CHEAP_ROWS.saturating_sub(rows) / scheduled.len().max(1);
        for entry in scheduled {
            let answer = &mut answers[entry.answer];
            // An answer that has tokens to feed again catches up first, so that a recurrent model's saved state is recent.
            if answer.tokens().is_empty() || answer.pending() > 1 {
                continue;
            }
            let room = (answer.span.end - answer.seen.len()).min(session.lookahead(answer.cursor.sequence));
            let draft = &mut answer.draft;
            draft.wanted = if draft.pause > 0 { 0 } else { draft.length.min(spare).min(room.saturating_sub(1)) };
            (draft.position, draft.pause) = (answer.seen.len(), draft.pause.saturating_sub(1));
            if self.draft_model.is_none() && draft.wanted > 0 {
                let source = answer.request.rules.source(&answer.request.prompt);
                lookup::continuation(source, &answer.seen).iter().take(draft.wanted).for_each(|&id| draft.push(id));
            }
        }
        self.draft_model.as_mut().map_or(Ok(()), |draft_model| draft_model.propose(answers, chunk))
    }

    /// Counts the draft tokens that the step accepted, and adapts the next draft's length.
    pub fn review(&mut self, Answer { draft, seen, .. }: &mut Answer<'_>, workload: &mut Workload) {
        if draft.count > 0 {
            let accepted = draft.tokens().iter().zip(&seen[draft.position..]).take_while(|(a, b)| a == b).count();
            workload.guessed_tokens += draft.count as u64;
            workload.confirmed_tokens += accepted as u64;
            draft.adapt(accepted);
        }
        (draft.count, draft.wanted) = (0, 0);
        self.draft_model.iter_mut().for_each(|draft_model| draft_model.rewind(draft, seen.len() - 1));
    }

    /// Frees what was kept for an answer that has ended.
    pub fn forget(&mut self, draft: &mut Draft) {
        self.draft_model.iter_mut().for_each(|draft_model| draft_model.forget(draft));
    }
}
