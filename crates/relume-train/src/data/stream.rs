//! Batches without end. The next one is a function of how many examples have been taken.

use relume_diagnostic::Result;

use super::{Batch, Data, Example, Source};
use crate::random::{Purpose, Random};
use crate::recipe::Recipe;

pub struct Stream {
    pub data: Data,
    /// The examples consumed since the run began.
    pub taken: u64,
    /// An epoch, and its examples in turn.
    order: Option<(u64, Vec<usize>)>,
}

impl Stream {
    pub fn new(data: Data, taken: u64) -> Self {
        Self { data, taken, order: None }
    }

    pub fn next(&mut self, recipe: &Recipe) -> Result<Batch> {
        if let Source::Ready(batch) = &self.data.source {
            return Ok(batch.clone());
        }
        let mut examples = Vec::new();
        for _ in 0..recipe.batch_size {
            let mut used = [0, 0];
            loop {
                let example = self.peek(recipe)?;
                let filled = [used[0] + example.inputs.len(), used[1] + example.targets.len()];
                if used != [0, 0] && !self.data.limits.allow(filled) {
                    break;
                }
                examples.push(example);
                (self.taken, used) = (self.taken + 1, filled);
                if !recipe.packs {
                    break;
                }
            }
        }
        Ok(Batch { examples, padded_targets: recipe.batch_size.saturating_mul(recipe.lengths[1]) })
    }

    fn peek(&mut self, recipe: &Recipe) -> Result<Example> {
        let count = self.data.examples();
        let (epoch, mut index) = (self.taken / count as u64, (self.taken % count as u64) as usize);
        if recipe.shuffles {
            self.order.take_if(|(own, _)| *own != epoch);
            let (_, order) = self.order.get_or_insert_with(|| {
                let mut order: Vec<_> = (0..count).collect();
                Random::new(Purpose::Order, recipe.seed).fork(epoch).shuffle(&mut order);
                (epoch, order)
            });
            index = order[index];
        }
        self.data.example(index, Random::new(Purpose::Noise, recipe.seed).fork(self.taken).bits())
    }
}
