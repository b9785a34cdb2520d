//! The flags of generation.

use anyhow::Result;
use clap::Args;
use clap::builder::RangedU64ValueParser;
use relume::{Completion, EarlyStopping, FinishReason, GenerateOptions, Model};

use super::UsageError;
use crate::wording::Flags;

/// How tokens are chosen. A flag that is given overrules the checkpoint's `generation_config.json`.
#[derive(Args)]
#[command(next_help_heading = "Generation")]
pub struct Sampling {
    /// The most tokens in an answer [default: the model's own, up to 512; in a chat, no such cap]
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<usize>,
    /// Let no end token come before N others [default: the model's own]
    #[arg(long, value_name = "N", alias = "min-new-tokens")]
    min_tokens: Option<usize>,
    /// End an answer at this text; may be given more than once
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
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
        options.length_penalty = self.length_penalty.unwrap_or(options.length_penalty);
        options.early_stopping = self.early_stopping;
        options.ignore_generation_config = self.ignore_generation_config;
        options.check().map_err(|error| UsageError(error.worded(&Flags)))?;
        Ok(options)
    }

    /// Why an answer ended early, unless the user asked for that.
    pub fn cut_short(&self, completion: &Completion, model: &Model) -> Option<String> {
        let tokens = completion.tokens.len();
        if completion.finish_reason != FinishReason::Length || self.max_tokens == Some(tokens) {
            None
        } else if model.fills_context(completion) {
            Some(format!("stopped because the model's context of {} tokens is full", model.context()))
        } else {
            Some(format!("stopped at {tokens} tokens; --max-tokens allows more"))
        }
    }
}
