//! The library's options, from keywords that are named as the command's flags are.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use relume::{ConvertOptions, EpisodeOptions, GenerateOptions, LoadOptions, OpenOptions, Quantize, TrainOptions};

use crate::checkpoint::Checkpoint;
use crate::failure::Failure;
use crate::keywords::{Keywords, extract};

const MOST_THREADS: usize = 1024;

pub fn open(given: &Bound<'_, PyDict>) -> PyResult<OpenOptions> {
    Keywords::read(given, |keywords, options: &mut OpenOptions| {
        keywords.set("step", &mut options.step)?;
        keywords.set("format", &mut options.format)?;
        keywords.set("revision", &mut options.revision)?;
        keywords.set("overrides", &mut options.overrides)?;
        keywords.set("allow_absent_chunks", &mut options.allow_absent_chunks)?;
        keywords.set("adapter", &mut options.adapter)?;
        keywords.set("time_state", &mut options.time_state)?;
        keywords.set("interpret", &mut options.interpret)?;
        keywords.set("optimizer_state", &mut options.optimizer_state)?;
        options.tokenizer = keywords.take::<PathBuf>("tokenizer")?.map(|path| path.to_string_lossy().into());
        Ok(())
    })
}

/// How to load, and where the guesses of speculation come from.
#[derive(Default)]
pub struct Loading {
    pub options: LoadOptions,
    pub draft: Option<Arc<relume::Checkpoint>>,
    pub lookup: bool,
}

pub fn load(given: &Bound<'_, PyDict>) -> PyResult<Loading> {
    Keywords::read(given, |keywords, Loading { options, draft, lookup }| {
        options.threads = threads(keywords)?;
        if let Some(device) = keywords.take::<String>("device")? {
            options.device = device.parse().map_err(Failure::from)?;
        }
        options.quantize = quantize(keywords)?;
        keywords.set("exact", &mut options.exact)?;
        keywords.set("bf16", &mut options.bf16)?;
        *draft = keywords.take::<Bound<'_, Checkpoint>>("draft")?.map(|draft| draft.get().inner.clone());
        keywords.set("lookup", lookup)
    })
}

fn threads(keywords: &mut Keywords<'_>) -> PyResult<Option<NonZeroUsize>> {
    match keywords.take("threads")? {
        Some(count) if !(1..=MOST_THREADS).contains(&count) => {
            Err(Failure::input(format!("threads must be from 1 to {MOST_THREADS}")).into())
        }
        count => Ok(count.and_then(NonZeroUsize::new)),
    }
}

pub fn generate(given: &Bound<'_, PyDict>) -> PyResult<GenerateOptions> {
    Keywords::read(given, |keywords, options: &mut GenerateOptions| {
        let max_tokens = keywords.take("max_tokens")?;
        options.max_tokens = max_tokens.unwrap_or(options.max_tokens);
        options.max_tokens_is_default = max_tokens.is_none();
        keywords.set("min_tokens", &mut options.min_tokens)?;
        options.stop = match keywords.take::<Bound<'_, PyAny>>("stop")? {
            Some(one) if one.is_instance_of::<PyString>() => vec![extract("stop", &one)?],
            Some(several) => extract("stop", &several)?,
            None => Vec::new(),
        };
        keywords.set("ignore_eos", &mut options.ignore_eos)?;
        keywords.set("temperature", &mut options.temperature)?;
        keywords.set("top_k", &mut options.top_k)?;
        keywords.set("top_p", &mut options.top_p)?;
        keywords.set("min_p", &mut options.min_p)?;
        keywords.set("repetition_penalty", &mut options.repetition_penalty)?;
        keywords.set("no_repeat_ngram_size", &mut options.no_repeat_ngram_size)?;
        keywords.set("presence_penalty", &mut options.presence_penalty)?;
        keywords.set("frequency_penalty", &mut options.frequency_penalty)?;
        options.logit_bias = keywords.take::<BTreeMap<_, _>>("logit_bias")?.into_iter().flatten().collect();
        keywords.set("seed", &mut options.seed)?;
        options.beams = keywords.take("beams")?.map_or(options.beams, NonZeroUsize::get);
        keywords.set("n_best", &mut options.n_best)?;
        crate::constraints::read(keywords, options)?;
        keywords.set("length_penalty", &mut options.length_penalty)?;
        if let Some(when) = keywords.take::<Bound<'_, PyAny>>("early_stopping")? {
            options.early_stopping = Some(when.str()?.to_cow()?.to_lowercase().parse().map_err(Failure::from)?);
        }
        keywords.set("ignore_generation_config", &mut options.ignore_generation_config)?;
        keywords.set("logprobs", &mut options.logprobs)?;
        keywords.set("prompt_logprobs", &mut options.prompt_logprobs)?;
        Ok(options.check().map_err(Failure::from)?)
    })
}

pub fn episode(given: &Bound<'_, PyDict>) -> PyResult<EpisodeOptions> {
    Keywords::read(given, |keywords, options: &mut EpisodeOptions| {
        keywords.set("dataset", &mut options.dataset)?;
        keywords.set("seed", &mut options.seed)?;
        keywords.set("execute", &mut options.execute)?;
        keywords.set("ensemble", &mut options.ensemble)?;
        keywords.set("crop", &mut options.crop)
    })
}

