//! A transformer's sequences, with their slots in the KV caches.

use std::ops::Range;

use relume_compute::{Backend, CacheShape, Capacity, Result, Span};

use super::passes::{Chunk, Logits, PASS_ROWS, Rows, Sink, chunks, room_for, whole};
use super::stack::{Encoder, Length, Pass, Scratch};
use super::transformer::Transformer;
use crate::contract::{Cancellation, Facts, Feed, Forced, LanguageModel, Output, Sequence, Session};

impl<B: Backend> LanguageModel for Transformer<B> {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn session(&self, cancellation: Cancellation) -> Box<dyn Session + '_> {
        Box::new(TransformerSession::new(self, cancellation))
    }

    fn teacher_force(&self, forced: Forced<'_>) -> Result<Vec<f32>> {
        self.forward_whole(forced)
    }
}

/// Room for an answer is reserved this far at first, and doubled when it runs out.
const FIRST_ROOM: usize = 2048;

/// A sequence, whose index is its slot in the cache.
#[derive(Clone, Default)]
struct State {
    is_live: bool,
    length: usize,
    room: usize,
    /// How many of its positions a fork may share.
    forked: usize,
    source: Option<Source>,
    /// Whether it has passed `Decoder::long_after`.
    is_long: bool,
    /// The tokens of the prompt that it was opened for.
    prompt: usize,
    /// Kept only by models that may have to start over: see `Decoder::long_after`.
    history: Vec<u32>,
}

/// A sequence's encoded prompt, which its forks share.
#[derive(Clone, Copy)]
struct Source {
    slot: usize,
    tokens: usize,
}

/// A prompt that has passed some of the encoder's layers.
struct HalfEncoded<B: Backend> {
    sequence: Sequence,
    layers: usize,
    stream: B::Buffer,
}

/// The rows of the next pass, and what each of their spans needs besides.
#[derive(Default)]
struct Batch {
    rows: Rows,
    lengths: Vec<Length>,
    source_spans: Vec<Span>,
}

impl Batch {
    fn clear(&mut self) {
        self.rows.clear();
        self.lengths.clear();
        self.source_spans.clear();
    }
}

struct TransformerSession<'m, B: Backend> {
    model: &'m Transformer<B>,
    cancellation: Cancellation,
    states: Vec<State>,
    cache: B::Cache,
    sources: B::Cache,
    /// One layer deep: the encoder needs no layer's keys twice.
    encoder_cache: B::Cache,
    half_encoded: Vec<HalfEncoded<B>>,
    batch: Batch,
    scratch: Scratch<B>,
    logits: Logits<B::Buffer>,
}

impl<'m, B: Backend> TransformerSession<'m, B> {
    fn new(model: &'m Transformer<B>, cancellation: Cancellation) -> Self {
        let cache = |shape| model.backend.cache(shape);
        Self {
            model,
            cancellation,
            states: Vec::new(),
            cache: cache(model.cache),
            sources: cache(model.cache),
            encoder_cache: cache(CacheShape { layers: 1, ..model.cache }),
            half_encoded: Vec::new(),
            batch: Batch::default(),
            scratch: Scratch::default(),
            logits: Default::default(),
        }
    }

    /// The first slot that has no sequence.
    fn free_slot(&mut self) -> usize {
        self.states.iter().position(|state| !state.is_live).unwrap_or_else(|| {
            self.states.push(State::default());
            self.states.len() - 1
        })
    }

    fn long_after(&self) -> Option<usize> {
        self.model.decoder.as_ref()?.0.long_after()
    }

    /// Makes a batch of as many prompts as suit a pass of the encoder.
    fn gather_prompts(&mut self, prompts: &[&[u32]]) -> Result<()> {
        self.batch.clear();
        for (slot, prompt) in prompts.iter().enumerate() {
            let rows = prompt.len();
            if slot > 0 && self.batch.rows.ids.len() + rows > PASS_ROWS {
                break;
            }
            self.model.backend.reserve(&mut self.encoder_cache, slot, room_for(rows))?;
            self.batch.rows.ids.extend_from_slice(prompt);
            self.batch.rows.spans.push(Span { rows, position: 0, slot, keys: rows });
        }
        Ok(())
    }

    fn encode_layers(&mut self, encoder: &dyn Encoder<B>, layers: Range<usize>) -> Result<()> {
        let b = &*self.model.backend;
        if layers.start == 0 {
            b.gather(&self.model.embedding, &self.batch.rows.ids, &mut self.scratch.stream);
        }
        for index in layers {
            self.cancellation.check()?;
            encoder.layer(b, index, &self.batch.rows.spans, &mut self.encoder_cache, &mut self.scratch);
        }
        Ok(())
    }

