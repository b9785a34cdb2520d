//! From logits to a token.

use std::hash::{BuildHasher, RandomState};

use oorandom::Rand64;

use crate::GenerateOptions;

/// A token this much less likely than the best would not be drawn in a billion tries, and is not worth sorting.
const NEGLIGIBLE: f32 = 1e-12;

/// The random numbers of one answer.
pub fn random_source(seed: Option<u64>) -> Rand64 {
    Rand64::new(seed.unwrap_or_else(|| RandomState::new().hash_one(0)).into())
}

/// Working memory, which every row of a batch shares.
#[derive(Default)]
pub struct Sampler {
    /// Weights relative to the best token's, and their ids.
    candidates: Vec<(f32, u32)>,
}

impl Sampler {
    /// The argmax of `logits`, or a draw from them if the options sample.
    pub fn choose(&mut self, logits: &[f32], options: &GenerateOptions, random: &mut Rand64) -> u32 {
        let candidates = &mut self.candidates;
        let best = (0..logits.len()).fold(0, |best, id| if logits[id] > logits[best] { id } else { best });
        let Some(temperature) = options.sampling_temperature() else { return best as u32 };

        let exponents = logits.iter().map(|logit| (logit - logits[best]) / temperature).zip(0..);
        candidates.clear();
        candidates.reserve(logits.len());
        candidates.extend(exponents.filter(|&(x, _)| x >= NEGLIGIBLE.ln()).map(|(x, id)| (x.exp(), id)));

        let likeliest_first = |a: &(f32, u32), b: &(f32, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        let total = |candidates: &[(f32, u32)]| candidates.iter().map(|&(weight, _)| f64::from(weight)).sum::<f64>();
        if let Some(k) = options.top_k.filter(|&k| k < candidates.len()) {
            candidates.select_nth_unstable_by(k, likeliest_first);
            candidates.truncate(k);
        }
        if options.top_k.is_some() || options.top_p.is_some() {
            candidates.sort_unstable_by(likeliest_first);
        }
        if let Some(p) = options.top_p {
            let enough = reaching(candidates, f64::from(p) * total(candidates));
            candidates.truncate(enough.map_or(usize::MAX, |last| last + 1));
        }
        candidates.retain(|&(weight, _)| weight >= options.min_p.unwrap_or(0.0));
        let drawn = reaching(candidates, random.rand_float() * total(candidates));
        drawn.map_or(best as u32, |place| candidates[place].1)
    }
}

/// The first place at which the weights so far add up to `mass`.
fn reaching(candidates: &[(f32, u32)], mass: f64) -> Option<usize> {
    let mut sum = 0.0;
    candidates.iter().position(|&(weight, _)| {
        sum += f64::from(weight);
        sum >= mass
    })
}
