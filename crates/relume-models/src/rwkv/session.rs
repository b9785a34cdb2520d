//! The sequences of an RWKV. Each has a row of every state, however long it grows.

use relume_compute::{Backend, Result, Span};

use super::model::{Rwkv, Scratch, State};
use crate::language::{Feed, LanguageModel, Output, Sequence, Session};
use crate::passes::{Logits, Rows, Sink, shares};

pub struct RwkvSession<'m, B: Backend> {
    model: &'m Rwkv<B>,
    /// For each slot, the tokens of its sequence, if it has one.
    lengths: Vec<Option<usize>>,
    states: Vec<State<B>>,
    rows: Rows,
    scratch: Scratch<B::Buffer>,
    logits: Logits<B>,
}

impl<'m, B: Backend> RwkvSession<'m, B> {
    pub fn new(model: &'m Rwkv<B>) -> Self {
        let (rows, scratch, logits) = Default::default();
        Self { model, lengths: vec![None], states: model.states(), rows, scratch, logits }
    }

    /// Makes sure that so many slots are free.
    fn reserve(&mut self, wanted: usize) {
        let (old, taken) = (self.lengths.len(), self.lengths.iter().flatten().count());
        if taken + wanted > old {
            self.lengths.resize(taken + wanted, None);
            let rows: Vec<_> = (0..taken + wanted).map(|slot| slot.min(old - 1) as u32).collect();
            for state in self.states.as_flattened_mut() {
                self.model.backend.select(&std::mem::take(state), &rows, state);
            }
        }
    }

    fn open(&mut self, length: usize) -> Sequence {
        self.reserve(1);
        let slot = self.lengths.iter().position(Option::is_none).expect("a slot was reserved");
        self.lengths[slot] = Some(length);
        Sequence(slot)
    }

    fn run<'t>(&mut self, feeds: impl Iterator<Item = (usize, &'t [u32])>, sink: &mut Sink<'_>) -> Result<()> {
        self.rows.clear();
        for (slot, mut tokens) in feeds {
            while !tokens.is_empty() {
                let length = self.lengths[slot].as_mut().expect("the sequence is live");
                let Span { keys, .. } = self.rows.take(&mut tokens, slot, *length, sink);
                *length = keys;
                if self.rows.is_full(sink) {
                    self.pass(sink)?;
                }
            }
        }
        if self.rows.ids.is_empty() { Ok(()) } else { self.pass(sink) }
    }

    fn pass(&mut self, sink: &mut Sink<'_>) -> Result<()> {
        let Self { model, states, rows, scratch, logits, .. } = self;
        model.forward(&rows.ids, &rows.spans, rows.wanted(sink), states, scratch);
        rows.clear();
        sink.deliver(&*model.backend, &model.head, &scratch.normed, model.facts().vocabulary, logits)
    }
}

impl<B: Backend> Session for RwkvSession<'_, B> {
    fn begin(&mut self, prompts: &[&[u32]], _: usize) -> Result<Vec<Sequence>> {
        self.reserve(prompts.len());
        Ok(prompts.iter().map(|_| self.open(0)).collect())
    }

    fn step(&mut self, feeds: &[Feed], tokens: &[u32], output: Output<'_>) -> Result<()> {
        self.run(shares(feeds, tokens), &mut Sink::Head(output))
    }

    fn fork(&mut self, sequence: Sequence) -> Result<Sequence> {
        let copy = self.open(self.lengths[sequence.0].expect("the sequence is live"));
        for state in self.states.as_flattened_mut() {
            self.model.backend.copy_row(sequence.0, copy.0, state);
        }
        Ok(copy)
    }

    fn rewind(&mut self, sequence: Sequence, tokens: usize) -> usize {
        let kept = self.lengths[sequence.0].filter(|&length| length <= tokens).unwrap_or(0);
        *self.lengths[sequence.0].insert(kept)
    }

    fn end(&mut self, sequence: Sequence) {
        self.lengths[sequence.0] = None;
    }

    fn hidden_states(&mut self, prompts: &[&[u32]]) -> Result<Vec<f32>> {
        let (sequences, mut states) = (self.begin(prompts, 0)?, Vec::new());
        let feeds = sequences.iter().map(|sequence| sequence.0).zip(prompts.iter().copied());
        self.run(feeds, &mut Sink::HiddenStates(&mut states))?;
        sequences.into_iter().for_each(|sequence| self.end(sequence));
        Ok(states)
    }
}
