//! The flags that several commands share, and what they resolve to.

use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::{Args, ValueEnum};
use relume::{Checkpoint, Columns, Device, GenerateOptions, LoadOptions, Model, OpenOptions, Quantize, TokenizerUse};

use crate::terminal;

/// Flags that cannot be meant, which the parser alone cannot see.
#[derive(Debug)]
pub struct UsageError(pub String);

impl fmt::Display for UsageError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for UsageError {}

/// Which checkpoint.
#[derive(Args)]
pub struct Source {
    /// A file, a folder, or a Hugging Face owner/name
    pub model: PathBuf,
    /// The step of a training folder [default: the newest finished one]
    #[arg(long, value_name = "N", help_heading = "Checkpoint")]
    step: Option<u64>,
    /// The container to read where a folder holds several: t5x, orbax, ipex-low-bit, safetensors, pytorch, flax,
    /// gguf or ncnn
    #[arg(long, value_name = "FORMAT", help_heading = "Checkpoint")]
    from: Option<String>,
    /// A hub model's branch, tag or commit
    #[arg(long, help_heading = "Checkpoint")]
    revision: Option<String>,
    /// Override a field of the config that `inspect` shows
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value, help_heading = "Checkpoint")]
    set: Vec<(String, String)>,
    /// Run an ncnn graph layer by layer even if it is exactly a known model (slower; for checking)
    #[arg(long, help_heading = "Checkpoint")]
    interpret: bool,
    /// A tokenizer.json, a SentencePiece model, a folder or a hub name [default: the checkpoint's own]
    #[arg(long, value_name = "PATH_OR_NAME", help_heading = "Checkpoint")]
    tokenizer: Option<String>,
}

pub fn key_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.trim().into(), value.into())).ok_or("it must be KEY=VALUE")
}

impl Source {
    pub fn open(&self) -> Result<Checkpoint> {
        self.open_with_state(false)
    }

    /// With `optimizer_state`, a hub model's is downloaded too.
    pub fn open_with_state(&self, optimizer_state: bool) -> Result<Checkpoint> {
        let mut options = OpenOptions::default();
        options.step = self.step;
        options.format.clone_from(&self.from);
        options.revision.clone_from(&self.revision);
        options.optimizer_state = optimizer_state;
        options.overrides.clone_from(&self.set);
        options.interpret = self.interpret;
        options.tokenizer.clone_from(&self.tokenizer);
        options.observer = Some(terminal::observer());
        Ok(Checkpoint::open(&self.model, &options)?)
    }
}

/// Which checkpoint, and how it is to run.
#[derive(Args)]
pub struct Runtime {
    #[command(flatten)]
    pub source: Source,
    /// How many threads [default: the physical cores]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024), help_heading = "Running")]
    threads: Option<u16>,
    /// Where to run: cpu, gpu, or gpu:N as `relume devices` lists them
    #[arg(long, default_value = "cpu", help_heading = "Running")]
    device: Device,
    /// Quantise the matrices as they are loaded
    #[arg(long, help_heading = "Running")]
    quantize: Option<Bits>,
    /// Keep activations in f32 even where weights are quantised (slow; for checking)
    #[arg(long, help_heading = "Running")]
    exact: bool,
    /// Multiply float matrices in bf16: half the memory, faster where the processor has bf16, and less exact
    #[arg(long, conflicts_with = "exact", help_heading = "Running")]
    bf16: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Bits {
    Q8,
    Q4,
}

impl Runtime {
    pub fn options(&self, tokenizer: TokenizerUse) -> Result<LoadOptions> {
        let mut options = LoadOptions::default();
        options.device = self.device;
        options.threads = self.threads.and_then(|threads| NonZeroUsize::new(threads.into()));
        options.quantize = self.quantize.map(|bits| if bits == Bits::Q4 { Quantize::Q4 } else { Quantize::Q8 });
        options.exact = self.exact;
        options.bf16 = self.bf16;
        options.tokenizer = tokenizer;
        Ok(options)
    }

