//! The flags of generation.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use clap::builder::RangedU64ValueParser;
use relume::{Completion, Constraint, EarlyStopping, FinishReason, GenerateOptions, Model};

use super::UsageError;
use crate::wording::Flags;

/// How tokens are chosen. A flag that is given overrules the checkpoint's `generation_config.json`.
#[derive(Args)]
#[command(next_help_heading = "Generation")]
pub struct Sampling {
    /// The most tokens in an answer [default: the model's own, up to 512; in a chat, no such cap]
    #[arg(long, value_name = "N", alias = "max-new-tokens")]
    pub max_tokens: Option<usize>,
    /// Let no end token come before N others [default: the model's own]
    #[arg(long, value_name = "N", alias = "min-new-tokens")]
    min_tokens: Option<usize>,
    /// End an answer at this text; may be given more than once
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Answer in JSON that is valid under the schema in this file
    #[arg(long, value_name = "FILE", group = "constraint")]
    json_schema: Option<PathBuf>,
    /// Answer with a text that this regular expression matches as a whole
    #[arg(long, value_name = "R", group = "constraint", allow_hyphen_values = true)]
    regex: Option<String>,
    /// Answer with one of these; \, is a comma within a choice
    #[arg(long, value_name = "A,B,C", group = "constraint", allow_hyphen_values = true)]
    choices: Option<String>,
    /// Go on past the end token
    #[arg(long)]
    ignore_eos: bool,
    /// Sample, with the logits divided by this [default: greedy; 1 with --top-k, --top-p or --min-p]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Sample among the K likeliest tokens
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample among the likeliest tokens that have this much probability together
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Sample among the tokens that have this share of the likeliest one's probability
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Above 1, makes tokens that have occurred less likely [default: the model's own, or 1]
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f32>,
    /// Never repeat a run of N tokens; 0 allows all [default: the model's own]
    #[arg(long, value_name = "N")]
    no_repeat_ngram_size: Option<usize>,
    /// Make sampling repeatable
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// Search with so many beams, as transformers does [default: the model's own, or 1]
    #[arg(long, value_name = "N", alias = "num-beams", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    pub beams: Option<usize>,
    /// Give the N best answers of a search with at least N beams
    #[arg(long, value_name = "N", alias = "num-return-sequences", default_value_t = 1, hide_default_value = true)]
    pub n_best: usize,
    /// Divide a finished beam's log-likelihood by its length to this power [default: the model's own, or 1]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    length_penalty: Option<f32>,
    /// When beam search ends, as in transformers [default: the model's own, or false]
    #[arg(long, value_name = "true|false|never")]
    early_stopping: Option<EarlyStopping>,
    /// Apply none of the rules in the model's generation_config.json
    #[arg(long)]
    ignore_generation_config: bool,
}

impl Sampling {
    /// `adjust` sets what only some commands have.
    pub fn options(&self, adjust: impl FnOnce(&mut GenerateOptions)) -> Result<GenerateOptions> {
        let mut options = GenerateOptions::default();
        adjust(&mut options);
        options.max_tokens = self.max_tokens.unwrap_or(options.max_tokens);
        (options.max_tokens_is_default, options.min_tokens) = (self.max_tokens.is_none(), self.min_tokens);
        options.stop.clone_from(&self.stop);
        options.ignore_eos = self.ignore_eos;
        (options.temperature, options.seed) = (self.temperature, self.seed);
        (options.top_k, options.top_p, options.min_p) = (self.top_k, self.top_p, self.min_p);
        options.repetition_penalty = self.repetition_penalty.unwrap_or(options.repetition_penalty);
        options.no_repeat_ngram_size = self.no_repeat_ngram_size;
        options.beams = self.beams.unwrap_or(options.beams);
        (options.n_best, options.constraint) = (self.n_best, self.constraint()?);
        options.length_penalty = self.length_penalty.unwrap_or(options.length_penalty);
        options.early_stopping = self.early_stopping;
        options.ignore_generation_config = self.ignore_generation_config;
        options.check().map_err(|error| UsageError(error.worded(&Flags)))?;
        Ok(options)
    }

    fn constraint(&self) -> Result<Option<Constraint>> {
        if let Some(path) = &self.json_schema {
            let unreadable = |error| relume::Error::at(path, format!("it is not JSON ({error})"));
            let schema = serde_json::from_str(&relume::read_text(path)?).map_err(unreadable)?;
            return Ok(Some(Constraint::json_schema(&schema).map_err(|error| relume::Error::at(path, error))?));
        }
        let constraint = self.regex.as_deref().map(Constraint::regex).or(self.choices.as_deref().map(choices));
        Ok(constraint.transpose().map_err(|error| UsageError(error.worded(&Flags)))?)
    }

    /// Why an answer ended early, unless the user asked for that.
    pub fn cut_short(&self, completion: &Completion, model: &Model) -> Option<String> {
        let tokens = completion.tokens.len();
        let is_constrained = self.json_schema.is_some() || self.regex.is_some() || self.choices.is_some();
        if completion.finish_reason != FinishReason::Length || (self.max_tokens == Some(tokens) && !is_constrained) {
            None
        } else if model.fills_context(completion) {
            Some(format!("stopped because the model's context of {} tokens is full", model.context()))
        } else {
            Some(format!("stopped at {tokens} tokens; --max-tokens allows more"))
        }
    }
}

/// The spaces around a comma are no part of a choice.
fn choices(list: &str) -> relume::Result<Constraint> {
    // No argument can hold a NUL.
    let list = list.replace("\\,", "\0");
    Constraint::choices(list.split(',').map(|choice| choice.trim().replace('\0', ",")))
}
