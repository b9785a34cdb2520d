//! Ids to text, one at a time.

use crate::model::SPACE_MARK;
use crate::vocabulary::{Kind, Vocabulary, spelled_byte};

/// How pieces turn back into bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Decoder {
    /// One printable character for each byte, as in GPT-2.
    ByteLevel,
    /// Each character is the byte of its code point.
    Latin1,
    /// `▁` for a space. With `prefixed`, encoding put a space before the text, and decoding takes it off.
    Metaspace { prefixed: bool },
}

/// Turns generated ids into text as they come. Made by [`Tokenizer::stream`](crate::Tokenizer::stream).
pub struct TextStream<'a> {
    vocabulary: &'a Vocabulary,
    decoder: Decoder,
    drop_space: bool,
    /// Between calls, the start of a character whose end has not come.
    pending: Vec<u8>,
    text: String,
}

impl<'a> TextStream<'a> {
    pub(crate) fn new(vocabulary: &'a Vocabulary, decoder: Decoder, context: &[u32]) -> Self {
        let drop_space = context.is_empty() && decoder == Decoder::Metaspace { prefixed: true };
        let (pending, text) = (Vec::with_capacity(256), String::with_capacity(256));
        let mut stream = Self { vocabulary, decoder, drop_space, pending, text };
        // The context may end inside a character, of which it then holds at most three bytes.
        for &id in &context[context.len().saturating_sub(3)..] {
            stream.push(id);
        }
        stream
    }

    /// The text that `id` makes certain: never part of a character, and so sometimes empty.
    pub fn push(&mut self, id: u32) -> &str {
        self.append_bytes(id);
        self.text.clear();
        let mut unfinished = 0;
        let mut chunks = self.pending.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            self.text.push_str(chunk.valid());
            match str::from_utf8(chunk.invalid()) {
                Ok(_) => {}
                Err(error) if error.error_len().is_none() && chunks.peek().is_none() => {
                    unfinished = chunk.invalid().len()
                }
                Err(_) => self.text.push(char::REPLACEMENT_CHARACTER),
            }
        }
        self.pending.drain(..self.pending.len() - unfinished);
        &self.text
    }

    /// What was held back: U+FFFD if the ids ended inside a character, else nothing.
    pub fn finish(&mut self) -> &str {
        let unfinished = self.pending.drain(..).count() > 0;
        if unfinished { "\u{FFFD}" } else { "" }
    }

    /// The bytes of one id, which need not be whole characters.
    pub(crate) fn bytes(vocabulary: &'a Vocabulary, decoder: Decoder, id: u32) -> Vec<u8> {
        let mut stream = Self { vocabulary, decoder, drop_space: false, pending: Vec::new(), text: String::new() };
        stream.append_bytes(id);
        if stream.pending.is_empty() { vocabulary.text(id).into() } else { stream.pending }
    }

    fn append_bytes(&mut self, id: u32) {
        let piece = self.vocabulary.text(id);
        match (self.vocabulary.kind(id), self.decoder) {
            (Kind::Control | Kind::Unknown | Kind::Unused, _) => return,
            (Kind::Byte, _) => self.pending.extend(spelled_byte(piece)),
            (Kind::Normal, Decoder::ByteLevel) if piece.chars().all(|c| byte_of(c).is_some()) => {
                self.pending.extend(piece.chars().filter_map(byte_of));
            }
            (_, Decoder::ByteLevel) | (Kind::Added, Decoder::Latin1) => self.pending.extend(piece.bytes()),
            (_, Decoder::Latin1) => self.pending.extend(piece.chars().map(|c| c as u8)),
            (_, Decoder::Metaspace { .. }) => {
                let piece = piece.strip_prefix(SPACE_MARK).filter(|_| self.drop_space).unwrap_or(piece);
                for (index, word) in piece.split(SPACE_MARK).enumerate() {
                    self.pending.extend((index > 0).then_some(b' '));
                    self.pending.extend(word.bytes());
                }
            }
        }
        self.drop_space = false;
    }
}

/// Printable Latin-1 bytes stand for themselves, and the other 68 are numbered from U+0100.
fn byte_of(c: char) -> Option<u8> {
    let byte = match u32::from(c) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7f,
        0x143 => 0xad,
        _ => return None,
    };
    Some(byte as u8)
}
