//! A robot's side of the model, as openpi's transforms have it: letterboxing, the prompt, units and deltas.

use std::sync::Arc;

use relume_compute::Backend;
use relume_diagnostic::{Diagnostic, Result};

use super::letterbox::letterbox;
use super::model::{Inputs, Model, Workspace};
use super::presets;
use super::robot::{CAMERAS, Robot};
use super::statistics::{self, Statistics, Units};
use crate::contract::check;
use crate::contract::policy::{Chunk, Key, Observation, Rollout, RolloutOptions, Task};

/// Gemma's start token.
pub const START: u32 = 2;
/// The bins of a number of the state, from -1 to 1.
const BINS: f64 = 256.0;

pub struct Pi0Rollout<B: Backend> {
    model: Arc<Model<B>>,
    options: RolloutOptions,
    robot: Robot,
    units: Units,
    instruction: String,
    /// Whether this task's prompt was found too long already.
    has_warned: bool,
    /// Of the last observation: the state in the units of the training data, and the key of its noise.
    last: Option<(Vec<f64>, Key)>,
    work: Workspace<B>,
}

impl<B: Backend> Pi0Rollout<B> {
    pub fn new(model: Arc<Model<B>>, options: RolloutOptions) -> Result<Self> {
        let (c, mut robot) = (&model.config, model.config.any_robot());
        let units = if options.is_for_timing {
            let identity = Statistics::identity(c.action_dim);
            identity.units(identity.choose(None, None)?, c.normalization, robot.state_length(), robot.actions)?
        } else {
            presets::check_settings(c)?;
            c.units(options.dataset.as_deref())?
        };
        if let (Some(own), Some(other)) =
            (c.robot.as_ref().and_then(|it| it.as_str()), presets::robot_of(&units.asset_id))
            && own != other
        {
            let id = &units.asset_id;
            (options.tell)(Diagnostic::warning(format!(
                "the robot is {own}, and the statistics {id} are usually {other}'s"
            )));
        }
        if c.delta_actions == Some(false) {
            robot.deltas.clear();
        }
        let work = model.workspace();
        Ok(Self { model, options, robot, units, instruction: String::new(), has_warned: false, last: None, work })
    }

    /// `state` is normalised, and not yet padded.
    fn prompt(&mut self, state: &[f64]) -> Result<Vec<u32>> {
        let (c, encode) = (&self.model.config, &self.options.encode);
        let ids = if c.discrete_state {
            let bin =
                |&x: &f64| if x < -1.0 { -1 } else { ((x + 1.0) * BINS / 2.0).min(BINS - 1.0) as i32 }.to_string();
            let bins = Vec::from_iter(state.iter().map(bin)).join(" ");
            encode(&format!("Task: {}, State: {bins};\nAction: ", self.instruction))?
        } else {
            [encode(&self.instruction)?, encode("\n")?].concat()
        };
        if ids.len() >= c.prompt_tokens && !std::mem::replace(&mut self.has_warned, true) {
            let warning = format!("the prompt is too long, and the policy reads its first {} tokens", c.prompt_tokens);
            (self.options.tell)(Diagnostic::warning(warning));
        }
        Ok([START].into_iter().chain(ids).take(c.prompt_tokens).collect())
    }

    fn act(&mut self, observation: &Observation<'_>, key: Key) -> Result<Chunk> {
        let state = self.robot.state_for_model(observation.proprio);
        let normalised = self.units.state.normalise(&state);
        let (prompt, c) = (&self.prompt(&normalised)?, &self.model.config);
        let mut padded = Vec::from_iter(normalised.iter().map(|&value| value as f32));
        padded.resize(c.action_dim, 0.0);
        let real = CAMERAS.into_iter().filter(|camera| !observation.masked.contains(camera));
        let fitted = real.filter_map(|camera| Some(letterbox(*observation.images.get(camera)?, c.image_size)));
        let fitted = Vec::from_iter(fitted);
        let pictures = &Vec::from_iter(fitted.iter().map(Vec::as_slice));
        self.model.observe(Inputs { pictures, prompt, state: &padded }, &mut self.work)?;
        self.last = Some((state, key));
        Ok(self.sample(key, 1)?.remove(0))
    }
}

impl<B: Backend> Rollout for Pi0Rollout<B> {
    fn begin(&mut self, task: &Task<'_>) -> Result<()> {
        let instruction = task.instruction.unwrap_or_default().trim().replace(['_', '\n'], " ");
        // Only so that a missing tokenizer shows now.
        (self.options.encode)(&instruction)?;
        let empty = Diagnostic::input("the instruction is empty").remedy("write one");
        check(!instruction.is_empty() || self.options.is_for_timing, empty)?;
        (self.instruction, self.has_warned, self.last) = (instruction, false, None);
        Ok(())
    }

    /// As a fresh policy of openpi's answers its first request, for which it splits its key.
    fn predict(&mut self, window: &[Observation<'_>], mut key: Key) -> Result<Chunk> {
        self.act(&window[0], key.split())
    }

    fn step(&mut self, observation: Observation<'_>, key: Option<Key>) -> Result<Option<Chunk>> {
        key.map(|key| self.act(&observation, key)).transpose()
    }

    fn sample(&mut self, _: Key, count: usize) -> Result<Vec<Chunk>> {
        let (state, key) = self.last.as_ref().expect("something was observed since the task began");
        let restore = |normalised: &[f32]| {
            let mut action = self.units.actions.unnormalise(normalised);
            self.robot.action_for_robot(state, &mut action);
            let action = Vec::from_iter(action.into_iter().map(|value| value as f32));
            let overflow = || Diagnostic::file(format!("an action overflows in the units of {}", statistics::FILE));
            action.iter().all(|value| value.is_finite()).then_some(action).ok_or_else(overflow)
        };
        let chunk = |row| {
            let actions = self.model.sample(*key, row, count, &mut self.work)?;
            actions.chunks_exact(self.model.config.action_dim).map(&restore).collect()
        };
        (0..count).map(chunk).collect()
    }
}
