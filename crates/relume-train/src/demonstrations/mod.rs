//! From demonstrations to a policy's examples, as Octo's data loader makes them: windows of frames, each frame with a
//! chunk of actions, and a task that is an instruction or a goal.

mod augment;
mod frames;
mod order;

use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use relume_data::{Demonstrations, Normalization};
use relume_diagnostic::{Diagnostic, Result, message, setting};
use serde::{Deserialize, Serialize};

use self::augment::Augmentation;
use self::frames::FrameCache;
use self::order::Order;
use crate::random::{Purpose, Random};

/// The bytes of resized frames that are shuffled together. Their file grows to at most twice that.
const SHUFFLED_BYTES: u64 = 4 << 30;

/// What tells a policy its task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Modality {
    /// The instruction.
    #[serde(rename = "language_conditioned")]
    Language,
    /// A later frame, as the goal.
    #[serde(rename = "image_conditioned")]
    Image,
    /// One or the other, by even chance.
    #[serde(rename = "multimodal")]
    Multimodal,
}

impl FromStr for Modality {
    type Err = Diagnostic;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "language" | "language_conditioned" => Ok(Self::Language),
            "image" | "image_conditioned" => Ok(Self::Image),
            "multimodal" => Ok(Self::Multimodal),
            _ => Err(Diagnostic::input(format!("the modalities are language, image and multimodal, and not {name:?}"))),
        }
    }
}

/// How examples are made.
#[derive(Clone, Debug)]
pub struct Sampling {
    /// The frames of an example.
    pub window: usize,
    /// The actions of each frame.
    pub horizon: usize,
    /// The name of each camera that is used, and the height and width that its pictures get.
    pub cameras: Vec<(String, [usize; 2])>,
    /// What tells the task.
    pub modality: Modality,
    /// Of actions and proprioception.
    pub normalization: Normalization,
    /// Whether pictures get a random change of colours, and those of `primary` a random crop.
    pub augment: bool,
    /// Decides the order, the goals and the augmentation.
    pub seed: u64,
}

/// All that decides an example, so equal windows have equal observations and targets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// Its number in the dataset.
    pub episode: usize,
    /// The newest frame.
    pub frame: usize,
    /// The frame that is shown as the goal.
    pub goal: Option<usize>,
    /// Its place among the instructions. Without one the text is empty and masked.
    pub instruction: Option<usize>,
    /// The seed of its pictures' augmentation.
    pub augmentation: Option<u64>,
}

/// What is learned of a window.
#[derive(Clone, Debug, PartialEq)]
pub struct Targets {
    /// `[window, horizon, action_dim]`, normalised.
    pub action: Vec<f32>,
    /// `[window, horizon]`: false past the goal or the episode's end.
    pub action_pad_mask: Vec<bool>,
    /// `[window]`: false before the episode's start.
    pub timestep_pad_mask: Vec<bool>,
}

/// What a policy senses in a window.
#[derive(Clone, Debug, PartialEq)]
pub struct Observations {
    /// In the order of [`Sampling::cameras`].
    pub cameras: Vec<Frames>,
    /// `[window, proprio_dim]`, normalised.
    pub proprio: Vec<f32>,
}

/// One camera's pictures.
#[derive(Clone, Debug, PartialEq)]
pub struct Frames {
    /// `[window, height, width, 3]`.
    pub rgb: Vec<u8>,
    /// `[window]`: false where the dataset has no picture, which is then black.
    pub pad_mask: Vec<bool>,
    /// `[height, width, 3]`.
    pub goal: Option<Vec<u8>>,
}

/// The examples of a run. Each is a function of the seed and its number.
pub struct Windows {
    data: Arc<Demonstrations>,
    /// Its statistics normalise the numbers.
    units: Arc<Demonstrations>,
    sampling: Sampling,
    order: Order,
    frames: FrameCache,
}

impl Windows {
    /// Resized frames are kept in an unnamed file in `scratch`.
    pub fn new(data: Arc<Demonstrations>, sampling: Sampling, scratch: &Path) -> Result<Self> {
        if data.training_episodes().is_empty() {
            let remedy = message!("give a smaller {}", setting("held_out"));
            return Err(Diagnostic::at(data.dataset().path(), "no episode is left to learn from").remedy(remedy));
        }
        Self::open(data.clone(), data, sampling, scratch)
    }

    /// Only for [`held_out`](Self::held_out), and in the `units` of the dataset that is learned.
    pub fn for_evaluation(
        data: Arc<Demonstrations>,
        units: Arc<Demonstrations>,
        sampling: Sampling,
        scratch: &Path,
    ) -> Result<Self> {
        Self::open(data, units, sampling, scratch)
    }

    fn open(data: Arc<Demonstrations>, units: Arc<Demonstrations>, sampling: Sampling, scratch: &Path) -> Result<Self> {
        let frames = FrameCache::new(data.clone(), &sampling.cameras, scratch, 2 * SHUFFLED_BYTES)?;
        let lengths = data.training_episodes().iter().map(|&episode| (episode, data.length(episode))).collect();
        let order = Order::new(lengths, (SHUFFLED_BYTES / frames.frame_bytes().max(1)) as usize, sampling.seed);
        frames.preload(&[data.training_episodes(), data.held_out_episodes()].concat())?;
        Ok(Self { data, units, sampling, order, frames })
    }

