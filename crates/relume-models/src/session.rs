//! The sequences of a transformer: their slots in the caches.

use relume_compute::{Backend, CacheShape, Result, Room, Span};

use crate::language::{Feed, Output, Sequence, Session};
use crate::passes::{Logits, PASS_ROWS, Rows, Sink, shares};
use crate::transformer::{Pass, Scratch, Transformer};

/// Room for an answer is reserved this far at first, and doubled when it runs out.
const FIRST_ROOM: usize = 2048;

/// A sequence, whose index is its slot in the cache.
#[derive(Clone, Default)]
struct State {
    is_live: bool,
    length: usize,
    room: usize,
    /// The slot and the length of its encoded prompt, which forks share.
    source: Option<(usize, usize)>,
    is_long: bool,
    /// Kept only by models that may have to start over: see `Decoder::long_after`.
    history: Vec<u32>,
}

/// The rows of the next pass, and what each of their spans needs besides.
#[derive(Default)]
struct Batch {
    rows: Rows,
    is_long: Vec<bool>,
    source_spans: Vec<Span>,
}

impl Batch {
    fn clear(&mut self) {
        self.rows.clear();
        self.is_long.clear();
        self.source_spans.clear();
    }
}

pub struct TransformerSession<'m, B: Backend> {
    model: &'m Transformer<B>,
    states: Vec<State>,
    cache: B::Cache,
    sources: B::Cache,
    /// One layer deep: the encoder needs no layer's keys twice.
    encoder_cache: B::Cache,
    batch: Batch,
    scratch: Scratch<B>,
    logits: Logits<B>,
}

impl<'m, B: Backend> TransformerSession<'m, B> {
    pub fn new(model: &'m Transformer<B>) -> Self {
        let cache = |shape| model.backend.cache(shape);
        Self {
            model,
            states: Vec::new(),
            cache: cache(model.cache),
            sources: cache(model.cache),
            encoder_cache: cache(CacheShape { layers: 1, ..model.cache }),
            batch: Batch::default(),
            scratch: Scratch::default(),
            logits: Default::default(),
        }
    }

    fn open(&mut self, certain: usize, possible: usize) -> Result<usize> {
        let slot = self.states.iter().position(|state| !state.is_live).unwrap_or(self.states.len());
        self.model.backend.reserve(&mut self.cache, slot, Room { held: 0, certain, possible })?;
        self.states.resize_with(self.states.len().max(slot + 1), State::default);
        self.states[slot] = State { is_live: true, room: possible, ..State::default() };
        Ok(slot)
    }

    /// Runs the encoder over as many prompts at a time as suit a pass, and calls `take` with their indices.
    fn encode(&mut self, prompts: &[&[u32]], mut take: impl FnMut(&mut Self, usize) -> Result<()>) -> Result<()> {
        let (b, Some(encoder)) = (&*self.model.backend, &self.model.encoder) else { return Ok(()) };
        let mut first = 0;
        while first < prompts.len() {
            self.batch.clear();
            for (slot, prompt) in prompts[first..].iter().enumerate() {
                let rows = prompt.len();
                if slot > 0 && self.batch.rows.ids.len() + rows > PASS_ROWS {
                    break;
                }
                b.reserve(&mut self.encoder_cache, slot, Room { held: 0, certain: rows, possible: rows })?;
                self.batch.rows.ids.extend_from_slice(prompt);
                self.batch.rows.spans.push(Span { rows, position: 0, slot, keys: rows });
            }
            b.gather(&self.model.embedding, &self.batch.rows.ids, &mut self.scratch.stream);
            encoder.forward(b, &self.batch.rows.spans, &mut self.encoder_cache, &mut self.scratch);
            take(self, first)?;
            first += self.batch.rows.spans.len();
        }
        Ok(())
    }

    /// Gives the sequences their encoded prompts.
    fn read_sources(&mut self, sequences: &[Sequence]) -> Result<()> {
        let (b, Some((decoder, _))) = (&*self.model.backend, &self.model.decoder) else { return Ok(()) };
        for (span, sequence) in self.batch.rows.spans.iter_mut().zip(sequences) {
            let is_taken = |slot| self.states.iter().any(|s| s.is_live && s.source.is_some_and(|(at, _)| at == slot));
            span.slot = (0..).find(|&slot| !is_taken(slot)).expect("there are fewer sources than numbers");
            b.reserve(&mut self.sources, span.slot, Room { held: 0, certain: span.rows, possible: span.rows })?;
            self.states[sequence.0].source = Some((span.slot, span.rows));
        }
        decoder.read_source(b, &self.batch.rows.spans, &mut self.sources, &mut self.scratch);
        Ok(())
    }

