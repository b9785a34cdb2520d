//! The flags of generation.

use anyhow::Result;
use clap::Args;
use relume::GenerateOptions;

use super::UsageError;

/// How tokens are chosen.
#[derive(Args)]
#[command(next_help_heading = "Generation")]
pub struct Sampling {
    /// The most tokens in an answer [default: 512; in a chat, no limit]
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<usize>,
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
    /// Above 1, makes tokens that have occurred less likely
    #[arg(long, value_name = "X", default_value_t = 1.0)]
    repetition_penalty: f32,
    /// Make sampling repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl Sampling {
    /// `adjust` sets what only some commands have.
    pub fn options(&self, adjust: impl FnOnce(&mut GenerateOptions)) -> Result<GenerateOptions> {
        let mut options = GenerateOptions::default();
        adjust(&mut options);
        options.max_tokens = self.max_tokens.unwrap_or(options.max_tokens);
        options.stop.clone_from(&self.stop);
        options.ignore_eos = self.ignore_eos;
        (options.temperature, options.seed) = (self.temperature, self.seed);
        (options.top_k, options.top_p, options.min_p) = (self.top_k, self.top_p, self.min_p);
        options.repetition_penalty = self.repetition_penalty;
        options.check().map_err(|error| UsageError(error.to_string()))?;
        Ok(options)
    }
}
