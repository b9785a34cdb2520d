//! Plain text, free of special tokens, to ids.

mod bpe;
mod character_map;
mod fallback;
mod longest;
mod pipeline;
mod sentencepiece;
mod unigram;

use std::borrow::Cow;

pub(crate) use bpe::{Merges, ScoredBpe};
pub(crate) use character_map::CharacterMap;
pub(crate) use fallback::Fallback;
pub(crate) use longest::LongestMatch;
pub(crate) use pipeline::{Pipeline, steps};
pub(crate) use sentencepiece::{SentencePiece, Whitespace};
pub(crate) use unigram::Unigram;

use relume_diagnostic::Result;

use crate::added_tokens::{AddedTokens, Fragment};
use crate::vocabulary::Vocabulary;

/// What stands for a space in SentencePiece vocabularies.
pub(crate) const SPACE_MARK: char = '▁';

pub(crate) enum Model {
    SentencePiece(SentencePiece),
    Pipeline(Pipeline),
    LongestMatch(Box<LongestMatch>),
}

/// Plain text, between added tokens.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    pub text: &'a str,
    pub opens_prompt: bool,
    /// A character that keeps added tokens from matching, and is no part of the text.
    pub guard: Option<char>,
}

impl Input<'_> {
    fn unguarded<'t>(&self, text: &'t str) -> Cow<'t, str> {
        self.guard.filter(|&guard| text.contains(guard)).map_or(text.into(), |guard| text.replace(guard, "").into())
    }
}

impl Model {
    pub(crate) fn encode(&self, vocabulary: &Vocabulary, input: Input<'_>, ids: &mut Vec<u32>) -> Result<()> {
        match self {
            Self::SentencePiece(model) => model.encode(vocabulary, input, ids),
            Self::Pipeline(model) => model.encode(vocabulary, input, ids),
            Self::LongestMatch(model) => model.encode(vocabulary, &input.unguarded(input.text), ids),
        }
    }

    /// How many of the added tokens that the model itself finds in `text` are `wanted`.
    pub(crate) fn count_tokens(&self, text: &str, wanted: &dyn Fn(u32) -> bool) -> Result<usize> {
        let count = |tokens: &AddedTokens, text: &str| {
            tokens
                .split(text)
                .iter()
                .filter(|fragment| matches!(fragment, Fragment::Token { id, .. } if wanted(*id)))
                .count()
        };
        Ok(match self {
            Self::SentencePiece(model) if model.user_defined.any(wanted) => {
                count(&model.user_defined, &model.normalize(text, false))
            }
            Self::Pipeline(model) if model.normalized_tokens.any(wanted) => {
                count(&model.normalized_tokens, &model.normalize(text)?)
            }
            _ => 0,
        })
    }

    /// The id of `<unk>`.
    pub(crate) fn unknown(&self) -> Option<u32> {
        match self {
            Self::SentencePiece(model) => model.segmenter.fallback.unknown,
            Self::Pipeline(model) => model.segmenter.fallback.unknown,
            Self::LongestMatch(_) => None,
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
                None => self.fallback.encode(vocabulary, &text[span.start..span.end], after_unknown, ids)?,
            }
            after_unknown = span.id.is_none();
        }
        Ok(())
    }
}
