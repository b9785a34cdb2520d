//! A step: `gradients`, then `apply`.

use std::ops::{AddAssign, Range};
use std::sync::Arc;

use relume_compute::Cpu;
use relume_compute::learn::Slab;
use relume_diagnostic::Result;
use relume_formats::Checkpoint;
use relume_formats::write::Entry;
use relume_formats::write::t5x::Variable;
use relume_models::t5x_state;
use relume_models::training::{TeacherForcing, Trainable};
use relume_tensor::{DType, Tensor};

use crate::data::{Batch, Example};
use crate::moments::Moments;
use crate::parameters::{Layout, is_finite};
use crate::random::{Purpose, Random};
use crate::recipe::{Normaliser, Recipe};
use crate::tape::{Dropout, Tape};

/// Sums over some examples.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Metrics {
    /// T5X's: the sum over target tokens, over the recipe's normaliser if it has one.
    pub loss: f64,
    /// The sum over target tokens, without a normaliser.
    pub summed_loss: f64,
    /// Target tokens.
    pub tokens: usize,
    /// Target tokens that were the likeliest.
    pub correct_tokens: usize,
    /// Examples.
    pub examples: usize,
    /// Examples whose greedy answer is the target.
    pub exact_examples: usize,
}

impl AddAssign for Metrics {
    fn add_assign(&mut self, other: Self) {
        self.loss += other.loss;
        self.summed_loss += other.summed_loss;
        self.tokens += other.tokens;
        self.correct_tokens += other.correct_tokens;
        self.examples += other.examples;
        self.exact_examples += other.exact_examples;
    }
}

/// What a pass is for.
enum Mode<'a> {
    Train,
    /// Collects the likeliest token at each position of each target.
    Predict(&'a mut Vec<Vec<u32>>),
}

/// A model, its optimizer and its step.
pub struct Trainer {
    teacher: TeacherForcing<Tape>,
    tape: Arc<Tape>,
    layout: Layout,
    gradients: Slab,
    moments: Moments,
    scan_axis: usize,
    pub(crate) recipe: Recipe,
    pub(crate) step: u64,
    /// A batch is cut into microbatches of at most so many tokens, or else one example.
    pub microbatch_tokens: usize,
}

impl Trainer {
    /// Reads the weights and the step of the checkpoint that `model` was recognised from. The optimizer is at zero.
    pub fn new(model: &Trainable<'_>, checkpoint: &Checkpoint, recipe: Recipe, cpu: Cpu) -> Result<Self> {
        let (layout, scan_axis) = (Layout::new(model), model.scan_axis());
        let tape = Arc::new(Tape::new(cpu, &layout)?);
        layout.read(model, &checkpoint.path, &mut tape.lock().weights)?;
        let (gradients, moments) = (Slab::new(layout.len)?, Moments::new(&layout, scan_axis, &recipe.optimizer));
        let (teacher, step) = (model.bind(tape.clone()), checkpoint.step.unwrap_or(0));
        Ok(Self { teacher, tape, layout, gradients, moments, scan_axis, recipe, step, microbatch_tokens: 2048 })
    }

    /// Reads a checkpoint's optimizer state, and returns whether it has any.
    pub fn restore(&mut self, checkpoint: &Checkpoint) -> Result<bool> {
        self.moments.restore(checkpoint)
    }

    /// Adds the gradients of a `share` of the batch's examples to those since the last [`apply`](Self::apply).
    /// Shares that make up a batch give its gradient, dropout included. The ids must be within the vocabulary.
    pub fn gradients(&mut self, batch: &Batch, share: Range<usize>) -> Result<Metrics> {
        self.run_microbatches(batch, share, &mut Mode::Train)
    }

    /// The loss without dropout, and the likeliest token at each position of each target.
    pub fn predict(&mut self, batch: &Batch) -> Result<(Metrics, Vec<Vec<u32>>)> {
        let mut predictions = Vec::new();
        let metrics = self.run_microbatches(batch, 0..batch.examples.len(), &mut Mode::Predict(&mut predictions))?;
        Ok((metrics, predictions))
    }

    /// All gradients, for workers to sum.
    pub fn gradients_mut(&mut self) -> &mut [f32] {
        &mut self.gradients
    }

    /// Runs `work` on all weights, which are laid out as the gradients are.
    pub fn with_weights<T>(&mut self, work: impl FnOnce(&mut [f32]) -> T) -> T {
        work(&mut self.tape.lock().weights)
    }

    /// Each parameter's name in its family, and its place among the weights.
    pub fn parameters(&self) -> impl Iterator<Item = (&str, Range<usize>)> {
        self.layout.masters.iter().map(|(master, range)| (&*master.name, range.clone()))
    }

    /// Updates the weights, clears the gradients and counts the step. After an error the trainer is of no more use.
    pub fn apply(&mut self) -> std::result::Result<(), String> {
        let (tape, optimizer) = (&mut *self.tape.lock(), &self.recipe.optimizer);
        if let Some(threshold) = optimizer.global_norm_clip {
            let masters = self.layout.masters.iter();
            let squares =
                masters.map(|(m, range)| tape.learner.square_norm(&self.gradients[range.clone()], m.columns, None));
            let factor = (threshold / squares.sum::<f64>().sqrt()) as f32;
            if factor < 1.0 {
                self.gradients.iter_mut().for_each(|gradient| *gradient *= factor);
            }
        }
        let when = (self.step, self.recipe.learning_rate(self.step));
        for ((master, range), moment) in self.layout.masters.iter().zip(&mut self.moments.all) {
            let (g, p) = (&mut self.gradients[range.clone()], &mut tape.weights[range.clone()]);
            if !optimizer.update(&mut tape.learner, when, moment, master.columns, g, p) {
                return Err(format!("the update of {} is not finite", master.name));
            }
        }
        self.step += 1;
        Ok(())
    }

