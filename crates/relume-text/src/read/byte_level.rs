//! Byte-level BPE from files that hold only its tables, so that the rule for splitting words goes by name.

use std::path::Path;

use relume_diagnostic::Result;

use super::settings::Settings;
use super::split_rules::SplitRule;
use super::{Parts, json, text};
use crate::error::{file_error, unsupported};
use crate::model::{Merges, Model};
use crate::stream::Decoder;
use crate::tokenizer::Style;
use crate::vocabulary::Vocabulary;

impl SplitRule {
    /// `vocabulary` must be indexed, and each merge is `left right`.
    pub(super) fn into_parts(self, style: Style, vocabulary: Vocabulary, merges: &[&str]) -> Result<Parts> {
        let merges = Merges::new(&vocabulary, merges.iter().map(|line| Merges::pair(line)), self.whole_words)?;
        Ok(Parts::new(style, vocabulary, Model::Pipeline(self.pipeline(merges)?), Decoder::ByteLevel))
    }
}

/// Reads `vocab.json` and `merges.txt`, given either.
pub(super) fn read_pair(path: &Path, style: Style, settings: &Settings) -> Result<Parts> {
    let class = settings.class().unwrap_or("GPT2");
    let rule = match class {
        "GPT2" | "CodeGen" | "Roberta" => {
            SplitRule::GPT2.with_prefix_space(settings.flag("add_prefix_space") == Some(true))
        }
        "Qwen2" => SplitRule::QWEN2,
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