    /// Readies a sequence for more tokens.
    fn make_room(&mut self, slot: usize, tokens: &[u32]) -> Result<()> {
        let state = &mut self.states[slot];
        let length = state.length + tokens.len();
        if length > state.room {
            let possible = (2 * state.room).min(self.model.facts.context).max(length);
            self.model.backend.reserve(
                &mut self.cache,
                slot,
                Room { held: state.length, certain: length, possible },
            )?;
            state.room = possible;
        }
        let Some(limit) = self.model.decoder.as_ref().and_then(|(decoder, _)| decoder.long_after()) else {
            return Ok(());
        };
        let mut history = std::mem::take(&mut state.history);
        history.truncate(state.length);
        if state.is_long != (length > limit) {
            (state.is_long, state.length) = (length > limit, 0);
            self.run([(slot, &history[..])].into_iter(), &mut Sink::Nowhere)?;
        }
        history.extend_from_slice(tokens);
        self.states[slot].history = history;
        Ok(())
    }

    fn run<'t>(&mut self, feeds: impl Iterator<Item = (usize, &'t [u32])>, sink: &mut Sink<'_>) -> Result<()> {
        self.batch.clear();
        for (slot, mut tokens) in feeds {
            while !tokens.is_empty() {
                let (batch, state) = (&mut self.batch, &mut self.states[slot]);
                let span = batch.rows.take(&mut tokens, slot, state.length, sink);
                batch.is_long.push(state.is_long);
                batch.source_spans.extend(state.source.map(|(slot, keys)| Span { slot, keys, ..span }));
                state.length = span.keys;
                if batch.rows.is_full(sink) {
                    self.pass(sink)?;
                }
            }
        }
        if self.batch.rows.ids.is_empty() { Ok(()) } else { self.pass(sink) }
    }

    fn pass(&mut self, sink: &mut Sink<'_>) -> Result<()> {
        let Self { model, cache, sources, batch, scratch: s, logits, .. } = self;
        let (b, (decoder, head)) = (&*model.backend, model.decoder.as_ref().expect("only decoders have sequences"));
        let Batch { rows, is_long, source_spans } = &*batch;
        let (spans, wanted) = (&rows.spans, rows.wanted(sink));
        b.gather(&model.embedding, &rows.ids, &mut s.stream);
        decoder.forward(b, &mut Pass { spans, is_long, cache, source_spans, sources, wanted }, s);
        batch.clear();
        sink.deliver(b, head, &s.normed, model.facts.vocabulary, logits)
    }
}

impl<B: Backend> Session for TransformerSession<'_, B> {
    fn begin(&mut self, prompts: &[&[u32]], new_tokens: usize) -> Result<Vec<Sequence>> {
        let mut sequences = Vec::with_capacity(prompts.len());
        for prompt in prompts {
            let fed = if self.model.encoder.is_some() { 1 } else { prompt.len() };
            sequences.push(Sequence(self.open(fed, fed + new_tokens.min(FIRST_ROOM))?));
        }
        self.encode(prompts, |session, first| session.read_sources(&sequences[first..]))?;
        Ok(sequences)
    }

    fn step(&mut self, feeds: &[Feed], tokens: &[u32], output: Output<'_>) -> Result<()> {
        let shares = shares(feeds, tokens);
        shares.clone().try_for_each(|(slot, tokens)| self.make_room(slot, tokens))?;
        self.run(shares, &mut Sink::Head(output))
    }

    fn fork(&mut self, sequence: Sequence) -> Result<Sequence> {
        let state = self.states[sequence.0].clone();
        let slot = self.open(state.length, state.room)?;
        self.model.backend.copy_slot(&mut self.cache, sequence.0, slot, state.length);
        self.states[slot] = state;
        Ok(Sequence(slot))
    }

    fn rewind(&mut self, sequence: Sequence, tokens: usize) -> usize {
        let state = &mut self.states[sequence.0];
        state.length = state.length.min(tokens);
        state.length
    }

    fn end(&mut self, sequence: Sequence) {
        self.states[sequence.0].is_live = false;
    }

    fn hidden_states(&mut self, prompts: &[&[u32]]) -> Result<Vec<f32>> {
        let mut states = Vec::new();
        if self.model.encoder.is_some() {
            self.encode(prompts, |session, _| session.model.backend.read(&session.scratch.normed, &mut states))?;
            return Ok(states);
        }
        let sequences = self.begin(prompts, 0)?;
        let shares = sequences.iter().map(|sequence| sequence.0).zip(prompts.iter().copied());
        shares.clone().try_for_each(|(slot, tokens)| self.make_room(slot, tokens))?;
        self.run(shares, &mut Sink::HiddenStates(&mut states))?;
        sequences.into_iter().for_each(|sequence| self.end(sequence));
        Ok(states)
    }
}
