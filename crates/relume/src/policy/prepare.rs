//! From what a robot has to what the model was trained on.

use std::collections::{BTreeMap, BTreeSet};

use relume_models::policy::{self, Facts, Frame, Instruction};
use relume_tensor::{Bytes, DType, Tensor};

use super::datasets::Scale;
use super::resize::resize;
use super::{Camera, IMAGE, Shared};
use crate::{Error, Picture, Result};

/// What the robot is to do: an instruction, pictures of the goal, or both.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Task {
    /// Such as "pick up the spoon".
    pub instruction: Option<String>,
    /// By camera.
    pub goals: BTreeMap<String, Picture>,
}

/// What the robot senses at one moment.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Observation {
    /// By camera, at any size.
    pub images: BTreeMap<String, Picture>,
    /// In the dataset's units. Empty for a policy that takes none.
    pub proprio: Vec<f32>,
    /// Whether it only fills a window that is given to [`Episode::predict`](crate::Episode::predict), and is to be
    /// ignored: a false in `timestep_pad_mask`.
    pub is_padding: bool,
    /// The cameras whose pictures are to be ignored: a false in `pad_mask_dict`.
    pub masked: BTreeSet<String>,
}

impl Observation {
    /// Actions are for the newest frame of a window, which must therefore show something.
    pub(super) fn check_newest(&self) -> Result<()> {
        let is_blind = !self.images.is_empty() && self.images.keys().all(|camera| self.masked.contains(camera));
        if self.is_padding || is_blind {
            return Err(Error::input(
                "the newest frame is masked; give the frames oldest first, with true for a real one",
            ));
        }
        Ok(())
    }
}

/// T5's end token, after which an instruction is padded with zeros.
const END: u32 = 1;

/// The inputs that make up the proprioception, in its order, and their lengths.
pub fn lists(facts: &Facts) -> impl Iterator<Item = (&str, usize)> {
    facts.observations.iter().filter(|input| input.shape.len() == 1).map(|input| (&*input.name, input.shape[0]))
}

/// Without any pieces it only stands in for an instruction, as in training.
pub fn instruction(mut ids: Vec<u32>, tokens: usize) -> Instruction {
    let is_real = !ids.is_empty();
    ids.truncate(tokens - 1);
    ids.push(END);
    let length = ids.len();
    ids.resize(tokens, 0);
    Instruction { ids, length, is_real }
}

fn image(facts: &Facts, camera: &Camera, picture: &Picture, crop: bool) -> (String, Tensor) {
    let rgb = resize(picture, [camera.height, camera.width], facts.crops.get(&camera.name).copied().filter(|_| crop));
    let tensor = Tensor::new(DType::U8, vec![camera.height, camera.width, 3], Bytes::new(rgb));
    (format!("{IMAGE}{}", camera.name), tensor.expect("it was resized to this shape"))
}

impl Shared {
    pub fn task(&self, task: &Task, crop: bool) -> Result<policy::Task> {
        let goal = |(name, picture): (&String, _)| match self.interface.camera(name)? {
            camera if camera.takes_goal => Ok(image(&self.facts, camera, picture, crop)),
            _ => Err(Error::input(format!("the policy takes no goal image for the camera {name}"))),
        };
        let goals = task.goals.iter().map(goal).collect::<Result<BTreeMap<_, _>>>()?;
        let instruction = match (&task.instruction, self.interface.instruction_tokens) {
            (Some(text), Some(tokens)) => Some(instruction(self.pieces(text, tokens - 1)?, tokens)),
            (Some(_), None) => return Err(Error::input("the policy reads no instruction; leave it out")),
            (None, tokens) if goals.is_empty() && (tokens.is_some() || !self.facts.goals.is_empty()) => {
                return Err(Error::input("the policy needs a task; give an instruction or a goal image"));
            }
            (None, tokens) => tokens.map(|tokens| instruction(Vec::new(), tokens)),
        };
        Ok(policy::Task { instruction, goals })
    }

    fn pieces(&self, text: &str, most: usize) -> Result<Vec<u32>> {
        let ids = self.tokenizer.as_ref().map_err(Error::clone)?.encode_bare(text).map_err(Error::input)?;
        if ids.len() > most {
            let note = format!("the instruction has {} tokens, and the policy reads the first {most}", ids.len());
            self.opened_with.warn(note);
        }
        if ids.is_empty() { Err(Error::input("the instruction is empty; write one, or leave it out")) } else { Ok(ids) }
    }

    /// `scales` are those of the [`lists`].
    pub fn frame(&self, observation: &Observation, scales: &[Scale], crop: bool) -> Result<Frame> {
        let Observation { images, proprio, is_padding, masked } = observation;
        if let Some(camera) = self.interface.cameras.first().filter(|_| images.is_empty()) {
            return Err(Error::input(format!("the observation has no image; give one for the camera {}", camera.name)));
        }
        let seen = |(name, picture): (&String, _)| Ok(image(&self.facts, self.interface.camera(name)?, picture, crop));
        let mut inputs = images.iter().map(seen).collect::<Result<BTreeMap<_, _>>>()?;
        if proprio.len() != self.interface.proprio {
            let (given, wanted) = (proprio.len(), self.interface.proprio);
            return Err(Error::input(format!("the policy takes {wanted} numbers of proprio, and was given {given}")));
        }
        if !proprio.iter().all(|value| value.is_finite()) {
            return Err(Error::input("the proprio holds NaN or infinity"));
        }
        let mut rest = &proprio[..];
        for ((name, length), scale) in lists(&self.facts).zip(scales) {
            let values = rest.split_off(..length).expect("the lengths add up");
            inputs.insert(name.into(), Tensor::from_f32(vec![length], scale.normalise(values)));
        }
        let masked = masked.iter().map(|name| self.interface.camera(name).map(|_| format!("{IMAGE}{name}")));
        Ok(Frame { inputs, is_real: !is_padding, masked: masked.collect::<Result<_>>()? })
    }
}
