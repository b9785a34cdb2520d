//! The tokenizer that goes with an output. A model is worth converting without one, so its lack is only a note.

use relume_formats::Format;
use relume_text::{Tokenizer, TokenizerFiles};
use serde_json::{Map, Value};

use crate::vocabulary::Source;
use crate::{Checkpoint, Error, Result};

#[derive(Default)]
pub struct Text {
    /// For a folder.
    pub files: TokenizerFiles,
    /// For GGUF.
    pub header: Map<String, Value>,
    /// What the output's own tokenizer is held against.
    pub original: Option<Tokenizer>,
    pub note: Option<Error>,
}

impl Text {
    pub fn of(source: &Checkpoint, format: Format) -> Result<Self> {
        let field = |name: &str| source.recognised.as_ref()?.config.get(name);
        let (mut text, is_given) = (Self::default(), source.options.tokenizer.is_some());
        if format == Format::Pytorch && is_given {
            let remedy = "leave out --tokenizer, or use --to hf or ncnn";
            return Err(Error::input(source.about(&format!("a .pth has no place for a tokenizer; {remedy}"))));
        }
        // Octo can fetch its tokenizer by name and most graphs need none, so theirs goes along only if it is at hand.
        let is_wanted = || field("vocabulary").is_some() || is_given || source.find_tokenizer(false).is_ok();
        if format != Format::Pytorch && is_wanted() {
            match text.carry(source, format, field("vocabulary").and_then(Value::as_u64).unwrap_or(0) as usize) {
                Err(error) if is_given => return Err(error),
                Err(error) => text.note = Some(Error::note(crate::message!("the output has no tokenizer ({})", error))),
                Ok(()) => {}
            }
        }
        if format == Format::Gguf {
            text.complete_header(source, field("end_tokens").and_then(Value::as_array).map_or(&[], Vec::as_slice));
        }
        Ok(text)
    }

    fn carry(&mut self, source: &Checkpoint, format: Format, rows: usize) -> Result<()> {
        let found = source.find_tokenizer(true)?;
        let tokenizer = source.read_tokenizer(&found)?;
        match (found, &source.stored.settings.header, format) {
            (Source::Embedded, Some(header), Format::Gguf) => {
                self.header.extend(header.iter().filter(|(key, _)| key.starts_with("tokenizer.")).map(cloned));
            }
            (Source::Embedded, Some(header), _) => {
                let files = relume_text::files_of_gguf(header, &source.stored.path);
                self.files = files.map_err(Error::file)?.unwrap_or_default();
            }
            (.., Format::Gguf) => self.header = tokenizer.to_gguf(rows).map_err(Error::file)?,
            _ => self.files = tokenizer.files().map_err(Error::file)?,
        }
        self.original = Some(tokenizer);
        Ok(())
    }

    /// Adds what the source's header says of its name and licence, and the config's end tokens.
    fn complete_header(&mut self, source: &Checkpoint, end_tokens: &[Value]) {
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
