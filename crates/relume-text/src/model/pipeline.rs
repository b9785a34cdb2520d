//! The stages of a `tokenizer.json`. The `tokenizers` library normalises and pre-tokenizes.
//!
//! BPE and Unigram are our own, because the library's would slow every start. On one AMD EPYC core it takes 99 ms to
//! load SmolLM2's file and 64 ms for Flan-T5's, where these take 33 ms and 16 ms.

use base64::prelude::{BASE64_STANDARD, Engine};
use relume_diagnostic::{Result, catch_panic};
use serde::Deserialize;
use serde_json::Value;
use tokenizers::normalizer::Range;
use tokenizers::{
    NormalizedString, Normalizer, NormalizerWrapper, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer,
    PreTokenizerWrapper,
};

use super::{CharacterMap, Input, Segmenter};
use crate::added_tokens::{AddedToken, AddedTokens, Fragment};
use crate::error::{damaged, unsupported};
use crate::vocabulary::Vocabulary;

/// Of normalisers and pre-tokenizers. Real files have a handful.
const MAX_STEPS: usize = 64;
/// No real step makes a text this many times longer; a chain of steps that do would exhaust memory.
const MAX_GROWTH: usize = 64;

enum Normalization {
    /// The library's version trusts the map, and differs from SentencePiece on combining marks.
    Map(CharacterMap),
    Library(NormalizerWrapper),
}

pub(crate) struct Pipeline {
    normalizers: Vec<Normalization>,
    /// Whitespace at the ends of the normalised text is dropped, as SentencePiece does.
    pub trim: bool,
    pub(super) normalized_tokens: AddedTokens,
    pre_tokenizers: Vec<PreTokenizerWrapper>,
    pub segmenter: Segmenter,
}

/// The steps of a stage in order, with nested sequences flattened.
pub(crate) fn steps(stage: &Value) -> Vec<&Value> {
    let nested =
        ["normalizers", "pretokenizers", "processors", "decoders"].iter().find_map(|key| stage[key].as_array());
    match nested {
        Some(sequence) => sequence.iter().flat_map(steps).collect(),
        None if stage.is_null() => Vec::new(),
        None => vec![stage],
    }
}

impl Pipeline {
    pub(crate) fn new(normalizer: &Value, pre_tokenizer: &Value, segmenter: Segmenter) -> Result<Self> {
        let (normalizers, pre_tokenizers) = (steps(normalizer), steps(pre_tokenizer));
        if normalizers.len() + pre_tokenizers.len() > MAX_STEPS {
            return Err(unsupported(format_args!("a tokenizer of more than {MAX_STEPS} steps")));
        }
        Ok(Self {
            normalizers: normalizers.into_iter().map(Normalization::new).collect::<Result<_>>()?,
            trim: false,
            normalized_tokens: AddedTokens::default(),
            pre_tokenizers: pre_tokenizers.into_iter().map(library_step).collect::<Result<_>>()?,
            segmenter,
        })
    }

    /// Takes from `added_tokens` those that are to be found in normalised text.
    pub(crate) fn take_normalized(&mut self, added_tokens: &mut Vec<AddedToken>) -> Result<()> {
        let mut adopted: Vec<_> = added_tokens.extract_if(.., |token| token.normalized).collect();
        for token in &mut adopted {
            token.content = self.normalize(&token.content)?;
        }
        self.normalized_tokens = AddedTokens::new(adopted)?;
        Ok(())
    }

    pub(super) fn encode(&self, vocabulary: &Vocabulary, input: Input<'_>, ids: &mut Vec<u32>) -> Result<()> {
        let text = self.normalize(input.text)?;
        for fragment in self.normalized_tokens.split(if self.trim { text.trim() } else { &text }) {
            match fragment {
                Fragment::Token { id, .. } => ids.push(id),
                Fragment::Text { text, first: is_first } => {
                    let words = self.split(&input.unguarded(text), input.opens_prompt && is_first)?;
                    for (word, ..) in words.get_splits(OffsetReferential::Normalized, OffsetType::None) {
                        self.segmenter.encode(vocabulary, word, ids)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// The rules that it took over from a SentencePiece file.
    pub(crate) fn character_map(&self) -> Option<&CharacterMap> {
        self.normalizers.iter().find_map(|step| if let Normalization::Map(map) = step { Some(map) } else { None })
    }

    /// The pre-tokens of `text`.
    pub(crate) fn words(&self, text: &str) -> Result<Vec<String>> {
        let words = self.split(&self.normalize(text)?, true)?;
        Ok(words.get_splits(OffsetReferential::Normalized, OffsetType::None).iter().map(|word| word.0.into()).collect())
    }

    pub(super) fn normalize(&self, text: &str) -> Result<String> {
        let mut normalized = text.to_owned();
        for step in &self.normalizers {
            normalized = match step {
                Normalization::Map(map) => map.apply(&normalized).collect(),
                Normalization::Library(step) => call_library(|| {
                    let mut text = NormalizedString::from(normalized);
                    step.normalize(&mut text)?;
                    Ok(text.get().to_owned())
                })?,
            };
            check_growth(text, normalized.len())?;
        }
        Ok(normalized)
    }

    fn split(&self, text: &str, first: bool) -> Result<PreTokenizedString> {
        // The library tells the start of a prompt by its offset, so later text is given one.
        let later = || NormalizedString::from(format!(" {text}")).slice(Range::Original(1..));
        let mut words = PreTokenizedString::from((!first).then(later).flatten().unwrap_or_else(|| text.into()));
        for pre_tokenizer in &self.pre_tokenizers {
            call_library(|| pre_tokenizer.pre_tokenize(&mut words))?;
            let splits = words.get_splits(OffsetReferential::Normalized, OffsetType::None);
            check_growth(text, splits.iter().map(|(word, ..)| word.len()).sum())?;
        }
        Ok(words)
    }
}

impl Normalization {
    fn new(step: &Value) -> Result<Self> {
        if step["type"] == "Precompiled" || step.get("precompiled_charsmap").is_some() {
            let map = BASE64_STANDARD.decode(step["precompiled_charsmap"].as_str().unwrap_or_default());
            return CharacterMap::new(&map.map_err(damaged)?).map(Self::Map);
        }
        library_step(step).map(Self::Library)
    }
}

fn library_step<'a, T: Deserialize<'a>>(step: &'a Value) -> Result<T> {
    // Growth shows only after a step, which could by then have put this in for every character.
    if [&step["content"], &step["prepend"]].into_iter().filter_map(Value::as_str).any(|text| text.len() > MAX_GROWTH) {
        return Err(unsupported(format_args!("a tokenizer step that inserts over {MAX_GROWTH} bytes")));
    }
    call_library(|| Ok(T::deserialize(step)))?
        .map_err(|cause| unsupported(format_args!("the tokenizer step {} ({cause})", step["type"])))
}

fn check_growth(text: &str, grown: usize) -> Result<()> {
    if grown > (text.len() + 1) * MAX_GROWTH { Err(damaged("its rules inflate the text")) } else { Ok(()) }
}

/// The library panics on some senseless settings, such as words of length zero.
fn call_library<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    catch_panic(call).ok_or_else(|| damaged("one of its steps cannot run"))?.map_err(damaged)
}
