//! How a step is cut into passes, and where their results go, whatever a family keeps between tokens.

use relume_compute::{Backend, Epilogue, Linear, Result, Span};

use crate::contract::{Feed, Output, Sequence};

/// The rows of a pass: enough to hide reading the weights, and few enough for activations to stay in cache.
pub const PASS_ROWS: usize = 528;
/// The most of them that are as wide as the vocabulary.
const LOGIT_ROWS: usize = 132;

/// What is left of a feed.
#[derive(Clone, Copy)]
pub struct Chunk<'a> {
    pub slot: usize,
    pub tokens: &'a [u32],
    /// Counted from the end.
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
    /// Those whose output is reported.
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

/// Room for the logits of a pass, on the backend and on the host.
pub type Logits<B> = (<B as Backend>::Buffer, Vec<f32>);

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
        x: &B::Buffer,
        vocabulary: usize,
        logits: &mut Logits<B>,
    ) -> Result<()> {
        match self {
            Self::Head(Output::Argmax(ids)) => b.argmax(head, x, ids),
            Self::Head(Output::Logits(take)) => {
                b.linear(head, x, Epilogue::Store(&mut logits.0));
                read_rows(b, logits, vocabulary, take)
            }
            Self::HiddenStates(states) => b.read(x, states),
            Self::Nowhere => Ok(()),
        }
    }
}

/// Brings the logits to the host, and hands them over row by row.
pub fn read_rows<B: Backend>(
    b: &B,
    (logits, values): &mut Logits<B>,
    vocabulary: usize,
    take: impl FnMut(&[f32]),
) -> Result<()> {
    values.clear();
    b.read(logits, values)?;
    values.chunks_exact(vocabulary).for_each(take);
    Ok(())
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
        b.linear(head, &selected, Epilogue::Store(&mut logits));
        soft_cap.iter().for_each(|&cap| b.soft_cap(cap, &mut logits));
        b.read(&logits, &mut all)?;
    }
    Ok(all)
}
