//! An MLP's hidden vector, `f₀(x₀) · f₁(x₁) · mask`, and its gradient.

use std::f32::consts::FRAC_1_SQRT_2;

use super::{Activations, Learner, Masks};
use crate::Activation;
use crate::cpu::isa::dispatch;
use crate::cpu::simd::{LANES, Simd, kernel, math};

impl Learner {
    /// The inputs of the one or two `activations` stand side by side in `x`.
    pub fn activate(
        &self,
        activations: &[Activation],
        masks: Option<Masks<'_>>,
        x: &Activations,
        out: &mut Activations,
    ) {
        let width = x.width() / activations.len();
        out.reshape(x.rows(), width);
        self.cpu.each_row(&mut out.0, 16, |index, out| {
            let mask = masks.map(|masks| masks.row(index, width));
            dispatch!(self.cpu.kernels, s => forward(s, activations, mask, x.0.row(index), out));
        });
    }

    /// Sets `dx` to the gradient of [`activate`](Self::activate).
    pub fn activate_back(
        &self,
        activations: &[Activation],
        masks: Option<Masks<'_>>,
        x: &Activations,
        dy: &Activations,
        dx: &mut Activations,
    ) {
        dx.reshape(x.rows(), x.width());
        self.cpu.each_row(&mut dx.0, 16, |index, dx| {
            let mask = masks.map(|masks| masks.row(index, dy.width()));
            dispatch!(self.cpu.kernels, s => back(s, activations, mask, x.0.row(index), dy.0.row(index), dx));
        });
    }

    /// Gives each run of columns, of the width beside it, its own activation. With `dy`, `out` is the gradient.
    pub fn activate_apart(
        &self,
        runs: &[(Activation, usize)],
        x: &Activations,
        dy: Option<&Activations>,
        out: &mut Activations,
    ) {
        out.reshape(x.rows(), x.width());
        self.cpu.each_row(&mut out.0, 8, |index, row| {
            let mut first = 0;
            for &(activation, width) in runs {
                let (x, out) = (&x.0.row(index)[first..][..width], &mut row[first..][..width]);
                match (activation, dy.map(|dy| &dy.0.row(index)[first..][..width])) {
                    (Activation::Identity, dy) => out.copy_from_slice(dy.unwrap_or(x)),
                    (_, None) => dispatch!(self.cpu.kernels, s => forward(s, &[activation], None, x, out)),
                    (_, Some(dy)) => dispatch!(self.cpu.kernels, s => back(s, &[activation], None, x, dy, out)),
                }
                first += width;
            }
        });
    }
}

fn forward<S: Simd>(s: S, activations: &[Activation], mask: Option<&[f32]>, x: &[f32], out: &mut [f32]) {
    let (first, second) = x.split_at(out.len());
    kernel!(s, {
        for at in (0..first.len()).step_by(LANES) {
            let mut y = flush(s, math::activate(s, activations[0], s.load_some(&first[at..], 0.0)));
            if let Some(&gate) = activations.get(1) {
                y = s.mul(y, math::activate(s, gate, s.load_some(&second[at..], 0.0)));
            }
            if let Some(mask) = mask {
                y = s.mul(y, s.load_some(&mask[at..], 0.0));
            }
            s.store_some(y, &mut out[at..]);
        }
    });
}

fn back<S: Simd>(s: S, activations: &[Activation], mask: Option<&[f32]>, x: &[f32], dy: &[f32], dx: &mut [f32]) {
    let ((first, second), (dfirst, dsecond)) = (x.split_at(dy.len()), dx.split_at_mut(dy.len()));
    kernel!(s, {
        for at in (0..dy.len()).step_by(LANES) {
            let (a, mut dy) = (s.load_some(&first[at..], 0.0), s.load_some(&dy[at..], 0.0));
            if let Some(mask) = mask {
                dy = s.mul(dy, s.load_some(&mask[at..], 0.0));
            }
            if let Some(&gate) = activations.get(1) {
                let (b, value) = (s.load_some(&second[at..], 0.0), flush(s, math::activate(s, activations[0], a)));
                s.store_some(s.mul(s.mul(dy, value), slope(s, gate, b)), &mut dsecond[at..]);
                dy = s.mul(dy, math::activate(s, gate, b));
            }
            s.store_some(s.mul(dy, flush(s, slope(s, activations[0], a))), &mut dfirst[at..]);
        }
    });
}

/// Rounds the far tail of an activation to zero, for the reason that `NEGLIGIBLE` gives.
#[inline(always)]
fn flush<S: Simd>(s: S, x: S::F) -> S::F {
    s.sub(s.add(x, s.splat(1e-13)), s.splat(1e-13))
}

/// 1 above zero, and else 0.
#[inline(always)]
pub fn is_positive<S: Simd>(s: S, x: S::F) -> S::F {
    s.min(s.splat(1.0), s.max(s.splat(0.0), s.mul(x, s.splat(f32::MAX))))
}

/// The slope of `x · sigmoid(u)`, where `u` has the slope `du`.
#[inline(always)]
fn gated_slope<S: Simd>(s: S, x: S::F, u: S::F, du: S::F) -> S::F {
    let gate = math::activate(s, Activation::Sigmoid, s.max(s.splat(-60.0), u));
    s.mul(gate, s.mul_add(s.mul(x, du), s.sub(s.splat(1.0), gate), s.splat(1.0)))
}

#[inline(always)]
fn slope<S: Simd>(s: S, activation: Activation, x: S::F) -> S::F {
    let one = s.splat(1.0);
    match activation {
        Activation::Identity => one,
        Activation::Relu => is_positive(s, x),
        Activation::ReluSquared => s.max(s.splat(0.0), s.add(x, x)),
        Activation::Silu => gated_slope(s, x, x, one),
        Activation::Sigmoid => {
            let y = math::activate(s, Activation::Sigmoid, x);
            s.mul(y, s.sub(one, y))
        }
        Activation::Tanh => {
            let y = math::activate(s, Activation::Tanh, x);
            s.sub(one, s.mul(y, y))
        }
        Activation::GeluTanh => {
            const LINEAR: f32 = 2.0 * 0.797_884_6;
            const CUBIC: f32 = LINEAR * 0.044715;
            let square = s.mul(x, x);
            let u = s.mul(x, s.mul_add(square, s.splat(CUBIC), s.splat(LINEAR)));
            gated_slope(s, x, u, s.mul_add(square, s.splat(3.0 * CUBIC), s.splat(LINEAR)))
        }
        Activation::GeluErf => {
            // Φ(x) + x·φ(x). The tail Φ(-a) is -gelu(-a) / a, and a is kept from zero, where Φ is ½ to f32's precision.
            let distance = s.max(s.splat(1e-10), s.abs(x));
            let below = s.sub(s.splat(0.0), distance);
            let tail = s.div(math::activate(s, Activation::GeluErf, below), below);
            let share = s.mul_add(is_positive(s, x), s.mul_add(tail, s.splat(-2.0), one), tail);
            let bell = math::exp(s, s.mul(s.mul(x, x), s.splat(-0.5)));
            s.mul_add(s.mul(x, s.splat(0.5 * FRAC_1_SQRT_2 * std::f32::consts::FRAC_2_SQRT_PI)), bell, share)
        }
    }
}
