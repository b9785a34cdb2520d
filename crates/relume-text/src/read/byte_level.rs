//! Byte-level BPE from files that hold only its tables, so that the rule for splitting words goes by name.

use std::path::Path;

use relume_diagnostic::Result;
use serde_json::{Value, json};

use super::settings::Settings;
use super::{Parts, json, text};
use crate::error::{file_error, unsupported};
use crate::model::{Algorithm, Fallback, Merges, Model, Pipeline, Segmenter};
use crate::stream::Decoder;
use crate::tokenizer::Style;
use crate::vocabulary::Vocabulary;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SplitRule {
    Gpt2 {
        prefix_space: bool,
    },
    /// Every digit apart, then GPT-2's.
    SmolLm,
    Qwen2,
    Llama3,
}

impl SplitRule {
    /// By the names that GGUF has for them.
    pub(crate) const NAMED: [(&str, Self); 4] = [
        ("gpt-2", Self::Gpt2 { prefix_space: false }),
        ("smollm", Self::SmolLm),
        ("qwen2", Self::Qwen2),
        ("llama-bpe", Self::Llama3),
    ];

    pub(crate) fn normalizer(self) -> Value {
        if self == Self::Qwen2 { json!({"type": "NFC"}) } else { Value::Null }
    }

    pub(crate) fn pipeline(self, merges: Merges) -> Result<Pipeline> {
        let segmenter = Segmenter {
            algorithm: Algorithm::Merges(merges),
            fallback: Fallback { skip: true, ..Fallback::default() },
        };
        Pipeline::new(&self.normalizer(), &self.pre_tokenizer(), segmenter)
    }

    pub(crate) fn pre_tokenizer(self) -> Value {
        let bytes = |gpt2_words: bool| {
            let prefix = self == Self::Gpt2 { prefix_space: true };
            json!({"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": false, "use_regex": gpt2_words})
        };
        let words = |number: &str| {
            let letters = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+";
            let rest = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
            let pattern = [letters, number, rest].join("|");
            json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
        };
        let steps = match self {
            Self::Gpt2 { .. } => vec![bytes(true)],
            Self::SmolLm => vec![json!({"type": "Digits", "individual_digits": true}), bytes(true)],
            Self::Qwen2 => vec![words(r"\p{N}"), bytes(false)],
            Self::Llama3 => vec![words(r"\p{N}{1,3}"), bytes(false)],
        };
        json!({"type": "Sequence", "pretokenizers": steps})
    }

    /// `vocabulary` must be indexed, and each merge is `left right`.
    pub(super) fn into_parts(self, style: Style, vocabulary: Vocabulary, merges: &[&str]) -> Result<Parts> {
        let merges = Merges::new(&vocabulary, merges.iter().map(|line| Merges::pair(line)), self == Self::Llama3)?;
        Ok(Parts::new(style, vocabulary, Model::Pipeline(self.pipeline(merges)?), Decoder::ByteLevel))
    }
}

/// Reads `vocab.json` and `merges.txt`, given either.
pub(super) fn read_pair(path: &Path, style: Style, settings: &Settings) -> Result<Parts> {
    let class = settings.class().unwrap_or("GPT2");
    let rule = match class {
        "GPT2" | "CodeGen" | "Roberta" => {
            SplitRule::Gpt2 { prefix_space: settings.flag("add_prefix_space") == Some(true) }
        }
        "Qwen2" => SplitRule::Qwen2,
        _ => return Err(file_error(path, unsupported(format_args!("a {class} tokenizer without its tokenizer.json")))),
    };
    let (pieces_path, merges_path) = (path.with_file_name("vocab.json"), path.with_file_name("merges.txt"));
    let vocabulary = json::pieces(&text(&pieces_path)?).map_err(|message| file_error(&pieces_path, message))?;
    let merges = text(&merges_path)?;
    let merges: Vec<_> = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
    let mut parts = rule.into_parts(style, vocabulary, &merges).map_err(|message| file_error(&merges_path, message))?;
    if class == "Roberta" {
        parts.before.extend(parts.id("<s>"));
    }
    Ok(parts)
}
