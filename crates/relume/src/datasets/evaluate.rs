//! A policy against demonstrations: it is shown each held-out episode as a robot would show it, and what it would do
//! next is compared with what was done.

use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::{Arc, Mutex};

use relume_data::Demonstrations;
use relume_models::policy::Image;
use relume_models::resize_picture;
use serde::Serialize;
use serde_json::Value;

use crate::{
    Camera, Checkpoint, Episode, EpisodeOptions, Error, ErrorKind, Event, Keys, LoadOptions, Observation, Observer,
    Picture, Policy, PolicyInterface, Result, Task, command, message, setting,
};

/// Where a fine-tune records how it read its dataset.
const FINETUNE_CONFIG: &str = "finetune_config.json";
const USUAL_EPISODES: usize = 100;
const PLOTTED_EPISODES: usize = 4;

/// How a policy is evaluated.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EvalOptions {
    /// Which keys play which part. What they leave open is as in the policy's training, or else is matched by name.
    pub keys: Keys,
    /// The most held-out episodes to use. By default 100.
    pub episodes: Option<NonZeroUsize>,
    /// Gives each episode's last frame as the goal, in place of its instruction. That is the default where there is no
    /// instruction, or the policy was trained without any.
    pub goal: bool,
    /// Whose statistics give the units, where the checkpoint has several and none has the dataset's name.
    pub dataset: Option<String>,
    /// Of the noise of a head that samples.
    pub seed: u64,
}

/// How far a policy's actions are from the demonstrated ones.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ActionErrors {
    /// The steps that were compared.
    pub rows: usize,
    /// The episodes that they are from.
    pub episodes: usize,
    /// Octo's: the mean squared error of the normalised action, summed over its numbers.
    pub mse: f64,
    /// The same for a policy that always gives the dataset's mean action.
    pub baseline_mse: f64,
    /// For each number of the action.
    pub actions: Vec<NumberError>,
    /// The steps themselves.
    #[serde(skip)]
    pub replays: Vec<Replay>,
}

/// The error of one number of the action, in the dataset's units.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct NumberError {
    /// The dataset's name for it, or else `a0`, `a1` and so on.
    pub name: String,
    /// The mean absolute error.
    pub mae: f64,
    /// The root of the mean squared error.
    pub rmse: f64,
    /// The same for the dataset's mean.
    pub baseline_rmse: f64,
}

/// One episode, with an action for each step.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Replay {
    /// Its number in the dataset.
    pub episode: usize,
    /// What was done.
    pub demonstrated: Vec<Vec<f32>>,
    /// The first action of the policy's chunk.
    pub predicted: Vec<Vec<f32>>,
}

impl Checkpoint {
    /// Runs a policy on the held-out episodes of a dataset.
    ///
    /// `progress` is given how many steps are done and how many there are, and may break off.
    pub fn evaluate(
        &self,
        data: impl AsRef<Path>,
        loading: &LoadOptions,
        options: &EvalOptions,
        mut progress: impl FnMut(usize, usize) -> ControlFlow<()>,
    ) -> Result<ActionErrors> {
        let Some(interface) = self.policy_interface() else {
            return Err(self.problems().first().map(Error::file).unwrap_or_else(|| {
                Error::input(self.about("only a robot policy can be evaluated, and this is none"))
                    .remedy(message!("{} gives the likelihood of texts", command("score")))
            }));
        };
        let trained = self.stored.side_json(FINETUNE_CONFIG)?.map_or(Value::Null, |(_, fields)| fields.into());
        let saved = Keys::from_dataset_kwargs(&trained["dataset_kwargs"]).map_err(|cause| self.about(cause))?;
        let mut keys = options.keys.clone().or(saved);
        if interface.proprio == 0 {
            keys.proprio_key.get_or_insert_with(|| "none".into());
        }
        let data = Demonstrations::open(data.as_ref(), &keys, &|note| self.options.tell(Event::Note(note)))?;
        let episodes = data.held_out_episodes();
        let episodes = &episodes[..episodes.len().min(options.episodes.map_or(USUAL_EPISODES, usize::from))];
        if episodes.is_empty() {
            let remedy = message!("{} evaluates on all of them", setting("held_out").to(1));
            return Err(Error::input(Error::at(data.dataset().path(), "no episode is held out")).remedy(remedy));
        }
        if let learned @ 1.. = data.learned_by(&trained["dataset_kwargs"], episodes) {
            let cause = format!("the policy was trained on {learned} of these {} episodes", episodes.len());
            self.options.warn(Error::input(cause).remedy(message!("leave out {}", setting("held_out"))));
        }
        let cameras = shared_cameras(&interface, &data)?;

        let own_name = data.dataset().info().name.clone().filter(|name| interface.datasets.contains(name));
        let dataset = options.dataset.clone().or(own_name);
        let rollout = EpisodeOptions { dataset, seed: options.seed, ..EpisodeOptions::default() };
        let prefers_goal = options.goal || trained["modality"] == "image_conditioned";
        let policy = self.load_policy_telling(self.options.observer.clone().map(without_repeats), loading)?;
        let replayer = Replayer { policy, data: &data, cameras, rollout, prefers_goal };
        let (total, mut done) = (episodes.iter().map(|&episode| data.length(episode)).sum(), 0);
        let mut count_step = || {
            done += 1;
            let interrupted = || Error::new(ErrorKind::Interrupted, "the evaluation was interrupted");
            progress(done, total).continue_value().ok_or_else(interrupted)
        };
        let replays = episodes.iter().map(|&episode| replayer.replay(episode, &mut count_step));
        ActionErrors::of(replays.collect::<Result<_>>()?, &data)
    }
}

