use std::path::PathBuf;

use anyhow::Result;
use relume::ExportOptions;

use crate::arguments::Source;
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// The safetensors file to write
    out: PathBuf,
    /// Keep each tensor's own name, shape and type; quantised ones become f32
    #[arg(long, required = true)]
    raw: bool,
    /// Leave optimizer state out
    #[arg(long)]
    params_only: bool,
    /// Replace an existing file
    #[arg(long)]
    force: bool,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let checkpoint = self.source.open_with_state(!self.params_only)?;
        let mut options = ExportOptions::default();
        (options.params_only, options.force) = (self.params_only, self.force);
        let mut bar = None;
        let show =
            |done, total| bar.get_or_insert_with(|| terminal::progress(total, "tensors")).set_position(done as u64);
        Ok(checkpoint.export_raw(&self.out, &options, show)?)
    }
}
