//! One attempt at a task: the random key, and the chunks that are being carried out.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use relume_models::policy::{Encode, Key, Rollout, RolloutOptions};

use super::Policy;
use super::inputs::{Observation, Task};
use crate::{Error, Result, setting};

/// Each takes working memory in the head.
const MOST_SAMPLES: usize = 4096;

/// How an episode is run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EpisodeOptions {
    /// Whose statistics give the units. It must be named if the checkpoint has several.
    pub dataset: Option<String>,
    /// Of the noise that a diffusion head starts from, as `jax.random.PRNGKey` takes it.
    pub seed: u64,
    /// How many actions of a chunk are carried out before the model is asked again. By default 1.
    pub execute: usize,
    /// Averages what every chunk foresaw for a step. Chunk i, from the oldest, weighs `exp(-ensemble · i)`.
    pub ensemble: Option<f32>,
    /// Whether pictures get their [camera's crop](crate::Camera::crop). False suits frames that had it already.
    pub crop: bool,
}

impl Default for EpisodeOptions {
    fn default() -> Self {
        Self { dataset: None, seed: 0, execute: 1, ensemble: None, crop: true }
    }
}

/// What to do, in the dataset's units. No number is NaN or infinite.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Actions {
    /// The action to carry out now.
    pub next: Vec<f32>,
    /// The newest chunk, from this step on.
    pub chunk: Vec<Vec<f32>>,
    /// What the policy could not take of its task, as when the instruction was cut.
    pub warning: Option<String>,
}

/// The state of one robot at one task. Any number can share a [`Policy`], on any threads.
pub struct Episode {
    policy: Policy,
    options: EpisodeOptions,
    pub(super) rollout: Box<dyn Rollout>,
    progress: Progress,
    warning: Warning,
}

/// The last that the rollout has given since its task began.
#[derive(Clone, Default)]
struct Warning(Arc<Mutex<Option<String>>>);

impl Warning {
    fn lock(&self) -> MutexGuard<'_, Option<String>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What a step changes.
#[derive(Clone)]
struct Progress {
    key: Key,
    /// What is left of each chunk, oldest first.
    chunks: Vec<VecDeque<Vec<f32>>>,
    /// The steps until the model is asked again.
    waits: usize,
    /// The key of the last chunk, unless nothing has been observed.
    last_key: Option<Key>,
}

impl Progress {
    fn new(policy: &Policy, options: &EpisodeOptions) -> Self {
        Self { key: Key::new(options.seed, policy.0.facts.partitionable), chunks: Vec::new(), waits: 0, last_key: None }
    }
}

impl Policy {
    /// Starts an episode. The instruction is read now, once.
    pub fn episode(&self, task: &Task, options: &EpisodeOptions) -> Result<Episode> {
        let policy = self.clone();
        let encode = move |text: &str| {
            let text = relume_text::enough_for(text, policy.interface().instruction_tokens.unwrap_or(0));
            policy.0.tokenizer.as_ref().map_err(Error::clone)?.encode_bare(text).map_err(Error::input)
        };
        let mut episode = Episode::new(self, options, Box::new(encode), false)?;
        episode.reset(task).map(|()| episode)
    }
}

impl Episode {
    /// Without a task yet.
    pub(super) fn new(policy: &Policy, options: &EpisodeOptions, encode: Encode, is_for_timing: bool) -> Result<Self> {
        let horizon = policy.interface().horizon;
        if !(1..=horizon).contains(&options.execute) {
            return Err(Error::of_setting(
                setting("execute"),
                format!("must be from 1 to {horizon}, the actions in a chunk"),
            ));
        }
        if options.ensemble.is_some_and(|decay| !decay.is_finite()) {
            return Err(Error::of_setting(setting("ensemble"), "must be a finite number"));
        }
        let warning = Warning::default();
        let (teller, kept) = (policy.clone(), warning.clone());
        let tell = Box::new(move |note: Error| {
            teller.tell(&note);
            *kept.lock() = Some(note.to_string());
        });
        let rollout =
            RolloutOptions { dataset: options.dataset.clone(), crop: options.crop, is_for_timing, encode, tell };
        Ok(Self {
            rollout: policy.0.network.clone().rollout(rollout)?,
            progress: Progress::new(policy, options),
            policy: policy.clone(),
            options: options.clone(),
            warning,
        })
    }

    /// Starts again as a new episode would. An unchanged instruction is not read again.
    pub fn reset(&mut self, task: &Task) -> Result<()> {
        *self.warning.lock() = None;
        self.rollout.begin(&task.checked(self.policy.interface())?)?;
        self.progress = Progress::new(&self.policy, &self.options);
        Ok(())
    }

