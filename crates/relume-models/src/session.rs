//! The sequences of a transformer: their slots in the caches, and how a step is cut into passes.

use relume_compute::{Backend, CacheShape, Epilogue, Result, Room, Span};

use crate::language::{Feed, Output, Sequence, Session};
use crate::transformer::{Pass, Scratch, Transformer};

/// The rows of a pass: enough to hide reading the weights, and few enough for activations to stay in cache.
const PASS_ROWS: usize = 528;
/// The same where each row is as wide as the vocabulary.
const LOGIT_ROWS: usize = 132;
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

/// The rows gathered for the next pass.
#[derive(Default)]
struct Batch {
    ids: Vec<u32>,
    spans: Vec<Span>,
    is_long: Vec<bool>,
    source_spans: Vec<Span>,
    wanted: Vec<u32>,
}

impl Batch {
    fn clear(&mut self) {
        self.ids.clear();
        self.spans.clear();
        self.is_long.clear();
        self.source_spans.clear();
        self.wanted.clear();
    }
}

/// Where the rows of a step end up.
enum Sink<'a> {
    Head(Output<'a>),
    HiddenStates(&'a mut Vec<f32>),
    Nowhere,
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
    logits: (B::Buffer, Vec<f32>),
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
                if slot > 0 && self.batch.ids.len() + rows > PASS_ROWS {
                    break;
                }
                b.reserve(&mut self.encoder_cache, slot, Room { held: 0, certain: rows, possible: rows })?;
                self.batch.ids.extend_from_slice(prompt);
                self.batch.spans.push(Span { rows, position: 0, slot, keys: rows });
            }
            b.gather(&self.model.embedding, &self.batch.ids, &mut self.scratch.stream);
            encoder.forward(b, &self.batch.spans, &mut self.encoder_cache, &mut self.scratch);
            take(self, first)?;
            first += self.batch.spans.len();
        }
        Ok(())
    }

    /// Gives the sequences their encoded prompts.
    fn read_sources(&mut self, sequences: &[Sequence]) -> Result<()> {
        let (b, Some((decoder, _))) = (&*self.model.backend, &self.model.decoder) else { return Ok(()) };
        for (span, sequence) in self.batch.spans.iter_mut().zip(sequences) {
            let is_taken = |slot| self.states.iter().any(|s| s.is_live && s.source.is_some_and(|(at, _)| at == slot));
            span.slot = (0..).find(|&slot| !is_taken(slot)).expect("there are fewer sources than numbers");
            b.reserve(&mut self.sources, span.slot, Room { held: 0, certain: span.rows, possible: span.rows })?;
            self.states[sequence.0].source = Some((span.slot, span.rows));
        }
        decoder.read_source(b, &self.batch.spans, &mut self.sources, &mut self.scratch);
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
        let pass_rows = if matches!(sink, Sink::Head(Output::AllLogits(_))) { LOGIT_ROWS } else { PASS_ROWS };
        self.batch.clear();
        for (slot, mut tokens) in feeds {
            while !tokens.is_empty() {
                let (batch, state) = (&mut self.batch, &mut self.states[slot]);
                let (now, later) = tokens.split_at(tokens.len().min(pass_rows - batch.ids.len()));
                let span = Span { rows: now.len(), position: state.length, slot, keys: state.length + now.len() };
                batch.ids.extend_from_slice(now);
                batch.spans.push(span);
                batch.is_long.push(state.is_long);
                batch.source_spans.extend(state.source.map(|(slot, keys)| Span { slot, keys, ..span }));
                batch.wanted.extend(later.is_empty().then_some(batch.ids.len() as u32 - 1));
                (state.length, tokens) = (span.keys, later);
                if batch.ids.len() == pass_rows {
                    self.pass(sink)?;
                }
            }
        }
        if self.batch.ids.is_empty() { Ok(()) } else { self.pass(sink) }
    }

    fn pass(&mut self, sink: &mut Sink<'_>) -> Result<()> {
        let Self { model, cache, sources, batch, scratch: s, logits: (logits, values), .. } = self;
        let (b, (decoder, head)) = (&*model.backend, model.decoder.as_ref().expect("only decoders have sequences"));
        let wanted = match sink {
            Sink::Head(Output::AllLogits(_)) | Sink::HiddenStates(_) => None,
            Sink::Head(_) => Some(&batch.wanted[..]).filter(|wanted| wanted.len() < batch.ids.len()),
            Sink::Nowhere => Some(&[][..]),
        };
        let Batch { spans, is_long, source_spans, .. } = &*batch;
        b.gather(&model.embedding, &batch.ids, &mut s.stream);
        decoder.forward(b, &mut Pass { spans, is_long, cache, source_spans, sources, wanted }, s);
        batch.clear();

        match sink {
            Sink::Head(Output::Best(ids)) => b.best(head, &s.normed, ids),
            Sink::Head(Output::LastLogits(take) | Output::AllLogits(take)) => {
                b.linear(head, &s.normed, Epilogue::Store(logits));
                values.clear();
                b.read(logits, values)?;
                values.chunks_exact(model.facts.vocabulary).for_each(take);
                Ok(())
            }
            Sink::HiddenStates(states) => b.read(&s.normed, states),
            Sink::Nowhere => Ok(()),
        }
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
        let shares = feeds.iter().scan(tokens, |rest, feed| Some((feed.sequence.0, rest.split_off(..feed.tokens)?)));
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
