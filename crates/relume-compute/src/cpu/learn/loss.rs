//! Cross-entropy with label smoothing and z-loss, and its gradient in place of the logits.

use super::{Activations, Learner, share};
use crate::cpu::isa::dispatch;
use crate::cpu::pool::Disjoint;
use crate::cpu::rows::first_at_least;
use crate::cpu::simd::{LANES, Simd, inlined, kernel, math};

/// With `Z = logsumexp(z)`, a row's loss is `Z - q·z - entropy(q) + z_loss · Z²`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Loss {
    /// Keeps the logits from drifting.
    pub z_loss: f32,
    /// The share of `q` that is spread evenly over the wrong ids.
    pub label_smoothing: f32,
}

/// How one row of logits did.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scored {
    /// Before its weight.
    pub loss: f32,
    /// The id that greedy decoding would have chosen.
    pub best: u32,
}

impl Learner {
    /// Scores each row against its target, and replaces it with the gradient of its loss times its weight.
    pub fn score(&self, loss: Loss, targets: &[u32], weights: &[f32], logits: &mut Activations) -> Vec<Scored> {
        let mut scores = vec![Scored::default(); logits.rows()];
        let (width, work) = (logits.width(), 16 * logits.values().len());
        let logits = Disjoint::new(logits.values_mut());
        self.cpu.engine().workers.run_rows(&mut scores, 1, work, |row, score, _| {
            // SAFETY: each row has one score.
            let z = unsafe { logits.slice(row * width..(row + 1) * width) };
            score[0] = dispatch!(self.cpu.kernels, s => loss.row(s, targets[row] as usize, weights[row], z));
        });
        scores
    }
}

impl Loss {
    fn row<S: Simd>(self, s: S, target: usize, weight: f32, z: &mut [f32]) -> Scored {
        let (others, sure) = ((z.len() - 1).max(1) as f32, 1.0 - self.label_smoothing);
        let unsure = self.label_smoothing / others;
        let surprise = |share: f32| if share > 0.0 { -share * share.ln() } else { 0.0 };
        let entropy = surprise(sure) + others * surprise(unsure);
        kernel!(s, {
            let lowest = f32::NEG_INFINITY;
            let most = s.largest(s.fold(z, lowest, s.splat(lowest), inlined!(|most, v| s.max(v, most))));
            let best = first_at_least(s, z, 0, most).unwrap_or(0) as u32;
            // From here on logits are taken from their maximum, which keeps a small loss exact.
            let mut expected = (sure - unsure) * (z[target] - most);
            if unsure > 0.0 {
                let add = inlined!(|sum, v| s.add(sum, s.sub(v, s.splat(most))));
                expected += unsure * s.sum(s.fold(z, most, s.splat(0.0), add));
            }
            let mut total = s.splat(0.0);
            for z in z.chunks_mut(LANES) {
                let odds = math::exp(s, s.sub(s.load_some(z, lowest), s.splat(most)));
                s.store_some(odds, z);
                total = s.add(total, odds);
            }
            let total = s.sum(total);
            let log_total = most + total.ln();
            let (gain, floor) = (s.splat(weight * (1.0 + 2.0 * self.z_loss * log_total)), s.splat(-weight * unsure));
            let each = s.splat(total.recip());
            s.update(z, [], inlined!(|odds, _| s.mul_add(share(s, odds, each), gain, floor)));
            z[target] -= weight * (sure - unsure);
            Scored { loss: total.ln() - expected - entropy + self.z_loss * log_total * log_total, best }
        })
    }
}
