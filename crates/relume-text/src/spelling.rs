//! What each token adds to a text, for those who reason about text that has yet to be generated.

use crate::vocabulary::Kind;
use crate::{TextStream, Tokenizer, sentinels};

impl Tokenizer {
    /// The bytes that an id adds to a text. `None` for a special token, a sentinel, or an id without a piece.
    pub fn text_bytes(&self, id: u32) -> Option<Vec<u8>> {
        let is_special = matches!(self.vocabulary.kind(id), Kind::Control | Kind::Unknown | Kind::Unused);
        (!is_special && sentinels::of_piece(self.vocabulary.text(id)).is_none()).then(|| self.bytes(id))
    }

    /// The special tokens, and how each is written.
    pub fn special_tokens(&self) -> impl Iterator<Item = (u32, &str)> {
        self.vocabulary
            .iter()
            .filter(|&(_, text, kind)| kind == Kind::Control && !text.is_empty())
            .map(|(id, text, _)| (id, text))
    }

    /// Like [`stream`](Self::stream) in the middle of a text: the first token keeps its leading space.
    pub fn stream_within_text(&self) -> TextStream<'_> {
        // An id without a piece is a context that adds nothing.
        self.stream(&[u32::MAX])
    }
}