    /// Runs the encoder over all prompts, and after each pass calls `take` with the index of its first.
    fn encode_all(&mut self, prompts: &[&[u32]], mut take: impl FnMut(&mut Self, usize) -> Result<()>) -> Result<()> {
        let Some(encoder) = &self.model.encoder else { return Ok(()) };
        let mut first = 0;
        while first < prompts.len() {
            self.gather_prompts(&prompts[first..])?;
            self.encode_layers(&**encoder, 0..encoder.depth())?;
            take(self, first)?;
            first += self.batch.rows.spans.len();
        }
        Ok(())
    }

    fn take_half_encoded(&mut self, sequence: Sequence) -> Option<HalfEncoded<B>> {
        self.half_encoded.extract_if(.., |half| half.sequence == sequence).next()
    }

    /// Gives the sequences their encoded prompts.
    fn read_sources(&mut self, sequences: &[Sequence]) -> Result<()> {
        let (b, Some((decoder, _))) = (&*self.model.backend, &self.model.decoder) else { return Ok(()) };
        for (span, sequence) in self.batch.rows.spans.iter_mut().zip(sequences) {
            span.slot = (0..).find(|&slot| !reads(&self.states, slot)).expect("there are fewer sources than numbers");
            b.reserve(&mut self.sources, span.slot, room_for(span.rows))?;
            self.states[sequence.0].source = Some(Source { slot: span.slot, tokens: span.rows });
        }
        decoder.read_source(b, &self.batch.rows.spans, &mut self.sources, &mut self.scratch);
        Ok(())
    }

    /// Readies a sequence for more tokens.
    fn make_room(&mut self, Chunk { slot, tokens, .. }: Chunk<'_>) -> Result<()> {
        let limit = self.long_after().filter(|_| !self.states[slot].is_long);
        let state = &mut self.states[slot];
        let length = state.length + tokens.len();
        let starts_over = limit.is_some_and(|limit| length > limit);
        let held = if starts_over { 0 } else { state.length };
        if length > state.room || held < state.forked {
            let doubled = (2 * state.room).min(self.model.facts.context).max(length);
            let possible = if length > state.room { doubled } else { state.room };
            self.model.backend.reserve(&mut self.cache, slot, Capacity { held, certain: length, possible })?;
            (state.room, state.forked) = (possible, state.forked.min(held));
        }
        if limit.is_none() {
            return Ok(());
        }
        state.history.truncate(state.length);
        if !starts_over {
            state.history.extend_from_slice(tokens);
            return Ok(());
        }
        let history = std::mem::take(&mut state.history);
        (state.is_long, state.length) = (true, 0);
        self.run([Chunk { slot, tokens: &history, outputs: 0 }].into_iter(), &mut Sink::Nowhere)
    }

    fn run<'t>(&mut self, chunks: impl Iterator<Item = Chunk<'t>>, sink: &mut Sink<'_>) -> Result<()> {
        self.batch.clear();
        for mut chunk in chunks {
            while !chunk.tokens.is_empty() {
                let (batch, state) = (&mut self.batch, &self.states[chunk.slot]);
                let span = batch.rows.take(&mut chunk, state.length, sink);
                batch.lengths.push(Length { prompt: state.prompt, is_long: state.is_long });
                batch.source_spans.extend(state.source.map(|source| Span {
                    slot: source.slot,
                    keys: source.tokens,
                    ..span
                }));
                if batch.rows.is_full(sink) {
                    self.pass(sink)?;
                }
            }
        }
        if self.batch.rows.ids.is_empty() { Ok(()) } else { self.pass(sink) }
    }

    fn pass(&mut self, sink: &mut Sink<'_>) -> Result<()> {
        self.cancellation.check()?;
        let Self { model, states, cache, sources, batch, scratch: s, logits, .. } = self;
        let (b, (decoder, head)) = (&*model.backend, model.decoder.as_ref().expect("only decoders have sequences"));
        let Batch { rows, lengths, source_spans } = &*batch;
        let (spans, wanted) = (&rows.spans, rows.wanted());
        b.gather(&model.embedding, &rows.ids, &mut s.stream);
        decoder.forward(b, &mut Pass { spans, lengths, cache, source_spans, sources, wanted }, s);
        spans.iter().for_each(|span| states[span.slot].length = span.keys);
        batch.clear();
        sink.deliver(b, head, model.logit_cap, &s.normed, model.facts.vocabulary, logits)
    }
}

