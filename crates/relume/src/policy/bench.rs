//! Times the code that an episode runs.

use std::time::Instant;

use relume_models::policy;
use serde::Serialize;

use super::{Episode, EpisodeOptions, Observation, Policy, failure, prepare};
use crate::bench::{BUDGET, median, repeat};
use crate::{Error, Picture, Result};

/// The time of a control step.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PolicyTimings {
    /// The median, from an observation to its actions.
    pub latency_ms: f64,
    /// How many steps were timed.
    pub runs: usize,
    /// The threads used.
    pub threads: usize,
    /// The instruction set used.
    pub isa: String,
}

impl Policy {
    /// Times steps in mid-episode, with a made-up instruction and a new picture from every camera at its own size.
    /// Unless told how many, it takes about three seconds.
    pub fn bench(&self, runs: Option<usize>) -> Result<PolicyTimings> {
        if runs == Some(0) {
            return Err(Error::input("the runs must be at least 1"));
        }
        let interface = self.interface();
        let options = EpisodeOptions { dataset: interface.datasets.first().cloned(), ..EpisodeOptions::default() };
        let mut episode = Episode::new(self, &options)?;
        let instruction = interface.instruction_tokens.map(|tokens| prepare::instruction(vec![0; tokens], tokens));
        episode.rollout.begin(&policy::Task { instruction, ..Default::default() }).map_err(failure)?;

        let mut time = |step: usize| {
            let mut observation = Observation { proprio: vec![0.0; interface.proprio], ..Observation::default() };
            for camera in &interface.cameras {
                let rgb = (0..3 * camera.width * camera.height).map(|i| ((i + step).wrapping_mul(40_503) >> 7) as u8);
                observation
                    .images
                    .insert(camera.name.clone(), Picture::new(camera.width, camera.height, rgb.collect())?);
            }
            let start = Instant::now();
            episode.step(&observation).map(|_| 1e3 * start.elapsed().as_secs_f64())
        };
        (0..interface.window).try_for_each(|step| time(step).map(drop))?;
        let samples = repeat(runs, BUDGET, |index| time(interface.window + index))?;
        let (runs, engine) = (samples.len(), &self.0.engine);
        Ok(PolicyTimings { latency_ms: median(samples), runs, threads: engine.threads(), isa: engine.hardware() })
    }
}