    /// The dataset.
    pub fn data(&self) -> &Demonstrations {
        &self.data
    }

    /// How its examples are made.
    pub fn sampling(&self) -> &Sampling {
        &self.sampling
    }

    /// One for each frame. An epoch has each once.
    pub fn training_windows(&self) -> usize {
        self.order.frames()
    }

    /// One for each frame.
    pub fn held_out_windows(&self) -> usize {
        self.data.held_out_episodes().iter().map(|&episode| self.data.length(episode)).sum()
    }

    /// Example `index` of the run.
    pub fn draw(&self, index: u64) -> Window {
        let (episode, frame) = self.order.at(index);
        let mut random = Random::new(Purpose::Noise, self.sampling.seed).fork(index);
        let goal = frame + (unit(&mut random) * (self.data.length(episode) - frame) as f64) as usize;
        let (instruction, coin) = (self.data.instruction(episode, frame), unit(&mut random));
        let has_goal = match self.sampling.modality {
            Modality::Language => false,
            Modality::Image => true,
            Modality::Multimodal => coin < 0.5 || instruction.is_none(),
        };
        let augmentation = self.sampling.augment.then(|| random.bits());
        Window {
            episode,
            frame,
            goal: has_goal.then_some(goal),
            instruction: instruction.filter(|_| !has_goal),
            augmentation,
        }
    }

    /// At most `count`, spread evenly. `with_goal`, the task is the episode's last frame and not its instruction.
    pub fn held_out(&self, count: usize, with_goal: bool) -> Vec<Window> {
        let (data, all) = (&self.data, self.held_out_windows());
        let frames = |&episode: &usize| (0..data.length(episode)).map(move |frame| (episode, frame));
        let window = |(_, (episode, frame))| Window {
            episode,
            frame,
            goal: with_goal.then(|| data.length(episode) - 1),
            instruction: data.instruction(episode, frame).filter(|_| !with_goal),
            augmentation: None,
        };
        let count = count.min(all);
        let is_taken = |&(at, _): &(usize, _)| at * count % all < count;
        data.held_out_episodes().iter().flat_map(frames).enumerate().filter(is_taken).map(window).collect()
    }

    /// The frame of each slot, which is negative before the episode's start.
    fn slots(&self, window: &Window) -> impl Iterator<Item = isize> + use<> {
        window.frame as isize + 1 - self.sampling.window as isize..=window.frame as isize
    }

    /// Its actions and masks.
    pub fn targets(&self, window: &Window) -> Targets {
        let (data, Sampling { horizon, normalization, .. }) = (&self.data, &self.sampling);
        let last = data.length(window.episode) - 1;
        let (mut action, mut action_pad_mask) = (Vec::new(), Vec::new());
        for (slot, ahead) in self.slots(window).flat_map(|slot| (0..*horizon).map(move |ahead| (slot, ahead))) {
            let step = (slot.max(0) as usize + ahead).min(last);
            action.extend(self.units.action_statistics().normalise(data.action(window.episode, step), *normalization));
            // Upstream counts one step past the goal, and so its checkpoints were trained.
            action_pad_mask.push(slot + ahead as isize <= window.goal.unwrap_or(last) as isize + 1);
        }
        Targets { action, action_pad_mask, timestep_pad_mask: self.slots(window).map(|slot| slot >= 0).collect() }
    }

    /// Its pictures and proprioception.
    pub fn observations(&self, window: &Window) -> Result<Observations> {
        let (data, episode) = (&self.data, window.episode);
        let steps: Vec<_> = self.slots(window).map(|slot| slot.max(0) as usize).collect();
        let stored = self.frames.episode(episode)?;
        let camera = |(camera, (name, size)): (usize, &(String, [usize; 2]))| {
            let draws = window.augmentation.map(|seed| Random::new(Purpose::Noise, seed).fork(camera as u64));
            let augmentation = draws.map(|mut random| Augmentation::draw(&mut random, *size, name == "primary"));
            let picture = |step| -> Result<_> {
                let mut picture = stored.read(camera, step)?;
                if let Some((rgb, augmentation)) = picture.as_mut().zip(augmentation.as_ref()) {
                    augmentation.apply(rgb);
                }
                Ok(picture)
            };
            let pictures = steps.iter().copied().map(picture).collect::<Result<Vec<_>>>()?;
            let pad_mask = pictures.iter().map(Option::is_some).collect();
            let or_black = |picture: Option<Vec<u8>>| picture.unwrap_or_else(|| vec![0; size[0] * size[1] * 3]);
            let rgb = pictures.into_iter().map(or_black).collect::<Vec<_>>().concat();
            Ok(Frames { rgb, pad_mask, goal: window.goal.map(picture).transpose()?.flatten() })
        };
        let normalise = |&step: &usize| {
            self.units.proprio_statistics().normalise(data.proprio(episode, step), self.sampling.normalization)
        };
        Ok(Observations {
            cameras: self.sampling.cameras.iter().enumerate().map(camera).collect::<Result<_>>()?,
            proprio: steps.iter().flat_map(normalise).collect(),
        })
    }
}

/// Uniform from 0 to below 1.
fn unit(random: &mut Random) -> f64 {
    (random.bits() >> 11) as f64 / (1u64 << 53) as f64
}
