//! The tokenizer of a GGUF header, as the files that transformers reads.

use std::path::Path;

use prost::Message;
use relume_diagnostic::Result;
use serde_json::{Map, Value, json};

use super::{TokenizerFiles, config_file, t5_config};
use crate::error::{file_error, unsupported};
use crate::model::{Algorithm, Model, SentencePiece};
use crate::proto::{BPE, ModelProto, NormalizerSpec, Piece, TrainerSpec, UNIGRAM};
use crate::read::gguf::Header;
use crate::read::split_rules::SplitRule;
use crate::stream::Decoder;
use crate::tokenizer::{Style, Tokenizer};
use crate::vocabulary::Kind;

/// The files for the tokenizer in the header of the GGUF file at `path`, or `None` if it has none.
pub fn files_of_gguf(header: &Map<String, Value>, path: &Path) -> Result<Option<TokenizerFiles>> {
    let files = |tokenizer: Tokenizer| tokenizer.files_of(&Header(header)).map_err(|message| file_error(path, message));
    Tokenizer::from_gguf(header, path)?.map(files).transpose()
}

impl Tokenizer {
    fn files_of(&self, header: &Header<'_>) -> Result<TokenizerFiles> {
        if let (Model::SentencePiece(model), Style::T5) = (&self.model, self.style) {
            // Other readers append the sentinels themselves, counting down.
            let ids = self.pieces().count();
            let is_appended =
                |&number: &usize| self.vocabulary.text((ids - 1 - number) as u32) == format!("<extra_id_{number}>");
            let extra_ids = (0..ids).take_while(is_appended).count();
            let files =
                vec![("spiece.model".into(), self.sentencepiece_file(model, ids - extra_ids)?), t5_config(extra_ids)];
            return Ok(TokenizerFiles { files, extra_ids });
        }
        let mut config = self.transformers_config();
        for (name, key) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
            if let Some(id) = header.id(key, &self.vocabulary)? {
                config[format!("{name}_token")] = self.vocabulary.text(id).into();
            }
        }
        if let Some(template) = self.chat_template() {
            config["chat_template"] = template.source().into();
        }
        let (name, vocabulary) = match &self.model {
            Model::SentencePiece(model) => ("tokenizer.model", self.sentencepiece_file(model, usize::MAX)?),
            _ => ("tokenizer.json", self.tokenizer_json(header.rule()?, header.get("merges")).to_string().into()),
        };
        let files = vec![(name.into(), vocabulary), config_file(&config)];
        Ok(TokenizerFiles { files, extra_ids: 0 })
    }

    /// The part of `tokenizer_config.json` that follows from the vocabulary.
    pub(super) fn transformers_config(&self) -> Value {
        let mut config = json!({"add_bos_token": !self.before.is_empty(), "clean_up_tokenization_spaces": false});
        config["add_eos_token"] = (!self.after.is_empty()).into();
        for (name, ids) in [("bos_token", &self.before[..]), ("eos_token", self.end_tokens())] {
            if let Some(&id) = ids.first() {
                config[name] = self.vocabulary.text(id).into();
            }
        }
        config["tokenizer_class"] = match &self.model {
            Model::SentencePiece(_) if self.has_turn_markers() => "GemmaTokenizer".into(),
            Model::SentencePiece(model) => {
                (config["legacy"], config["add_prefix_space"]) = (true.into(), model.whitespace.prefix.into());
                "LlamaTokenizer".into()
            }
            _ => "PreTrainedTokenizerFast".into(),
        };
        config["added_tokens_decoder"] = self.added_tokens().map(|(id, token)| (id.to_string(), token)).collect();
        config
    }

    /// A piece as SentencePiece writes it. GGUF has real spaces in user-defined pieces.
    fn escaped(&self, piece: &str) -> String {
        if self.decoder == Decoder::ByteLevel { piece.into() } else { piece.replace(' ', "▁") }
    }

    fn added_tokens(&self) -> impl Iterator<Item = (u32, Value)> {
        let added = self.vocabulary.iter().filter(|(.., kind)| matches!(kind, Kind::Control | Kind::Added));
        added.map(|(id, content, kind)| {
            let content = if content.trim().is_empty() { self.escaped(content) } else { content.into() };
            let token = json!({
                "content": content, "single_word": false, "lstrip": false, "rstrip": self.added_tokens.strips_after(id),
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

    fn tokenizer_json(&self, rule: SplitRule, merges: &Value) -> Value {
        let added = self.added_tokens().map(|(id, mut token)| {
            token["id"] = id.into();
            token
        });
        let start = self.before.first().map(|&id| {
            let token = self.vocabulary.text(id);
            let start = json!({"SpecialToken": {"id": token, "type_id": 0}});
            let text = |id| json!({"Sequence": {"id": id, "type_id": 0}});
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
            "model": {"type": "BPE", "ignore_merges": rule.whole_words, "vocab": vocabulary, "merges": merges},
        })
    }

    /// A SentencePiece file of the first `ids` pieces.
    fn sentencepiece_file(&self, model: &SentencePiece, ids: usize) -> Result<Vec<u8>> {
        let (model_type, scores) = match &model.segmenter.algorithm {
            Algorithm::ScoredBpe(bpe) => (BPE, &bpe.scores),
            Algorithm::Unigram(unigram) => (UNIGRAM, &unigram.scores),
            Algorithm::Merges(_) => return Err(unsupported("writing merges as a SentencePiece file")),
        };
        let precompiled_charsmap = model.map.to_bytes();
        let fallback = &model.segmenter.fallback;
        let piece = |((id, text, kind), &score): ((u32, &str, Kind), &f32)| {
            let kind = if fallback.unknown == Some(id) || text == "<unk>" { Kind::Unknown } else { kind };
            Piece { piece: self.escaped(text), score, kind: Some(kind.number()) }
        };
        let trainer =
            TrainerSpec { model_type: Some(model_type), byte_fallback: fallback.bytes, ..TrainerSpec::default() };
        let normalizer = NormalizerSpec {
            name: if precompiled_charsmap.is_empty() { "identity" } else { "user_defined" }.into(),
            precompiled_charsmap,
            add_dummy_prefix: Some(model.whitespace.prefix),
            remove_extra_whitespaces: Some(model.whitespace.collapse),
            ..NormalizerSpec::default()
        };
        let pieces = self.pieces().zip(scores).take(ids).map(piece).collect();
        Ok(ModelProto { pieces, trainer_spec: Some(trainer), normalizer_spec: Some(normalizer) }.encode_to_vec())
    }
}
