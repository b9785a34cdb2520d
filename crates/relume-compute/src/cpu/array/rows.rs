//! Kernels along the last axis.

use super::{Source, Target, function};
use crate::cpu::Workers;
use crate::cpu::simd::{LANES, Simd, inlined, kernel, math};

/// What a row is brought to.
#[derive(Clone, Copy, Debug)]
pub enum Normalisation {
    /// `(x - mean) / √(variance + this)`.
    Standard(f32),
    /// `x / √(mean(x²) + this)`.
    RootMeanSquare(f32),
    /// `eˣ / Σ eˣ`.
    Softmax,
}

/// What a row is reduced to.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Fold {
    Sum,
    Product,
    Max,
    Min,
}

pub fn normalise<S: Simd>(s: S, workers: &mut Workers, to: Normalisation, x: Source<'_>, mut out: Target<'_>) {
    assert_eq!(x.view.shape(), out.view.shape());
    let (width, x, functions) = (*x.view.shape().last().expect("there is an axis"), x.dense(), out.functions);
    workers.run_rows(out.dense(), width, 4 * x.len(), |index, out, _| {
        let x = &x[index * width..][..width];
        kernel!(s, {
            let (shift, gain) = match to {
                Normalisation::Standard(epsilon) => {
                    let mean = sum(s, x) / width as f32;
                    (mean, (mean_square(s, x, mean) + epsilon).sqrt().recip())
                }
                Normalisation::RootMeanSquare(epsilon) => (0.0, (mean_square(s, x, 0.0) + epsilon).sqrt().recip()),
                Normalisation::Softmax => {
                    let most = s.splat(largest(s, x, 1.0));
                    s.update(out, [x], inlined!(|_, [x]: [S::F; 1]| math::exp(s, s.sub(x, most))));
                    let gain = s.splat(sum(s, out).recip());
                    s.update(out, [], inlined!(|y, _| s.mul(y, gain)));
                    return function::apply(s, functions, out);
                }
            };
            s.update(out, [x], inlined!(|_, [x]: [S::F; 1]| s.mul(s.sub(x, s.splat(shift)), s.splat(gain))));
            function::apply(s, functions, out);
        });
    });
}

pub fn fold<S: Simd>(s: S, workers: &mut Workers, fold: Fold, x: Source<'_>, mut out: Target<'_>) {
    let (width, x, functions) = (*x.view.shape().last().expect("there is an axis"), x.dense(), out.functions);
    let out = out.dense();
    assert_eq!(x.len(), out.len() * width);
    workers.run_rows(out, 1, x.len(), |index, out, _| {
        let x = &x[index * width..][..width];
        out[0] = kernel!(s, {
            match fold {
                Fold::Sum => sum(s, x),
                Fold::Product => x.iter().product(),
                Fold::Max => largest(s, x, 1.0),
                Fold::Min => -largest(s, x, -1.0),
            }
        });
    });
    function::apply(s, functions, out);
}

/// A row may be a whole image, so it is summed in runs, whose sums are not lost in the total.
#[inline(always)]
fn sum_of<S: Simd>(s: S, x: &[f32], fill: f32, add: impl Fn(S::F, S::F) -> S::F + Copy) -> f32 {
    let mut total = 0.0;
    for run in x.chunks(64 * LANES) {
        total += f64::from(s.sum(s.fold(run, fill, s.splat(0.0), add)));
    }
    total as f32
}

#[inline(always)]
fn sum<S: Simd>(s: S, x: &[f32]) -> f32 {
    sum_of(s, x, 0.0, inlined!(|sum, v| s.add(sum, v)))
}

#[inline(always)]
fn mean_square<S: Simd>(s: S, x: &[f32], centre: f32) -> f32 {
    let add_square = inlined!(|sum, v| {
        let deviation = s.sub(v, s.splat(centre));
        s.mul_add(deviation, deviation, sum)
    });
    sum_of(s, x, centre, add_square) / x.len() as f32
}

/// The largest `sign · x`.
#[inline(always)]
fn largest<S: Simd>(s: S, x: &[f32], sign: f32) -> f32 {
    let keep = inlined!(|most, v| s.max(s.mul(v, s.splat(sign)), most));
    s.largest(s.fold(x, sign * f32::NEG_INFINITY, s.splat(f32::NEG_INFINITY), keep))
}
