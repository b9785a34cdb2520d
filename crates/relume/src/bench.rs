//! Times the code that generation runs.

use std::time::{Duration, Instant};

use serde::Serialize;

use crate::{Error, GenerateOptions, Model, Result, Scheduler, SchedulerOptions};

/// Unless told how often, a request is repeated for about this long, and at most so many times.
pub(crate) const BUDGET: (Duration, usize) = (Duration::from_secs(3), 9);

/// The request to time.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct BenchOptions {
    /// The length of each prompt.
    pub prompt_tokens: usize,
    /// The length of each answer.
    pub new_tokens: usize,
    /// How many prompts are answered together.
    pub batch: usize,
    /// How often. By default, for about three seconds.
    pub runs: Option<usize>,
}

impl Default for BenchOptions {
    fn default() -> Self {
        Self { prompt_tokens: 128, new_tokens: 64, batch: 1, runs: None }
    }
}

/// Medians over the runs. Rates count the whole batch.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Timings {
    /// Until the first token is known.
    pub prefill_tokens_per_s: f64,
    /// After that. `None` if there is only one token.
    pub decode_tokens_per_s: Option<f64>,
    /// Both together.
    pub latency_ms: f64,
    /// How many runs were timed.
    pub runs: usize,
    /// The threads used.
    pub threads: usize,
    /// The instruction set used.
    pub isa: String,
}

impl Model {
    /// Times greedy answers to made-up prompts, after a warm-up, never stopping at the end token.
    pub fn bench(&self, options: &BenchOptions) -> Result<Timings> {
        let &BenchOptions { prompt_tokens, new_tokens, batch, runs } = options;
        let (vocabulary, context) = (self.facts().vocabulary, self.context());
        if [prompt_tokens, new_tokens, batch, runs.unwrap_or(1)].contains(&0) {
            return Err(Error::input("the lengths, the batch and the runs must each be at least 1"));
        }
        let fed = if self.decoder_start()?.is_some() { 1 } else { prompt_tokens };
        if prompt_tokens.max(fed.saturating_add(new_tokens - 1)) > context {
            return Err(Error::input(format!(
                "{prompt_tokens} tokens in and {new_tokens} out do not fit the model's context of {context}; ask for fewer"
            )));
        }
        let prompt =
            |row| (0..prompt_tokens).map(|i| ((100 + (977 * row + 131 * i) % 20_000) % vocabulary) as u32).collect();
        let prompts: Vec<Vec<u32>> = (0..batch).map(prompt).collect();

        self.time(&prompts, new_tokens.min(2))?;
        let samples = repeat(runs, BUDGET, |_| self.time(&prompts, new_tokens))?;
        let median = |seconds: fn(&(f64, f64)) -> f64| median(samples.iter().map(seconds).collect());
        let decoded = batch * (new_tokens - 1);
        Ok(Timings {
            prefill_tokens_per_s: (batch * prompt_tokens) as f64 / median(|&(first, _)| first),
            decode_tokens_per_s: (decoded > 0).then(|| decoded as f64 / median(|&(first, all)| all - first)),
            latency_ms: 1e3 * median(|&(_, all)| all),
            runs: samples.len(),
            threads: self.engine.threads(),
            isa: self.engine.hardware(),
        })
    }

    /// The seconds until the first token, and until the last.
    fn time(&self, prompts: &[Vec<u32>], max_tokens: usize) -> Result<(f64, f64)> {
        let options = GenerateOptions { max_tokens, ignore_eos: true, ..GenerateOptions::default() };
        let start = Instant::now();
        let mut scheduler = Scheduler::new(self, &SchedulerOptions::offline(prompts.len()), None)?;
        prompts.iter().try_for_each(|prompt| scheduler.submit(prompt, &options).map(drop))?;
        scheduler.step_all(|_, _| {})?;
        let first = start.elapsed();
        (1..max_tokens).try_for_each(|_| scheduler.step_all(|_, _| {}))?;
        Ok((first.as_secs_f64(), start.elapsed().as_secs_f64()))
    }
}

/// Takes `runs` samples, or else as many as `budget` allows in time and in number. `sample` is given its index.
pub(crate) fn repeat<T>(
    runs: Option<usize>,
    (time, most): (Duration, usize),
    mut sample: impl FnMut(usize) -> Result<T>,
) -> Result<Vec<T>> {
    let (start, mut samples) = (Instant::now(), Vec::new());
    while samples.len() < runs.unwrap_or(most) && (runs.is_some() || start.elapsed() < time) {
        samples.push(sample(samples.len())?);
    }
    Ok(samples)
}

pub(crate) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    f64::midpoint(values[(values.len() - 1) / 2], values[values.len() / 2])
}
