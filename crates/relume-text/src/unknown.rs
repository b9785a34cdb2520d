//! Characters that a vocabulary cannot spell. T5's lacks Chinese, `{` and `<`, and makes `<unk>` of them.

use std::collections::BTreeSet;

use crate::Tokenizer;
use crate::added_tokens::Fragment;

impl Tokenizer {
    /// Whether it has an `<unk>` to put in place of a character. Byte-level vocabularies need none.
    pub fn may_lose_characters(&self) -> bool {
        self.model.unknown().is_some()
    }

    /// Whether some of `ids` stand for characters that have no piece.
    pub fn has_unknown(&self, ids: &[u32]) -> bool {
        self.model.unknown().is_some_and(|unknown| ids.contains(&unknown))
    }

    /// The characters of `text` that were lost in its `ids`.
    pub fn unspellable(&self, text: &str, ids: &[u32]) -> BTreeSet<char> {
        let mut characters = BTreeSet::new();
        if self.has_unknown(ids) {
            for fragment in self.added_tokens.split(text) {
                if let Fragment::Text { text, .. } = fragment {
                    characters.extend(text.chars());
                }
            }
        }
        characters.retain(|c| self.encode_bare(c.encode_utf8(&mut [0; 4])).is_ok_and(|ids| self.has_unknown(&ids)));
        characters
    }
}

/// The first few, for a message.
pub fn list_characters(characters: &BTreeSet<char>) -> String {
    const SHOWN: usize = 12;
    let shown = characters.iter().take(SHOWN).map(|c| format!("{c:?}")).collect::<Vec<_>>().join(", ");
    if characters.len() > SHOWN { format!("{shown} and {} more", characters.len() - SHOWN) } else { shown }
}
