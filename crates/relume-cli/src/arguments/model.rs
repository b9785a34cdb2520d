//! Which checkpoint to open, and how to run it.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, ValueEnum};
use relume::{Checkpoint, Device, LoadOptions, Model, OpenOptions, Quantize, TokenizerUse};

use super::key_value;
use crate::terminal;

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
    /// Load an old Orbax tree whose matrices lack chunks, and take those for zeros
    #[arg(long, help_heading = "Checkpoint")]
    allow_absent_chunks: bool,
    /// Start an RWKV from the tuned state in this file
    #[arg(long, value_name = "FILE", help_heading = "Checkpoint")]
    time_state: Option<PathBuf>,
    /// A LoRA adapter to apply: a PEFT folder, a hub name, or a GGUF of llama.cpp's
    #[arg(long, value_name = "PATH_OR_NAME", help_heading = "Checkpoint")]
    adapter: Option<PathBuf>,
    /// A tokenizer.json, a SentencePiece model, a folder or a hub name [default: the checkpoint's own]
    #[arg(long, value_name = "PATH_OR_NAME", help_heading = "Checkpoint")]
    tokenizer: Option<String>,
}

impl Source {
    pub fn open(&self) -> Result<Checkpoint> {
        self.open_with_state(false)
    }

    /// With `optimizer_state`, a hub model's is downloaded too.
    pub fn open_with_state(&self, optimizer_state: bool) -> Result<Checkpoint> {
        Ok(Checkpoint::open(&self.model, &self.options(optimizer_state))?)
    }

    /// Another model, without these flags. Only if it has no tokenizer does it get this one's `--tokenizer`.
    pub fn open_another(&self, model: &Path) -> Result<Checkpoint> {
        let mut options = OpenOptions::default();
        options.observer = Some(terminal::observer());
        let checkpoint = Checkpoint::open(model, &options)?;
        if self.tokenizer.is_none() || checkpoint.report().tokenizer.is_some() {
            return Ok(checkpoint);
        }
        options.tokenizer.clone_from(&self.tokenizer);
        Ok(Checkpoint::open(model, &options)?)
    }

    pub fn options(&self, optimizer_state: bool) -> OpenOptions {
        let mut options = OpenOptions::default();
        options.step = self.step;
        options.format.clone_from(&self.from);
        options.revision.clone_from(&self.revision);
        options.optimizer_state = optimizer_state;
        options.overrides.clone_from(&self.set);
        options.interpret = self.interpret;
        options.allow_absent_chunks = self.allow_absent_chunks;
        options.time_state.clone_from(&self.time_state);
        options.adapter.clone_from(&self.adapter);
        options.tokenizer.clone_from(&self.tokenizer);
        options.observer = Some(terminal::observer());
        options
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
    /// Set by a command that stays up, and so must not depend on its model's files.
    #[arg(skip)]
    pub is_lasting: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Bits {
    Q8,
    Q4,
}

impl From<Bits> for Quantize {
    fn from(bits: Bits) -> Self {
        if bits == Bits::Q4 { Self::Q4 } else { Self::Q8 }
    }
}

impl Runtime {
    pub fn options(&self, tokenizer: TokenizerUse) -> Result<LoadOptions> {
        let mut options = LoadOptions::default();
        options.device = self.device;
        options.threads = self.threads.and_then(|threads| NonZeroUsize::new(threads.into()));
        options.quantize = self.quantize.map(Into::into);
        options.exact = self.exact;
        options.bf16 = self.bf16;
        options.tokenizer = tokenizer;
        options.keep_mapped = !self.is_lasting;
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
