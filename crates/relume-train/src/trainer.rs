//! A step: `gradients`, then `apply`.

use std::ops::Range;

use relume_compute::Cpu;
use relume_diagnostic::Result;
use relume_formats::Checkpoint;
use relume_formats::write::Entry;
use relume_formats::write::t5x::Variable;
use relume_models::training::Trainable;
use relume_models::{Kind, t5x_state};
use relume_tensor::{DType, Tensor};

use crate::data::{Batch, Example};
use crate::moments::Moments;
use crate::parameters::is_finite;
use crate::recipe::{Normaliser, Recipe};
pub use crate::tape::Metrics;
use crate::tape::{self, Pass, Sequence};

/// A model, its optimizer and its step.
pub struct Trainer {
    /// The model and its gradients.
    pub model: tape::Trainer,
    moments: Moments,
    scan_axis: usize,
    pub(crate) recipe: Recipe,
    pub(crate) step: u64,
}

impl Trainer {
    /// Reads the weights and the step of the checkpoint that `trainable` was recognised from. The optimizer is at zero.
    pub fn new(trainable: &Trainable<'_>, checkpoint: &Checkpoint, recipe: Recipe, cpu: Cpu) -> Result<Self> {
        let (mut model, scan_axis) = (tape::Trainer::new(trainable, cpu)?, trainable.scan_axis());
        model.load(trainable)?;
        let moments = Moments::new(&model.layout, scan_axis, &recipe.optimizer);
        Ok(Self { model, moments, scan_axis, recipe, step: checkpoint.step.unwrap_or(0) })
    }

    /// Reads a checkpoint's optimizer state, and returns whether it has any.
    pub fn restore(&mut self, checkpoint: &Checkpoint) -> Result<bool> {
        self.moments.restore(checkpoint)
    }

    /// Adds the gradients of a `share` of the batch's examples to those since the last [`apply`](Self::apply).
    /// Shares that make up a batch give its gradient, dropout included. The ids must be within the vocabulary.
    pub fn gradients(&mut self, batch: &Batch, share: Range<usize>) -> Result<Metrics> {
        let Recipe { loss, dropout, seed, .. } = self.recipe;
        self.model
            .gradients(&self.sequences(batch, share), &Pass { loss, dropout, seed, step: self.step, lora_dropout: 0.0 })
    }

    /// The loss without dropout, and the likeliest token at each position of each target.
    pub fn predict(&mut self, batch: &Batch) -> Result<(Metrics, Vec<Vec<u32>>)> {
        self.model.predict(&self.sequences(batch, 0..batch.examples.len()), self.recipe.loss)
    }

    /// All gradients, for workers to sum.
    pub fn gradients_mut(&mut self) -> &mut [f32] {
        &mut self.model.gradients
    }

    /// Runs `work` on all weights, which are laid out as the gradients are.
    pub fn with_weights<T>(&mut self, work: impl FnOnce(&mut [f32]) -> T) -> T {
        work(&mut self.model.weights)
    }

    /// Each parameter's name in its family, and its place among the weights.
    pub fn parameters(&self) -> impl Iterator<Item = (&str, Range<usize>)> {
        self.model.layout.masters.iter().map(|(master, range)| (&*master.name, range.clone()))
    }

    /// Updates the weights, clears the gradients and counts the step. After an error the trainer is of no more use.
    pub fn apply(&mut self) -> std::result::Result<(), String> {
        let (tape, optimizer) = (&mut self.model, &self.recipe.optimizer);
        if let Some(threshold) = optimizer.global_norm_clip {
            let masters = tape.layout.masters.iter();
            let squares =
                masters.map(|(m, range)| tape.learner.square_norm(&tape.gradients[range.clone()], m.columns, None));
            let factor = (threshold / squares.sum::<f64>().sqrt()) as f32;
            if factor < 1.0 {
                tape.gradients.iter_mut().for_each(|gradient| *gradient *= factor);
            }
        }
        let when = (self.step, self.recipe.learning_rate(self.step));
        for ((master, range), moment) in tape.layout.masters.iter().zip(&mut self.moments.all) {
            let (g, p) = (&mut tape.gradients[range.clone()], &mut tape.weights[range.clone()]);
            if !optimizer.update(&mut tape.learner, when, moment, master.columns, g, p) {
                return Err(format!("the update of {} is not finite", master.name));
            }
        }
        self.step += 1;
        Ok(())
    }

    fn sequences(&self, batch: &Batch, share: Range<usize>) -> Vec<Sequence> {
        let Kind::EncoderDecoder { start } = self.model.facts().kind else { unreachable!("it is a T5") };
        let all_targets: usize = batch.examples.iter().map(|example| example.targets.len()).sum();
        let sequence = |index: usize| {
            let Example { inputs, targets } = &batch.examples[index];
            let divisor = match self.recipe.normaliser {
                Normaliser::Fixed(divisor) => divisor,
                Normaliser::RealTokens => all_targets as f64,
                Normaliser::PaddedTokens => batch.padded_targets as f64,
                Normaliser::PerSequence => (targets.len() * batch.examples.len()) as f64,
            };
            let fed = [&[start], &targets[..targets.len() - 1]].concat();
            Sequence { source: inputs.clone(), fed, labels: targets.clone(), divisor, key: index as u64 }
        };
        share.map(sequence).collect()
    }

    /// The arrays of a T5X checkpoint: the parameters, the optimizer's state and the step.
    pub(crate) fn variables(&self) -> Vec<Variable> {
        let step: Entry = (t5x_state::STEP.into(), DType::I32, Vec::new());
        let entries =
            self.model.layout.arrays.iter().map(|(entry, _)| entry).chain(self.moments.entries()).chain([&step]);
        t5x_state::variables(&entries.cloned().collect::<Vec<_>>(), self.scan_axis)
    }

    /// One of the [`variables`](Self::variables).
    pub(crate) fn tensor(&mut self, index: usize) -> Tensor {
        match index.checked_sub(self.model.layout.arrays.len()) {
            None => self.model.layout.tensor(index, &self.model.weights),
            Some(index) if index < self.moments.entries().count() => self.moments.tensor(index),
            Some(_) => t5x_state::step_tensor(self.step).expect("the last step was checked"),
        }
    }

    pub(crate) fn is_finite(&self) -> bool {
        is_finite(&self.model.weights)
    }
}
