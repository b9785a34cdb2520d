//! Examples, from wherever they come.

mod chats;
mod corruption;
mod encoder;
mod reader;
mod ready;
mod stream;
mod token_file;
mod unspellable;

use std::path::Path;

use relume_diagnostic::Result;

pub use self::chats::EncodeChat;
pub use self::corruption::SpanCorruption;
pub use self::reader::Reader;
pub use self::stream::Stream;
use self::token_file::TokenFile;
use crate::tape::IGNORED;

/// Marks a stored id among the targets that is fed and not learned, such as one of a user's later turn.
const GIVEN: u32 = 1 << 31;

/// An input and the answer to learn. Neither is empty, and there is no padding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Example {
    /// What the encoder reads, or what a decoder is given before its first answer.
    pub inputs: Vec<u32>,
    /// What the decoder is to write.
    pub targets: Vec<u32>,
    /// What is learned in place of each target, where they differ: another id, or [`IGNORED`].
    pub labels: Option<Vec<u32>>,
}

impl Example {
    /// One whose targets are all learned.
    pub fn new(inputs: Vec<u32>, targets: Vec<u32>) -> Self {
        Self { inputs, targets, labels: None }
    }

    fn unmarked(inputs: Vec<u32>, marked: &[u32]) -> Self {
        let label = |&id: &u32| if id & GIVEN == 0 { id } else { IGNORED };
        let labels = marked.iter().any(|id| id & GIVEN != 0).then(|| marked.iter().map(label).collect());
        Self { inputs, targets: marked.iter().map(|id| id & !GIVEN).collect(), labels }
    }

    pub(crate) fn tokens(&self) -> usize {
        self.inputs.len() + self.targets.len()
    }

    /// The ids that have a loss.
    pub(crate) fn learned(&self) -> impl Iterator<Item = u32> {
        self.labels.as_ref().unwrap_or(&self.targets).iter().copied().filter(|&label| label != IGNORED)
    }
}

/// The examples of a step. They run end to end, which is what packing them into rows amounts to.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// The examples, in order.
    pub examples: Vec<Example>,
    /// The size that T5X's padded targets would have.
    pub padded_targets: usize,
}

impl Batch {
    pub(crate) fn tokens(&self) -> usize {
        self.examples.iter().map(Example::tokens).sum()
    }
}

/// Whether a data file holds ids, and so needs no tokenizer.
pub fn is_ready_batch(path: &Path) -> bool {
    has_extension(path, "safetensors")
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

/// The most tokens of an example.
#[derive(Clone, Copy)]
pub enum Limits {
    /// Of what an encoder reads, and of what its decoder writes.
    Apart([usize; 2]),
    /// A decoder's input and target share one length. The input is not cut to less than `input` for the target's sake.
    Together { total: usize, input: usize },
}

impl Limits {
    fn allow(self, [inputs, targets]: [usize; 2]) -> bool {
        match self {
            Self::Apart(limits) => inputs <= limits[0] && targets <= limits[1],
            Self::Together { total, .. } => inputs + targets <= total,
        }
    }

    /// The tokens that the encoder and the decoder take.
    fn by_stack(self, [inputs, targets]: [usize; 2]) -> [usize; 2] {
        if let Self::Apart(_) = self { [inputs, targets] } else { [0, inputs + targets] }
    }
}

/// A data file, checked from end to end.
pub struct Data {
    source: Source,
    limits: Limits,
    /// A hash of its ids.
    pub fingerprint: String,
    /// The most tokens of an example that go through the encoder, and through the decoder.
    pub longest: [usize; 2],
}

enum Source {
    Ready(Batch),
    /// Each input, then its target.
    Pairs(TokenFile),
    /// Running text, in pieces of which spans are hidden.
    Corrupted(TokenFile, SpanCorruption),
    /// Running text for a decoder. Each piece follows `start`, and repeats the last id of the one before.
    Text {
        tokens: TokenFile,
        start: Vec<u32>,
        piece: usize,
    },
}

impl Data {
    pub fn examples(&self) -> usize {
        match &self.source {
            Source::Ready(batch) => batch.examples.len(),
            Source::Pairs(tokens) => tokens.sequences() / 2,
            // A last piece of one token cannot have both a kept span and a noisy one.
            Source::Corrupted(tokens, corruption) => (tokens.ids() - 1).div_ceil(corruption.piece() as u64) as usize,
            Source::Text { tokens, piece, .. } => (tokens.ids() - 1).div_ceil(*piece as u64) as usize,
        }
    }

    /// Its rows, if it is a ready batch.
    pub fn ready_rows(&self) -> Option<usize> {
        matches!(self.source, Source::Ready(_)).then(|| self.examples())
    }

    /// About how many rows a pass over it fills.
    pub fn rows(&self, packs: bool) -> usize {
        match (&self.source, self.limits) {
            (Source::Pairs(tokens), Limits::Apart([a, b])) if packs => (tokens.ids() as usize).div_ceil(a + b),
            (Source::Pairs(tokens), Limits::Together { total, .. }) if packs => (tokens.ids() as usize).div_ceil(total),
            _ => self.examples(),
        }
    }

    /// The tokens of text in an example, if it is cut from running text.
    pub fn piece(&self) -> Option<usize> {
        match &self.source {
            Source::Corrupted(_, corruption) => Some(corruption.piece()),
            Source::Text { piece, .. } => Some(*piece),
            _ => None,
        }
    }

    /// `noise` decides where text is corrupted.
    pub fn example(&self, index: usize, noise: u64) -> Result<Example> {
        let read = |tokens: &TokenFile, piece: usize, more: u64| {
            let first = index as u64 * piece as u64;
            tokens.read(first..tokens.ids().min(first + piece as u64 + more))
        };
        Ok(match &self.source {
            Source::Ready(batch) => batch.examples[index].clone(),
            Source::Pairs(tokens) => Example::unmarked(tokens.sequence(2 * index)?, &tokens.sequence(2 * index + 1)?),
            Source::Corrupted(tokens, corruption) => corruption.apply(&read(tokens, corruption.piece(), 0)?, noise),
            Source::Text { tokens, start, piece } => {
                let ids = read(tokens, *piece, 1)?;
                Example::new([start, &ids[..1]].concat(), ids[1..].to_vec())
            }
        })
    }
}
