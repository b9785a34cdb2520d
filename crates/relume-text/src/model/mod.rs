//! Plain text, free of special tokens, to ids.

mod bpe;
mod character_map;
mod fallback;
mod longest;
mod pipeline;
mod sentencepiece;
mod unigram;

pub(crate) use bpe::{Merges, ScoredBpe};
pub(crate) use character_map::CharacterMap;
pub(crate) use fallback::Fallback;
pub(crate) use longest::LongestMatch;
pub(crate) use pipeline::{Pipeline, steps};
pub(crate) use sentencepiece::{SentencePiece, Whitespace};
pub(crate) use unigram::Unigram;

use relume_diagnostic::Result;

use crate::vocabulary::Vocabulary;

/// What stands for a space in SentencePiece vocabularies.
pub(crate) const SPACE_MARK: char = '▁';

pub(crate) enum Model {
    SentencePiece(SentencePiece),
    Pipeline(Pipeline),
    LongestMatch(Box<LongestMatch>),
}

impl Model {
    /// `first` says that `text` opens the prompt.
    pub(crate) fn encode(&self, vocabulary: &Vocabulary, text: &str, first: bool, ids: &mut Vec<u32>) -> Result<()> {
        match self {
            Self::SentencePiece(model) => model.encode(vocabulary, text, first, ids),
            Self::Pipeline(model) => model.encode(vocabulary, text, first, ids),
            Self::LongestMatch(model) => model.encode(vocabulary, text, ids),
        }
    }
}

/// A stretch of normalised text, with its id if the vocabulary has it.
#[derive(Clone, Copy)]
struct Span {
    start: usize,
    end: usize,
    id: Option<u32>,
}

pub(crate) enum Algorithm {
    Unigram(Unigram),
    ScoredBpe(ScoredBpe),
    Merges(Merges),
}

/// The subword model: normalised text to ids.
pub(crate) struct Segmenter {
    pub algorithm: Algorithm,
    pub fallback: Fallback,
}

impl Segmenter {
    fn encode(&self, vocabulary: &Vocabulary, text: &str, ids: &mut Vec<u32>) -> Result<()> {
        let spans = match &self.algorithm {
            Algorithm::Unigram(unigram) => unigram.encode(vocabulary, text),
            Algorithm::ScoredBpe(bpe) => bpe.encode(vocabulary, text),
            Algorithm::Merges(merges) => merges.encode(vocabulary, text),
        };
        let mut after_unknown = false;
        for span in spans {
            match span.id {
                Some(id) => ids.push(id),
                None => self.fallback.spell(vocabulary, &text[span.start..span.end], after_unknown, ids)?,
            }
            after_unknown = span.id.is_none();
        }
        Ok(())
    }
}
