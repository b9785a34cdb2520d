use std::time::Instant;

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use indicatif::HumanBytes;
use relume::{BenchOptions, GraphTimings, PolicyTimings, Timings, TokenizerUse};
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
    /// The shape of an ncnn graph's input, such as 3,224,224 [default: the one that the graph suggests]
    #[arg(long, value_name = "[NAME=]SIZES", value_parser = named_shape, conflicts_with_all = ["prompt_tokens", "new_tokens", "batch"])]
    shape: Vec<(Option<String>, Vec<usize>)>,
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

fn named_shape(text: &str) -> Result<(Option<String>, Vec<usize>), &'static str> {
    let (name, sizes) = text.rsplit_once('=').map_or((None, text), |(name, sizes)| (Some(name.into()), sizes));
    let sizes = sizes.split([',', 'x']).map(|size| size.trim().parse().map_err(|_| "it must be like 3,224,224"));
    Ok((name, sizes.collect::<Result<_, _>>()?))
}

#[derive(Serialize)]
struct GraphFigures {
    #[serde(flatten)]
    timings: GraphTimings,
    peak_memory_bytes: Option<u64>,
}

#[derive(Serialize)]
struct Figures<T> {
    load_ms: f64,
    #[serde(flatten)]
    timings: T,
    peak_memory_bytes: Option<u64>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let start = Instant::now();
        let (loading, checkpoint) = (self.runtime.options(TokenizerUse::Never)?, self.runtime.source.open()?);
        if checkpoint.is_plain_graph() {
            ensure!(self.batch == 1, "a graph has no batch axis; leave out --batch");
            let opening_ms = 1e3 * start.elapsed().as_secs_f64();
            let mut timings = checkpoint.bench_graph(&self.shape, self.runs, &loading)?;
            timings.load_ms += opening_ms;
            return self.print_graph(GraphFigures { timings, peak_memory_bytes: peak_memory() });
        }
        ensure!(self.shape.is_empty(), "--shape is for ncnn graphs that are no language models");
        if checkpoint.policy_interface().is_some() {
            ensure!(self.batch == 1, "a policy acts for one robot at a time; leave out --batch");
            let policy = checkpoint.load_policy(&loading)?;
            let (load_ms, timings) = (1e3 * start.elapsed().as_secs_f64(), policy.bench(self.runs)?);
            return self.print_policy(Figures { load_ms, timings, peak_memory_bytes: peak_memory() });
        }
        let model = checkpoint.load(&loading)?;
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

    fn print_policy(&self, figures: Figures<PolicyTimings>) -> Result<()> {
        if self.json {
            return Ok(terminal::json_line(&figures)?);
        }
        let PolicyTimings { latency_ms, runs, threads, isa, .. } = figures.timings;
        let lines = [
            Some(format!("one control step; {threads} threads, {isa}; median of {runs}")),
            Some(format!("load         {:.0} ms", figures.load_ms)),
            Some(format!("latency      {latency_ms:.1} ms ({:.1} steps/s)", 1e3 / latency_ms)),
            figures.peak_memory_bytes.map(|bytes| format!("peak memory  {}", HumanBytes(bytes))),
        ];
        Ok(lines.into_iter().flatten().try_for_each(|line| terminal::line(&line))?)
    }

    fn print_graph(&self, figures: GraphFigures) -> Result<()> {
        if self.json {
            return Ok(terminal::json_line(&figures)?);
        }
        let GraphTimings { shapes, load_ms, latency_ms, runs, threads, isa, .. } = figures.timings;
        let shapes: Vec<_> = shapes.iter().map(|shape| format!("{shape:?}")).collect();
        let lines = [
            Some(format!("{} in; {threads} threads, {isa}; median of {runs}", shapes.join(", "))),
            Some(format!("load         {load_ms:.0} ms")),
            Some(format!("latency      {latency_ms:.2} ms")),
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
