//! Ids to text, and what each token adds to a text.

use crate::vocabulary::Kind;
use crate::{TextStream, Tokenizer, sentinels};

impl Tokenizer {
    /// The text of `ids`. Special tokens other than T5's sentinels, and ids without a piece, have none.
    pub fn decode(&self, ids: &[u32]) -> String {
        let mut stream = self.stream(&[]);
        let mut text = String::new();
        for &id in ids {
            text.push_str(stream.push(id));
        }
        text + stream.finish()
    }

    /// Decodes ids one at a time, as the continuation of `context`. With no context, it agrees with
    /// [`decode`](Self::decode); with one, a leading space is kept.
    pub fn stream(&self, context: &[u32]) -> TextStream<'_> {
        TextStream::new(&self.vocabulary, self.decoder, context)
    }

    /// What an id stands for within a text. A special token gives its name.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        TextStream::bytes(&self.vocabulary, self.decoder, id)
    }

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
