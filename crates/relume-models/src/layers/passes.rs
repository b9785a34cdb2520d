//! How a step is cut into passes, and where their results go, whatever a family keeps between tokens.

use relume_compute::{Backend, Capacity, Epilogue, Linear, Result, Span};

use crate::contract::{Feed, Output, Sequence};

/// The rows of a pass: enough to hide reading the weights, and few enough for activations to stay in cache.
pub const PASS_ROWS: usize = 528;
/// The most rows of logits in a pass, as each is as wide as the vocabulary.
const LOGIT_ROWS: usize = 132;

/// What is left of a feed.
#[derive(Clone, Copy)]
pub struct Chunk<'a> {
    pub slot: usize,
    pub tokens: &'a [u32],
    /// How many of the last tokens have their output reported.
    pub outputs: usize,
}

/// The chunk of each feed.
pub fn chunks<'a>(feeds: &'a [Feed], tokens: &'a [u32]) -> impl Iterator<Item = Chunk<'a>> + Clone {
    feeds.iter().scan(tokens, |rest, feed| {
        Some(Chunk { slot: feed.sequence.0, tokens: rest.split_off(..feed.tokens)?, outputs: feed.outputs })
    })
}

/// The chunks of whole prompts, with an output for every token.
pub fn whole<'a>(sequences: &'a [Sequence], prompts: &'a [&[u32]]) -> impl Iterator<Item = Chunk<'a>> + Clone {
    sequences.iter().zip(prompts).map(|(sequence, tokens)| Chunk { slot: sequence.0, tokens, outputs: tokens.len() })
}

/// The rows gathered for the next pass.
#[derive(Default)]
pub struct Rows {
    pub ids: Vec<u32>,
    pub spans: Vec<Span>,
    /// The rows whose output is reported.
    wanted: Vec<u32>,
}

impl Rows {
    pub fn clear(&mut self) {
        self.ids.clear();
        self.spans.clear();
        self.wanted.clear();
    }

    /// Takes as much of a chunk as fits, for a sequence that has reached `position`.
    pub fn take(&mut self, chunk: &mut Chunk<'_>, position: usize, sink: &Sink<'_>) -> Span {
        let (first, silent) = (self.ids.len(), chunk.tokens.len().saturating_sub(chunk.outputs));
        let rows = chunk.tokens.len().min(PASS_ROWS - first).min(silent + sink.most_outputs() - self.wanted.len());
        let span = Span { rows, position, slot: chunk.slot, keys: position + rows };
        self.ids.extend_from_slice(&chunk.tokens[..rows]);
        self.spans.push(span);
        self.wanted.extend((first + silent..first + rows).map(|row| row as u32));
        chunk.tokens = &chunk.tokens[rows..];
        span
    }

    pub fn is_full(&self, sink: &Sink<'_>) -> bool {
        self.ids.len() == PASS_ROWS || self.wanted.len() == sink.most_outputs()
    }

    /// The rows whose output is wanted, unless that is all of them.
    pub fn wanted(&self) -> Option<&[u32]> {
        Some(&self.wanted[..]).filter(|wanted| wanted.len() < self.ids.len())
    }
}

/// Room for the logits of a pass.
#[derive(Default)]
pub struct Logits<Buffer> {
    on_backend: Buffer,
    on_host: Vec<f32>,
}

/// Where the rows of a step end up.
pub enum Sink<'a> {
    Head(Output<'a>),
    HiddenStates(&'a mut Vec<f32>),
    Nowhere,
}

impl Sink<'_> {
    fn most_outputs(&self) -> usize {
        if matches!(self, Self::Head(Output::Logits(_))) { LOGIT_ROWS } else { PASS_ROWS }
    }

    /// Takes the wanted rows of a pass, after the last norm.
    pub fn deliver<B: Backend>(
        &mut self,
        b: &B,
        head: &Linear<B>,
        soft_cap: Option<f32>,
        x: &B::Buffer,
        vocabulary: usize,
        Logits { on_backend, on_host }: &mut Logits<B::Buffer>,
    ) -> Result<()> {
        match self {
            // A soft cap keeps the order of the logits, so the argmax does without it.
            Self::Head(Output::Argmax(ids)) => b.argmax(head, x, ids),
            Self::Head(Output::Logits(take)) => {
                on_host.clear();
                append_logits(b, head, soft_cap, x, on_backend, on_host)?;
                on_host.chunks_exact(vocabulary).for_each(take);
                Ok(())
            }
            Self::HiddenStates(states) => b.read(x, states),
            Self::Nowhere => Ok(()),
        }
    }
}

fn append_logits<B: Backend>(
    b: &B,
    head: &Linear<B>,
    soft_cap: Option<f32>,
    x: &B::Buffer,
    scratch: &mut B::Buffer,
    out: &mut Vec<f32>,
) -> Result<()> {
    b.linear(head, x, Epilogue::Store(scratch));
    if let Some(cap) = soft_cap {
        b.soft_cap(cap, scratch);
    }
    b.read(scratch, out)
}

/// An empty slot of a KV cache that will hold exactly so many positions.
pub fn room_for(positions: usize) -> Capacity {
    Capacity { held: 0, certain: positions, possible: positions }
}

/// A span for the whole of each sequence, in a slot of its own.
pub fn whole_spans(sequences: &[&[u32]]) -> Vec<Span> {
    let span = |(slot, ids): (usize, &&[u32])| Span { rows: ids.len(), position: 0, slot, keys: ids.len() };
    sequences.iter().enumerate().map(span).collect()
}

/// The logits of each group of rows of `normed` in turn.
pub fn logits_of<B: Backend>(
    b: &B,
    head: &Linear<B>,
    soft_cap: Option<f32>,
    normed: &B::Buffer,
    groups: &[&[u32]],
) -> Result<Vec<f32>> {
    let (mut selected, mut logits, mut all) = Default::default();
    for rows in groups {
        b.select(normed, rows, &mut selected);
        append_logits(b, head, soft_cap, &selected, &mut logits, &mut all)?;
    }
    Ok(all)
}
