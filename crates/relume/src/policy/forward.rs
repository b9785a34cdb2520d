//! One pass over a batch, with tensors named as Octo names them.

use std::collections::BTreeMap;
use std::sync::Arc;

use relume_models::policy::{Facts, Frame, Input, Instruction, Key, Noise, Task};
use relume_tensor::Tensor;

use super::Policy;
use super::datasets::Scale;
use crate::tensor::{Outputs, unwrapped, wrapped};
use crate::{Error, Result};

const STEPS: &str = "observation/timestep_pad_mask";
const IDS: &str = "task/language_instruction/input_ids";
const ATTENDED: &str = "task/language_instruction/attention_mask";
const HAS_LANGUAGE: &str = "task/pad_mask_dict/language_instruction";
const SEED: &str = "seed";

impl Policy {
    /// One pass over a batch of Octo's own: `observation/…`, `task/…` and `seed` give `readout`, `actions`, and
    /// `actions_unnormalized` in the units of `dataset`, which must be named if there are several. The outputs are f32.
    pub fn forward(
        &self,
        inputs: &[(&str, crate::Tensor)],
        dataset: Option<&str>,
    ) -> Result<Vec<(String, crate::Tensor)>> {
        self.run_batch(&unwrapped(inputs)?, &self.units(dataset)?)
    }

    pub(crate) fn units(&self, dataset: Option<&str>) -> Result<Scale> {
        self.0.datasets.choose(dataset)?.action()
    }

    pub(crate) fn run_batch(&self, given: &[(String, Tensor)], scale: &Scale) -> Result<Outputs> {
        let facts = &self.0.facts;
        let batch = Batch::new(given, facts, |note| self.0.opened_with.note(note))?;
        let (rows, key) = (batch.rows, Key::new(batch.seed()?, facts.partitionable));
        let (mut readouts, mut actions, mut restored) = (Vec::new(), Vec::new(), Vec::new());
        let mut rollout = self.0.network.clone().rollout();
        for row in 0..rows {
            let window =
                (0..batch.window).map(|slot| batch.frame(row, slot).map(Arc::new)).collect::<Result<Vec<_>>>()?;
            rollout.begin(&batch.task(row)?).and_then(|()| rollout.look(&window, Some(&mut readouts)))?;
            let mut sample = |live| rollout.sample(Noise { key, row, rows }, live);
            actions.extend(sample(facts.action_dim)?);
            restored.extend(scale.restore(&sample(scale.length())?, facts.action_dim)?.concat());
        }
        let readout = facts
            .readout
            .map(|[tokens, width]| ("readout", Tensor::from_f32(vec![rows, batch.window, tokens, width], readouts)));
        let chunks = [
            ("actions", Tensor::from_f32(vec![rows, facts.horizon, facts.action_dim], actions)),
            ("actions_unnormalized", Tensor::from_f32(vec![rows, facts.horizon, scale.length()], restored)),
        ];
        Ok(wrapped(readout.into_iter().chain(chunks).collect()))
    }
}

struct Batch<'a> {
    given: &'a [(String, Tensor)],
    facts: &'a Facts,
    rows: usize,
    window: usize,
}

impl<'a> Batch<'a> {
    fn new(given: &'a [(String, Tensor)], facts: &'a Facts, tell: impl Fn(&str)) -> Result<Self> {
        let observed = |name: &str| facts.observations.iter().any(|input| input.name == name);
        // Upstream's batches hold some entries that no model reads.
        let is_known = |name: &str| match name.split_once('/') {
            _ if [STEPS, IDS, ATTENDED, HAS_LANGUAGE, SEED].contains(&name) => true,
            Some((side @ ("observation" | "task"), name)) => {
                let name = name.strip_prefix("pad_mask_dict/").unwrap_or(name);
                let is_goal = side == "task" && facts.goals.iter().any(|goal| goal.name == name);
                observed(name) || is_goal || ["timestep", "task_completed"].contains(&name)
            }
            _ => false,
        };
        for (name, _) in given.iter().filter(|(name, _)| !is_known(name)) {
            if name.ends_with("/proprio") || name.contains("/pad_mask_dict/") {
                tell(&format!("the model does not read {name}"));
                continue;
            }
            let names: Vec<_> = facts.observations.iter().map(|input| &*input.name).collect();
            return Err(Error::input(format!("the model has no input {name}; it observes {}", names.join(", "))));
        }
        match given.iter().find(|(name, _)| name == STEPS).map(|(_, mask)| mask.shape()) {
            Some(&[rows @ 1..=usize::MAX, window @ 1..=usize::MAX]) => Ok(Self { given, facts, rows, window }),
            _ => Err(Error::input(format!("{STEPS} is required, as [batch, window]"))),
        }
    }

