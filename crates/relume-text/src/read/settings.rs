//! The files that transformers keeps beside a vocabulary: its added and special tokens, and its chat template.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use relume_diagnostic::{Diagnostic, Result};
use relume_formats::{check_side_file, is_present, read_json};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{Parts, head, text};
use crate::added_tokens::AddedToken;
use crate::chat::ChatTemplate;
use crate::error::{damaged, file_error};
use crate::model::Model;
use crate::sentinels;
use crate::tokenizer::{Style, TokenizerOptions};

const NAMED_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token"];
/// For when no file names the end token.
const USUAL_END_TOKENS: [&str; 4] = ["</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>"];

pub(super) struct Settings {
    /// `tokenizer_config.json`, joined with `special_tokens_map.json`.
    config: Map<String, Value>,
    /// The most detailed source first.
    added: Vec<AddedToken>,
    chat_template: Option<(String, PathBuf)>,
    /// From the `config.json` beside the vocabulary.
    pub model_type: Option<String>,
}

impl Settings {
    pub(super) fn beside(vocabulary: &Path) -> Result<Self> {
        let config_path = vocabulary.with_file_name("tokenizer_config.json");
        let mut config = object(&config_path)?;
        let described = config.remove("added_tokens_decoder");
        let mut added = Vec::new();
        if let Some(described) = &described {
            let tokens =
                BTreeMap::<u32, AddedToken>::deserialize(described).map_err(|cause| invalid(&config_path, cause))?;
            added.extend(tokens.into_iter().map(|(id, token)| AddedToken { id, ..token }));
        }
        let added_path = vocabulary.with_file_name("added_tokens.json");
        for (content, id) in object(&added_path)? {
            let id = u32::deserialize(id).map_err(|cause| invalid(&added_path, cause))?;
            added.push(AddedToken::new(id, &content, false));
        }
        // As in transformers, the older file overrules only a config of its own age.
        for (name, token) in object(&vocabulary.with_file_name("special_tokens_map.json"))? {
            if described.is_none() || !config.contains_key(&name) {
                config.insert(name, token);
            }
        }
        let template_path = vocabulary.with_file_name("chat_template.jinja");
        let chat_template = if is_present(&template_path) {
            Some((text(&template_path)?, template_path))
        } else {
            config.get("chat_template").and_then(default_template).map(|source| (source.to_owned(), config_path))
        };
        let model = read_json(&vocabulary.with_file_name("config.json")).unwrap_or_default();
        let model_type = model.get("model_type").and_then(Value::as_str).map(String::from);
        Ok(Self { config, added, chat_template, model_type })
    }

    /// Some folders list their added tokens only in `tokenizer.json`. The list opens that file, so the rest of it,
    /// which would double the time to load, is not read.
    pub(super) fn add_tokens_of_tokenizer_json(&mut self, vocabulary: &Path) {
        let path = vocabulary.with_file_name("tokenizer.json");
        let listed = [32 << 10, 4 << 20].into_iter().find_map(|limit| {
            let start = head(&path, limit).ok()?;
            let (_, rest) = start.utf8_chunks().next()?.valid().split_once("\"added_tokens\":")?;
            Vec::<AddedToken>::deserialize(&mut serde_json::Deserializer::from_str(rest)).ok()
        });
        self.added.splice(..0, listed.into_iter().flatten());
    }

    pub(super) fn flag(&self, name: &str) -> Option<bool> {
        self.config.get(name)?.as_bool()
    }

    /// `GPT2` for `GPT2TokenizerFast`, and so on.
    pub(super) fn class(&self) -> Option<&str> {
        Some(self.config.get("tokenizer_class")?.as_str()?.trim_end_matches("Fast").trim_end_matches("Tokenizer"))
    }

    fn token(&self, name: &str) -> Option<&str> {
        content(self.config.get(name)?)
    }

