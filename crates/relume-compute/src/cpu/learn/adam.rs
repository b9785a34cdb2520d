//! Adam's pass over one matrix, its gradient and its two moments.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use half::bf16;

use super::Learner;
use crate::cpu::pool::Disjoint;

/// The moments of a row that gets no gradient, such as a rare token's, decay to subnormal numbers, which are slow.
const SMALLEST: f32 = 1e-36;

/// The numbers of one of Adam's steps.
#[derive(Clone, Copy)]
pub struct AdamStep {
    /// One minus each beta.
    pub gains: [f32; 2],
    /// The learning rate, over the first moment's bias correction.
    pub rate: f32,
    /// One over the root of the second moment's bias correction.
    pub correction: f32,
    /// Is added to that moment's corrected root.
    pub epsilon: f32,
    /// Whether the first moment is rounded to bf16 after its use, and its beta with it, as optax's `mu_dtype` has them.
    pub rounds_momentum: bool,
}

impl Learner {
    /// Updates the moments and the weights of a matrix with `width` columns, and leaves its gradient `g` as zeros.
    /// Returns whether all was finite.
    pub fn adam(
        &self,
        step: AdamStep,
        width: usize,
        g: &mut [f32],
        moments: [&mut [f32]; 2],
        weights: &mut [f32],
    ) -> bool {
        let [m, v] = moments;
        assert!([g.len(), m.len(), v.len()] == [weights.len(); 3]);
        let (work, others, is_finite) = (8 * g.len(), [g, m, v].map(Disjoint::new), AtomicBool::new(true));
        self.cpu.engine().workers.run_rows(weights, width, work, |row, weights, _| {
            // SAFETY: each row of `weights` has its own.
            let others = others.each_ref().map(|all| unsafe { all.slice(row * width..(row + 1) * width) });
            let update = if step.rounds_momentum { update::<true> } else { update::<false> };
            if !update(step, others, weights) {
                is_finite.store(false, Relaxed);
            }
        });
        is_finite.into_inner()
    }
}

/// Memory bounds it, so the compiler's own vectors do.
fn update<const ROUNDS: bool>(step: AdamStep, [g, m, v]: [&mut [f32]; 3], weights: &mut [f32]) -> bool {
    let (AdamStep { gains, rate, correction, epsilon, .. }, mut is_finite) = (step, true);
    let beta = bf16::from_f32(1.0 - gains[0]).to_f32();
    let flushed = |value: f32| if value.abs() < SMALLEST { 0.0 } else { value };
    for (((g, m), v), weight) in g.iter_mut().zip(m).zip(v).zip(weights) {
        *m = flushed(if ROUNDS { gains[0] * *g + beta * *m } else { *m + gains[0] * (*g - *m) });
        *v = flushed(*v + gains[1] * (*g * *g - *v));
        *weight -= rate * *m / (v.sqrt() * correction + epsilon);
        if ROUNDS {
            // To the nearest, and to even from half way. `bf16::from_f32` has branches, which do not vectorise.
            *m = f32::from_bits(m.to_bits().wrapping_add(0x7fff + (m.to_bits() >> 16 & 1)) & 0xffff_0000);
        }
        *g = 0.0;
        is_finite &= v.is_finite() & weight.is_finite();
    }
    is_finite
}
