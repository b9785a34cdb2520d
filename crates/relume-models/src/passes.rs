//! How a step is cut into passes, and where their results go, whatever a family keeps between tokens.

use relume_compute::{Backend, Epilogue, Linear, Result, Span};

use crate::language::{Feed, Output};

/// The rows of a pass: enough to hide reading the weights, and few enough for activations to stay in cache.
pub const PASS_ROWS: usize = 528;
/// The same where each row is as wide as the vocabulary.
const LOGIT_ROWS: usize = 132;

/// The slot and the tokens of each feed.
pub fn shares<'a>(feeds: &'a [Feed], tokens: &'a [u32]) -> impl Iterator<Item = (usize, &'a [u32])> + Clone {
    feeds.iter().scan(tokens, |rest, feed| Some((feed.sequence.0, rest.split_off(..feed.tokens)?)))
}

/// The rows gathered for the next pass.
#[derive(Default)]
pub struct Rows {
    pub ids: Vec<u32>,
    pub spans: Vec<Span>,
    /// Those that end a feed.
    last: Vec<u32>,
}

impl Rows {
    pub fn clear(&mut self) {
        self.ids.clear();
        self.spans.clear();
        self.last.clear();
    }

    /// Takes as many of `tokens` as fit, for the sequence in `slot`, which has reached `position`.
    pub fn take(&mut self, tokens: &mut &[u32], slot: usize, position: usize, sink: &Sink<'_>) -> Span {
        let (now, later) = tokens.split_at(tokens.len().min(sink.pass_rows() - self.ids.len()));
        let span = Span { rows: now.len(), position, slot, keys: position + now.len() };
        self.ids.extend_from_slice(now);
        self.spans.push(span);
        self.last.extend(later.is_empty().then_some(self.ids.len() as u32 - 1));
        *tokens = later;
        span
    }

    pub fn is_full(&self, sink: &Sink<'_>) -> bool {
        self.ids.len() == sink.pass_rows()
    }

    /// The rows whose output `sink` wants, unless that is all of them.
    pub fn wanted(&self, sink: &Sink<'_>) -> Option<&[u32]> {
        match sink {
            Sink::Head(Output::AllLogits(_)) | Sink::HiddenStates(_) => None,
            Sink::Head(_) => Some(&self.last[..]).filter(|last| last.len() < self.ids.len()),
            Sink::Nowhere => Some(&[]),
        }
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
    fn pass_rows(&self) -> usize {
        if matches!(self, Self::Head(Output::AllLogits(_))) { LOGIT_ROWS } else { PASS_ROWS }
    }

    /// Takes the wanted rows of a pass, after the last norm.
    pub fn deliver<B: Backend>(
        &mut self,
        b: &B,
        head: &Linear<B>,
        x: &B::Buffer,
        vocabulary: usize,
        (logits, values): &mut Logits<B>,
    ) -> Result<()> {
        match self {
            Self::Head(Output::Best(ids)) => b.best(head, x, ids),
            Self::Head(Output::LastLogits(take) | Output::AllLogits(take)) => {
                b.linear(head, x, Epilogue::Store(logits));
                values.clear();
                b.read(logits, values)?;
                values.chunks_exact(vocabulary).for_each(take);
                Ok(())
            }
            Self::HiddenStates(states) => b.read(x, states),
            Self::Nowhere => Ok(()),
        }
    }
}
