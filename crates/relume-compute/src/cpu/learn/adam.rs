//! Adam's pass over one matrix, its gradient and its two moments.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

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
            if !update(step, others, weights) {
                is_finite.store(false, Relaxed);
            }
        });
        is_finite.into_inner()
    }
}

/// Memory bounds it, so the compiler's own vectors do.
fn update(step: AdamStep, [g, m, v]: [&mut [f32]; 3], weights: &mut [f32]) -> bool {
    let (AdamStep { gains, rate, correction, epsilon }, mut is_finite) = (step, true);
    let flushed = |value: f32| if value.abs() < SMALLEST { 0.0 } else { value };
    for (((g, m), v), weight) in g.iter_mut().zip(m).zip(v).zip(weights) {
        *m = flushed(*m + gains[0] * (*g - *m));
        *v = flushed(*v + gains[1] * (*g * *g - *v));
        *weight -= rate * *m / (v.sqrt() * correction + epsilon);
        *g = 0.0;
        is_finite &= v.is_finite() & weight.is_finite();
    }
    is_finite
}
