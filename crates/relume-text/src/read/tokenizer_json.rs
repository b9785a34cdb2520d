//! Hugging Face's `tokenizer.json`.

use relume_diagnostic::{Diagnostic, Result, message, setting};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::Parts;
use super::json::{self, Merge, Text};
use super::settings::Settings;
use crate::added_tokens::AddedToken;
use crate::error::{damaged, unsupported};
use crate::model::{Algorithm, Fallback, Merges, Model, Pipeline, Segmenter, Unigram, steps};
use crate::stream::Decoder;
use crate::tokenizer::Style;
use crate::vocabulary::{Kind, Vocabulary, spelled_byte};

/// Real files add one or two. A template may name a long list many times.
const MAX_SPECIAL_IDS: usize = 256;

#[derive(Default, Deserialize)]
#[serde(default)]
struct File<'a> {
    added_tokens: Vec<AddedToken>,
    normalizer: Value,
    pre_tokenizer: Value,
    post_processor: Value,
    decoder: Value,
    #[serde(borrow)]
    model: Option<Tables<'a>>,
}

#[derive(Deserialize)]
struct Tables<'a> {
    /// Old files leave it out.
    #[serde(rename = "type")]
    name: Option<String>,
    #[serde(borrow)]
    vocab: &'a RawValue,
    #[serde(borrow)]
    merges: Option<&'a RawValue>,
    unk_id: Option<u32>,
    unk_token: Option<String>,
    fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

pub(super) fn read(text: &str, style: Style, settings: &Settings) -> Result<Parts> {
    let mut file: File = json::parse(text)?;
    let tables = file.model.take().ok_or_else(|| {
        let remedy = message!("give tokenizer.json with {}", setting("tokenizer"));
        Diagnostic::file("this JSON file holds no vocabulary").remedy(remedy)
    })?;
    let (mut vocabulary, segmenter) = match (tables.name.as_deref(), tables.merges) {
        (Some("BPE") | None, Some(merges)) => bpe(&tables, merges)?,
        (Some("Unigram") | None, None) if tables.vocab.get().starts_with('[') => unigram(&tables)?,
        (Some("BPE" | "Unigram"), _) => return Err(damaged("its tables do not fit its type")),
        (name, _) => return Err(unsupported(format_args!("a {} tokenizer", name.unwrap_or("word-level")))),
    };
    if segmenter.fallback.bytes {
        for id in 0..vocabulary.len() as u32 {
            if spelled_byte(vocabulary.text(id)).is_some() {
                vocabulary.set_kind(id, Kind::Byte);
            }
        }
    }
    let mut decoder = decoder(&file.decoder, &file.pre_tokenizer)?;
    if matches!(segmenter.algorithm, Algorithm::Merges(_)) {
        file.apply_prefix_settings(settings, &mut decoder);
    }
    let model = Model::Pipeline(Pipeline::new(&file.normalizer, &file.pre_tokenizer, segmenter)?);
    let (before, after) = special_ids(&file.post_processor)?;
    Ok(Parts { added_tokens: file.added_tokens, before, after, ..Parts::new(style, vocabulary, model, decoder) })
}

impl File<'_> {
    /// In transformers, the tokenizer's class and its `add_prefix_space` and `legacy` overrule the file's own steps.
    fn apply_prefix_settings(&mut self, settings: &Settings, decoder: &mut Decoder) {
        let prefix = settings.flag("add_prefix_space");
        // `AutoTokenizer` disregards the class for these.
        let keeps_file = matches!(settings.model_type.as_deref(), Some("mistral" | "phi3"));
        match (settings.class(), decoder, prefix) {
            (Some("Llama"), Decoder::Metaspace { prefixed }, _) if !keeps_file => {
                *prefixed = prefix != Some(false);
                let scheme = match (*prefixed, settings.flag("legacy")) {
                    (false, _) => "never",
                    (true, Some(true)) => "always",
                    (true, _) => "first",
                };
                self.normalizer = Value::Null;
                self.pre_tokenizer =
                    json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
            }
            (Some("GPT2" | "CodeGen" | "Roberta" | "Qwen2" | "GPTNeoX"), Decoder::ByteLevel, Some(prefix)) => {
                let with_prefix = |step: &Value| {
                    let mut step = step.clone();
                    if step["type"] == "ByteLevel" {
                        step["add_prefix_space"] = prefix.into();
                    }
                    step
                };
                let all: Value = steps(&self.pre_tokenizer).into_iter().map(with_prefix).collect();
                self.pre_tokenizer = json!({"pretokenizers": all});
            }
            _ => {}
        }
    }
}

