//! Texts that are far too long. Encoding takes about a hundred bytes of memory for each byte, so these are not encoded.

use relume_diagnostic::{Diagnostic, Kind, Result};

use crate::Tokenizer;

/// A text of up to this size is simply encoded.
const CHUNK_BYTES: usize = 64 << 10;
/// More than the longest piece of any real vocabulary.
const MAX_TOKEN_BYTES: usize = 256;
/// More than the tokens that cutting a text in two can add.
const TOKENS_PER_CUT: usize = 16;

/// As much of `text` as its first `tokens` tokens can cover.
pub fn enough_for(text: &str, tokens: usize) -> &str {
    &text[..text.floor_char_boundary(tokens.saturating_mul(MAX_TOKEN_BYTES).max(CHUNK_BYTES))]
}

impl Tokenizer {
    /// Fails, quickly and in little memory, if a large text has more tokens than `context`. A text that passes may
    /// still have a few too many.
    pub fn refuse_oversized(&self, text: &str, context: usize) -> Result<()> {
        if text.len() <= CHUNK_BYTES.max(context) {
            return Ok(());
        }
        let (mut rest, mut tokens, mut fits) = (text, 0, enough_for(text, context).len() == text.len());
        while fits && !rest.is_empty() {
            let chunk;
            (chunk, rest) = rest.split_at(rest.floor_char_boundary(CHUNK_BYTES));
            // A fault may be the cut's. If it is the text's, encoding the whole will report it.
            tokens += self.encode_bare(chunk).map_or(0, |ids| ids.len().saturating_sub(TOKENS_PER_CUT));
            fits = tokens <= context;
        }
        let cause = format!("the text has {} bytes, too many for the model's context of {context} tokens", text.len());
        if fits { Ok(()) } else { Err(Diagnostic::new(Kind::ContextFull, cause).remedy("shorten it")) }
    }
}