    /// Forgets the frames and the chunks, so that the next step is like a first. The task stays, and the noise goes on.
    pub fn clear_history(&mut self) {
        self.rollout.clear_history();
        self.progress = Progress { key: self.progress.key, chunks: Vec::new(), waits: 0, last_key: None };
    }

    /// Draws its noise from here on as an episode with this seed would from its start. The history stays.
    pub fn reseed(&mut self, seed: u64) {
        self.options.seed = seed;
        self.progress.key = Key::new(seed, self.policy.0.facts.partitionable);
    }

    /// One control step: adds the observation to the history, and says what to do. A step that fails changes nothing.
    pub fn step(&mut self, observation: &Observation) -> Result<Actions> {
        let (observation, mut progress) = (observation.checked(self.policy.interface(), true)?, self.progress.clone());
        let key = (progress.waits == 0).then(|| progress.key.split());
        if let Some(chunk) = self.rollout.step(observation, key)? {
            progress.chunks.push(chunk.into());
            (progress.waits, progress.last_key) = (self.options.execute, key);
        }
        progress.waits -= 1;

        let chunk = Vec::from(progress.chunks.last().expect("a chunk lasts until the next").clone());
        let foreseen: Vec<_> = progress.chunks.iter_mut().filter_map(VecDeque::pop_front).collect();
        progress.chunks.retain(|rest| !rest.is_empty());
        let next = self.options.ensemble.map_or_else(|| chunk[0].clone(), |decay| average(&foreseen, decay));
        self.progress = progress;
        Ok(Actions { next, chunk, warning: self.warning.lock().clone() })
    }

    /// Does now what the next step needs of the frames that are known already, which is about half of its work.
    /// Call it while the robot moves. It is optional, and changes no action.
    pub fn prepare(&mut self) -> Result<()> {
        if self.progress.waits == 0 { self.rollout.prepare() } else { Ok(()) }
    }

    /// A chunk for exactly these frames, oldest first, as the policy's framework samples it with the seed's own key.
    /// It is for callers that keep their own history, and leaves the episode's alone.
    pub fn predict(&mut self, window: &[Observation]) -> Result<Actions> {
        let (count, most) = (window.len(), self.policy.interface().window);
        if !(1..=most).contains(&count) {
            return Err(Error::input(format!(
                "the policy was trained on up to {most} frames at once, and was given {count}"
            )));
        }
        let checked =
            window.iter().zip(1..).map(|(frame, number)| frame.checked(self.policy.interface(), number == count));
        let key = Progress::new(&self.policy, &self.options).key;
        let chunk = self.rollout.predict(&checked.collect::<Result<Vec<_>>>()?, key)?;
        self.progress.last_key = Some(key);
        Ok(Actions { next: chunk[0].clone(), chunk, warning: self.warning.lock().clone() })
    }

    /// `count` chunks for the frames of the last [`step`](Self::step) or [`predict`](Self::predict), as
    /// `[count, horizon, numbers]`. Only the head runs again, and the episode goes on as it would have.
    ///
    /// They are Octo's for `sample_shape=(count,)` and the key of the last chunk, so asking twice gives the same.
    /// A head that regresses has only one answer, which is repeated.
    pub fn sample(&mut self, count: usize) -> Result<Vec<Vec<Vec<f32>>>> {
        if !(1..=MOST_SAMPLES).contains(&count) {
            return Err(Error::input(format!("the number of samples must be from 1 to {MOST_SAMPLES}")));
        }
        let nothing = || Error::input("the episode has observed nothing yet").remedy("step or predict first");
        self.rollout.sample(self.progress.last_key.ok_or_else(nothing)?, count)
    }
}

fn average(oldest_first: &[Vec<f32>], decay: f32) -> Vec<f32> {
    // Counted from the heaviest, so that no weight overflows.
    let heaviest = if decay < 0.0 { oldest_first.len() - 1 } else { 0 };
    let weight = |index: usize| (-f64::from(decay.abs()) * index.abs_diff(heaviest) as f64).exp();
    let total: f64 = (0..oldest_first.len()).map(weight).sum();
    let terms = |number: usize| {
        oldest_first.iter().enumerate().map(move |(index, action)| weight(index) * f64::from(action[number]))
    };
    (0..oldest_first[0].len()).map(|number| (terms(number).sum::<f64>() / total) as f32).collect()
}
