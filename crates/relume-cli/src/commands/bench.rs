use std::time::Instant;

use anyhow::Result;
use clap::builder::RangedU64ValueParser;
use indicatif::HumanBytes;
use relume::{BenchOptions, Timings, TokenizerUse};
use serde::Serialize;

use crate::arguments::Runtime;
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    runtime: Runtime,
    /// The length of each prompt
    #[arg(long, value_name = "N", default_value_t = BenchOptions::default().prompt_tokens, value_parser = up_to(1 << 24))]
    prompt_tokens: usize,
    /// The length of each answer
    #[arg(long, value_name = "N", default_value_t = BenchOptions::default().new_tokens, value_parser = up_to(1 << 24))]
    new_tokens: usize,
    /// How many prompts run together
    #[arg(long, value_name = "B", default_value_t = 1, value_parser = up_to(4096))]
    batch: usize,
    /// How often to repeat the request [default: for about three seconds]
    #[arg(long, value_name = "N", value_parser = up_to(1 << 24))]
    runs: Option<usize>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn up_to(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

#[derive(Serialize)]
struct Figures {
    load_ms: f64,
    #[serde(flatten)]
    timings: Timings,
    peak_memory_bytes: Option<u64>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let start = Instant::now();
        let model = self.runtime.load(TokenizerUse::Never)?;
        let load_ms = 1e3 * start.elapsed().as_secs_f64();
        let mut options = BenchOptions::default();
        (options.prompt_tokens, options.new_tokens) = (self.prompt_tokens, self.new_tokens);
        (options.batch, options.runs) = (self.batch, self.runs);
        let figures = Figures { load_ms, timings: model.bench(&options)?, peak_memory_bytes: peak_memory() };
        if self.json {
            return Ok(terminal::json_line(&figures)?);
        }

        let Timings { prefill_tokens_per_s, decode_tokens_per_s, latency_ms, runs, threads, isa, .. } = figures.timings;
        let (prompt, new, batch) = (self.prompt_tokens, self.new_tokens, self.batch);
        let lines = [
            Some(format!("{prompt} tokens in, {new} out, batch {batch}; {threads} threads, {isa}; median of {runs}")),
            Some(format!("load         {load_ms:.0} ms")),
            Some(format!("prefill      {prefill_tokens_per_s:.1} tokens/s")),
            decode_tokens_per_s.map(|rate| format!("decode       {rate:.1} tokens/s")),
            Some(format!("latency      {latency_ms:.1} ms")),
            figures.peak_memory_bytes.map(|bytes| format!("peak memory  {}", HumanBytes(bytes))),
        ];
        Ok(lines.into_iter().flatten().try_for_each(|line| terminal::line(&line))?)
    }
}

/// The peak resident size, where the system tells it as Linux does.
fn peak_memory() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.split_whitespace().next()?;
    Some(1024 * kibibytes.parse::<u64>().ok()?)
}
