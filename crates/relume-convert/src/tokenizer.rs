//! The tokenizer that goes with an output. A model is worth converting without one, so its lack is only a note.

use relume_diagnostic::{Diagnostic, Result, message, setting};
use relume_text::{Tokenizer, TokenizerFiles};
use serde_json::{Map, Value};

use crate::Source;
use crate::writers::TokenizerPlace::{self, Header, Nowhere};

#[derive(Default)]
pub struct OutputTokenizer {
    /// For a folder.
    pub files: TokenizerFiles,
    /// For GGUF.
    pub header: Map<String, Value>,
    /// What the output's own tokenizer is held against.
    pub original: Option<Tokenizer>,
    pub note: Option<Diagnostic>,
}

impl OutputTokenizer {
    pub fn of(source: &Source<'_>, place: TokenizerPlace) -> Result<Self> {
        let field = |name: &str| source.recognised?.config.get(name);
        let (mut output, is_named) = (Self::default(), source.named_tokenizer.is_some());
        if place == Nowhere && is_named {
            let remedy = message!("leave out {}, or use {} or ncnn", setting("tokenizer"), setting("to").to("hf"));
            return Err(Diagnostic::input(source.about("a .pth has no place for a tokenizer")).remedy(remedy));
        }
        // A policy can fetch its tokenizer by name and most graphs need none, so theirs goes along only if it is at hand.
        if place != Nowhere && (field("vocabulary").is_some() || is_named || source.host.has_tokenizer()) {
            match output.copy(source, place, field("vocabulary").and_then(Value::as_u64).unwrap_or(0) as usize) {
                Err(error) if is_named => return Err(error),
                Err(error) => output.note = Some(Diagnostic::note(message!("the output has no tokenizer ({})", error))),
                Ok(()) => {}
            }
        }
        if place == Header {
            output.complete_header(source, field("end_tokens").and_then(Value::as_array).map_or(&[], Vec::as_slice));
        }
        Ok(output)
    }

    fn copy(&mut self, source: &Source<'_>, place: TokenizerPlace, rows: usize) -> Result<()> {
        let (tokenizer, is_embedded) = source.host.tokenizer()?;
        match (source.stored.settings.header.as_ref().filter(|_| is_embedded), place) {
            (Some(header), Header) => {
                self.header.extend(header.iter().filter(|(key, _)| key.starts_with("tokenizer.")).map(cloned))
            }
            (Some(header), _) => {
                self.files = relume_text::files_of_gguf(header, &source.stored.path)?.unwrap_or_default()
            }
            (None, Header) => self.header = tokenizer.to_gguf(rows)?,
            (None, _) => self.files = tokenizer.files()?,
        }
        self.original = Some(tokenizer);
        Ok(())
    }

    /// Adds what the source's header says of its name and licence, and the config's end tokens.
    fn complete_header(&mut self, source: &Source<'_>, end_tokens: &[Value]) {
        let own = source.stored.settings.header.iter().flatten();
        let is_credit = |(key, value): &(&String, &Value)| key.starts_with("general.") && value.is_string();
        self.header.extend(own.filter(is_credit).map(cloned));
        self.header.entry("tokenizer.ggml.model").or_insert("no_vocab".into());
        let keys = ["eos", "eot", "eom"].map(|name| format!("tokenizer.ggml.{name}_token_id"));
        for token in end_tokens {
            if !keys.iter().any(|key| self.header.get(key) == Some(token)) {
                let free = keys.iter().find(|&key| !self.header.contains_key(key));
                self.header.extend(free.map(|key| (key.clone(), token.clone())));
            }
        }
    }
}

fn cloned((key, value): (&String, &Value)) -> (String, Value) {
    (key.clone(), value.clone())
}
