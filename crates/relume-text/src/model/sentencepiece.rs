//! SentencePiece's own normalisation, ahead of its Unigram or BPE.

use super::{Algorithm, CharacterMap, Cutter, SPACE_MARK};
use crate::error::Checked;
use crate::literals::{Literals, Part};
use crate::vocabulary::Vocabulary;

#[derive(Clone, Copy)]
pub(crate) struct Spacing {
    /// A space is put before the text, so that its first word is cut like any other.
    pub prefix: bool,
    /// The same for text that follows a special token.
    pub prefix_after_token: bool,
    /// Runs of spaces become one, and those at the ends go.
    pub collapse: bool,
}

pub(crate) struct SentencePiece {
    pub map: CharacterMap,
    pub spacing: Spacing,
    /// Pieces that are neither normalised nor cut.
    pub user_defined: Literals,
    pub cutter: Cutter,
}

impl SentencePiece {
    pub(super) fn encode(&self, vocabulary: &Vocabulary, text: &str, first: bool, ids: &mut Vec<u32>) -> Checked<()> {
        let text = self.normalize(text, first);
        if let Algorithm::Unigram(_) = self.cutter.algorithm {
            // Its scores already favour the user's pieces.
            return self.cutter.cut(vocabulary, &text, ids);
        }
        for part in self.user_defined.split(&text) {
            match part {
                Part::Text { text, .. } => self.cutter.cut(vocabulary, text, ids)?,
                Part::Token { id, .. } => ids.push(id),
            }
        }
        Ok(())
    }

    fn normalize(&self, text: &str, first: bool) -> String {
        let Spacing { prefix, prefix_after_token, collapse } = self.spacing;
        let mut normalized = String::with_capacity(text.len() * 3 / 2);
        if prefix && (first || prefix_after_token) {
            normalized.push(SPACE_MARK);
        }
        let mut after_space = true;
        let mut append = |fragment: &str| {
            let fragment = if collapse && after_space { fragment.trim_start_matches(' ') } else { fragment };
            if !fragment.is_empty() {
                normalized.extend(fragment.chars().map(|c| if c == ' ' { SPACE_MARK } else { c }));
                after_space = fragment.ends_with(' ');
            }
        };
        for part in self.user_defined.split(text) {
            match part {
                Part::Text { text, .. } => self.map.apply(text).for_each(&mut append),
                Part::Token { text, .. } => append(text),
            }
        }
        if collapse {
            normalized.truncate(normalized.trim_end_matches(SPACE_MARK).len());
        }
        normalized
    }
}
