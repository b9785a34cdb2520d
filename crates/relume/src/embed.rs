//! A vector for each text.

use crate::{Model, Result};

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

/// Scales an embedding to length 1. One of zeros stays as it is.
pub fn normalize(vector: &mut [f32]) {
    let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
    vector.iter_mut().for_each(|value| *value /= length);
}

impl Model {
    /// The ids to [`embed`](Self::embed) for a text. Unlike a prompt, they end with a causal model's end token if its
    /// tokenizer adds one, as embedding models pool that token's state.
    pub fn encode_for_embedding(&self, text: &str) -> Result<Vec<u32>> {
        let bare = self.encode_bare(text)?;
        let ids = if bare.is_empty() { bare } else { self.tokenizer()?.as_whole_text(&bare) };
        self.check("the prompt", &ids).map(|()| ids)
    }

    /// The encoder's output, or a decoder's hidden states after its last norm, pooled for each prompt.
    ///
    /// ```
    /// # let fixtures = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
    /// # let mut opening = relume::OpenOptions::default();
    /// # opening.tokenizer = Some(fixtures.join("spiece.model").display().to_string());
    /// # let checkpoint = relume::Checkpoint::open(fixtures.join("t5-hf-v10-bin/model"), &opening)?;
    /// let mut options = relume::LoadOptions::default();
    /// (options.threads, options.tokenizer) = (1.try_into().ok(), relume::TokenizerUse::Required);
    /// let model = checkpoint.load(&options)?;
    ///
    /// let (short, long) = (model.encode("the")?, model.encode("ja in on")?);
    /// assert_eq!(model.decode(&long)?, "ja in on");
    /// let vectors = model.embed(&[&short, &long], relume::Pooling::Mean)?;
    /// assert_eq!(vectors[0].len(), vectors[1].len());
    /// # Ok::<(), relume::Error>(())
    /// ```
    pub fn embed(&self, prompts: &[&[u32]], pooling: Pooling) -> Result<Vec<Vec<f32>>> {
        prompts.iter().try_for_each(|prompt| self.check("the prompt", prompt))?;
        let states = self.session().hidden_states(prompts)?;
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
