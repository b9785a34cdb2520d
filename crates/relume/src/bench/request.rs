//! Times the code that generation runs.

use std::time::Instant;

use relume_generate::{offline, step_all};

use super::{BenchOptions, Clock, Timings, milliseconds};
use crate::{Error, GenerateOptions, Model, Result};

impl Model {
    pub(super) fn bench(&self, clock: Clock<'_>) -> Result<Timings> {
        let &BenchOptions { prompt_tokens, new_tokens, batch, .. } = clock.options;
        let loaded = clock.loaded(format!("prompt {prompt_tokens}, answer {new_tokens}, batch {batch}"), &self.engine);
        let (vocabulary, context) = (self.facts().vocabulary, self.context());
        let fed = if self.generator().decoder_start()?.is_some() { 1 } else { prompt_tokens };
        if prompt_tokens.max(fed.saturating_add(new_tokens - 1)) > context {
            return Err(Error::input(format!(
                "{prompt_tokens} tokens in and {new_tokens} out do not fit the model's context of {context}; ask for fewer"
            )));
        }
        let prompt =
            |row| (0..prompt_tokens).map(|i| ((100 + (977 * row + 131 * i) % 20_000) % vocabulary) as u32).collect();
        let prompts: Vec<Vec<u32>> = (0..batch).map(prompt).collect();

        self.time(&prompts, new_tokens.min(2))?;
        let run = || self.time(&prompts, new_tokens).map(|[first, all]| [first, all - first, all]);
        let ([prefill_ms, decode_ms, latency_ms], runs) = clock.medians(run)?;
        let rate = |tokens: usize, ms: f64| (tokens > 0).then(|| 1e3 * (batch * tokens) as f64 / ms);
        let timings = Timings {
            prefill_tokens_per_s: rate(prompt_tokens, prefill_ms),
            decode_tokens_per_s: rate(new_tokens - 1, decode_ms),
            latency_ms,
            runs,
            ..loaded
        };
        clock.finish(timings, &self.engine, || run().map(|[.., all]| all))
    }

    /// The milliseconds until the first token, and until the last.
    fn time(&self, prompts: &[Vec<u32>], max_tokens: usize) -> Result<[f64; 2]> {
        let mut options = GenerateOptions::default();
        (options.max_tokens, options.ignore_eos, options.ignore_generation_config) = (max_tokens, true, true);
        let start = Instant::now();
        let mut scheduler = self.scheduler(&offline(prompts.len(), 0))?;
        prompts.iter().try_for_each(|prompt| scheduler.submit(prompt, &options).map(drop))?;
        step_all(&mut scheduler, |_, _| {})?;
        let first = milliseconds(start);
        (1..max_tokens).try_for_each(|_| step_all(&mut scheduler, |_, _| {}))?;
        Ok([first, milliseconds(start)])
    }
}
