//! Times the code that an episode runs.

use std::time::Instant;

use relume_models::policy;

use super::{Episode, EpisodeOptions, Observation, Policy};
use crate::bench::{Clock, milliseconds};
use crate::{Picture, Result, Timings};

/// In tokens: a sentence, with a robot's state written after it.
const LONGEST_INSTRUCTION: usize = 47;

impl Policy {
    pub(crate) fn bench(&self, clock: Clock<'_>) -> Result<Timings> {
        let (loaded, interface) = (clock.loaded("one control step".into(), &self.0.engine), self.interface());
        let options = EpisodeOptions { dataset: interface.datasets.first().cloned(), ..EpisodeOptions::default() };
        // Any ids take the same time, so no tokenizer is needed.
        let ids = vec![0; interface.instruction_tokens.map_or(0, |tokens| tokens / 2).clamp(1, LONGEST_INSTRUCTION)];
        let mut episode = Episode::new(self, &options, Box::new(move |_| Ok(ids.clone())), true)?;
        episode.rollout.begin(&policy::Task { instruction: Some(""), ..Default::default() })?;

        let mut step = 0;
        let mut time = |is_prepared: bool| {
            step += 1;
            let mut observation = Observation { proprio: vec![0.0; interface.proprio], ..Observation::default() };
            for camera in &interface.cameras {
                let rgb = (0..3 * camera.width * camera.height).map(|i| ((i + step).wrapping_mul(40_503) >> 7) as u8);
                let picture = match camera.is_depth {
                    true => Picture::of_depth(camera.width, camera.height, rgb.step_by(3).map(f32::from).collect()),
                    false => Picture::new(camera.width, camera.height, rgb.collect()),
                };
                observation.images.insert(camera.name.clone(), picture?);
            }
            if is_prepared {
                episode.prepare()?;
            }
            let start = Instant::now();
            episode.step(&observation).map(|_| milliseconds(start))
        };
        (0..interface.window).try_for_each(|_| time(false).map(drop))?;
        let ([latency_ms, prepared_ms], runs) = clock.medians(|| {
            let latency = time(false)?;
            // Without a history there is nothing to prepare.
            Ok([latency, if interface.window > 1 { time(true)? } else { latency }])
        })?;
        let timings = Timings { latency_ms, prepared_latency_ms: Some(prepared_ms), runs, ..loaded };
        clock.finish(timings, &self.0.engine, || time(false))
    }
}
