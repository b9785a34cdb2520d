//! Several workers on one run: each takes a part of every batch, and they sum what they found.

use std::ops::Range;

use crate::data::Batch;
use crate::tape::Metrics;

/// Which of a run's workers this is. All are given the same model, data, folder and other options.
///
/// Worker 0 evaluates, and is the only one that writes. The others read the folder only to resume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    /// This worker's rank, from 0.
    pub worker: usize,
    /// The number of workers.
    pub workers: usize,
}

impl Default for Share {
    fn default() -> Self {
        Self { worker: 0, workers: 1 }
    }
}

impl Share {
    /// This worker's examples. The workers get about equally many tokens, and so may get none of a small batch.
    pub(crate) fn of(self, batch: &Batch) -> Range<usize> {
        let (total, mut before) = (batch.tokens() as u128, 0);
        let owners = batch.examples.iter().map(|example| {
            let twice_the_middle = 2 * before + example.tokens() as u128;
            before += example.tokens() as u128;
            (twice_the_middle * self.workers as u128 / (2 * total)) as usize
        });
        let owners: Vec<_> = owners.collect();
        owners.partition_point(|&owner| owner < self.worker)..owners.partition_point(|&owner| owner <= self.worker)
    }

    /// The same for so many `examples` that all cost the same.
    pub(crate) fn of_equal(self, examples: usize) -> Range<usize> {
        let start = |worker: usize| (examples as u128 * worker as u128 / self.workers as u128) as usize;
        start(self.worker)..start(self.worker + 1)
    }
}

/// What a worker found in its [`Share`] of a batch. Each number is to be replaced by its sum over all workers.
#[derive(Debug)]
#[non_exhaustive]
pub struct Gradients<'a> {
    /// One for each weight.
    pub values: &'a mut [f32],
    /// A few sums and counts, which the step's loss and accuracy are made of.
    pub totals: &'a mut [f64],
}

/// [`Metrics`] as numbers of one type.
pub type Totals = [f64; 6];

impl From<Metrics> for Totals {
    fn from(Metrics { loss, summed_loss, tokens, correct_tokens, examples, exact_examples }: Metrics) -> Self {
        [loss, summed_loss, tokens as f64, correct_tokens as f64, examples as f64, exact_examples as f64]
    }
}

impl From<Totals> for Metrics {
    fn from([loss, summed_loss, counts @ ..]: Totals) -> Self {
        let [tokens, correct_tokens, examples, exact_examples] = counts.map(|count| count as usize);
        Self { loss, summed_loss, tokens, correct_tokens, examples, exact_examples }
    }
}
