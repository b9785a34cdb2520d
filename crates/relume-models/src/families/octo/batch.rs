//! The plain pass over a batch, with tensors named as Octo names them.

use relume_compute::Backend;
use relume_diagnostic::{Diagnostic, Result};
use relume_tensor::Tensor;

use super::config::{Config, Group};
use super::head::{Noise, TimeEmbedding};
use super::inputs::{Arrays, Frame, Instruction, Task};
use super::model::Octo;
use super::tokenizer::Input;
use crate::contract::policy::{Key, Tensors};
use crate::layers::stack::Scratch;

const STEPS: &str = "observation/timestep_pad_mask";
const IDS: &str = "task/language_instruction/input_ids";
const ATTENDED: &str = "task/language_instruction/attention_mask";
const HAS_LANGUAGE: &str = "task/pad_mask_dict/language_instruction";
const SEED: &str = "seed";

/// Gives `readout`, `actions`, and `actions_unnormalized` in the units of `dataset`.
pub fn forward<B: Backend>(
    model: &Octo<B>,
    given: &Tensors,
    dataset: Option<&str>,
    tell: &dyn Fn(Diagnostic),
) -> Result<Vec<(String, Tensor)>> {
    let (b, c, s) = (&*model.backend, &model.config, &mut Scratch::default());
    let (scale, batch) = (c.action_scale(dataset)?, Batch::new(given, c, tell)?);
    let (rows, window, key) = (batch.rows, batch.window, Key::new(batch.seed()?, c.threefry_partitionable));
    let reported = c.readouts.iter().position(|readout| readout.name == "action").map(Group::Readout);
    let (mut readouts, mut actions, mut restored) = (Vec::new(), Vec::new(), Vec::new());
    for row in 0..rows {
        let frames = (0..window).map(|timestep| batch.frame(row, timestep)).collect::<Result<Vec<_>>>()?;
        let outputs = model.transform(&batch.task(row)?, &frames, s)?;
        reported.iter().try_for_each(|&group| model.read(&outputs, group, s, &mut readouts))?;
        let embedding = model.embedding(&outputs, window - 1, s)?;
        let mut sample = |live| {
            let noise = Noise { key, samples: row..row + 1, rows, window, live };
            model.head.sample(b, c, &embedding, noise, TimeEmbedding::Computed, s)
        };
        actions.extend(sample(c.action_dim)?);
        restored.extend(scale.unnormalise(&sample(scale.length())?, c.action_dim)?.concat());
    }
    let readout = reported.map(|group| ("readout", vec![rows, window, c.tokens(group), c.width], readouts));
    let chunks = [
        ("actions", vec![rows, c.horizon, c.action_dim], actions),
        ("actions_unnormalized", vec![rows, c.horizon, scale.length()], restored),
    ];
    Ok(readout
        .into_iter()
        .chain(chunks)
        .map(|(name, shape, values)| (name.into(), Tensor::from_f32(shape, values)))
        .collect())
}

pub struct Batch<'a> {
    given: &'a Tensors,
    c: &'a Config,
    pub rows: usize,
    pub window: usize,
}

impl<'a> Batch<'a> {
    pub fn new(given: &'a Tensors, c: &'a Config, tell: &dyn Fn(Diagnostic)) -> Result<Self> {
        let observed = |name: &str| c.inputs().iter().any(|input| input.name == name);
        // Upstream's batches hold some entries that no model reads.
        let is_known = |name: &str| match name.split_once('/') {
            _ if [STEPS, IDS, ATTENDED, HAS_LANGUAGE, SEED].contains(&name) => true,
            Some((side @ ("observation" | "task"), name)) => {
                let name = name.strip_prefix("pad_mask_dict/").unwrap_or(name);
                let is_goal = side == "task" && c.goals().iter().any(|goal| goal.name == name);
                observed(name) || is_goal || ["timestep", "task_completed"].contains(&name)
            }
            _ => false,
        };
        for (name, _) in given.iter().filter(|(name, _)| !is_known(name)) {
            if name.ends_with("/proprio") || name.contains("/pad_mask_dict/") {
                tell(Diagnostic::note(format!("the model does not read {name}")));
                continue;
            }
            return Err(Diagnostic::input(format!("the model has no input {name}; it observes {}", c.input_names())));
        }
        match given.iter().find(|(name, _)| name == STEPS).map(|(_, mask)| mask.shape()) {
            Some(&[rows @ 1..=usize::MAX, window @ 1..=usize::MAX]) => Ok(Self { given, c, rows, window }),
            _ => Err(Diagnostic::input(format!("{STEPS} is required, as [batch, window]"))),
        }
    }

