mod frames;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use relume::{Actions, Episode, EpisodeOptions, PolicyInterface, Task, TokenizerUse};
use serde::Serialize;

use self::frames::{Frames, camera_and_path, picture};
use crate::arguments::{Runtime, UsageError};
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    runtime: Runtime,
    /// A PNG or JPEG; several are a window, oldest first; a folder of them is an episode [default camera: primary]
    #[arg(long, value_name = "[CAMERA=]PATH", num_args = 1.., required_unless_present = "proprio")]
    image: Vec<PathBuf>,
    /// What to do, in words
    #[arg(long, value_name = "TEXT")]
    instruction: Option<String>,
    /// What a camera should see when the task is done
    #[arg(long, value_name = "[CAMERA=]FILE")]
    goal_image: Vec<PathBuf>,
    /// The robot's state in its own units, with commas: once for each frame, or a file with a line for each
    #[arg(long, value_name = "NUMBERS|FILE", allow_hyphen_values = true)]
    proprio: Vec<String>,
    /// Whose statistics give the units, where the checkpoint has several
    #[arg(long, value_name = "NAME")]
    dataset: Option<String>,
    /// Of the head's noise, as JAX takes it
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Leave out the crop that `inspect` shows, for frames that had it already
    #[arg(long)]
    no_crop: bool,
    /// Carry out so many actions of a chunk before asking again [default: 1]
    #[arg(long, value_name = "N", help_heading = "Episode")]
    execute: Option<usize>,
    /// Average what every chunk foresaw for a step; chunk i from the oldest weighs exp(-DECAY·i) [default decay: 0]
    #[arg(long, value_name = "DECAY", num_args = 0..=1, default_missing_value = "0", allow_negative_numbers = true, help_heading = "Episode")]
    ensemble: Option<f32>,
    /// Draw the actions over time
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Replace an existing plot
    #[arg(long, requires = "plot")]
    force: bool,
    /// Print JSON: a line for each step of an episode
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Line<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    frame: Option<String>,
    /// The one to carry out now.
    action: &'a [f32],
    actions: &'a [Vec<f32>],
}

impl Args {
    pub fn run(self) -> Result<()> {
        self.plot.iter().try_for_each(|path| super::check_plot(path, self.force))?;
        let options = self.runtime.options(if self.instruction.is_some() {
            TokenizerUse::IfPresent
        } else {
            TokenizerUse::Never
        })?;
        let checkpoint = self.runtime.source.open()?;
        // All that can be wrong with the arguments is found before the weights are read.
        checkpoint.check_robot()?;
        let interface = match checkpoint.policy_interface() {
            Some(interface) => interface,
            None => checkpoint.load_policy(&options)?.interface().clone(),
        };
        let (frames, task) = (Frames::find(&self.image, &self.proprio, &interface)?, self.task(&interface)?);
        if !frames.is_episode && (self.execute.is_some() || self.ensemble.is_some()) {
            bail!(UsageError("--execute and --ensemble are for an episode; give --image a folder of frames".into()));
        }
        let window = (0..frames.count).filter(|_| !frames.is_episode).map(|index| frames.read(index));
        let window = window.collect::<Result<Vec<_>>>()?;

        let mut episode = checkpoint.load_policy(&options)?.episode(&task, &self.episode_options())?;
        for camera in interface.cameras.iter().filter(|camera| !camera.is_required && !frames.has_camera(&camera.name))
        {
            terminal::note(format!("acting without the camera {0}, which --image {0}=PATH would add", camera.name));
        }
        let steps = if frames.is_episode {
            self.run_episode(&mut episode, &frames)?
        } else {
            vec![self.show(episode.predict(&window)?)?]
        };
        if let Some(path) = &self.plot {
            relume::plot_actions(&steps, path, self.force)?;
            terminal::wrote(path, "the plot");
        }
        Ok(())
    }

    fn task(&self, interface: &PolicyInterface) -> Result<Task> {
        let mut task = Task::default();
        task.instruction.clone_from(&self.instruction);
        for argument in &self.goal_image {
            let (camera, path) = camera_and_path(argument, interface)?;
            ensure!(!task.goals.contains_key(&camera), "the camera {camera} has two goal images; give one");
            let picture = picture(interface.camera(&camera)?, &path)?;
            task.goals.insert(camera, picture);
        }
        Ok(task)
    }

    fn episode_options(&self) -> EpisodeOptions {
        let mut options = EpisodeOptions::default();
        options.dataset.clone_from(&self.dataset);
        (options.seed, options.crop, options.ensemble) = (self.seed, !self.no_crop, self.ensemble);
        options.execute = self.execute.unwrap_or(options.execute);
        options
    }

    fn show(&self, actions: Actions) -> Result<Actions> {
        if self.json {
            terminal::json_line(&Line { frame: None, action: &actions.next, actions: &actions.chunk })?;
        } else {
            terminal::line(&heading(&actions))?;
            (actions.chunk.iter().enumerate()).try_for_each(|(step, action)| terminal::line(&row(step, action)))?;
        }
        Ok(actions)
    }

    fn run_episode(&self, episode: &mut Episode, frames: &Frames) -> Result<Vec<Actions>> {
        let mut steps = Vec::new();
        for step in 0..frames.count {
            let (name, observation) = (frames.name(step), frames.read(step)?);
            let actions = episode.step(&observation).with_context(|| format!("at {name}"))?;
            if self.json {
                terminal::json_line(&Line { frame: Some(name), action: &actions.next, actions: &actions.chunk })?;
            } else {
                if step == 0 {
                    terminal::line(&format!("{}  frame", heading(&actions)))?;
                }
                terminal::line(&format!("{}  {}", row(step, &actions.next), terminal::printable(&name)))?;
            }
            steps.extend(self.plot.is_some().then_some(actions));
        }
        Ok(steps)
    }
}

fn heading(actions: &Actions) -> String {
    (0..actions.next.len()).fold("step".into(), |line, number| format!("{line} {:>9}", format!("a{number}")))
}

fn row(step: usize, action: &[f32]) -> String {
    action.iter().fold(format!("{step:>4}"), |line, value| format!("{line} {value:>9.5}"))
}
