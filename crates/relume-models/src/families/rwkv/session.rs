//! The sequences of an RWKV. Each has a row of every state, however long it grows.

use relume_compute::{Backend, Result, Span};

use super::model::{Block, Rwkv, Scratch, State};
use crate::contract::{Cancellation, Facts, Feed, Forced, LanguageModel, Output, Sequence, Session};
use crate::layers::passes::{Chunk, Logits, Rows, Sink, chunks, logits_of, whole, whole_spans};

impl<B: Backend, L: Block<B>> LanguageModel for Rwkv<B, L> {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn session(&self, cancellation: Cancellation) -> Box<dyn Session + '_> {
        Box::new(RwkvSession::new(self, cancellation))
    }

    fn teacher_force(&self, Forced { fed, wanted, .. }: Forced<'_>) -> Result<Vec<f32>> {
        let (b, mut states, s) = (&*self.backend, self.states(), &mut Scratch::default());
        for state in states.iter_mut().flat_map(State::buffers) {
            b.select(&std::mem::take(state), &vec![0; fed.len()], state);
        }
        self.forward(&fed.concat(), &whole_spans(fed), None, &mut states, s);
        logits_of(b, &self.head, None, &s.normed, wanted)
    }
}

struct RwkvSession<'m, B: Backend, L: Block<B>> {
    model: &'m Rwkv<B, L>,
    cancellation: Cancellation,
    /// For each slot, the tokens of its sequence, if it has one. A tuned state stays in the first slot, to be copied.
    lengths: Vec<Option<usize>>,
    states: Vec<State<B>>,
    rows: Rows,
    scratch: Scratch<B::Buffer, L::Scratch>,
    logits: Logits<B::Buffer>,
}

impl<'m, B: Backend, L: Block<B>> RwkvSession<'m, B, L> {
    fn new(model: &'m Rwkv<B, L>, cancellation: Cancellation) -> Self {
        let (rows, scratch, logits) = Default::default();
        let mut session = Self {
            model,
            cancellation,
            lengths: vec![model.tuned_states.as_ref().map(|_| 0)],
            states: model.states(),
            rows,
            scratch,
            logits,
        };
        session.swap_scratch();
        session
    }

    fn swap_scratch(&mut self) {
        if let Ok(mut spare) = self.model.spare_scratch.lock() {
            std::mem::swap(&mut *spare, &mut self.scratch);
        }
    }

    fn take_slot(&mut self, length: usize) -> Sequence {
        let old = self.lengths.len();
        let slot = self.lengths.iter().position(Option::is_none).unwrap_or(old);
        if slot == old {
            self.lengths.resize(2 * old, None);
            let rows: Vec<_> = (0..2 * old).map(|slot| slot.min(old - 1) as u32).collect();
            for state in self.states.iter_mut().flat_map(State::buffers) {
                self.model.backend.select(&std::mem::take(state), &rows, state);
            }
        }
        self.lengths[slot] = Some(length);
        Sequence(slot)
    }

    fn copy_slot(&mut self, from: usize, to: usize) {
        for state in self.states.iter_mut().flat_map(State::buffers) {
            self.model.backend.copy_row(from, to, state);
        }
    }

    fn run<'t>(&mut self, chunks: impl Iterator<Item = Chunk<'t>>, sink: &mut Sink<'_>) -> Result<()> {
        self.rows.clear();
        for mut chunk in chunks {
            while !chunk.tokens.is_empty() {
                let length = self.lengths[chunk.slot].as_mut().expect("the sequence is live");
                // A backend zeroes the state at position 0, so a tuned state counts as one position.
                let is_tuned = self.model.tuned_states.is_some();
                let Span { rows, .. } = self.rows.take(&mut chunk, *length + usize::from(is_tuned), sink);
                if std::mem::replace(length, *length + rows) == 0 && is_tuned {
                    self.copy_slot(0, chunk.slot);
                }
                if self.rows.is_full(sink) {
                    self.pass(sink)?;
                }
            }
        }
        if self.rows.ids.is_empty() { Ok(()) } else { self.pass(sink) }
    }

    fn pass(&mut self, sink: &mut Sink<'_>) -> Result<()> {
        self.cancellation.check()?;
        let Self { model, states, rows, scratch, logits, .. } = self;
        model.forward(&rows.ids, &rows.spans, rows.wanted(), states, scratch);
        rows.clear();
        sink.deliver(&*model.backend, &model.head, None, &scratch.normed, model.facts().vocabulary, logits)
    }
}

impl<B: Backend, L: Block<B>> Drop for RwkvSession<'_, B, L> {
    fn drop(&mut self) {
        self.swap_scratch();
    }
}

impl<B: Backend, L: Block<B>> Session for RwkvSession<'_, B, L> {
    fn open(&mut self, _: usize, _: usize) -> Result<Sequence> {
        Ok(self.take_slot(0))
    }

    fn step(&mut self, feeds: &[Feed], tokens: &[u32], output: Output<'_>) -> Result<()> {
        self.run(chunks(feeds, tokens), &mut Sink::Head(output))
    }

    fn fork(&mut self, sequence: Sequence, _: usize) -> Result<Sequence> {
        let copy = self.take_slot(self.lengths[sequence.0].expect("the sequence is live"));
        self.copy_slot(sequence.0, copy.0);
        Ok(copy)
    }

    fn rewind(&mut self, sequence: Sequence, tokens: usize) -> usize {
        let kept = self.lengths[sequence.0].filter(|&length| length <= tokens).unwrap_or(0);
        *self.lengths[sequence.0].insert(kept)
    }

    fn is_recurrent(&self) -> bool {
        true
    }

    fn end(&mut self, sequence: Sequence) {
        self.lengths[sequence.0] = None;
    }

    fn hidden_states(&mut self, prompts: &[&[u32]]) -> Result<Vec<f32>> {
        let (sequences, mut states) = (self.begin(prompts, 0)?, Vec::new());
        self.run(whole(&sequences, prompts), &mut Sink::HiddenStates(&mut states))?;
        sequences.into_iter().for_each(|sequence| self.end(sequence));
        Ok(states)
    }
}
