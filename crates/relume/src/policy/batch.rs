//! Several robots, or simulations, that step together.

use super::{Actions, Episode, EpisodeOptions, Observation, Policy, Task};
use crate::{Error, Result, message};

/// An [`Episode`] for each of several environments. Each acts exactly as it would alone.
pub struct EpisodeBatch {
    policy: Policy,
    episodes: Vec<Episode>,
}

impl Policy {
    /// Starts an episode for each task. That of environment i has the seed `options.seed + i`.
    pub fn episodes(&self, tasks: &[Task], options: &EpisodeOptions) -> Result<EpisodeBatch> {
        let start = |(index, task): (usize, &Task)| {
            let options = EpisodeOptions { seed: options.seed.wrapping_add(index as u64), ..options.clone() };
            self.episode(task, &options).map_err(|error| within(index, error))
        };
        let episodes = tasks.iter().enumerate().map(start).collect::<Result<_>>()?;
        Ok(EpisodeBatch { policy: self.clone(), episodes })
    }
}

impl EpisodeBatch {
    /// One control step, with an observation for each environment. If one does not suit the policy, none steps.
    pub fn step(&mut self, observations: &[Observation]) -> Result<Vec<Actions>> {
        let (given, wanted) = (observations.len(), self.episodes.len());
        if given != wanted {
            return Err(Error::input(format!("there are {wanted} environments, and observations for {given}")));
        }
        for (index, observation) in observations.iter().enumerate() {
            observation.checked(self.policy.interface(), true).map_err(|error| within(index, error))?;
        }
        let pairs = self.episodes.iter_mut().zip(observations).enumerate();
        pairs.map(|(index, (episode, seen))| episode.step(seen).map_err(|error| within(index, error))).collect()
    }

    /// Each environment's own, to reset it when it is done, or to draw samples.
    pub fn episodes(&mut self) -> &mut [Episode] {
        &mut self.episodes
    }
}

fn within(index: usize, error: Error) -> Error {
    Error::new(error.kind(), message!("environment {index}: {}", error))
}
