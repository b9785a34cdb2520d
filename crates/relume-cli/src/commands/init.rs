use std::path::PathBuf;

use anyhow::Result;
use relume::InitOptions;

use super::convert::Output;
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    /// A JSON config, a gin file, or a manifest or checkpoint whose shapes describe the model
    config: PathBuf,
    /// The folder to write; a file for gguf and pytorch
    out: PathBuf,
    #[command(flatten)]
    output: Output,
    /// The same seed gives the same weights, in every format
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// A tokenizer to go with the model: a file, a folder or a hub name [default: the one beside the config]
    #[arg(long, value_name = "PATH_OR_NAME")]
    tokenizer: Option<String>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let mut options = InitOptions::default();
        (options.seed, options.tokenizer, options.output) = (self.seed, self.tokenizer, self.output.options());
        options.observer = Some(terminal::observer());
        Ok(relume::init(&self.config, &self.out, &options, terminal::interruptible("written and checked"))?)
    }
}
