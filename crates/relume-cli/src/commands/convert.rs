use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::builder::PossibleValue;
use relume::{Checkpoint, ConvertOptions, ExportOptions, OpenOptions, Report};

use crate::arguments::Source;
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// The folder to write; a file for gguf, pytorch and --raw
    out: PathBuf,
    #[command(flatten)]
    output: Output,
    /// Write each tensor under its own name, to one file (safetensors, .npz, .npy or .pth) or, with --to orbax, a tree
    #[arg(long, conflicts_with_all = ["quantize", "shard_size"])]
    raw: bool,
    /// With --raw: only the tensors whose names match, such as 'encoder.*'; may be repeated
    #[arg(long, value_name = "PATTERN", requires = "raw")]
    only: Vec<String>,
    /// Leave optimizer state out
    #[arg(long)]
    params_only: bool,
}

/// What `convert` and `init` write.
#[derive(clap::Args)]
pub struct Output {
    /// hf, gguf, t5x, ipex-low-bit, ncnn, orbax or pytorch [default: by the extension; else hf, and for init the family's own]
    #[arg(long, value_name = "FORMAT", value_parser = formats(), ignore_case = true, hide_possible_values = true)]
    to: Option<String>,
    /// The type of the floats [default: one that changes no value]
    #[arg(long, value_parser = ["f32", "f16", "bf16"])]
    dtype: Option<String>,
    /// q4 or q8; for gguf also q4_0, q4_1, q5_0, q5_1 or q8_0; for ipex-low-bit sym_int4, asym_int4, sym_int5, asym_int5 or sym_int8
    #[arg(long, value_name = "Q", value_parser = BLOCK_TYPES, ignore_case = true, hide_possible_values = true)]
    quantize: Option<String>,
    /// The most weights in one file, such as 500MB [default: 5GB; for gguf, 50GB]
    #[arg(long, value_name = "SIZE", value_parser = crate::arguments::size)]
    shard_size: Option<u64>,
    /// Replace an earlier output
    #[arg(long)]
    force: bool,
}

const BLOCK_TYPES: [&str; 12] =
    ["q4", "q8", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "sym_int4", "asym_int4", "sym_int5", "asym_int5", "sym_int8"];

fn formats() -> [PossibleValue; 7] {
    let mut formats = ["hf", "gguf", "t5x", "ipex-low-bit", "ncnn", "orbax", "pytorch"].map(PossibleValue::new);
    formats[0] = PossibleValue::new("hf").alias("safetensors");
    formats
}

impl Output {
    pub fn options(self) -> ConvertOptions {
        let mut options = ConvertOptions::default();
        (options.format, options.dtype, options.quantize) =
            (self.to, self.dtype, self.quantize.map(|name| name.to_lowercase()));
        (options.shard_bytes, options.force) = (self.shard_size, self.force);
        options
    }
}

impl Args {
    pub fn run(self) -> Result<()> {
        let keeps_state = self.raw || matches!(self.output.to.as_deref(), Some("t5x" | "orbax"));
        let checkpoint = self.source.open_with_state(keeps_state && !self.params_only)?;
        if self.raw {
            let mut options = ExportOptions::default();
            (options.params_only, options.force) = (self.params_only, self.output.force);
            (options.format, options.dtype, options.only) = (self.output.to, self.output.dtype, self.only);
            checkpoint.export_raw(&self.out, &options, terminal::interruptible("tensors"))?;
        } else {
            let mut options = self.output.options();
            options.params_only = self.params_only;
            checkpoint.convert(&self.out, &options, terminal::interruptible("written and checked"))?;
        }
        terminal::wrote(&self.out, &if self.raw { "the raw tensors".into() } else { describe(&self.out) });
        Ok(())
    }
}

/// What a model that was just written reads back as.
pub fn describe(path: &Path) -> String {
    let Ok(written) = Checkpoint::open(path, &OpenOptions::default()) else { return "the model".into() };
    let Report { family, format, tensors, tokenizer, .. } = written.report();
    let tokenizer = if tokenizer.is_some() { " and a tokenizer" } else { "" };
    format!("{} as {format}, with {tensors} tensors{tokenizer}", family.unwrap_or("the model"))
}
