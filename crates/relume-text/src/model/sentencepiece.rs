//! SentencePiece's own normalisation, ahead of its Unigram or BPE.

use relume_diagnostic::Result;

use super::{Algorithm, CharacterMap, Input, SPACE_MARK, Segmenter};
use crate::added_tokens::{AddedTokens, Fragment};
use crate::vocabulary::Vocabulary;

#[derive(Clone, Copy)]
pub(crate) struct Whitespace {
    /// A space is put before the text, so that its first word is cut like any other.
    pub prefix: bool,
    /// That space is also put before text that follows a special token.
    pub prefix_after_token: bool,
    /// Runs of spaces become one, and those at the ends go.
    pub collapse: bool,
}

pub(crate) struct SentencePiece {
    pub map: CharacterMap,
    pub whitespace: Whitespace,
    /// Pieces that are neither normalised nor cut.
    pub user_defined: AddedTokens,
    pub segmenter: Segmenter,
}

impl SentencePiece {
    pub(super) fn encode(&self, vocabulary: &Vocabulary, input: Input<'_>, ids: &mut Vec<u32>) -> Result<()> {
        let text = self.normalize(input.text, input.opens_prompt);
        if let Algorithm::Unigram(_) = self.segmenter.algorithm {
            // Its scores already favour the user's pieces.
            return self.segmenter.encode(vocabulary, &input.unguarded(&text), ids);
        }
        for fragment in self.user_defined.split(&text) {
            match fragment {
                Fragment::Text { text, .. } => self.segmenter.encode(vocabulary, &input.unguarded(text), ids)?,
                Fragment::Token { id, .. } => ids.push(id),
            }
        }
        Ok(())
    }

    pub(super) fn normalize(&self, text: &str, first: bool) -> String {
        let Whitespace { prefix, prefix_after_token, collapse } = self.whitespace;
        let mut normalized = String::with_capacity(text.len() * 3 / 2);
        if prefix && (first || prefix_after_token) {
            normalized.push(SPACE_MARK);
        }
        let mut after_space = true;
        let mut append = |text: &str| {
            let text = if collapse && after_space { text.trim_start_matches(' ') } else { text };
            if !text.is_empty() {
                normalized.extend(text.chars().map(|c| if c == ' ' { SPACE_MARK } else { c }));
                after_space = text.ends_with(' ');
            }
        };
        for fragment in self.user_defined.split(text) {
            match fragment {
                Fragment::Text { text, .. } => self.map.apply(text).for_each(&mut append),
                Fragment::Token { text, .. } => append(text),
            }
        }
        if collapse {
            normalized.truncate(normalized.trim_end_matches(SPACE_MARK).len());
        }
        normalized
    }
}
