//! RWKV's rule: take the longest piece that the remaining bytes start with.

use relume_diagnostic::Result;

use crate::vocabulary::Vocabulary;

/// For a vocabulary whose pieces are spelled in Latin-1, a character to a byte.
pub(crate) struct LongestMatch {
    /// For each first byte, the bytes of the longest piece.
    reach: [usize; 256],
}

impl LongestMatch {
    pub(crate) fn new(vocabulary: &Vocabulary) -> Box<Self> {
        let mut reach = [0; 256];
        for (_, piece, _) in vocabulary.iter() {
            if let Some(first) = piece.chars().next() {
                reach[first as usize] = piece.chars().count().max(reach[first as usize]);
            }
        }
        Box::new(Self { reach })
    }

    pub(crate) fn encode(&self, vocabulary: &Vocabulary, text: &str, ids: &mut Vec<u32>) -> Result<()> {
        let (mut at, mut piece) = (0, String::new());
        while let rest @ [first, ..] = &text.as_bytes()[at..] {
            let mut length = self.reach[usize::from(*first)].min(rest.len());
            piece.clear();
            piece.extend(rest[..length].iter().copied().map(char::from));
            let id = loop {
                match vocabulary.id(&piece) {
                    Some(id) => break id,
                    None if piece.pop().is_some() => length -= 1,
                    None => return Err(uncovered(text, at).into()),
                }
            };
            ids.push(id);
            at += length;
        }
        Ok(())
    }
}

fn uncovered(text: &str, at: usize) -> String {
    let rest: String = text[text.floor_char_boundary(at)..].chars().take(12).collect();
    let end = if at + rest.len() >= text.len() { " at the end of" } else { " in" };
    format!("no token starts with {rest:?}{end} the text; spaces and line ends must be just as the vocabulary has them")
}
