//! From logits to a token.

use std::hash::{BuildHasher, RandomState};

use oorandom::Rand64;

use super::GenerateOptions;

/// A token this much less likely than the best would not be drawn in a billion tries, and is not worth sorting.
const NEGLIGIBLE: f32 = 1e-12;

/// The random numbers of one answer.
pub fn random_source(options: &GenerateOptions) -> Rand64 {
    Rand64::new(options.seed.unwrap_or_else(|| RandomState::new().hash_one(0)).into())
}

/// Lowers the scores of the tokens `seen`, once each. `original` is what `scores` was copied from.
pub fn penalise(scores: &mut [f32], original: impl Fn(usize) -> f32, seen: &[u32], penalty: f32) {
    for id in seen.iter().map(|&id| id as usize) {
        scores[id] = penalised(original(id), penalty);
    }
}

fn penalised(score: f32, penalty: f32) -> f32 {
    if score < 0.0 { score * penalty } else { score / penalty }
}

/// Working memory, which every row of a batch shares.
#[derive(Default)]
pub struct Sampler {
    logits: Vec<f32>,
    /// Weights relative to the best token's, and their ids.
    candidates: Vec<(f32, u32)>,
}

impl Sampler {
    /// `seen` ends with the `answer` so far.
    pub fn choose(
        &mut self,
        raw: &[f32],
        seen: &[u32],
        answer: &[u32],
        options: &GenerateOptions,
        random: &mut Rand64,
    ) -> u32 {
        let Self { logits, candidates } = self;
        logits.clear();
        logits.extend_from_slice(raw);
        penalise(logits, |id| raw[id], seen, options.repetition_penalty);
        for id in answer.iter().map(|&id| id as usize) {
            logits[id] = penalised(raw[id], options.repetition_penalty) - options.presence_penalty;
        }
        answer.iter().for_each(|&id| logits[id as usize] -= options.frequency_penalty);
        options.logit_bias.iter().for_each(|&(id, bias)| logits[id as usize] += bias);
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
