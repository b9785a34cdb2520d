//! What a checkpoint's `generation_config.json` says about decoding, apart from sampling.

use std::collections::BTreeMap;

use relume_diagnostic::{Diagnostic, Result, message, setting};
use relume_formats::Settings;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::options::{EarlyStopping, MAX_BEAMS};

/// The keys of transformers' `GenerationConfig` that can change a greedy answer, each with the number or flag that
/// turns it off. So does null, or an empty list. The end and start tokens are part of a family's own config.
const KEYS: [(&str, Option<f64>); 31] = [
    ("bad_words_ids", None),
    ("begin_suppress_tokens", None),
    ("constraints", None),
    ("dola_layers", None),
    ("early_stopping", Some(0.0)),
    ("encoder_no_repeat_ngram_size", Some(0.0)),
    ("encoder_repetition_penalty", Some(1.0)),
    ("exponential_decay_length_penalty", None),
    ("force_words_ids", None),
    ("forced_bos_token_id", None),
    ("forced_decoder_ids", None),
    ("forced_eos_token_id", None),
    ("guidance_scale", Some(1.0)),
    ("length_penalty", Some(1.0)),
    // transformers' own default, which it wrote into many files whose authors chose no limit.
    ("max_length", Some(20.0)),
    ("max_new_tokens", None),
    ("max_time", None),
    ("min_length", Some(0.0)),
    ("min_new_tokens", None),
    ("no_repeat_ngram_size", Some(0.0)),
    ("num_beam_groups", Some(1.0)),
    ("num_beams", Some(1.0)),
    ("penalty_alpha", Some(0.0)),
    ("remove_invalid_values", Some(0.0)),
    ("renormalize_logits", Some(0.0)),
    ("repetition_penalty", Some(1.0)),
    ("sequence_bias", None),
    ("stop_strings", None),
    ("suppress_tokens", None),
    ("token_healing", Some(0.0)),
    ("watermarking_config", None),
];

/// The one rule that GGUF has a key for.
pub const GGUF_SUPPRESS_TOKENS: &str = "tokenizer.ggml.suppress_tokens";

/// The keys that are refused, with what each asks for.
const UNSUPPORTED: [(&str, &str); 9] = [
    ("constraints", "constrained beam search"),
    ("dola_layers", "DoLa decoding"),
    ("force_words_ids", "constrained beam search"),
    ("guidance_scale", "classifier-free guidance"),
    ("max_time", "a time limit"),
    ("num_beam_groups", "diverse beam search"),
    ("penalty_alpha", "contrastive search"),
    ("token_healing", "token healing"),
    ("watermarking_config", "a watermark"),
];

/// The keys of a checkpoint that change a greedy answer, as its file spells them.
pub struct StatedRules {
    /// The name of that file.
    pub file: &'static str,
    /// Only those that are turned on.
    pub keys: Map<String, Value>,
}

impl StatedRules {
    /// As in transformers, `config.json` counts only where there is no `generation_config.json`.
    pub fn new(settings: &Settings) -> Self {
        if let Some(ids) = settings.header.as_ref().and_then(|header| header.get(GGUF_SUPPRESS_TOKENS)) {
            return Self { file: "the header", keys: Map::from_iter([("suppress_tokens".into(), ids.clone())]) };
        }
        let (generation_config, config) = (settings.generation.as_ref(), settings.config.as_ref());
        let file = if generation_config.is_some() { "generation_config.json" } else { "config.json" };
        let get = |key: &str| generation_config.or(config)?.get(key);
        let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from));
        let turned_on = |(key, off): (&str, Option<f64>)| {
            let value =
                get(key).filter(|value| !value.is_null() && value.as_array().is_none_or(|list| !list.is_empty()))?;
            (off.is_none() || number(value) != off).then(|| (key.to_owned(), value.clone()))
        };
        let mut keys: Map<_, _> = KEYS.into_iter().filter_map(turned_on).collect();

        // transformers reads each of these two only in one mode of decoding.
        let has_beams = keys.contains_key("num_beams");
        let samples = get("do_sample").and_then(Value::as_bool) == Some(true);
        let has_one_candidate = get("top_k").and_then(Value::as_u64).is_some_and(|k| k <= 1);
        keys.retain(|key, _| match key.as_str() {
            "num_beam_groups" => has_beams,
            "penalty_alpha" => !has_beams && !samples && !has_one_candidate,
            _ => true,
        });
        Self { file, keys }
    }

    /// The value of a key, which `check` turns down if it is not what it `must_be`.
    fn read<J: DeserializeOwned, T>(
        &self,
        key: &str,
        must_be: &str,
        check: impl Fn(J) -> Option<T>,
    ) -> Result<Option<T>> {
        let read = |value| J::deserialize(value).ok().and_then(&check);
        let fault = || self.fault(format!("{key} must be {must_be}"));
        self.keys.get(key).map(|value| read(value).ok_or_else(fault)).transpose()
    }

    fn fault(&self, cause: String) -> Diagnostic {
        let remedy =
            message!("change that file, or decode without its rules with {}", setting("ignore_generation_config"));
        Diagnostic::file(format!("{}: {cause}", self.file)).remedy(remedy)
    }
}