pub fn convert(given: &Bound<'_, PyDict>) -> PyResult<ConvertOptions> {
    Keywords::read(given, |keywords, options: &mut ConvertOptions| {
        keywords.set("to", &mut options.format)?;
        keywords.set("dtype", &mut options.dtype)?;
        keywords.set("quantize", &mut options.quantize)?;
        options.shard_bytes = keywords.take("shard_size")?.map(std::num::NonZeroU64::get);
        keywords.set("params_only", &mut options.params_only)?;
        keywords.set("force", &mut options.force)
    })
}

pub fn export(given: &Bound<'_, PyDict>) -> PyResult<relume::ExportOptions> {
    Keywords::read(given, |keywords, options: &mut relume::ExportOptions| {
        keywords.set("to", &mut options.format)?;
        keywords.set("dtype", &mut options.dtype)?;
        keywords.set("only", &mut options.only)?;
        keywords.set("params_only", &mut options.params_only)?;
        keywords.set("force", &mut options.force)
    })
}

pub fn train(given: &Bound<'_, PyDict>) -> PyResult<TrainOptions> {
    Keywords::read(given, |keywords, options: &mut TrainOptions| {
        keywords.set("steps", &mut options.steps)?;
        keywords.set("eval", &mut options.evaluation)?;
        keywords.set("eval_every", &mut options.evaluate_every)?;
        keywords.set("save_every", &mut options.save_every)?;
        keywords.set("keep", &mut options.keep)?;
        options.threads = threads(keywords)?;
        keywords.set("learning_rate", &mut options.learning_rate)?;
        keywords.set("lora", &mut options.lora)?;
        options.quantize = quantize(keywords)?;
        keywords.set("exact", &mut options.exact)?;
        (options.optimizer, options.schedule) = (named(keywords, "optimizer")?, named(keywords, "schedule")?);
        keywords.set("warmup_steps", &mut options.warmup_steps)?;
        keywords.set("weight_decay", &mut options.weight_decay)?;
        keywords.set("clip_norm", &mut options.clip_norm)?;
        keywords.set("chat", &mut options.chat)?;
        keywords.set("dropout", &mut options.dropout)?;
        keywords.set("z_loss", &mut options.z_loss)?;
        keywords.set("label_smoothing", &mut options.label_smoothing)?;
        keywords.set("reset_optimizer", &mut options.reset_optimizer)?;
        keywords.set("seed", &mut options.seed)?;
        keywords.set("column", &mut options.columns.prompt)?;
        keywords.set("template", &mut options.columns.template)?;
        keywords.set("target_column", &mut options.columns.target)?;
        keywords.set("span_corruption", &mut options.span_corruption)?;
        keywords.set("batch", &mut options.batch_size)?;
        keywords.set("input_length", &mut options.input_length)?;
        keywords.set("target_length", &mut options.target_length)?;
        keywords.set("pack", &mut options.pack)?;
        keywords.set("shuffle", &mut options.shuffle)?;
        keywords.set("microbatch_tokens", &mut options.microbatch_tokens)?;
        let policy = &mut options.policy;
        (policy.train, policy.head) = (named(keywords, "train")?, named(keywords, "head")?);
        keywords.set("window", &mut policy.window)?;
        keywords.set("horizon", &mut policy.horizon)?;
        keywords.set("image_sizes", &mut policy.image_sizes)?;
        (policy.modality, policy.normalization) = (named(keywords, "modality")?, named(keywords, "normalization")?);
        keywords.set("augment", &mut policy.augment)?;
        keys(keywords, &mut policy.keys)?;
        // The package takes this where it opens the model itself.
        let has_adapter = keywords.take::<std::path::PathBuf>("adapter")?.is_some();
        let faults = [
            (has_adapter, "this model is open already; give adapter= to relume.open"),
            (options.span_corruption && options.columns.target.is_some(), "span_corruption reads no target_column"),
        ];
        faults.into_iter().find(|(is_so, _)| *is_so).map_or(Ok(()), |(_, fault)| Err(Failure::input(fault).into()))
    })
}

/// Takes the keywords of `DatasetKeys`.
pub fn keys(keywords: &mut Keywords<'_>, keys: &mut relume::Keys) -> PyResult<()> {
    keywords.set("cameras", &mut keys.cameras)?;
    keywords.set("action_key", &mut keys.action_key)?;
    keywords.set("proprio_key", &mut keys.proprio_key)?;
    keywords.set("instruction_key", &mut keys.instruction_key)?;
    keywords.set("instruction", &mut keys.instruction)?;
    keywords.set("standardize", &mut keys.standardize)?;
    keys.action_mask =
        keywords.take::<Vec<f64>>("action_mask")?.map(|bits| bits.iter().map(|&bit| bit != 0.0).collect());
    keywords.set("held_out", &mut keys.held_out)
}

fn quantize(keywords: &mut Keywords<'_>) -> PyResult<Option<Quantize>> {
    Ok(match keywords.take::<String>("quantize")?.as_deref() {
        None => None,
        Some("q8") => Some(Quantize::Q8),
        Some("q4") => Some(Quantize::Q4),
        Some(other) => {
            return Err(Failure::input(format!("quantize is \"q8\" or \"q4\", and not {other:?}")).into());
        }
    })
}

/// One of an enum's values, by its name.
pub fn named<T: std::str::FromStr<Err = relume::Error>>(
    keywords: &mut Keywords<'_>,
    keyword: &'static str,
) -> PyResult<Option<T>> {
    Ok(keywords.take::<String>(keyword)?.map(|name| name.parse()).transpose().map_err(Failure::from)?)
}
