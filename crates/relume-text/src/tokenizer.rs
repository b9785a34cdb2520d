//! The public tokenizer, over the parts that a reader found.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use relume_diagnostic::{Diagnostic, Result, config_field, message, setting};
use serde_json::{Map, Value};

use crate::added_tokens::{AddedToken, AddedTokens, Fragment};
use crate::chat::{ChatFormat, ChatTemplate, REASONING_TAGS, free_guard};
use crate::error::file_error;
use crate::model::{Input, Model, SPACE_MARK};
use crate::read::{self, Parts};
use crate::sentinels;
use crate::stream::Decoder;
use crate::vocabulary::{Kind, Vocabulary};

/// The conventions of a family of models, which its vocabulary file does not record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// The text is cut at sentinels, each part is trimmed, and the end token follows.
    T5,
    /// The text is taken as it is, after the start token if the model has the habit of one.
    Causal,
}

/// How to open a vocabulary.
#[derive(Clone, Copy, Debug)]
pub struct TokenizerOptions {
    /// The family's conventions.
    pub style: Style,
    /// How many sentinels T5 was trained with after the last piece. `None` leaves it to the tokenizer's files.
    pub extra_ids: Option<usize>,
    /// Whether those sentinels count up from the last piece, as with SeqIO's `reverse_extra_ids = False`.
    pub sentinels_ascend: bool,
}

impl TokenizerOptions {
    /// Leaves the sentinels to the tokenizer's files.
    pub fn new(style: Style) -> Self {
        Self { style, extra_ids: None, sentinels_ascend: false }
    }
}

/// Gemma's turn markers. Its SentencePiece file has them as ordinary user-defined pieces.
pub(crate) const TURN_MARKERS: [&str; 2] = ["<start_of_turn>", "<end_of_turn>"];

/// Turns text into a model's ids, and back.
pub struct Tokenizer {
    source: PathBuf,
    pub(crate) style: Style,
    pub(crate) vocabulary: Vocabulary,
    pub(crate) added_tokens: AddedTokens,
    pub(crate) model: Model,
    pub(crate) decoder: Decoder,
    pub(crate) before: Vec<u32>,
    pub(crate) after: Vec<u32>,
    end_tokens: Vec<u32>,
    chat_template: Option<ChatTemplate>,
    /// Whether special tokens are text even in a raw prompt.
    splits_special: bool,
    /// The tokens that a message's content must not produce.
    pub(crate) markers: OnceLock<AddedTokens>,
}

impl Tokenizer {
    /// Opens a vocabulary file, or the one that [`find`](Self::find) picks in a folder, with the settings beside it.
    pub fn open(path: &Path, options: &TokenizerOptions) -> Result<Tokenizer> {
        let file = if path.is_dir() { Self::find(path, options.style) } else { Some(path.to_owned()) };
        let file = file.ok_or_else(|| {
            let cause = "the folder has no spiece.model, tokenizer.model, tokenizer.json, vocab.json with merges.txt \
                         or single RWKV vocabulary";
            file_error(path, cause).remedy(message!("name the vocabulary file with {}", setting("tokenizer")))
        })?;
        let parts = read::file(&file, options)?;
        Self::assemble(parts, &file).map_err(|message| file_error(&file, message))
    }

    /// The vocabulary file in `folder` that suits `style` best, if there is any.
    pub fn find(folder: &Path, style: Style) -> Option<PathBuf> {
        read::find(folder, style)
    }

    /// The tokenizer in the header of the GGUF file at `path`, or `None` if it has none.
    pub fn from_gguf(header: &Map<String, Value>, path: &Path) -> Result<Option<Tokenizer>> {
        Self::from_gguf_with_sentinels(header, path, None)
    }

    /// As [`from_gguf`](Self::from_gguf), for a T5 that was trained with so many sentinels, which llama.cpp's converter may have left unnamed.
    pub fn from_gguf_with_sentinels(
        header: &Map<String, Value>,
        path: &Path,
        extra_ids: Option<usize>,
    ) -> Result<Option<Tokenizer>> {
        let assemble = || read::gguf(header, path, extra_ids)?.map(|parts| Self::assemble(parts, path)).transpose();
        assemble().map_err(|message| file_error(path, message))
    }

    /// ByT5's, which the model's config at `source` only names.
    pub fn of_bytes(source: &Path) -> Result<Tokenizer> {
        Self::assemble(read::bytes::bare()?, source)
    }

    pub(crate) fn is_of_bytes(&self) -> bool {
        self.style == Style::T5 && self.decoder == Decoder::Latin1
    }

    fn assemble(mut parts: Parts, source: &Path) -> Result<Self> {
        settle_special_tokens(&mut parts);
        enter_added_tokens(&mut parts)?;
        let Parts { style, decoder, mut model, mut added_tokens, .. } = parts;
        if let Model::Pipeline(pipeline) = &mut model {
            pipeline.trim = style == Style::T5 && decoder != Decoder::ByteLevel;
            pipeline.take_normalized(&mut added_tokens)?;
        }
        Ok(Self {
            source: source.to_owned(),
            style,
            vocabulary: parts.vocabulary,
            added_tokens: AddedTokens::new(added_tokens)?,
            model,
            decoder,
            before: parts.before,
            after: parts.after,
            end_tokens: parts.end_tokens,
            chat_template: parts.chat_template,
            splits_special: parts.splits_special,
            markers: OnceLock::new(),
        })
    }