    pub(super) fn apply(self, parts: &mut Parts, options: &TokenizerOptions) -> Result<()> {
        // Gemma and Qwen have `</s>` too, as ordinary text.
        let usual =
            |id: fn(&Parts, &str) -> Option<u32>| USUAL_END_TOKENS.into_iter().find(|text| id(parts, text).is_some());
        let usual_end = || usual(Parts::special).or_else(|| usual(Parts::id));
        let end = self.token("eos_token").or_else(usual_end);
        self.add_tokens(parts, end);
        let end_id = end.and_then(|text| parts.id(text));
        match parts.style {
            Style::T5 => {
                sentinels::place(&mut parts.vocabulary, &mut parts.added_tokens, options, self.extra_ids())?;
                if parts.after.is_empty() {
                    parts.after.push(end_id.unwrap_or(1));
                }
                parts.end_tokens.extend(parts.after.last());
            }
            Style::Causal => {
                if let Some(adds) = self.flag("add_eos_token") {
                    parts.after = Vec::from_iter(end_id.filter(|_| adds));
                }
                parts.end_tokens.extend(end_id);
                match (self.flag("add_bos_token"), self.token("bos_token").and_then(|text| parts.id(text))) {
                    (Some(false), _) => parts.before.clear(),
                    (Some(true), Some(start)) => parts.before = vec![start],
                    _ => {}
                }
            }
        }
        parts.splits_special = self.flag("split_special_tokens") == Some(true);
        let known =
            |id: u32| (id as usize) < parts.vocabulary.len() || parts.added_tokens.iter().any(|token| token.id == id);
        if let Some(id) = parts.before.iter().chain(&parts.after).find(|&&id| !known(id)) {
            return Err(damaged(format_args!("it adds the id {id} to each prompt, but has no such piece")));
        }
        parts.chat_template = self.chat_template(end);
        Ok(())
    }

    /// With every `*_token` of the settings as a variable.
    fn chat_template(&self, end: Option<&str>) -> Option<ChatTemplate> {
        let (source, path) = self.chat_template.as_ref()?;
        let extra = self.config.get("extra_special_tokens").and_then(Value::as_object);
        let named = self.config.iter().chain(extra.into_iter().flatten()).filter(|(name, _)| name.ends_with("_token"));
        let named = named.filter_map(|(name, token)| Some((&**name, content(token)?)));
        let tokens = named.chain(end.map(|text| ("eos_token", text))).map(|(name, text)| (name.into(), text.into()));
        Some(ChatTemplate::new(source.clone(), path, tokens.collect()))
    }

    /// Leaves one added token for each text. A special token that has no id anywhere has no row in the model either.
    fn add_tokens(&self, parts: &mut Parts, end: Option<&str>) {
        let mut added_tokens = BTreeMap::new();
        let (own, added) = (std::mem::take(&mut parts.added_tokens), self.added.iter().cloned());
        // `tokenizer.json` describes its tokens in full; SentencePiece knows less of them than the side files do.
        let ordered: Vec<_> = match parts.model {
            Model::Pipeline(_) => own.into_iter().chain(added).collect(),
            Model::SentencePiece(_) | Model::LongestMatch(_) => added.chain(own).collect(),
        };
        for token in ordered {
            added_tokens.entry(token.content.clone()).or_insert(token);
        }
        let lists = ["additional_special_tokens", "extra_special_tokens"];
        let listed =
            lists.into_iter().filter_map(|name| self.config.get(name)?.as_array()).flatten().filter_map(content);
        for text in NAMED_TOKENS.into_iter().filter_map(|name| self.token(name)).chain(end).chain(listed) {
            if let Some(token) = added_tokens.get_mut(text) {
                token.special = true;
            } else if let Some(id) = parts.vocabulary.id(text) {
                added_tokens.insert(text.to_owned(), AddedToken::new(id, text, true));
            }
        }
        parts.added_tokens = added_tokens.into_values().collect();
    }

    fn extra_ids(&self) -> Option<usize> {
        let stated = self.config.get("extra_ids").and_then(|count| usize::deserialize(count).ok());
        stated.or(match self.class() {
            Some("T5") => Some(100),
            Some("ByT5") => Some(125),
            _ => None,
        })
    }
}

/// A token is written as its text, or as an object that holds it.
fn content(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token["content"].as_str())
}

/// A model with several templates lists them by name.
fn default_template(templates: &Value) -> Option<&str> {
    match templates.as_array() {
        Some(named) => named.iter().find(|entry| entry["name"] == "default")?["template"].as_str(),
        None => templates.as_str(),
    }
}

/// Empty if there is no such file.
fn object(path: &Path) -> Result<Map<String, Value>> {
    if !is_present(path) {
        return Ok(Map::new());
    }
    check_side_file(path).and_then(|()| read_json(path))
}

fn invalid(path: &Path, cause: serde_json::Error) -> Diagnostic {
    file_error(path, format!("these are not valid tokenizer settings ({cause}); download or copy the file again"))
}
