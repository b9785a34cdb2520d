//! The tokenizer in a GGUF header.

use std::path::Path;

use relume_diagnostic::Result;
use serde_json::{Map, Value};

use super::Parts;
use super::sentencepiece::Description;
use super::split_rules::SplitRule;
use crate::added_tokens::AddedToken;
use crate::chat::ChatTemplate;
use crate::error::{damaged, unsupported};
use crate::model::{CharacterMap, Whitespace};
use crate::sentinels;
use crate::tokenizer::Style;
use crate::vocabulary::{Kind, Vocabulary};

/// Many files do not declare the tokens that end an answer, so llama.cpp finds these by their text.
const END_TEXTS: [&str; 24] = [
    "<|eot_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<|ifm|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "</s>",
    "<|eom_id|>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "<|end_of_text|>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "[e~[",
];
/// It also stops at three tokens of fill-in-the-middle: by their keys, or else by their texts.
const FIM_ENDS: [(&str, &[&str]); 3] = [
    ("fim_pad", &["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"]),
    ("fim_rep", &["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"]),
    ("fim_sep", &["<|file_sep|>", "<|plamo:file_separator|>"]),
];

/// Where one of [`END_TEXTS`] means something else, which other tokens show.
fn is_exempt(text: &str, parts: &Parts) -> bool {
    let has = |texts: &[&str]| texts.iter().any(|text| parts.id(text).is_some());
    match text {
        "<|end|>" => has(&["<|call|>", "<|calls|>"]) && has(&["<|return|>", "<|flush|>"]),
        "</s>" => has(&["<|tool_response>", "<|plamo:eos|>"]),
        _ => false,
    }
}

pub(crate) struct Header<'a>(pub &'a Map<String, Value>);

pub(crate) fn read(header: &Map<String, Value>, path: &Path, extra_ids: Option<usize>) -> Result<Option<Parts>> {
    let header = Header(header);
    let (mut parts, adds_start) = match header.get("model").as_str() {
        None | Some("none" | "no_vocab") => return Ok(None),
        Some("llama") if !matches!(header.architecture(), Some("t5" | "t5encoder")) => {
            (header.sentencepiece(Style::Causal)?, true)
        }
        Some("t5" | "llama") => {
            let mut parts = header.sentencepiece(Style::T5)?;
            sentinels::name_padding(&mut parts.vocabulary, extra_ids.unwrap_or(0))?;
            (parts, false)
        }
        Some("gpt2") => {
            let rule = header.rule()?;
            let mut vocabulary = header.vocabulary()?;
            vocabulary.index()?;
            let merges = header.list("merges", Value::as_str)?;
            (rule.into_parts(Style::Causal, vocabulary, &merges)?, rule.adds_start)
        }
        Some(model) => return Err(unsupported(format_args!("the GGUF tokenizer model {model:?}"))),
    };
    parts.added_tokens = header.added_tokens(&parts);

    let id = |name: &str| header.id(name, &parts.vocabulary);
    let usual = |gemma, llama| parts.special(gemma).or_else(|| parts.id(llama));
    let (start, end) = (id("bos")?.or_else(|| usual("<bos>", "<s>")), id("eos")?.or_else(|| usual("<eos>", "</s>")));
    let mut ends = vec![end, id("eot")?, id("eom")?];
    for (name, texts) in FIM_ENDS {
        ends.push(id(name)?.or_else(|| texts.iter().find_map(|text| parts.id(text))));
    }
    ends.extend(END_TEXTS.into_iter().filter(|text| !is_exempt(text, &parts)).map(|text| parts.id(text)));
    let named =
        [("bos_token", start), ("eos_token", end), ("unk_token", id("unknown")?), ("pad_token", id("padding")?)];
    if let Some(source) = header.0.get("tokenizer.chat_template").and_then(Value::as_str) {
        let tokens =
            named.into_iter().filter_map(|(name, id)| Some((name.into(), parts.vocabulary.text(id?).to_owned())));
        parts.chat_template = Some(ChatTemplate::new(source.to_owned(), path, tokens.collect()));
    }
    parts.before.extend(start.filter(|_| header.get("add_bos_token").as_bool().unwrap_or(adds_start)));
    parts.after.extend(end.filter(|_| header.get("add_eos_token").as_bool().unwrap_or(parts.style == Style::T5)));
    for id in ends.into_iter().flatten() {
        if !parts.end_tokens.contains(&id) {
            parts.end_tokens.push(id);
        }
    }
    Ok(Some(parts))
}

