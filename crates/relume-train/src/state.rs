//! A step: `gradients`, then `apply`.

use std::ops::Range;

use relume_diagnostic::Result;
use relume_models::Kind;
use relume_models::training::Master;

use crate::data::{Batch, Example};
use crate::optimizer::{Factoring, OptimizerState, Update};
use crate::recipe::{Normaliser, Recipe};
use crate::tape::{IGNORED, Metrics, Pass, Sequence, Trainer};

/// A model's weights, its optimizer's state and its step.
pub struct TrainState {
    /// The weights, their gradients and the passes.
    pub trainer: Trainer,
    pub(crate) optimizer: OptimizerState,
    pub(crate) recipe: Recipe,
    /// The updates so far.
    pub step: u64,
}

impl TrainState {
    /// At step 0, with moments of zero.
    pub fn new(trainer: Trainer, recipe: Recipe) -> Result<Self> {
        let optimizer = recipe.optimizer.clone();
        Self::with_factoring(trainer, recipe, |master| optimizer.get().factoring(master))
    }

    pub(crate) fn with_factoring(
        trainer: Trainer,
        recipe: Recipe,
        factoring: impl Fn(&Master) -> Factoring,
    ) -> Result<Self> {
        let optimizer = OptimizerState::new(&trainer.layout, recipe.optimizer.get().has_momentum(), factoring)?;
        Ok(Self { trainer, optimizer, recipe, step: 0 })
    }

    /// Adds the gradients of a `share` of the batch's examples to those since the last [`apply`](Self::apply).
    /// Shares that make up a batch give its gradient, dropout included. The ids must be within the vocabulary.
    pub fn gradients(&mut self, batch: &Batch, share: Range<usize>) -> Result<Metrics> {
        let Recipe { dropout, lora_dropout, seed, .. } = self.recipe;
        let (loss, step) = (self.recipe.loss(), self.step);
        let pass = Pass { loss, dropout: dropout as f32, lora_dropout: lora_dropout as f32, seed, step };
        let sequences = self.sequences(batch, share);
        self.trainer.gradients(&sequences, &pass)
    }

    /// The loss without dropout, and the likeliest token at each position that has a label.
    pub fn predict(&mut self, batch: &Batch) -> Result<(Metrics, Vec<Vec<u32>>)> {
        let sequences = self.sequences(batch, 0..batch.examples.len());
        self.trainer.predict(&sequences, self.recipe.loss())
    }

    /// Updates the weights, clears the gradients and counts the step. After an error the state is of no more use.
    pub fn apply(&mut self) -> std::result::Result<(), String> {
        let Trainer { learner, layout, weights, gradients, .. } = &mut self.trainer;
        if let Some(threshold) = self.recipe.clip_norm {
            let masters = layout.masters.iter();
            let squares =
                masters.map(|(master, range)| learner.square_norm(&gradients[range.clone()], master.columns, None));
            let norm = squares.sum::<f64>().sqrt();
            if !norm.is_finite() {
                return Err("the gradient is not finite".into());
            } else if norm > threshold {
                scale(gradients, (threshold / norm) as f32);
            }
        }
        let (step, rate) = (self.step, self.recipe.learning_rate(self.step));
        for (index, (master, range)) in layout.masters.iter().enumerate() {
            let (gradients, weights) = (&mut gradients[range.clone()], &mut weights[range.clone()]);
            if master.decays && self.recipe.weight_decay > 0.0 {
                scale(weights, (1.0 - rate * self.recipe.weight_decay) as f32);
            }
            let moments = self.optimizer.moments(index);
            let update = Update { step, rate, columns: master.columns, gradients, weights, moments };
            if !self.recipe.optimizer.get().update(learner, update) {
                return Err(format!("the update of {} is not finite", master.name));
            }
        }
        self.step += 1;
        Ok(())
    }

    fn sequences(&self, batch: &Batch, share: Range<usize>) -> Vec<Sequence> {
        let all_labels: usize = batch.examples.iter().map(|example| example.learned().count()).sum();
        let sequence = |index: usize| {
            let example @ Example { inputs, targets, labels } = &batch.examples[index];
            let (before, labels) = (&targets[..targets.len() - 1], labels.as_ref().unwrap_or(targets));
            let (source, fed, labels) = match self.trainer.facts().kind {
                Kind::EncoderDecoder { start } => (inputs.clone(), [&[start], before].concat(), labels.clone()),
                _ => (Vec::new(), [inputs, before].concat(), [&vec![IGNORED; inputs.len() - 1][..], labels].concat()),
            };
            let divisor = match self.recipe.normaliser {
                Normaliser::Fixed(divisor) => divisor,
                Normaliser::RealTokens => all_labels as f64,
                Normaliser::PaddedTokens => batch.padded_targets as f64,
                Normaliser::PerSequence => (example.learned().count() * batch.examples.len()) as f64,
            };
            Sequence { source, fed, labels, divisor, key: index as u64 }
        };
        share.map(sequence).collect()
    }
}

fn scale(values: &mut [f32], factor: f32) {
    values.iter_mut().for_each(|value| *value *= factor);
}
