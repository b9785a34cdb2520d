//! A language model against a file's targets, or a policy against demonstrations.

mod policy;
mod text;

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::ArgMatches;

use crate::arguments::{Runtime, UsageError, first_given};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    runtime: Runtime,
    /// A file of prompts and targets; for a policy, an RLDS or a LeRobot dataset
    #[arg(long, value_name = "FILE_OR_DATASET")]
    data: PathBuf,
    /// Replace an existing output or plot
    #[arg(long)]
    force: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    policy: policy::PolicyFlags,
    #[command(flatten)]
    text: text::TextFlags,
}

impl Args {
    pub fn run(self, matches: &ArgMatches) -> Result<()> {
        let checkpoint = self.runtime.source.open()?;
        let is_policy = checkpoint.policy_interface().is_some() || relume::is_dataset(&self.data);
        let (stray, kind) = match is_policy {
            true => (first_given::<text::TextFlags>(matches, &["seed"]), "language models"),
            false => (first_given::<policy::PolicyFlags>(matches, &[]), "robot policies"),
        };
        if let Some(flag) = stray {
            bail!(UsageError(format!("{flag} is for {kind}; leave it out")));
        }
        if is_policy { policy::run(&self, &checkpoint) } else { text::run(&self, &checkpoint) }
    }
}