    /// The part of a tensor that belongs to a row, or to a row and a timestep. It has this shape.
    fn part(&self, name: &str, place: &[usize], shape: &[usize]) -> Result<Option<Tensor>> {
        let Some((_, tensor)) = self.given.iter().find(|(given, _)| given == name) else { return Ok(None) };
        let wanted = [&[self.rows, self.window][..place.len()], shape].concat();
        if tensor.shape() != wanted {
            return Err(Diagnostic::input(format!("{name} is {:?}, and must be {wanted:?}", tensor.shape())));
        }
        let narrow = |tensor: Tensor, &index: &usize| tensor.rows(index..index + 1).reshape(&tensor.shape()[1..]);
        place.iter().try_fold(tensor.clone(), narrow).map(Some).map_err(|error| Diagnostic::input(error.to_string()))
    }

    /// True where there is no such mask.
    fn is_set(&self, name: &str, place: &[usize]) -> Result<bool> {
        Ok(self.part(name, place, &[])?.is_none_or(|mask| mask.to_f32() != [0.0]))
    }

    fn arrays(&self, side: &str, inputs: &[&Input], place: &[usize]) -> Result<Arrays> {
        let array = |Input { name, shape }: &Input| {
            Ok(self.part(&format!("{side}/{name}"), place, shape)?.map(|array| (name.clone(), array)))
        };
        inputs.iter().copied().map(array).filter_map(Result::transpose).collect()
    }

    fn seed(&self) -> Result<u64> {
        match self.part(SEED, &[], &[1])?.map_or(Some(vec![0]), |seed| seed.to_i64()) {
            Some(seed) => Ok(seed[0].cast_unsigned()),
            None => Err(Diagnostic::input("seed must be an integer")),
        }
    }

    pub fn frame(&self, row: usize, timestep: usize) -> Result<Frame> {
        let inputs = self.arrays("observation", &self.c.inputs(), &[row, timestep])?;
        let mut frame = Frame { inputs, is_real: self.is_set(STEPS, &[row, timestep])?, masked: Default::default() };
        for name in frame.inputs.keys() {
            if !self.is_set(&format!("observation/pad_mask_dict/{name}"), &[row, timestep])? {
                frame.masked.insert(name.clone());
            }
        }
        Ok(frame)
    }

    pub fn task(&self, row: usize) -> Result<Task> {
        Ok(Task { instruction: self.instruction(row)?, goals: self.arrays("task", &self.c.goals(), &[row])? })
    }

    fn instruction(&self, row: usize) -> Result<Option<Instruction>> {
        let Some(tokens) = self.c.language.as_ref().map(|language| language.tokens) else { return Ok(None) };
        let Some(ids) = self.part(IDS, &[row], &[tokens])? else { return Ok(None) };
        let ids = ids.to_i64().and_then(|ids| ids.into_iter().map(|id| id.try_into().ok()).collect());
        let ids = ids.ok_or_else(|| Diagnostic::input(format!("{IDS} must be whole numbers from 0")))?;
        let attended = self.part(ATTENDED, &[row], &[tokens])?.map_or(vec![1.0; tokens], |mask| mask.to_f32());
        let length = attended.iter().take_while(|&&bit| bit != 0.0).count();
        if attended[length..].iter().any(|&bit| bit != 0.0) {
            return Err(Diagnostic::input(format!("{ATTENDED} has padding before the text; pad on the right")));
        }
        Ok(Some(Instruction { ids, length, is_real: self.is_set(HAS_LANGUAGE, &[row])? }))
    }
}