    /// Gives it a family's chat format, unless it has a template of its own.
    pub fn or_chat_format(mut self, format: ChatFormat) -> Self {
        let start = self.before.first().map(|&id| ("bos_token".into(), self.vocabulary.text(id).into()));
        let mut template = ChatTemplate::new(format.template.into(), &self.source, start.into_iter().collect());
        template.format = Some(format);
        Self { chat_template: self.chat_template.take().or(Some(template)), markers: OnceLock::new(), ..self }
    }

    /// The ids of a whole prompt: with T5's end token, or after the start token if the model adds one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.with_special_tokens(&self.encode_bare(text)?))
    }

    /// The ids of `text` with nothing added. Special tokens written in it count as such.
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        if self.splits_special {
            let guard = free_guard(|c| text.contains(c))?;
            return self.encode_guarded(&self.guard_markers(text, guard), Some(guard));
        }
        self.encode_guarded(text, None)
    }

    /// `ids` as a whole prompt: see [`encode`](Self::encode).
    pub fn with_special_tokens(&self, ids: &[u32]) -> Vec<u32> {
        // A causal prompt that ended with the end token could not be continued.
        [&self.before[..], ids, if self.style == Style::T5 { &self.after[..] } else { &[] }].concat()
    }

    /// `ids` with all that the tokenizer adds to a text, even where that is a causal model's end token.
    pub fn as_whole_text(&self, ids: &[u32]) -> Vec<u32> {
        [&self.before, ids, &self.after].concat()
    }

    pub(crate) fn encode_guarded(&self, text: &str, guard: Option<char>) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        for fragment in self.added_tokens.split(text) {
            match fragment {
                Fragment::Token { id, .. } => ids.push(id),
                Fragment::Text { text, first } => {
                    self.encode_plain(Input { text, opens_prompt: first, guard }, &mut ids)
                        .map_err(|message| file_error(&self.source, message))?;
                }
            }
        }
        Ok(ids)
    }

    fn encode_plain(&self, input: Input<'_>, ids: &mut Vec<u32>) -> Result<()> {
        let mut text = input.text;
        if self.style == Style::T5 {
            if let Some(sentinel) = sentinels::find(text) {
                return Err(self.missing_sentinel(sentinel));
            }
            if matches!(&self.model, Model::SentencePiece(model) if !model.whitespace.collapse) {
                text = text.trim_matches(' ');
            }
        }
        if text.is_empty() { Ok(()) } else { self.model.encode(&self.vocabulary, Input { text, ..input }, ids) }
    }

    fn missing_sentinel(&self, sentinel: &str) -> Diagnostic {
        let count = self.vocabulary.iter().filter_map(|(_, piece, _)| sentinels::of_piece(piece)).count();
        match count.checked_sub(1) {
            None => Diagnostic::input(format!("the text has {sentinel}, but this vocabulary has no sentinels")).remedy(
                message!(
                    "if the model was trained with them, give their number with {} (usually 100)",
                    config_field("extra_ids", "N")
                ),
            ),
            Some(last) => Diagnostic::input(format!("the text has {sentinel}, which this vocabulary lacks"))
                .remedy(format!("use <extra_id_0> to <extra_id_{last}>")),
        }
    }

    /// One more than the highest id that has a piece. A model's embedding is often padded beyond it.
    #[expect(clippy::len_without_is_empty, reason = "an empty vocabulary does not open")]
    pub fn len(&self) -> usize {
        self.vocabulary.len()
    }

    /// [`len`](Self::len) without the special tokens at the end, for which a model need not have rows. Gemma 3's
    /// text models have none for `<image_soft_token>`.
    pub fn text_len(&self) -> usize {
        (0..self.len()).rfind(|&id| self.vocabulary.kind(id as u32) != Kind::Control).map_or(0, |id| id + 1)
    }

    /// The ids that end an answer.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// The file that the vocabulary came from.
    pub fn source(&self) -> &Path {
        &self.source
    }

    /// The model's chat template, if it has one.
    pub fn chat_template(&self) -> Option<&ChatTemplate> {
        self.chat_template.as_ref()
    }
}

/// Overrules the files on which tokens are special, and so left out of decoded text.
fn settle_special_tokens(parts: &mut Parts) {
    for token in &mut parts.added_tokens {
        // Reasoning cannot be told from the answer without its tags, and an answer needs its line ends.
        let is_blank = token.content.chars().all(|c| c.is_whitespace() || c == SPACE_MARK);
        token.special &= !is_blank && !REASONING_TAGS.contains(&&*token.content);
    }
    if let [Some(start), Some(end)] = TURN_MARKERS.map(|text| parts.id(text)) {
        let markers = [start, end].into_iter().zip(TURN_MARKERS).map(|(id, text)| AddedToken::new(id, text, true));
        parts.added_tokens.retain(|token| token.id != start && token.id != end);
        parts.added_tokens.extend(markers);
        if !parts.end_tokens.contains(&end) {
            parts.end_tokens.push(end);
        }
    }
}

/// Gives each added token's id its text and its kind in the vocabulary.
fn enter_added_tokens(Parts { vocabulary, added_tokens, .. }: &mut Parts) -> Result<()> {
    for token in &*added_tokens {
        let kind = if token.special { Kind::Control } else { Kind::Added };
        let piece = vocabulary.text(token.id);
        if piece == token.content || sentinels::of_piece(piece) == Some(&token.content) {
            vocabulary.set_kind(token.id, kind);
        } else {
            vocabulary.set(token.id as usize, &token.content, kind)?;
        }
    }
    Ok(())
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("source", &self.source).field("len", &self.len()).finish_non_exhaustive()
    }
}
