//! A tokenizer as the keys of a GGUF header.

use relume_diagnostic::Result;
use serde_json::{Map, Value, json};

use super::PROBE;
use crate::error::file_error;
use crate::model::{Algorithm, CharacterMap, Merges, Model, Pipeline, SPACE_MARK, Unigram};
use crate::read::split_rules::SplitRule;
use crate::stream::Decoder;
use crate::tokenizer::{Style, Tokenizer};
use crate::vocabulary::Kind;

impl Tokenizer {
    /// The keys for a model whose embedding has `rows`. An error says what GGUF cannot describe.
    pub fn to_gguf(&self, rows: usize) -> Result<Map<String, Value>> {
        let keys = self.gguf_keys(rows).map_err(|message| file_error(self.source(), message))?;
        let keys = keys.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        let mut header: Map<_, _> = keys.map(|(key, value)| (format!("tokenizer.ggml.{key}"), value.clone())).collect();
        header.extend(
            self.portable_template().map(|template| ("tokenizer.chat_template".into(), template.source().into())),
        );
        Ok(header)
    }

    fn gguf_keys(&self, rows: usize) -> Result<Value> {
        if self.text_len() > rows || self.before.len() > 1 {
            return Err(format!("it does not fit a GGUF model with {rows} tokens and one start token").into());
        }
        let mut keys = self.algorithm_keys(rows).ok_or("GGUF has no name for the way in which it splits text")?;

        let token = |id: u32| match self.vocabulary.text(id) {
            "" => (format!("[PAD{id}]"), Kind::Unused.number()),
            text if self.model.unknown() == Some(id) => (text.to_owned(), Kind::Unknown.number()),
            // llama.cpp matches and prints a user-defined token as it is written.
            text if self.is_run_of_spaces(id) => (text.replace(SPACE_MARK, " "), Kind::Added.number()),
            text => (text.to_owned(), self.vocabulary.kind(id).number()),
        };
        let (tokens, kinds): (Vec<_>, Vec<_>) = (0..rows as u32).map(token).unzip();
        let find = |text: &str| tokens.iter().position(|token| token == text).map(|id| id as u32);
        let named = |name: &str| find(self.chat_template()?.token(name)?);
        let end = self.end_tokens().first().copied();
        let start = self.before.first().copied().or(named("bos_token")).or(find("<s>")).or(end);
        keys["bos_token_id"] = start.filter(|_| self.style != Style::T5).into();
        keys["eos_token_id"] = end.into();
        keys["unknown_token_id"] = named("unk_token").or(find("<unk>")).into();
        keys["padding_token_id"] = named("pad_token").or(find("<pad>").filter(|_| self.style == Style::T5)).into();
        keys["add_bos_token"] = (!self.before.is_empty()).into();
        keys["add_eos_token"] = (end.is_some() && self.after == end.as_slice()).then_some(true).into();
        (keys["tokens"], keys["token_type"]) = (tokens.into(), kinds.into());
        Ok(keys)
    }

    /// The keys that say how it splits text, if GGUF has a name for that.
    fn algorithm_keys(&self, rows: usize) -> Option<Value> {
        match (&self.model, self.decoder) {
            (Model::Pipeline(pipeline), decoder) => match (&pipeline.segmenter.algorithm, decoder) {
                (Algorithm::Merges(merges), Decoder::ByteLevel) => self.byte_level(pipeline, merges),
                (Algorithm::Merges(merges), Decoder::Metaspace { prefixed }) => {
                    // SentencePiece joins by the score of the result, and these merges were listed in that order.
                    let mut scores = vec![-1e9; self.len()];
                    for (rank, (.., joined)) in merges.in_order().into_iter().enumerate().rev() {
                        scores[joined as usize] = -(rank as f32);
                    }
                    Some(sentencepiece(scores, rows, prefixed))
                }
                (Algorithm::Unigram(own), Decoder::Metaspace { prefixed }) if self.style == Style::T5 => {
                    Some(unigram(own, rows, pipeline.character_map(), prefixed, true))
                }
                _ => None,
            },
            (Model::SentencePiece(model), _) => match &model.segmenter.algorithm {
                Algorithm::ScoredBpe(bpe) => Some(sentencepiece(bpe.scores.clone(), rows, model.whitespace.prefix)),
                Algorithm::Unigram(own) if self.style == Style::T5 => {
                    Some(unigram(own, rows, Some(&model.map), model.whitespace.prefix, model.whitespace.collapse))
                }
                _ => None,
            },
            (Model::LongestMatch(_), _) => None,
        }
    }

    fn is_run_of_spaces(&self, id: u32) -> bool {
        self.vocabulary.kind(id) == Kind::Added && self.vocabulary.text(id).chars().all(|c| c == SPACE_MARK)
    }

    /// GGUF names its rule for splitting words, so the rule is known by what it does.
    fn byte_level(&self, pipeline: &Pipeline, merges: &Merges) -> Option<Value> {
        let words = pipeline.words(PROBE).ok()?;
        let is_alike =
            |rule: SplitRule| rule.pipeline(Merges::default()).and_then(|own| own.words(PROBE)).as_ref() == Ok(&words);
        let mut rules = SplitRule::ALL.to_vec();
        rules.sort_by_key(|rule| rule.whole_words != merges.whole_words);
        let name = rules.into_iter().find(|&rule| is_alike(rule))?.names[0];
        let line = |((left, right), _)| format!("{} {}", self.vocabulary.text(left), self.vocabulary.text(right));
        Some(
            json!({"model": "gpt2", "pre": name, "merges": merges.in_order().into_iter().map(line).collect::<Vec<_>>()}),
        )
    }
}

fn sentencepiece(mut scores: Vec<f32>, rows: usize, prefix: bool) -> Value {
    scores.resize(rows, -1e9);
    json!({"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prefix})
}

fn unigram(own: &Unigram, rows: usize, map: Option<&CharacterMap>, prefix: bool, collapse: bool) -> Value {
    let mut keys = sentencepiece(own.scores.clone(), rows, prefix);
    (keys["model"], keys["remove_extra_whitespaces"]) = ("t5".into(), collapse.into());
    keys["precompiled_charsmap"] = map.map(CharacterMap::to_bytes).filter(|bytes| !bytes.is_empty()).into();
    keys
}
