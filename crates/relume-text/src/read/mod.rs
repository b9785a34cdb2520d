//! Vocabulary files to the parts of a tokenizer, with one module for each kind of file.

mod byte_level;
pub(crate) mod bytes;
pub(crate) mod gguf;
mod json;
mod plain;
mod sentencepiece;
mod settings;
pub(crate) mod split_rules;
mod tokenizer_json;

use std::io::Read;
use std::path::{Path, PathBuf};

pub(crate) use gguf::read as gguf;
use relume_diagnostic::{Diagnostic, Result, message, setting};
use relume_formats::limits::TEXT_BYTES;
use settings::Settings;

use crate::added_tokens::AddedToken;
use crate::chat::ChatTemplate;
use crate::error::file_error;
use crate::model::Model;
use crate::stream::Decoder;
use crate::tokenizer::{Style, TokenizerOptions};
use crate::vocabulary::Vocabulary;

const SENTENCEPIECE_NAMES: [&str; 4] =
    ["spiece.model", "sentencepiece.model", "tokenizer.model", "paligemma_tokenizer.model"];

/// What every reader yields.
pub(crate) struct Parts {
    pub style: Style,
    pub vocabulary: Vocabulary,
    /// They may have ids beyond `vocabulary`, or rename its pieces.
    pub added_tokens: Vec<AddedToken>,
    pub model: Model,
    pub decoder: Decoder,
    /// The ids that a whole prompt starts with.
    pub before: Vec<u32>,
    /// The ids that a whole text ends with.
    pub after: Vec<u32>,
    pub end_tokens: Vec<u32>,
    pub chat_template: Option<ChatTemplate>,
    /// transformers' `split_special_tokens`.
    pub splits_special: bool,
}

impl Parts {
    fn new(style: Style, vocabulary: Vocabulary, model: Model, decoder: Decoder) -> Self {
        let (added_tokens, before, after, end_tokens) = Default::default();
        Self {
            style,
            vocabulary,
            added_tokens,
            model,
            decoder,
            before,
            after,
            end_tokens,
            chat_template: None,
            splits_special: false,
        }
    }

    fn special(&self, text: &str) -> Option<u32> {
        self.added_tokens.iter().find(|token| token.special && token.content == text).map(|token| token.id)
    }

    pub(crate) fn id(&self, text: &str) -> Option<u32> {
        let token = self.added_tokens.iter().find(|token| token.content == text);
        token.map(|token| token.id).or_else(|| self.vocabulary.id(text))
    }
}

/// T5 was trained through SentencePiece, whose file also loads fastest. Causal models are defined by their
/// `tokenizer.json`, which records rules that the other files do not.
pub(crate) fn find(folder: &Path, style: Style) -> Option<PathBuf> {
    let existing = |name: &str| Some(folder.join(name)).filter(|path| path.is_file());
    let sentencepiece = || SENTENCEPIECE_NAMES.into_iter().find_map(existing);
    let best = match style {
        // A clone made without Git LFS has a pointer for this file, but often a real `tokenizer.json`.
        Style::T5 => sentencepiece().filter(|path| head(path, 3).is_ok_and(|head| sentencepiece::starts(&head))),
        Style::Causal => None,
    };
    best.or_else(|| existing("tokenizer.json"))
        .or_else(sentencepiece)
        .or_else(|| existing("merges.txt").and(existing("vocab.json")))
        .or_else(|| plain::find(folder))
        .or_else(|| bytes::find(folder).filter(|_| style == Style::T5))
}

pub(crate) fn file(path: &Path, options: &TokenizerOptions) -> Result<Parts> {
    let in_file = |message| file_error(path, message);
    if is_gguf(path) {
        relume_formats::check_side_file(path)?;
        let parts = gguf(&relume_formats::read_gguf_header(path)?, path, options.extra_ids).map_err(in_file)?;
        return parts.ok_or_else(|| file_error(path, "it holds no vocabulary"));
    }
    let start = head(path, 64)?;
    if plain::starts(&start) {
        return plain::read(&text(path)?, options.style).map_err(in_file);
    }
    let mut settings = Settings::beside(path)?;
    let mut options = *options;
    let mut parts = if path.ends_with(bytes::CONFIG) && settings.class() == Some("ByT5") {
        options.sentinels_ascend = true;
        bytes::parts()?
    } else if sentencepiece::starts(&start) {
        settings.add_tokens_of_tokenizer_json(path);
        sentencepiece::read(&whole(path)?, options.style, &settings).map_err(in_file)?
    } else if path.ends_with("vocab.json") || path.ends_with("merges.txt") {
        byte_level::read_pair(path, options.style, &settings)?
    } else if head_as_text(&start).trim_start().starts_with('{') {
        tokenizer_json::read(&json_text(path)?, options.style, &settings).map_err(in_file)?
    } else {
        let cause = "this is neither a SentencePiece model nor a tokenizer.json nor an RWKV vocabulary";
        return Err(file_error(path, cause).remedy(message!("give one of those with {}", setting("tokenizer"))));
    };
    settings.apply(&mut parts, &options).map_err(in_file)?;
    Ok(parts)
}

/// By its first bytes, or by its name, so that a damaged one is reported as GGUF.
pub(crate) fn is_gguf(path: &Path) -> bool {
    let mut magic = [0; 4];
    let is_read = relume_formats::open_file(path).is_ok_and(|mut file| file.read_exact(&mut magic).is_ok());
    (is_read && magic == *b"GGUF") || relume_formats::extension::of(path) == Some("gguf")
}

/// The first `limit` bytes of a file that is fit to read.
fn head(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let file = relume_formats::check_side_file(path).and_then(|()| relume_formats::open_file(path))?;
    let unreadable = |cause| Diagnostic::io(path, cause);
    let size = file.metadata().map_err(unreadable)?.len();
    if size > TEXT_BYTES {
        return Err(file_error(path, format!("it is over the {} MiB limit for a tokenizer's file", TEXT_BYTES >> 20)));
    }
    let mut bytes = Vec::with_capacity(size.min(limit) as usize);
    file.take(limit).read_to_end(&mut bytes).map_err(unreadable)?;
    relume_formats::refuse_lfs_pointer(&bytes, path).map(|()| bytes)
}

fn head_as_text(head: &[u8]) -> String {
    let mut bytes = Vec::new();
    relume_formats::open_text(head).read_to_end(&mut bytes).expect("memory can be read");
    String::from_utf8_lossy(&bytes).into()
}

pub(crate) fn whole(path: &Path) -> Result<Vec<u8>> {
    head(path, TEXT_BYTES)
}

fn text(path: &Path) -> Result<String> {
    relume_formats::check_side_file(path)?;
    relume_formats::read_text(path)
}

fn json_text(path: &Path) -> Result<String> {
    let text = text(path)?;
    relume_formats::check_json_size(text.as_bytes()).map(|()| text).map_err(|message| file_error(path, message))
}
