//! Added and special tokens, which are matched in a text before the subword model sees the rest.

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
use relume_diagnostic::Result;
use serde::Deserialize;

use crate::error::damaged;

/// The fields are those of an added token in Hugging Face's files.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct AddedToken {
    pub id: u32,
    pub content: String,
    /// Left out of decoded text.
    pub special: bool,
    /// Takes the whitespace before it.
    pub lstrip: bool,
    /// Takes the whitespace after it.
    pub rstrip: bool,
    /// Not found inside a word.
    pub single_word: bool,
    /// Looked for after the text has been normalised.
    pub normalized: bool,
}

impl AddedToken {
    pub(crate) fn new(id: u32, content: &str, special: bool) -> Self {
        Self { id, content: content.to_owned(), special, ..Self::default() }
    }
}

/// A stretch of a text that has been split at its added tokens.
pub(crate) enum Fragment<'a> {
    /// Plain text, never empty, and whether nothing came before it.
    Text {
        text: &'a str,
        first: bool,
    },
    Token {
        id: u32,
        text: &'a str,
    },
}

#[derive(Default)]
pub(crate) struct AddedTokens {
    tokens: Vec<AddedToken>,
    finder: Option<AhoCorasick>,
}

impl AddedTokens {
    /// Whether this token takes the whitespace after it.
    pub(crate) fn strips_after(&self, id: u32) -> bool {
        self.tokens.iter().any(|token| token.id == id && token.rstrip)
    }

    pub(crate) fn any(&self, wanted: impl Fn(u32) -> bool) -> bool {
        self.tokens.iter().any(|token| wanted(token.id))
    }

    /// Of two tokens with the same text, the first is found.
    pub(crate) fn new(mut tokens: Vec<AddedToken>) -> Result<Self> {
        tokens.retain(|token| !token.content.is_empty());
        if tokens.is_empty() {
            return Ok(Self::default());
        }
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .kind(Some(AhoCorasickKind::NoncontiguousNFA)) // The quickest to build.
            .build(tokens.iter().map(|token| &token.content))
            .map_err(damaged)?;
        Ok(Self { tokens, finder: Some(finder) })
    }

    pub(crate) fn split<'a>(&self, text: &'a str) -> Vec<Fragment<'a>> {
        let in_word = |c: char| c.is_alphanumeric() || c == '_';
        let mut fragments = Vec::new();
        let mut done = 0;
        for found in self.finder.iter().flat_map(|finder| finder.find_iter(text)) {
            let token = &self.tokens[found.pattern()];
            let (before, after) = (&text[..found.start()], &text[found.end()..]);
            if token.single_word && (before.ends_with(in_word) || after.starts_with(in_word)) {
                continue;
            }
            let between = before.get(done..).unwrap_or_default();
            let between = if token.lstrip { between.trim_end() } else { between };
            if !between.is_empty() {
                fragments.push(Fragment::Text { text: between, first: done == 0 });
            }
            fragments.push(Fragment::Token { id: token.id, text: &text[found.range()] });
            done = text.len() - if token.rstrip { after.trim_start() } else { after }.len();
        }
        if done < text.len() {
            fragments.push(Fragment::Text { text: &text[done..], first: done == 0 });
        }
        fragments
    }
}