    pub fn load(&self, tokenizer: TokenizerUse) -> Result<Model> {
        let options = self.options(tokenizer)?;
        Ok(self.source.open()?.load(&options)?)
    }
}

/// Where guesses come from, if they are wanted.
#[derive(Args)]
pub struct Speculation {
    /// Go faster where an answer copies its prompt, by guessing that it does; no answer changes
    #[arg(long, help_heading = "Running")]
    lookup: bool,
    /// Go faster by checking the guesses of this smaller model, which has the same vocabulary; no answer changes
    #[arg(long, value_name = "MODEL", conflicts_with = "lookup", help_heading = "Running")]
    draft: Option<PathBuf>,
}

impl Speculation {
    pub fn is_wanted(&self) -> bool {
        self.lookup || self.draft.is_some()
    }

    /// A draft model runs as the other does, but is opened without its flags.
    pub fn apply(&self, model: Model, runtime: &Runtime) -> Result<Model> {
        let Some(draft) = &self.draft else { return Ok(if self.lookup { model.with_lookup() } else { model }) };
        let mut open = OpenOptions::default();
        open.observer = Some(terminal::observer());
        Ok(model.with_draft(&Checkpoint::open(draft, &open)?, &runtime.options(TokenizerUse::IfPresent)?)?)
    }
}

/// One text, or a file of them.
#[derive(Args)]
pub struct Texts {
    /// The text [default: standard input, if that is not a terminal]
    prompt: Option<String>,
    /// A file of prompts: text with one a line, JSON Lines, CSV or TSV; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    pub input: Option<PathBuf>,
    /// The column or key of --input that holds the prompts
    #[arg(long, value_name = "NAME", requires = "input")]
    column: Option<String>,
    /// The column or key of --input that holds the targets, which only `score` uses
    #[arg(long, value_name = "NAME", requires = "input")]
    target_column: Option<String>,
    /// How many prompts of --input run together
    #[arg(long, value_name = "B", default_value = "16")]
    pub batch: NonZeroUsize,
}

/// Texts that have been read, and can say where each came from.
pub struct Inputs {
    file: Option<PathBuf>,
    /// Line, prompt and target.
    rows: Vec<(usize, String, Option<String>)>,
}

impl Texts {
    pub fn read(&self) -> Result<Inputs> {
        use std::io::{IsTerminal, read_to_string, stdin};

        let rows = match (&self.input, &self.prompt) {
            (Some(file), _) => {
                let mut columns = Columns::default();
                (columns.prompt, columns.target) = (self.column.clone(), self.target_column.clone());
                relume::read_records(file, &columns)?
                    .into_iter()
                    .map(|row| (row.line, row.prompt, row.target))
                    .collect()
            }
            (None, Some(prompt)) => vec![(1, prompt.clone(), None)],
            (None, None) => {
                let piped = if stdin().is_terminal() {
                    String::new()
                } else {
                    read_to_string(stdin()).context("standard input")?
                };
                if piped.is_empty() {
                    bail!(UsageError(
                        "there is no prompt; give one after the model, or a file of them with --input".into()
                    ));
                }
                // The line end that `echo` adds is not part of the prompt, but an empty last line is meant.
                let line = piped.strip_suffix('\n').map_or(&*piped, |line| line.strip_suffix('\r').unwrap_or(line));
                let line = if line.ends_with('\n') { &piped } else { line };
                vec![(1, line.trim_start_matches('\u{feff}').into(), None)]
            }
        };
        Ok(Inputs { file: self.input.clone(), rows })
    }
}

impl Inputs {
    /// Prepares every text before any runs, so that a bad row costs no time. `prepare` gets a prompt and its target.
    pub fn prepare<T>(&self, prepare: impl Fn(&str, Option<&str>) -> relume::Result<T>) -> Result<Vec<T>> {
        let row = |(line, prompt, target): &(usize, String, Option<String>)| match &self.file {
            Some(file) => {
                prepare(prompt, target.as_deref()).with_context(|| format!("{}, line {line}", file.display()))
            }
            None => Ok(prepare(prompt, None)?),
        };
        self.rows.iter().map(row).collect()
    }
}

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
