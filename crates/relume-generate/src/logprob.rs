use serde::Serialize;

/// What is subtracted from logits to make them log-probabilities.
pub fn log_sum_exp(logits: &[f32]) -> f64 {
    let most = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    f64::from(most) + logits.iter().map(|logit| f64::from((logit - most).exp())).sum::<f64>().ln()
}

/// How likely the model itself found a token, before any penalty, bias, temperature or filter.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Logprob {
    /// The token.
    pub id: u32,
    /// The natural logarithm of its probability.
    pub logprob: f32,
    /// The same for the likeliest tokens at its place, likeliest first.
    pub top: Vec<(u32, f32)>,
}

impl Logprob {
    pub(super) fn new(id: u32, logits: &[f32], alternatives: usize) -> Self {
        let mut top = Vec::<(u32, f32)>::with_capacity(alternatives.min(logits.len()));
        for (id, &logit) in (0..).zip(logits).filter(|_| alternatives > 0) {
            if top.get(alternatives - 1).is_none_or(|worst| logit > worst.1) {
                top.truncate(alternatives - 1);
                top.insert(top.partition_point(|other| other.1 >= logit), (id, logit));
            }
        }
        let total = log_sum_exp(logits);
        let normalised = |logit: f32| (f64::from(logit) - total) as f32;
        top.iter_mut().for_each(|(_, logit)| *logit = normalised(*logit));
        Self { id, logprob: normalised(logits[id as usize]), top }
    }
}