impl<'a> Header<'a> {
    pub(crate) fn get(&self, key: &str) -> &'a Value {
        self.0.get(&format!("tokenizer.ggml.{key}")).unwrap_or(&Value::Null)
    }

    fn architecture(&self) -> Option<&str> {
        self.0.get("general.architecture")?.as_str()
    }

    fn list<T>(&self, key: &str, item: impl Fn(&'a Value) -> Option<T>) -> Result<Vec<T>> {
        let items = self.get(key).as_array().and_then(|items| items.iter().map(item).collect());
        items.ok_or_else(|| damaged(format_args!("tokenizer.ggml.{key} is missing or of the wrong type")))
    }

    fn for_each_token<T>(&self, key: &str, count: usize, item: impl Fn(&'a Value) -> Option<T>) -> Result<Vec<T>> {
        let items = self.list(key, item)?;
        if items.len() != count {
            return Err(damaged(format_args!("tokenizer.ggml.{key} has {} entries for {count} tokens", items.len())));
        }
        Ok(items)
    }

    pub(crate) fn id(&self, name: &str, vocabulary: &Vocabulary) -> Result<Option<u32>> {
        // Converters write -1, signed or not, for a token that the model lacks.
        match self.get(&format!("{name}_token_id")).as_u64().filter(|&id| id != u64::from(u32::MAX)) {
            Some(id) if id >= vocabulary.len() as u64 => {
                Err(damaged(format_args!("its {name} token is {id}, of {} tokens", vocabulary.len())))
            }
            id => Ok(id.map(|id| id as u32)),
        }
    }

    fn vocabulary(&self) -> Result<Vocabulary> {
        let tokens = self.list("tokens", Value::as_str)?;
        let kinds = match self.get("token_type") {
            Value::Null => vec![1; tokens.len()],
            _ => self.for_each_token("token_type", tokens.len(), Value::as_u64)?,
        };
        let mut vocabulary = Vocabulary::default();
        for (text, kind) in tokens.into_iter().zip(kinds) {
            vocabulary.push(text, Kind::from_number(kind)?)?;
        }
        Ok(vocabulary)
    }

    pub(crate) fn rule(&self) -> Result<SplitRule> {
        let has = |text: &str| self.get("tokens").as_array().is_some_and(|all| all.iter().any(|token| token == text));
        // Files older than the key are safe only where the architecture or the vocabulary has a single rule.
        match self.get("pre").as_str().filter(|&pre| pre != "default").ok_or(self.architecture()) {
            Ok(pre) => SplitRule::named(pre)
                .ok_or_else(|| unsupported(format_args!("the splitting rule {pre:?} (tokenizer.ggml.pre)"))),
            Err(Some("phi2" | "gpt2")) => Ok(SplitRule::GPT2),
            Err(Some("qwen2" | "qwen3")) => Ok(SplitRule::QWEN2),
            Err(Some("llama")) if has("<|begin_of_text|>") => Ok(SplitRule::LLAMA3),
            Err(_) => Err(unsupported("a BPE vocabulary that names no splitting rule (tokenizer.ggml.pre)")),
        }
    }

    fn sentencepiece(&self, style: Style) -> Result<Parts> {
        let vocabulary = self.vocabulary()?;
        let scores = self.for_each_token("scores", vocabulary.len(), |score| Some(score.as_f64()? as f32))?;
        let map = match self.get("precompiled_charsmap") {
            Value::Null => CharacterMap::default(),
            _ => CharacterMap::new(&self.list("precompiled_charsmap", |byte| Some(byte.as_i64()? as u8))?)?,
        };
        let is_bpe = self.get("model") == "llama";
        let whitespace = Whitespace {
            prefix: self.get("add_space_prefix").as_bool().unwrap_or(true),
            prefix_after_token: true,
            collapse: self.get("remove_extra_whitespaces").as_bool().unwrap_or(!is_bpe),
        };
        Description { vocabulary, scores, is_bpe, map, whitespace }.into_parts(style)
    }

    fn added_tokens(&self, parts: &Parts) -> Vec<AddedToken> {
        // Phi-3's turn markers take the whitespace after them, which GGUF has no key for.
        let is_phi3 = self.architecture() == Some("phi3") && self.get("model") == "llama";
        let token = |(id, text, kind): (u32, &str, Kind)| {
            if let Some(sentinel) = sentinels::of_piece(text).filter(|_| parts.style == Style::T5) {
                return Some(AddedToken::new(id, sentinel, false));
            }
            // llama.cpp takes these as control tokens whatever their type. `</s>` is an HTML tag in some vocabularies.
            let kind = if text != "</s>" && END_TEXTS.contains(&text) { Kind::Control } else { kind };
            matches!(kind, Kind::Control | Kind::Unknown | Kind::Added).then(|| AddedToken {
                rstrip: is_phi3 && !matches!(text, "<unk>" | "<s>" | "<|endoftext|>"),
                ..AddedToken::new(id, text, kind != Kind::Added)
            })
        };
        parts.vocabulary.iter().filter_map(token).collect()
    }
}
