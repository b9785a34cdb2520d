use std::path::PathBuf;

use anyhow::Result;
use relume::TokenizerUse;

use crate::arguments::Runtime;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    runtime: Runtime,
    /// Holds input_ids [T], and for T5 also decoder_input_ids
    #[arg(long, value_name = "IN.safetensors")]
    inputs: PathBuf,
    /// Receives logits [T, V], and for T5 also encoder_output
    #[arg(long, value_name = "OUT.safetensors")]
    outputs: PathBuf,
    /// Replace an existing file
    #[arg(long)]
    force: bool,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let options = self.runtime.options(TokenizerUse::Never)?;
        Ok(self.runtime.source.open()?.forward(&self.inputs, &self.outputs, self.force, &options)?)
    }
}
