use std::path::PathBuf;

use anyhow::Result;
use relume::InitOptions;

use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    /// An Octo's config.json
    config: PathBuf,
    /// The folder to write
    out: PathBuf,
    /// The container [default: the family's own]
    #[arg(long, value_name = "FORMAT")]
    to: Option<String>,
    /// The same seed gives the same weights
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Replace an earlier output
    #[arg(long)]
    force: bool,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let mut options = InitOptions::default();
        (options.format, options.seed, options.force) = (self.to, self.seed, self.force);
        let mut bar = None;
        let show =
            |done, total| bar.get_or_insert_with(|| terminal::progress(total, "tensors")).set_position(done as u64);
        Ok(relume::init(&self.config, &self.out, &options, show)?)
    }
}