/// Many episodes share an instruction, and each would give its warning.
fn without_repeats(observer: Observer) -> Observer {
    let told = Mutex::new(HashSet::new());
    Arc::new(move |event| match event {
        Event::Note(note) if !told.lock().expect("inserting does not panic").insert(note.to_string()) => {}
        event => observer(event),
    })
}

/// The policy's cameras that the dataset has, each with its key. Fails if the two cannot work together.
fn shared_cameras<'a>(interface: &'a PolicyInterface, data: &'a Demonstrations) -> Result<Vec<(&'a Camera, &'a str)>> {
    let key = |camera: &'a Camera| Some((camera, &*data.cameras().iter().find(|it| it.name == camera.name)?.key));
    let cameras: Vec<_> = interface.cameras.iter().filter_map(key).collect();
    if let Some(Camera { name, .. }) = interface.cameras.first().filter(|_| cameras.is_empty()) {
        let remedy = message!("name one with {}", setting("cameras").to(format!("{name}=KEY")));
        return Err(Error::input(format!("no key of the dataset is the policy's camera {name}")).remedy(remedy));
    }
    let (wanted, found) = (interface.proprio, data.proprio_dim());
    if wanted > 0 && wanted != found {
        return Err(Error::input(format!("the policy takes {wanted} numbers of proprio, and the dataset has {found}"))
            .remedy(message!("choose them with {}", setting("proprio_key"))));
    }
    Ok(cameras)
}

struct Replayer<'a> {
    policy: Policy,
    data: &'a Demonstrations,
    cameras: Vec<(&'a Camera, &'a str)>,
    rollout: EpisodeOptions,
    prefers_goal: bool,
}