impl<B: Backend> Session for TransformerSession<'_, B> {
    fn open(&mut self, prompt_tokens: usize, new_tokens: usize) -> Result<Sequence> {
        let fed = if self.model.encoder.is_some() { 1 } else { prompt_tokens };
        let (slot, room) = (self.free_slot(), fed + new_tokens.min(FIRST_ROOM));
        self.model.backend.reserve(&mut self.cache, slot, Capacity { held: 0, certain: fed, possible: room })?;
        let is_long = self.long_after().is_some_and(|limit| fed > limit);
        self.states[slot] = State { is_live: true, room, is_long, prompt: fed, ..State::default() };
        Ok(Sequence(slot))
    }

    fn encode(&mut self, sequences: &[Sequence], prompts: &[&[u32]]) -> Result<()> {
        self.encode_all(prompts, |session, first| session.read_sources(&sequences[first..]))
    }

    fn encode_part(&mut self, sequence: Sequence, prompt: &[u32], tokens: usize) -> Result<usize> {
        let Some(encoder) = &self.model.encoder else { return Ok(0) };
        let (mut done, depth) = (0, encoder.depth());
        if let Some(half) = self.take_half_encoded(sequence) {
            (done, self.scratch.stream) = (half.layers, half.stream);
        }
        let layers = depth.min(done + (tokens * depth).div_ceil(prompt.len()));
        self.gather_prompts(&[prompt])?;
        self.encode_layers(&**encoder, done..layers)?;
        if layers == depth {
            self.read_sources(&[sequence])?;
        } else {
            self.half_encoded.push(HalfEncoded { sequence, layers, stream: std::mem::take(&mut self.scratch.stream) });
        }
        Ok((prompt.len() * (depth - layers)).div_ceil(depth))
    }

    fn step(&mut self, feeds: &[Feed], tokens: &[u32], output: Output<'_>) -> Result<()> {
        let chunks = chunks(feeds, tokens);
        chunks.clone().try_for_each(|chunk| self.make_room(chunk))?;
        self.run(chunks, &mut Sink::Head(output))
    }

    fn fork(&mut self, sequence: Sequence, tokens: usize) -> Result<Sequence> {
        let slot = self.free_slot();
        let source = &mut self.states[sequence.0];
        let held = source.length.min(tokens);
        source.forked = source.forked.max(held);
        let room = Capacity { held, certain: held, possible: source.room };
        self.model.backend.fork_slot(&mut self.cache, sequence.0, slot, room)?;
        self.states[slot] = State { length: held, forked: held, ..source.clone() };
        Ok(Sequence(slot))
    }

    fn rewind(&mut self, sequence: Sequence, tokens: usize) -> usize {
        let state = &mut self.states[sequence.0];
        state.length = state.length.min(tokens);
        state.length
    }

    fn is_recurrent(&self) -> bool {
        false
    }

    fn suits(&self, sequence: Sequence, prompt_tokens: usize) -> bool {
        let state = &self.states[sequence.0];
        state.is_long == self.long_after().is_some_and(|limit| prompt_tokens > limit)
            && self.model.decoder.as_ref().is_none_or(|(decoder, _)| decoder.starts_alike(state.prompt, prompt_tokens))
    }

    fn lookahead(&self, sequence: Sequence) -> usize {
        let state = &self.states[sequence.0];
        self.long_after().filter(|_| !state.is_long).map_or(usize::MAX, |limit| limit - state.length)
    }

    fn end(&mut self, sequence: Sequence) {
        self.states[sequence.0].is_live = false;
        self.take_half_encoded(sequence);
    }

    fn release(&mut self, sequence: Sequence) {
        self.end(sequence);
        self.model.backend.release(&mut self.cache, sequence.0);
        if let Some(Source { slot, .. }) = self.states[sequence.0].source
            && !reads(&self.states, slot)
        {
            self.model.backend.release(&mut self.sources, slot);
        }
    }

    fn release_ended(&mut self) {
        for slot in 0..self.states.len() {
            if !self.states[slot].is_live {
                self.release(Sequence(slot));
            }
        }
    }

    fn token_bytes(&self) -> usize {
        self.model.backend.position_bytes(&self.cache)
    }

    fn cached_tokens(&self) -> usize {
        [&self.cache, &self.sources].into_iter().map(|cache| self.model.backend.cached_positions(cache)).sum()
    }

    fn hidden_states(&mut self, prompts: &[&[u32]]) -> Result<Vec<f32>> {
        let mut states = Vec::new();
        if self.model.encoder.is_some() {
            self.encode_all(prompts, |session, _| session.model.backend.read(&session.scratch.normed, &mut states))?;
            return Ok(states);
        }
        let sequences = self.begin(prompts, 0)?;
        let chunks = whole(&sequences, prompts);
        chunks.clone().try_for_each(|chunk| self.make_room(chunk))?;
        self.run(chunks, &mut Sink::HiddenStates(&mut states))?;
        sequences.iter().for_each(|&sequence| self.end(sequence));
        Ok(states)
    }
}

/// Whether a live sequence attends to the encoded prompt in `slot`.
fn reads(states: &[State], slot: usize) -> bool {
    states.iter().any(|state| state.is_live && state.source.is_some_and(|source| source.slot == slot))
}
