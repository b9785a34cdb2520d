//! A vector for each text.

use crate::{Error, Model, Result};

/// How a text's hidden states become one vector.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// Their mean, the end token's included.
    #[default]
    Mean,
    /// The last token's.
    Last,
}

impl Model {
    /// The encoder's output, or a decoder's hidden states after its last norm, pooled for each prompt.
    pub fn embed(&self, prompts: &[&[u32]], pooling: Pooling) -> Result<Vec<Vec<f32>>> {
        prompts.iter().try_for_each(|prompt| self.check("the prompt", prompt))?;
        let states = self.session().hidden_states(prompts).map_err(Error::compute)?;
        let width = self.facts().width;
        let mut rows = states.chunks_exact(width);
        let pool = |prompt: &&[u32]| {
            let skipped = if pooling == Pooling::Last { prompt.len() - 1 } else { 0 };
            let mut sums = vec![0.0; width];
            for row in rows.by_ref().take(prompt.len()).skip(skipped) {
                sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
            }
            sums.iter().map(|sum| (sum / (prompt.len() - skipped) as f64) as f32).collect()
        };
        Ok(prompts.iter().map(pool).collect())
    }
}
