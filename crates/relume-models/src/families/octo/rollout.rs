//! A robot's side of the model, as Octo's Gym wrappers have it: resizing, scaling, and the history of frames.

use std::collections::BTreeMap;
use std::sync::Arc;

use relume_compute::Backend;
use relume_diagnostic::{Diagnostic, Result};
use relume_tensor::{Bytes, DType, Tensor};

use super::cache::Cache;
use super::head::Noise;
use super::inputs::{self, Arrays, Frame, Instruction};
use super::model::Octo;
use super::resize::{resize, resize_depth};
use super::statistics::Scale;
use crate::contract::policy::{Chunk, DepthImage, Image, Key, Observation, Rollout, RolloutOptions, Task};

pub struct OctoRollout<B: Backend> {
    model: Arc<Octo<B>>,
    options: RolloutOptions,
    action: Scale,
    /// For each of the config's `proprio_inputs`.
    proprio: Vec<Scale>,
    /// The last window, oldest frame first. It is empty before the first step.
    history: Vec<Arc<Frame>>,
    /// The frames of the last step or prediction.
    last_window: Vec<Arc<Frame>>,
    cache: Cache<B>,
}

impl<B: Backend> OctoRollout<B> {
    pub fn new(model: Arc<Octo<B>>, options: RolloutOptions) -> Result<Self> {
        let (c, dataset) = (&model.config, options.dataset.as_deref());
        let action = c.action_scale(dataset)?;
        let proprio = c.proprio_inputs().map(|(name, length)| c.scale(dataset, name, length)).collect::<Result<_>>()?;
        let cache = Cache::new(model.clone());
        Ok(Self { action, proprio, history: Vec::new(), last_window: Vec::new(), cache, model, options })
    }

    fn instruction(&self, text: Option<&str>, tokens: usize) -> Result<Instruction> {
        let (ids, most) = (text.map_or(Ok(Vec::new()), &self.options.encode)?, tokens - 1);
        if text.is_some() && ids.is_empty() {
            return Err(Diagnostic::input("the instruction is empty").remedy("write one, or leave it out"));
        }
        if ids.len() > most {
            let warning = format!("the instruction is too long, and the policy reads its first {most} tokens");
            (self.options.tell)(Diagnostic::warning(warning));
        }
        Ok(Instruction::padded(ids, tokens))
    }

    fn images(&self, colours: &BTreeMap<&str, Image<'_>>, depths: &BTreeMap<&str, DepthImage<'_>>) -> Arrays {
        let c = &self.model.config;
        let fitted = c.cameras().filter_map(|(input, camera, size)| {
            let tensor = if input.is_colour() {
                let rgb = resize(*colours.get(camera)?, size, c.crop_of(camera).filter(|_| self.options.crop));
                Tensor::new(DType::U8, input.shape.clone(), Bytes::new(rgb)).expect("it was resized to this shape")
            } else {
                Tensor::from_f32(input.shape.clone(), resize_depth(*depths.get(camera)?, size))
            };
            Some((input.name.clone(), tensor))
        });
        fitted.collect()
    }

    fn frame(&self, observation: &Observation<'_>) -> Arc<Frame> {
        let (mut inputs, mut rest) = (self.images(&observation.images, &observation.depths), observation.proprio);
        for ((name, length), scale) in self.model.config.proprio_inputs().zip(&self.proprio) {
            let values = rest.split_off(..length).expect("the lengths add up to the interface's");
            inputs.insert(name.into(), Tensor::from_f32(vec![length], scale.normalise(values)));
        }
        let masked = self.model.config.cameras().filter(|(_, camera, _)| observation.masked.contains(camera));
        let masked = masked.map(|(input, ..)| input.name.clone()).collect();
        Arc::new(Frame { inputs, is_real: !observation.is_padding, masked })
    }

    fn chunks(&mut self, window: &[Arc<Frame>], key: Key, count: usize) -> Result<Vec<Chunk>> {
        let noise = Noise { key, samples: 0..count, rows: count, window: window.len(), live: self.action.length() };
        let (actions, c) = (self.cache.sample(window, noise)?, &self.model.config);
        actions.chunks(c.horizon * c.action_dim).map(|chunk| self.action.unnormalise(chunk, c.action_dim)).collect()
    }
}

impl<B: Backend> Rollout for OctoRollout<B> {
    fn begin(&mut self, task: &Task<'_>) -> Result<()> {
        let language = self.model.config.language.as_ref();
        let instruction = language.map(|language| self.instruction(task.instruction, language.tokens)).transpose()?;
        self.cache.begin(inputs::Task { instruction, goals: self.images(&task.goals, &task.goal_depths) })?;
        self.clear_history();
        Ok(())
    }

    fn predict(&mut self, window: &[Observation<'_>], key: Key) -> Result<Chunk> {
        let window = Vec::from_iter(window.iter().map(|observation| self.frame(observation)));
        let chunk = self.chunks(&window, key, 1)?.remove(0);
        self.last_window = window;
        Ok(chunk)
    }

    fn sample(&mut self, key: Key, count: usize) -> Result<Vec<Chunk>> {
        self.chunks(&self.last_window.clone(), key, count)
    }

    /// The first frame also fills the slots before it, masked. That is not the same as a shorter window.
    fn step(&mut self, observation: Observation<'_>, key: Option<Key>) -> Result<Option<Chunk>> {
        let (frame, c) = (self.frame(&observation), &self.model.config);
        inputs::check_window(c, [&*frame].into_iter())?;
        let mut window = match self.history.split_first() {
            Some((_, newer)) => newer.to_vec(),
            None => {
                std::iter::repeat_n(Arc::new(Frame { is_real: false, ..Frame::clone(&frame) }), c.window - 1).collect()
            }
        };
        window.push(frame);
        let chunk = key.map(|key| self.chunks(&window, key, 1)).transpose()?;
        self.last_window.clone_from(&window);
        self.history = window;
        Ok(chunk.map(|mut chunks| chunks.remove(0)))
    }

    fn clear_history(&mut self) {
        self.history.clear();
    }

    fn prepare(&mut self) -> Result<()> {
        self.cache.prepare(self.history.get(1..).unwrap_or_default())
    }
}
