use std::time::Instant;

use anyhow::Result;
use clap::builder::RangedU64ValueParser;
use indicatif::HumanBytes;
use relume::{BenchOptions, Profile, Timings, TokenizerUse};

use crate::arguments::Runtime;
use crate::terminal;

/// Operations that take less of the run than this are shown together.
const SMALLEST_SHARE: f64 = 0.004;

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
    /// Also show the time of each operation, beside the least that this machine could take for it
    #[arg(long)]
    profile: bool,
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

impl Args {
    pub fn run(self) -> Result<()> {
        let start = Instant::now();
        let (loading, checkpoint) = (self.runtime.options(TokenizerUse::Never)?, self.runtime.source.open()?);
        let opening_ms = 1e3 * start.elapsed().as_secs_f64();
        let mut options = BenchOptions::default();
        (options.prompt_tokens, options.new_tokens, options.batch) = (self.prompt_tokens, self.new_tokens, self.batch);
        (options.shapes, options.runs, options.profile) = (self.shape, self.runs, self.profile);
        let mut timings = checkpoint.bench(&loading, &options)?;
        timings.load_ms += opening_ms;
        if self.json {
            return Ok(terminal::json_line(&timings)?);
        }
        let mut lines = summary(&timings).chain(timings.profile.iter().flat_map(table));
        Ok(lines.try_for_each(|line| terminal::line(&line))?)
    }
}

fn summary(timings: &Timings) -> impl Iterator<Item = String> {
    let Timings { job, threads, isa, runs, .. } = timings;
    let lines = [
        Some(format!("{job}; {threads} threads, {isa}; median of {runs}")),
        Some(format!("load         {:.0} ms", timings.load_ms)),
        timings.prefill_tokens_per_s.map(|rate| format!("prefill      {rate:.1} tokens/s")),
        timings.decode_tokens_per_s.map(|rate| format!("decode       {rate:.1} tokens/s")),
        Some(format!("latency      {:.2} ms", timings.latency_ms)),
        timings.prepared_latency_ms.map(|ms| format!("if prepared  {ms:.2} ms")),
        timings.peak_memory_bytes.map(|bytes| format!("peak memory  {}", HumanBytes(bytes))),
    ];
    lines.into_iter().flatten()
}

fn table(profile: &Profile) -> Vec<String> {
    let Profile { memory_gb_per_s: memory, float_gflop_per_s: floats, integer_gop_per_s: integers, .. } = profile;
    let row = |name: &str, calls: &str, ms: f64, roofline: f64, limit: &str| {
        let times = format!("{name:38} {calls:>7} {ms:10.2} {:5.1}%", 100.0 * ms / profile.ms);
        if roofline == 0.0 { times } else { format!("{times} {roofline:10.2} {:7.0}%  {limit}", 100.0 * roofline / ms) }
    };
    let mut lines = vec![
        format!(
            "\nThis machine reads {memory:.1} GB/s, and peaks at {floats:.0} GFLOP/s in f32 and {integers:.0} GOP/s in int8.\n"
        ),
        format!(
            "{:38} {:>7} {:>10} {:>6} {:>10} {:>8}  limit",
            "operation", "calls", "ms", "share", "roofline", "reached"
        ),
    ];
    let (mut small, mut roofline) = (0.0, 0.0);
    for operation in &profile.operations {
        let least = operation.arithmetic_ms.max(operation.memory_ms);
        roofline += least;
        if operation.ms < SMALLEST_SHARE * profile.ms {
            small += operation.ms;
            continue;
        }
        let shape = operation.shape.map(|[inputs, outputs]| format!(", {inputs} to {outputs}")).unwrap_or_default();
        let name = format!("{} of {}{shape}", operation.name, operation.rows);
        let limit = if operation.arithmetic_ms > operation.memory_ms { "arithmetic" } else { "memory" };
        lines.push(row(&name, &operation.calls.to_string(), operation.ms, least, limit));
    }
    let between = profile.ms - profile.operations.iter().map(|operation| operation.ms).sum::<f64>();
    lines.push(row("smaller ones", "", small, 0.0, ""));
    lines.push(row("between operations", "", between, 0.0, ""));
    lines.push(row("all", "", profile.ms, roofline, "").trim_end().into());
    lines
}