    /// The part of a tensor that belongs to a row, or to a row and a slot. It has this shape.
    fn part(&self, name: &str, place: &[usize], shape: &[usize]) -> Result<Option<Tensor>> {
        let Some((_, tensor)) = self.given.iter().find(|(given, _)| given == name) else { return Ok(None) };
        let wanted = [&[self.rows, self.window][..place.len()], shape].concat();
        if tensor.shape() != wanted {
            return Err(Error::input(format!("{name} is {:?}, and must be {wanted:?}", tensor.shape())));
        }
        let narrow = |tensor: Tensor, &index: &usize| tensor.rows(index..index + 1).reshape(&tensor.shape()[1..]);
        place.iter().try_fold(tensor.clone(), narrow).map(Some).map_err(|error| Error::input(error.to_string()))
    }

    /// True where there is no such mask.
    fn is_set(&self, name: &str, place: &[usize]) -> Result<bool> {
        Ok(self.part(name, place, &[])?.is_none_or(|mask| mask.to_f32() != [0.0]))
    }

    fn arrays(&self, side: &str, inputs: &[Input], place: &[usize]) -> Result<BTreeMap<String, Tensor>> {
        let array = |Input { name, shape }: &Input| {
            Ok(self.part(&format!("{side}/{name}"), place, shape)?.map(|array| (name.clone(), array)))
        };
        inputs.iter().map(array).filter_map(Result::transpose).collect()
    }

    fn seed(&self) -> Result<u64> {
        match self.part(SEED, &[], &[1])?.map_or(Some(vec![0]), |seed| seed.to_i64()) {
            Some(seed) => Ok(seed[0].cast_unsigned()),
            None => Err(Error::input("seed must be an integer")),
        }
    }

    fn frame(&self, row: usize, slot: usize) -> Result<Frame> {
        let inputs = self.arrays("observation", &self.facts.observations, &[row, slot])?;
        let mut frame = Frame { inputs, is_real: self.is_set(STEPS, &[row, slot])?, masked: Default::default() };
        for name in frame.inputs.keys() {
            if !self.is_set(&format!("observation/pad_mask_dict/{name}"), &[row, slot])? {
                frame.masked.insert(name.clone());
            }
        }
        Ok(frame)
    }

    fn task(&self, row: usize) -> Result<Task> {
        Ok(Task { instruction: self.instruction(row)?, goals: self.arrays("task", &self.facts.goals, &[row])? })
    }

    fn instruction(&self, row: usize) -> Result<Option<Instruction>> {
        let Some(tokens) = self.facts.language.as_ref().map(|language| language.tokens) else { return Ok(None) };
        let Some(ids) = self.part(IDS, &[row], &[tokens])? else { return Ok(None) };
        let ids = ids.to_i64().and_then(|ids| ids.into_iter().map(|id| id.try_into().ok()).collect());
        let ids = ids.ok_or_else(|| Error::input(format!("{IDS} must be whole numbers from 0")))?;
        let attended = self.part(ATTENDED, &[row], &[tokens])?.map_or(vec![1.0; tokens], |mask| mask.to_f32());
        let length = attended.iter().take_while(|&&bit| bit != 0.0).count();
        if attended[length..].iter().any(|&bit| bit != 0.0) {
            return Err(Error::input(format!("{ATTENDED} has padding before the text; pad on the right")));
        }
        Ok(Some(Instruction { ids, length, is_real: self.is_set(HAS_LANGUAGE, &[row])? }))
    }
}
