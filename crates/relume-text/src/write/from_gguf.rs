//! The tokenizer of a GGUF header, as the files that transformers reads.

use std::path::Path;

use relume_diagnostic::Result;
use serde_json::{Map, Value, json};

use super::TokenizerFiles;
use crate::error::file_error;
use crate::error::{Checked, unsupported};
use crate::model::{Algorithm, Model, SentencePiece};
use crate::read::byte_level::Rule;
use crate::read::gguf::Header;
use crate::tokenizer::Tokenizer;
use crate::vocabulary::Kind;

/// The files for the tokenizer in the header of the GGUF file at `path`, or `None` if it has none.
pub fn files_of_gguf(header: &Map<String, Value>, path: &Path) -> Result<Option<TokenizerFiles>> {
    let files = |tokenizer: Tokenizer| tokenizer.files_of(&Header(header)).map_err(|message| file_error(path, message));
    Tokenizer::from_gguf(header, path)?.map(files).transpose()
}

impl Tokenizer {
    fn files_of(&self, header: &Header<'_>) -> Checked<TokenizerFiles> {
        let mut config = json!({"add_bos_token": !self.before.is_empty(), "clean_up_tokenization_spaces": false});
        for (name, key) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
            if let Some(id) = header.id(key, &self.vocabulary)? {
                config[format!("{name}_token")] = self.vocabulary.text(id).into();
            }
        }
        if let Some(template) = self.chat_template() {
            config["chat_template"] = template.source().into();
        }
        config["added_tokens_decoder"] = self.added_tokens().map(|(id, token)| (id.to_string(), token)).collect();
        let (name, vocabulary) = match &self.model {
            Model::SentencePiece(model) => {
                (config["tokenizer_class"], config["legacy"]) = ("LlamaTokenizer".into(), true.into());
                config["add_prefix_space"] = model.spacing.prefix.into();
                ("tokenizer.model", self.sentencepiece_file(model)?)
            }
            _ => {
                config["tokenizer_class"] = "PreTrainedTokenizerFast".into();
                ("tokenizer.json", self.tokenizer_json(header.rule()?, header.get("merges")).to_string().into())
            }
        };
        let files = vec![(name.into(), vocabulary), ("tokenizer_config.json".into(), format!("{config:#}\n").into())];
        Ok(TokenizerFiles { files, extra_ids: 0 })
    }

    fn added_tokens(&self) -> impl Iterator<Item = (u32, Value)> {
        let added = self.vocabulary.iter().filter(|(.., kind)| matches!(kind, Kind::Control | Kind::Added));
        added.map(|(id, content, kind)| {
            let token = json!({
                "content": content, "single_word": false, "lstrip": false, "rstrip": self.literals.strips_after(id),
                "normalized": false, "special": kind == Kind::Control,
            });
            (id, token)
        })
    }

    /// The ids up to the last that is not padding.
    fn pieces(&self) -> impl Iterator<Item = (u32, &str, Kind)> {
        let last = self.vocabulary.iter().filter(|(.., kind)| *kind != Kind::Unused).last();
        self.vocabulary.iter().take(last.map_or(0, |(id, ..)| id as usize + 1))
    }

    fn tokenizer_json(&self, rule: Rule, merges: &Value) -> Value {
        let added = self.added_tokens().map(|(id, mut token)| {
            token["id"] = id.into();
            token
        });
        let start = self.before.first().map(|&id| {
            let token = self.vocabulary.text(id);
            let (start, text) = (json!({"SpecialToken": {"id": token, "type_id": 0}}), |id| json!({"Sequence": {"id": id, "type_id": 0}}));
            json!({
                "type": "TemplateProcessing", "single": [start, text("A")], "pair": [start, text("A"), start, text("B")],
                "special_tokens": {token: {"id": token, "ids": [id], "tokens": [token]}},
            })
        });
        let vocabulary: Value = self.pieces().map(|(id, text, _)| (text, id)).collect();
        json!({
            "version": "1.0", "added_tokens": added.collect::<Value>(), "normalizer": rule.normalizer(),
            "pre_tokenizer": rule.pre_tokenizer(), "post_processor": start,
            "decoder": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false},
            "model": {"type": "BPE", "ignore_merges": rule == Rule::Llama3, "vocab": vocabulary, "merges": merges},
        })
    }

    /// SentencePiece's own message: the pieces, then the trainer's settings, then the normaliser's.
    fn sentencepiece_file(&self, model: &SentencePiece) -> Checked<Vec<u8>> {
        let Algorithm::ScoredBpe(bpe) = &model.cutter.algorithm else {
            return Err(unsupported("writing the Unigram vocabulary of a GGUF file"));
        };
        let (mut file, fallback) = (Vec::new(), &model.cutter.fallback);
        for ((id, text, kind), score) in self.pieces().zip(&bpe.scores) {
            let kind = if fallback.unknown == Some(id) || text == "<unk>" { Kind::Unknown } else { kind };
            let score = [&[2 << 3 | 5][..], &score.to_le_bytes()].concat();
            file.extend(bytes_field(
                1,
                &[bytes_field(1, text.as_bytes()), score, number_field(3, kind.number())].concat(),
            ));
        }
        let is_bpe = number_field(3, 2);
        file.extend(bytes_field(2, &[is_bpe, number_field(35, fallback.bytes.into())].concat()));
        let spacing = [number_field(3, model.spacing.prefix.into()), number_field(4, model.spacing.collapse.into())];
        file.extend(bytes_field(3, &[bytes_field(1, b"identity"), spacing.concat()].concat()));
        Ok(file)
    }
}

fn varint(value: u64) -> Vec<u8> {
    if value < 0x80 { vec![value as u8] } else { [vec![value as u8 | 0x80], varint(value >> 7)].concat() }
}

fn number_field(field: u64, value: u64) -> Vec<u8> {
    [varint(field << 3), varint(value)].concat()
}

fn bytes_field(field: u64, bytes: &[u8]) -> Vec<u8> {
    [&varint(field << 3 | 2), &varint(bytes.len() as u64), bytes].concat()
}
