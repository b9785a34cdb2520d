use std::path::PathBuf;

use anyhow::Result;
use relume::InitOptions;

use super::convert::{Output, describe};
use crate::arguments::key_value;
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
    /// Override a field of the config that `inspect` shows
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    set: Vec<(String, String)>,
    /// A tokenizer to go with the model: a file, a folder or a hub name [default: the one beside the config]
    #[arg(long, value_name = "PATH_OR_NAME")]
    tokenizer: Option<String>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let mut options = InitOptions::default();
        (options.seed, options.tokenizer, options.output) = (self.seed, self.tokenizer, self.output.options());
        (options.overrides, options.observer) = (self.set, Some(terminal::observer()));
        relume::init(&self.config, &self.out, &options, terminal::interruptible("written and checked"))?;
        terminal::wrote(&self.out, &describe(&self.out));
        Ok(())
    }
}
