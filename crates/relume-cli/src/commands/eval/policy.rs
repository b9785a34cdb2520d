use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use relume::{ActionErrors, Checkpoint, EvalOptions, NumberError, TokenizerUse};

use super::Args;
use crate::arguments::DatasetKeys;
use crate::commands::check_plot;
use crate::terminal::{self, printable};

#[derive(clap::Args)]
pub struct PolicyFlags {
    /// Use at most this many of the held-out episodes [default: 100]
    #[arg(long, value_name = "N", help_heading = "Policies")]
    episodes: Option<NonZeroUsize>,
    /// Give each episode's last frame as the goal, in place of its instruction
    #[arg(long, help_heading = "Policies")]
    goal: bool,
    /// Whose statistics give the units, where the checkpoint has several [default: the dataset's own name]
    #[arg(long, value_name = "NAME", help_heading = "Policies")]
    dataset: Option<String>,
    /// Draw the policy's actions against the demonstrated ones, for the first four episodes
    #[arg(long, value_name = "FILE.svg", help_heading = "Policies")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    keys: DatasetKeys,
}

pub fn run(Args { runtime, data, force, json, policy, text }: &Args, checkpoint: &Checkpoint) -> Result<()> {
    policy.plot.iter().try_for_each(|path| check_plot(path, *force))?;
    let mut options = EvalOptions::default();
    options.keys = policy.keys.keys()?;
    options.episodes = policy.episodes;
    options.goal = policy.goal;
    options.dataset.clone_from(&policy.dataset);
    options.seed = text.sampling.seed.unwrap_or(0);
    let loading = runtime.options(if policy.goal { TokenizerUse::Never } else { TokenizerUse::IfPresent })?;
    let errors = checkpoint.evaluate(data, &loading, &options, terminal::interruptible("steps"))?;
    if let Some(path) = &policy.plot {
        errors.plot(path, *force)?;
        terminal::wrote(path, "the plot");
    }
    if *json {
        return Ok(terminal::json_line(&errors)?);
    }
    Ok(table(&errors).iter().try_for_each(|line| terminal::line(line))?)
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
