//! Times the code that really runs: a request, a control step, or a pass over a graph.

mod profile;
mod request;

use std::time::{Duration, Instant};

use serde::Serialize;

pub use self::profile::{OperationProfile, Profile};
use crate::engine::Engine;
use crate::{Checkpoint, Device, Error, LoadOptions, Message, Result, TokenizerUse, message, setting};

/// Unless told how often, a job is repeated for about this long, and at most so many times.
const BUDGET: (Duration, usize) = (Duration::from_secs(3), 1000);
const PROFILED_RUNS: usize = 9;

/// The job to time.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BenchOptions {
    /// The length of each prompt of a language model.
    pub prompt_tokens: usize,
    /// The length of each answer.
    pub new_tokens: usize,
    /// How many prompts are answered together.
    pub batch: usize,
    /// The shapes of a plain graph's inputs, by name or in order. Any other has the one that the graph suggests.
    pub shapes: Vec<(Option<String>, Vec<usize>)>,
    /// How often. By default, for about three seconds.
    pub runs: Option<usize>,
    /// Whether further runs time each operation. Only on the CPU.
    pub profile: bool,
}

impl Default for BenchOptions {
    fn default() -> Self {
        Self { prompt_tokens: 128, new_tokens: 64, batch: 1, shapes: Vec::new(), runs: None, profile: false }
    }
}

/// Medians over the runs. Rates count the whole batch.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Timings {
    /// What was timed, in words.
    pub job: String,
    /// Those of a plain graph's inputs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shapes: Vec<Vec<usize>>,
    /// Reading and packing the weights.
    pub load_ms: f64,
    /// For a language model, until the first token is known.
    pub prefill_tokens_per_s: Option<f64>,
    /// After that, if there are more.
    pub decode_tokens_per_s: Option<f64>,
    /// The whole job.
    pub latency_ms: f64,
    /// For a policy, a step that comes after [`Episode::prepare`](crate::Episode::prepare).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prepared_latency_ms: Option<f64>,
    /// The process's peak resident size, where the system tells it as Linux does.
    pub peak_memory_bytes: Option<u64>,
    /// How many runs were timed.
    pub runs: usize,
    /// The threads used.
    pub threads: usize,
    /// The instruction set used, or the GPU's name.
    pub isa: String,
    /// If one was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<Profile>,
}

impl Checkpoint {
    /// Loads the model and times it on made-up inputs, after a warm-up. A language model answers greedily, never
    /// stops at the end token and never speculates. A policy takes steps in mid-episode, with a new picture from every
    /// camera.
    pub fn bench(&self, loading: &LoadOptions, options: &BenchOptions) -> Result<Timings> {
        if [options.prompt_tokens, options.new_tokens, options.batch, options.runs.unwrap_or(1)].contains(&0) {
            return Err(Error::input("the lengths, the batch and the runs must each be at least 1"));
        }
        let (is_graph, is_policy) = (self.is_plain_graph(), self.policy_facts().is_some());
        let request = |options: &BenchOptions| [options.prompt_tokens, options.new_tokens, options.batch];
        if (is_graph || is_policy) && request(options) != request(&BenchOptions::default()) {
            let names = Message::join(["batch", "prompt_tokens", "new_tokens"].map(setting), ", ");
            let error = self.about("only a language model takes a batch or tokens");
            return Err(Error::input(error).remedy(message!("leave out {}", names)));
        }
        if !options.shapes.is_empty() && !is_graph {
            return Err(Error::input(
                self.about(Error::of_setting(setting("shapes"), "is for ncnn graphs that are no language models")),
            ));
        }
        if options.profile && loading.device != Device::Cpu {
            return Err(
                Error::of_setting(setting("profile"), "is for the CPU").remedy("on a GPU, set RELUME_GPU_PROFILE=1")
            );
        }
        self.download()?;
        let clock = Clock { options, start: Instant::now() };
        let loading = &LoadOptions { tokenizer: TokenizerUse::Never, ..loading.clone() };
        if is_graph {
            self.graph()?.bench(loading, clock)
        } else if is_policy {
            self.load_policy(loading)?.bench(clock)
        } else {
            self.load(loading)?.bench(clock)
        }
    }
}

/// Started before a model was loaded.
pub(crate) struct Clock<'a> {
    pub options: &'a BenchOptions,
    start: Instant,
}

impl Clock<'_> {
    /// To be called as soon as the model is loaded.
    pub fn loaded(&self, job: String, engine: &Engine) -> Timings {
        let (threads, isa) = (engine.threads(), engine.hardware());
        Timings { job, load_ms: milliseconds(self.start), threads, isa, ..Timings::default() }
    }

    /// The median of each of the times that `run` takes, and how many runs there were.
    pub fn medians<const N: usize>(&self, mut run: impl FnMut() -> Result<[f64; N]>) -> Result<([f64; N], usize)> {
        let (start, runs, mut samples) = (Instant::now(), self.options.runs, Vec::new());
        while samples.len() < runs.unwrap_or(BUDGET.1) && (runs.is_some() || start.elapsed() < BUDGET.0) {
            samples.push(run()?);
        }
        Ok((std::array::from_fn(|index| median(samples.iter().map(|times| times[index]).collect())), samples.len()))
    }

    /// Adds the peak memory, and the profile of `run` if that is wanted.
    pub fn finish(self, timings: Timings, engine: &Engine, run: impl FnMut() -> Result<f64>) -> Result<Timings> {
        let (peak_memory_bytes, cpu) = (peak_memory(), engine.cpu().filter(|_| self.options.profile));
        let profile = cpu.map(|cpu| Profile::of(cpu, timings.runs.min(PROFILED_RUNS), run)).transpose()?;
        Ok(Timings { peak_memory_bytes, profile, ..timings })
    }
}

pub(crate) fn milliseconds(since: Instant) -> f64 {
    1e3 * since.elapsed().as_secs_f64()
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    f64::midpoint(values[(values.len() - 1) / 2], values[values.len() / 2])
}

fn peak_memory() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.split_whitespace().next()?;
    Some(1024 * kibibytes.parse::<u64>().ok()?)
}