#[derive(serde::Deserialize)]
#[serde(untagged)]
enum OneOrMore<T> {
    One(T),
    More(Vec<T>),
}

impl<T> OneOrMore<T> {
    fn into_vec(self) -> Vec<T> {
        match self {
            Self::One(item) => vec![item],
            Self::More(items) => items,
        }
    }
}

/// The checked rules, under transformers' names. The default has none.
#[derive(Debug, Default)]
pub struct GenerationConfig {
    pub(super) max_length: Option<usize>,
    pub(super) max_new_tokens: Option<usize>,
    pub(super) min_length: usize,
    pub(super) min_new_tokens: Option<usize>,
    pub(super) stop_strings: Vec<String>,
    pub(super) num_beams: Option<usize>,
    pub(super) length_penalty: Option<f32>,
    pub(super) early_stopping: Option<EarlyStopping>,
    pub(super) repetition_penalty: Option<f32>,
    pub(super) encoder_repetition_penalty: Option<f32>,
    pub(super) no_repeat_ngram_size: Option<usize>,
    pub(super) encoder_no_repeat_ngram_size: usize,
    pub(super) sequence_bias: BTreeMap<Vec<u32>, f32>,
    pub(super) bad_words_ids: Vec<Vec<u32>>,
    pub(super) suppress_tokens: Vec<u32>,
    pub(super) begin_suppress_tokens: Vec<u32>,
    pub(super) forced_bos_token_id: Option<u32>,
    pub(super) forced_eos_token_id: Vec<u32>,
    /// By position among the decoder's inputs. A position without an id is free.
    pub(super) forced_decoder_ids: BTreeMap<usize, Option<u32>>,
    /// After how many new tokens the end token starts to gain, and by what factor with each.
    pub(super) exponential_decay_length_penalty: Option<(usize, f32)>,
    pub(super) remove_invalid_values: bool,
    pub(super) renormalize_logits: bool,
}

