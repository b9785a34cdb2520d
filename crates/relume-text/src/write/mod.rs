//! A tokenizer for a converted model: as the files that transformers reads, or as the keys of a GGUF header.

mod from_gguf;
mod gguf;

use prost::Message;
use relume_diagnostic::Result;
use serde_json::{Value, json};

pub use self::from_gguf::files_of_gguf;
use crate::chat::ChatTemplate;
use crate::model::Model;
use crate::proto::{ModelProto, Piece};
use crate::read::{bytes, is_gguf, whole};
use crate::sentinels;
use crate::tokenizer::{Style, TURN_MARKERS, Tokenizer};
use crate::vocabulary::Kind;

const SETTINGS: [&str; 4] =
    ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"];
const VOCABULARIES: [&str; 5] = ["tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "merges.txt"];

/// Has what tells the rules for splitting apart: case, digits, runs of whitespace, marks, and accents in both forms.
const PROBE: &str = "It's 12345 o'clock, I'LL say (twice):  \"cafe\u{301} café\"!\n\n1. \tdef f(x):\r\n    return 你好 🙂 a \
                     camelCase's a+b=$1,000;\n// xカナ 한글 2b \nz";

/// A tokenizer's files.
#[derive(Clone, Debug, Default)]
pub struct TokenizerFiles {
    /// Names and contents. The vocabulary is first.
    pub files: Vec<(String, Vec<u8>)>,
    /// How many ids follow the pieces of a SentencePiece file, as T5's sentinels do.
    pub extra_ids: usize,
}

impl TokenizerFiles {
    /// The SentencePiece file among them, and how many sentinels follow its pieces. ByT5 needs none, and gives "".
    pub fn sentencepiece(&self) -> Option<(&str, usize)> {
        match self.files.first()?.0.as_str() {
            bytes::CONFIG => Some(("", self.extra_ids)),
            name => name.ends_with(".model").then_some((name, self.extra_ids)),
        }
    }
}

impl Tokenizer {
    /// The files that it was opened from, under their usual names.
    pub fn files(&self) -> Result<TokenizerFiles> {
        let source = self.source();
        if is_gguf(source) {
            return files_of_gguf(&relume_formats::read_gguf_header(source)?, source).map(Option::unwrap_or_default);
        } else if self.is_of_bytes() {
            let extra_ids = self.len() - bytes::IDS;
            let config = config_file(&json!({"tokenizer_class": "ByT5Tokenizer", "extra_ids": extra_ids}));
            let own = source.ends_with(bytes::CONFIG).then(|| whole(source)).transpose()?;
            return Ok(TokenizerFiles { files: vec![(config.0, own.unwrap_or(config.1))], extra_ids });
        }
        let own_name = source.file_name().unwrap_or_default().to_string_lossy();
        let name = match (&self.model, &*own_name) {
            (Model::SentencePiece(_), _) if self.style == Style::T5 => "spiece.model",
            (Model::SentencePiece(_), _) => "tokenizer.model",
            (Model::Pipeline(_), pair @ ("vocab.json" | "merges.txt")) => pair,
            (Model::Pipeline(_), _) => "tokenizer.json",
            (Model::LongestMatch(_), name) if name.contains("vocab") && name.ends_with(".txt") => name,
            (Model::LongestMatch(_), _) => "rwkv_vocab.txt",
        };
        let mut files = vec![(name.to_owned(), whole(source)?)];
        let mut extra_ids = 0;
        if let Model::SentencePiece(_) = self.model {
            let pieces = ModelProto::decode(&*files[0].1).map_or(0, |model| model.pieces.len());
            extra_ids = self.len().saturating_sub(pieces);
            if extra_ids > 1 && self.vocabulary.text(pieces as u32) == "<extra_id_0>" {
                return Ok(self.with_sentinels_as_pieces(files.remove(0), pieces));
            }
        }

        // Beside a file that the user singled out, other vocabularies may be other models'.
        let is_usual = Self::find(&source.with_file_name(""), self.style).is_some_and(|usual| usual == source);
        let is_pair = matches!(name, "vocab.json" | "merges.txt");
        let others = if is_usual { &VOCABULARIES[..] } else { &VOCABULARIES[if is_pair { 3 } else { 5 }..] };
        for &other in SETTINGS.iter().chain(others).filter(|&&other| other != name) {
            let path = source.with_file_name(other);
            if path.is_file() {
                files.push((other.into(), whole(&path)?));
            }
        }
        if !files.iter().any(|(name, _)| name == SETTINGS[0]) {
            match self.model {
                _ if self.style == Style::T5 => files.push(t5_config(extra_ids)),
                Model::SentencePiece(_) if self.has_turn_markers() => {
                    files.push(config_file(&self.transformers_config()))
                }
                _ => {}
            }
        }
        let default = self.portable_template().filter(|template| template.format.is_some());
        files.extend(default.map(|template| ("chat_template.jinja".into(), template.source().into())));
        Ok(TokenizerFiles { files, extra_ids })
    }

    /// Other readers append sentinels only in descending order. So ascending ones become pieces, as mT5's are.
    fn with_sentinels_as_pieces(&self, (name, mut model): (String, Vec<u8>), pieces: usize) -> TokenizerFiles {
        let piece = |(_, text, _): (u32, &str, Kind)| {
            let mark = if sentinels::of_piece(text).is_some() { "▁" } else { "" };
            Piece { piece: format!("{mark}{text}"), score: 0.0, kind: Some(Kind::Added.number()) }
        };
        // Protobuf merges messages that are concatenated.
        let pieces = self.vocabulary.iter().skip(pieces).map(piece).collect();
        model.extend(ModelProto { pieces, ..ModelProto::default() }.encode_to_vec());
        TokenizerFiles { files: vec![(name, model), t5_config(0)], extra_ids: 0 }
    }

    /// The chat template, unless it is a default that needs a stop string, which no file can record.
    fn portable_template(&self) -> Option<&ChatTemplate> {
        self.chat_template().filter(|template| template.stop().is_none())
    }

    fn has_turn_markers(&self) -> bool {
        TURN_MARKERS.iter().all(|marker| self.vocabulary.id(marker).is_some())
    }

    /// Whether `other` gives the same ids for a text that is made to tell tokenizers apart.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let added = self.vocabulary.iter().filter(|(.., kind)| matches!(kind, Kind::Control | Kind::Added));
        let added = added.filter(|&(id, ..)| (id as usize) < other.len());
        let marked: String = added.take(32).map(|(_, token, _)| format!("{token}word")).collect();
        [PROBE, &marked].iter().all(|text| self.encode(text).ok() == other.encode(text).ok())
    }
}

fn t5_config(extra_ids: usize) -> (String, Vec<u8>) {
    config_file(&json!({"tokenizer_class": "T5Tokenizer", "extra_ids": extra_ids}))
}

fn config_file(config: &Value) -> (String, Vec<u8>) {
    (SETTINGS[0].into(), format!("{config:#}\n").into())
}