impl Replayer<'_> {
    fn replay(&self, episode: usize, count_step: &mut dyn FnMut() -> Result<()>) -> Result<Replay> {
        let observations = self.observations(episode)?;
        let mut replay = Replay { episode, demonstrated: Vec::new(), predicted: Vec::new() };
        let mut running: Option<(Option<usize>, Episode)> = None;
        // Each episode has noise of its own.
        let rollout = EpisodeOptions { seed: self.rollout.seed.wrapping_add(episode as u64), ..self.rollout.clone() };
        for (step, observation) in observations.iter().enumerate() {
            count_step()?;
            if observation.images.is_empty() && !self.cameras.is_empty() {
                continue;
            }
            let reads_text = self.policy.interface().instruction_tokens.is_some() && !self.prefers_goal;
            let instruction = self.data.instruction(episode, step).filter(|_| reads_text);
            let (_, robot) = match running.take().filter(|(current, _)| *current == instruction) {
                Some(same_task) => running.insert(same_task),
                None => {
                    let task = self.task(instruction, &observations[observations.len() - 1]);
                    running.insert((instruction, self.policy.episode(&task, &rollout)?))
                }
            };
            let (predicted, demonstrated) = (robot.step(observation)?.next, self.data.action(episode, step));
            let (given, found) = (predicted.len(), demonstrated.len());
            if given != found {
                let cause = format!("the policy's actions have {given} numbers, and the dataset's have {found}");
                let remedy =
                    message!("choose them with {}, or fine-tune it with {}", setting("action_key"), command("train"));
                return Err(Error::input(cause).remedy(remedy));
            }
            replay.predicted.push(predicted);
            replay.demonstrated.push(demonstrated.to_vec());
        }
        Ok(replay)
    }

    fn task(&self, instruction: Option<usize>, last: &Observation) -> Task {
        let shown = self.cameras.iter().filter(|(camera, _)| camera.takes_goal && instruction.is_none());
        let goals = shown.filter_map(|(camera, _)| Some((camera.name.clone(), last.images.get(&camera.name)?.clone())));
        Task { instruction: instruction.map(|index| self.data.instructions()[index].clone()), goals: goals.collect() }
    }

    /// Pictures are resized as they are decoded, so that a long episode fits in memory.
    fn observations(&self, episode: usize) -> Result<Vec<Observation>> {
        let takes_proprio = self.policy.interface().proprio > 0;
        let proprio = |step| if takes_proprio { self.data.proprio(episode, step).to_vec() } else { Vec::new() };
        let observation = |step| Observation { proprio: proprio(step), ..Observation::default() };
        let mut observations: Vec<_> = (0..self.data.length(episode)).map(observation).collect();
        let keys: Vec<_> = self.cameras.iter().map(|(_, key)| *key).collect();
        self.data.decode(episode, &keys, &mut |camera, step, picture| {
            let (Camera { name, width, height, .. }, Some(rgb)) = (self.cameras[camera].0, picture) else {
                return Ok(());
            };
            let image = Image { width: rgb.width() as usize, height: rgb.height() as usize, rgb: &rgb };
            let picture = Picture::new(*width, *height, resize_picture(image, [*height, *width]))?;
            observations[step].images.insert(name.clone(), picture);
            Ok(())
        })?;
        Ok(observations)
    }
}

impl ActionErrors {
    fn of(replays: Vec<Replay>, data: &Demonstrations) -> Result<Self> {
        let pairs = || replays.iter().flat_map(|replay| replay.predicted.iter().zip(&replay.demonstrated));
        let (rows, statistics) = (pairs().count(), data.action_statistics());
        if rows == 0 {
            return Err(Error::at(data.dataset().path(), "no held-out step has a picture"));
        }
        let number = |(at, name): (usize, String)| {
            let mean = |term: &dyn Fn(f64, f64) -> f64| {
                pairs().map(|(predicted, done)| term(predicted[at].into(), done[at].into())).sum::<f64>() / rows as f64
            };
            NumberError {
                name,
                mae: mean(&|predicted, done| (predicted - done).abs()),
                rmse: mean(&|predicted, done| (predicted - done).powi(2)).sqrt(),
                baseline_rmse: mean(&|_, done| (f64::from(statistics.mean[at]) - done).powi(2)).sqrt(),
            }
        };
        let actions: Vec<_> = data.action_names().into_iter().enumerate().map(number).collect();
        let normalised = |error: fn(&NumberError) -> f64| {
            actions.iter().zip(statistics.units()).map(|(number, unit)| (error(number) / f64::from(unit)).powi(2)).sum()
        };
        let (mse, baseline_mse) = (normalised(|it| it.rmse), normalised(|it| it.baseline_rmse));
        Ok(Self { rows, episodes: replays.len(), mse, baseline_mse, actions, replays })
    }

    /// Draws the first four episodes to an SVG file: a panel for each number, with the policy against the demonstration.
    pub fn plot(&self, path: &Path, force: bool) -> Result<()> {
        let names: Vec<_> = self.actions.iter().map(|number| &*number.name).collect();
        let episodes = self.replays.iter().take(PLOTTED_EPISODES).map(|it| [&*it.demonstrated, &*it.predicted]);
        relume_report::plot_replays(&names, &episodes.collect::<Vec<_>>(), path, force)
    }
}
