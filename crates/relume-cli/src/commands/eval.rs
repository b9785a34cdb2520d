use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use relume::{ActionErrors, EvalOptions, NumberError, TokenizerUse};

use super::check_plot;
use crate::arguments::{DatasetKeys, Runtime};
use crate::terminal::{self, printable};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    runtime: Runtime,
    /// An RLDS or a LeRobot dataset, whose keys are read as in the policy's training
    #[arg(long, value_name = "DATASET")]
    data: PathBuf,
    /// Use at most this many of the held-out episodes [default: 100]
    #[arg(long, value_name = "N")]
    episodes: Option<NonZeroUsize>,
    /// Give each episode's last frame as the goal, in place of its instruction
    #[arg(long)]
    goal: bool,
    /// Whose statistics give the units, where the checkpoint has several [default: the dataset's own name]
    #[arg(long, value_name = "NAME")]
    dataset: Option<String>,
    /// Of the noise of a head that samples
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Draw the policy's actions against the demonstrated ones, for the first four episodes
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Replace an existing plot
    #[arg(long, requires = "plot")]
    force: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    keys: DatasetKeys,
}

impl Args {
    pub fn run(self) -> Result<()> {
        self.plot.iter().try_for_each(|path| check_plot(path, self.force))?;
        let mut options = EvalOptions::default();
        options.keys = self.keys.keys()?;
        options.episodes = self.episodes;
        options.goal = self.goal;
        options.dataset.clone_from(&self.dataset);
        options.seed = self.seed;
        let loading = self.runtime.options(if self.goal { TokenizerUse::Never } else { TokenizerUse::IfPresent })?;
        let checkpoint = self.runtime.source.open()?;
        let errors = checkpoint.evaluate(&self.data, &loading, &options, terminal::interruptible("steps"))?;
        if let Some(path) = &self.plot {
            errors.plot(path, self.force)?;
            terminal::wrote(path, "the plot");
        }
        if self.json {
            return Ok(terminal::json_line(&errors)?);
        }
        Ok(table(&errors).iter().try_for_each(|line| terminal::line(line))?)
    }
}

fn table(ActionErrors { rows, episodes, mse, baseline_mse, actions, .. }: &ActionErrors) -> Vec<String> {
    let width = actions.iter().map(|number| printable(&number.name).chars().count()).fold(6, usize::max);
    let row = |NumberError { name, mae, rmse, baseline_rmse, .. }: &NumberError| {
        format!("{:width$} {mae:>10.5} {rmse:>10.5} {baseline_rmse:>14.5}", printable(name))
    };
    let heading = format!("{:width$} {:>10} {:>10} {:>14}", "action", "MAE", "RMSE", "baseline RMSE");
    let episodes = if *episodes == 1 { "1 held-out episode".into() } else { format!("{episodes} held-out episodes") };
    let total =
        format!("{rows} steps of {episodes}: normalised MSE {mse:.4}, and {baseline_mse:.4} for the mean action");
    [heading].into_iter().chain(actions.iter().map(row)).chain([total]).collect()
}
