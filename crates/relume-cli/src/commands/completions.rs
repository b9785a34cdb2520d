use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::{Cli, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// The shell that will read the script
    shell: Shell,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "relume", &mut script);
        Ok(terminal::text(&String::from_utf8(script)?)?)
    }
}