    fn run_microbatches(&mut self, batch: &Batch, share: Range<usize>, mode: &mut Mode<'_>) -> Result<Metrics> {
        let (mut metrics, mut left) =
            (Metrics::default(), batch.examples[share.clone()].iter().map(Example::tokens).sum());
        let mut first = share.start;
        while first < share.end {
            // Microbatches of equal size are faster than full ones and a remainder.
            let even = usize::div_ceil(left, usize::div_ceil(left, self.microbatch_tokens));
            let (mut end, mut tokens) = (first + 1, batch.examples[first].tokens());
            while tokens < even && tokens + batch.examples[end].tokens() <= self.microbatch_tokens {
                tokens += batch.examples[end].tokens();
                end += 1;
            }
            metrics += self.run_microbatch(batch, first..end, mode)?;
            (first, left) = (end, left - tokens);
        }
        Ok(metrics)
    }

    fn run_microbatch(&mut self, batch: &Batch, part: Range<usize>, mode: &mut Mode<'_>) -> Result<Metrics> {
        let (examples, is_training) = (&batch.examples[part.clone()], matches!(mode, Mode::Train));
        let of_step = Random::new(Purpose::Dropout, self.recipe.seed).fork(self.step);
        let streams = part.map(|index| of_step.fork(index as u64)).collect();
        self.tape.lock().begin(Dropout::new(if is_training { self.recipe.dropout } else { 0.0 }, streams));

        let (inputs, targets): (Vec<_>, Vec<_>) = examples.iter().map(|e| (&e.inputs[..], &e.targets[..])).unzip();
        self.tape.lock().dropout.lengths = inputs.iter().map(|ids| ids.len()).collect();
        let encoded = self.teacher.encode(&inputs)?;
        self.tape.lock().dropout.lengths = targets.iter().map(|ids| ids.len()).collect();
        let logits = self.teacher.logits(&encoded, &targets)?;

        let all_targets: usize = batch.examples.iter().map(|example| example.targets.len()).sum();
        let divisor = |length: usize| match self.recipe.normaliser {
            Normaliser::Fixed(divisor) => divisor,
            Normaliser::RealTokens => all_targets as f64,
            Normaliser::PaddedTokens => batch.padded_targets as f64,
            Normaliser::PerSequence => (length * batch.examples.len()) as f64,
        };
        let weights: Vec<_> =
            targets.iter().flat_map(|ids| vec![divisor(ids.len()).recip() as f32; ids.len()]).collect();
        let mut tape = self.tape.lock();
        let (learner, logits) = tape.output(logits);
        if let Mode::Predict(predictions) = mode {
            let mut rows = logits.values().chunks_exact(logits.width()).map(argmax);
            predictions.extend(targets.iter().map(|ids| rows.by_ref().take(ids.len()).collect()));
        }
        let scores = learner.score(self.recipe.loss, &targets.concat(), &weights, logits);
        if is_training {
            tape.backward(&mut self.gradients);
        }

        let (mut metrics, mut scores) = (Metrics::default(), &scores[..]);
        for length in targets.iter().map(|ids| ids.len()) {
            let own = scores.split_off(..length).expect("each target token has a row");
            let summed_loss = own.iter().map(|score| f64::from(score.loss)).sum();
            let right = own.iter().filter(|score| score.is_best).count();
            metrics += Metrics {
                loss: summed_loss / divisor(length),
                summed_loss,
                tokens: length,
                correct_tokens: right,
                examples: 1,
                exact_examples: usize::from(right == length),
            };
        }
        Ok(metrics)
    }

    /// The arrays of a T5X checkpoint: the parameters, the optimizer's state and the step.
    pub(crate) fn variables(&self) -> Vec<Variable> {
        let step: Entry = (t5x_state::STEP.into(), DType::I32, Vec::new());
        let entries = self.layout.arrays.iter().map(|(entry, _)| entry).chain(self.moments.entries()).chain([&step]);
        t5x_state::variables(&entries.cloned().collect::<Vec<_>>(), self.scan_axis)
    }

    /// One of the [`variables`](Self::variables).
    pub(crate) fn tensor(&mut self, index: usize) -> Tensor {
        match index.checked_sub(self.layout.arrays.len()) {
            None => self.layout.tensor(index, &self.tape.lock().weights),
            Some(index) if index < self.moments.entries().count() => self.moments.tensor(index),
            Some(_) => t5x_state::step_tensor(self.step).expect("the last step was checked"),
        }
    }

    pub(crate) fn is_finite(&self) -> bool {
        is_finite(&self.tape.lock().weights)
    }
}

/// Of equal logits, the first.
fn argmax(logits: &[f32]) -> u32 {
    (0..logits.len()).fold(0, |best, id| if logits[id] > logits[best] { id } else { best }) as u32
}