impl GenerationConfig {
    /// Checks the rules of a model with so many ids, and refuses those that are not implemented.
    pub fn new(stated: &StatedRules, vocabulary: usize) -> Result<Self> {
        if let Some((key, what)) = UNSUPPORTED.iter().find(|(key, _)| stated.keys.contains_key(*key)) {
            return Err(stated.fault(format!("{key} asks for {what}, which relume does not implement")));
        }
        let is_id = |id: &u32| (*id as usize) < vocabulary;
        let are_ids = |ids: &[u32]| !ids.is_empty() && ids.iter().all(is_id);
        let of_ids = |shape: &str| format!("{shape}, with ids below {vocabulary}");
        let count = |key| stated.read(key, "a whole number, 0 or more", Some::<usize>);
        let limit = |key| stated.read(key, "a whole number above 0", |n: usize| (n > 0).then_some(n));
        let flag = |key| stated.read(key, "true or false", Some::<bool>).map(|flag| flag == Some(true));
        let penalty = |key| stated.read(key, "a number above 0", |x: f32| (x > 0.0 && x.is_finite()).then_some(x));
        // transformers lets these two lists name ids that the model lacks.
        let suppressed = |key| {
            let known = |ids: Vec<i64>| Some(ids.into_iter().flat_map(u32::try_from).filter(is_id).collect::<Vec<_>>());
            stated.read(key, "a list of ids", known).map(Option::unwrap_or_default)
        };
        let biased = |(ids, bias): (Vec<u32>, Value)| {
            // Python writes -Infinity into JSON, which is read as text.
            let bias = bias.as_f64().or_else(|| bias.as_str()?.parse().ok()).filter(|bias| !bias.is_nan())?;
            are_ids(&ids).then_some((ids, (bias as f32).min(f32::MAX)))
        };
        let stops = |stops: OneOrMore<String>| Some(stops.into_vec()).filter(|all| !all.contains(&String::new()));
        let early_stopping = |value: Value| value.as_str().map_or(value.to_string(), str::to_owned).parse().ok();
        let forced = |pairs: Vec<(usize, Option<u32>)>| {
            pairs.iter().all(|(_, id)| id.as_ref().is_none_or(is_id)).then(|| pairs.into_iter().collect())
        };
        Ok(Self {
            max_length: limit("max_length")?,
            max_new_tokens: limit("max_new_tokens")?,
            min_length: count("min_length")?.unwrap_or(0),
            min_new_tokens: count("min_new_tokens")?,
            stop_strings: stated.read("stop_strings", "texts that are not empty", stops)?.unwrap_or_default(),
            num_beams: stated.read("num_beams", &format!("from 1 to {MAX_BEAMS}"), |beams: usize| {
                (1..=MAX_BEAMS).contains(&beams).then_some(beams)
            })?,
            length_penalty: stated.read("length_penalty", "a number", |x: f32| x.is_finite().then_some(x))?,
            early_stopping: stated.read("early_stopping", "true, false or \"never\"", early_stopping)?,
            repetition_penalty: penalty("repetition_penalty")?,
            encoder_repetition_penalty: penalty("encoder_repetition_penalty")?,
            no_repeat_ngram_size: count("no_repeat_ngram_size")?,
            encoder_no_repeat_ngram_size: count("encoder_no_repeat_ngram_size")?.unwrap_or(0),
            sequence_bias: stated
                .read("sequence_bias", &of_ids("a list of [[id, …], bias]"), |all: Vec<_>| {
                    all.into_iter().map(biased).collect()
                })?
                .unwrap_or_default(),
            bad_words_ids: stated
                .read("bad_words_ids", &of_ids("a list of [id, …]"), |words: Vec<Vec<u32>>| {
                    words.iter().all(|word| are_ids(word)).then_some(words)
                })?
                .unwrap_or_default(),
            suppress_tokens: suppressed("suppress_tokens")?,
            begin_suppress_tokens: suppressed("begin_suppress_tokens")?,
            forced_bos_token_id: stated.read("forced_bos_token_id", &of_ids("an id"), |id| Some(id).filter(is_id))?,
            forced_eos_token_id: stated
                .read("forced_eos_token_id", &of_ids("an id or a list"), |ids: OneOrMore<u32>| {
                    Some(ids.into_vec()).filter(|ids| are_ids(ids))
                })?
                .unwrap_or_default(),
            forced_decoder_ids: stated
                .read("forced_decoder_ids", &of_ids("a list of [position, id]"), forced)?
                .unwrap_or_default(),
            exponential_decay_length_penalty: stated.read(
                "exponential_decay_length_penalty",
                "[start, factor]",
                Some,
            )?,
            remove_invalid_values: flag("remove_invalid_values")?,
            renormalize_logits: flag("renormalize_logits")?,
        })
    }

    /// Whether any rule that no option overrules changes the logits.
    pub(super) fn changes_logits(&self) -> bool {
        let lists = [&self.suppress_tokens, &self.begin_suppress_tokens, &self.forced_eos_token_id];
        lists.iter().any(|ids| !ids.is_empty())
            || !self.sequence_bias.is_empty()
            || !self.bad_words_ids.is_empty()
            || !self.forced_decoder_ids.is_empty()
            || self.forced_bos_token_id.is_some()
            || self.encoder_repetition_penalty.is_some()
            || self.encoder_no_repeat_ngram_size > 0
            || self.exponential_decay_length_penalty.is_some()
    }
}