fn bpe(tables: &Tables, merges: &RawValue) -> Result<(Vocabulary, Segmenter)> {
    if [&tables.continuing_subword_prefix, &tables.end_of_word_suffix]
        .into_iter()
        .flatten()
        .any(|mark| !mark.is_empty())
    {
        return Err(unsupported("BPE with a subword prefix or an end-of-word suffix"));
    }
    let vocabulary = json::pieces(tables.vocab.get())?;
    let merges: Vec<Merge> = json::parse(merges.get())?;
    let merges = Merges::new(&vocabulary, merges.iter().map(Merge::pair), tables.ignore_merges == Some(true))?;
    let fallback = Fallback {
        unknown: tables.unk_token.as_deref().and_then(|token| vocabulary.id(token)),
        fuse: tables.fuse_unk == Some(true),
        bytes: tables.byte_fallback == Some(true),
        skip: tables.unk_token.is_none(),
    };
    Ok((vocabulary, Segmenter { algorithm: Algorithm::Merges(merges), fallback }))
}

fn unigram(tables: &Tables) -> Result<(Vocabulary, Segmenter)> {
    let (mut vocabulary, mut scores) = (Vocabulary::default(), Vec::new());
    for (Text(text), score) in json::parse::<Vec<(Text, f32)>>(tables.vocab.get())? {
        vocabulary.push(&text, Kind::Normal)?;
        scores.push(score);
    }
    vocabulary.index()?;
    let unknown = tables.unk_id.filter(|&id| (id as usize) < vocabulary.len());
    let fallback = Fallback { unknown, fuse: true, bytes: tables.byte_fallback == Some(true), skip: false };
    let algorithm = Algorithm::Unigram(Unigram::new(&vocabulary, scores)?);
    Ok((vocabulary, Segmenter { algorithm, fallback }))
}

/// Without a decoder, the pre-tokenizer shows how the pieces were spelled.
fn decoder(decoder: &Value, pre_tokenizer: &Value) -> Result<Decoder> {
    let mut prefixed = false;
    for step in steps(if decoder.is_null() { pre_tokenizer } else { decoder }) {
        match step["type"].as_str() {
            Some("ByteLevel") => return Ok(Decoder::ByteLevel),
            Some("Metaspace") if step["replacement"] == "▁" => {
                prefixed = step["add_prefix_space"] != false && step["prepend_scheme"] != "never";
            }
            Some("Strip") if step["content"] == " " && step["stop"] == 0 => prefixed = step["start"] != 0,
            Some("Replace") if step["pattern"]["String"] == "▁" && step["content"] == " " => {}
            Some("ByteFallback" | "Fuse") => {}
            _ if decoder.is_null() => {}
            _ => return Err(unsupported(format_args!("this form of the decoder {}", step["type"]))),
        }
    }
    Ok(Decoder::Metaspace { prefixed })
}

/// The ids that go before and after a single text.
fn special_ids(post_processor: &Value) -> Result<(Vec<u32>, Vec<u32>)> {
    let (mut before, mut after) = (Vec::new(), Vec::new());
    for step in steps(post_processor) {
        match step["type"].as_str() {
            Some("ByteLevel") => {}
            Some("RobertaProcessing" | "BertProcessing") => {
                before.push(u32::deserialize(&step["cls"][1]).map_err(damaged)?);
                after.push(u32::deserialize(&step["sep"][1]).map_err(damaged)?);
            }
            Some("TemplateProcessing") => {
                let mut side = &mut before;
                let mut other_side = Some(&mut after);
                for item in step["single"].as_array().into_iter().flatten() {
                    if side.len() > MAX_SPECIAL_IDS {
                        return Err(damaged(format_args!("it adds over {MAX_SPECIAL_IDS} ids to each prompt")));
                    }
                    match item["SpecialToken"]["id"].as_str() {
                        Some(name) => {
                            side.extend(
                                Vec::<u32>::deserialize(&step["special_tokens"][name]["ids"]).map_err(damaged)?,
                            );
                        }
                        None => side = other_side.take().ok_or_else(|| damaged("its template has two texts"))?,
                    }
                }
            }
            _ => return Err(unsupported(format_args!("the post-processor {}", step["type"]))),
        }
    }
    Ok((before, after))
}
