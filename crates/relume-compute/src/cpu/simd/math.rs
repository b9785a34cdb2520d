//! Transcendental functions as polynomials. A NaN stays a NaN.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use super::Simd;
use crate::Activation;

/// Adding this rounds a small float to a whole number, which then stands in the low bits.
pub const ROUNDER: f32 = 12_582_912.0;

#[inline(always)]
fn polynomial<S: Simd, const N: usize>(s: S, x: S::F, highest_first: [f32; N]) -> S::F {
    let mut sum = s.splat(highest_first[0]);
    for n in 1..N {
        sum = s.mul_add(sum, x, s.splat(highest_first[n]));
    }
    sum
}

/// `eˣ`, within 4 parts in 10⁷. Exactly 0 below -88, and `e⁸⁸` above 88.
#[inline(always)]
pub fn exp<S: Simd>(s: S, x: S::F) -> S::F {
    let x = s.min(s.splat(88.0), s.max(s.splat(-88.0), x));
    // x = n·ln 2 + r. The exponent's bias rides along, so that a shift makes 2ⁿ.
    let biased = s.mul_add(x, s.splat(LOG2_E), s.splat(ROUNDER + 127.0));
    let n = s.sub(biased, s.splat(ROUNDER + 127.0));
    let r = s.mul_add(n, s.splat(2.121_944_4e-4), s.mul_add(n, s.splat(-355.0 / 512.0), x));
    let series = polynomial(s, r, [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
    s.mul(series, s.as_float(s.shift_left(s.to_bits(biased), 23)))
}

/// `2ˣ` for `x` up to 127, within 3 parts in 10⁷, in two thirds of the steps of [`exp`]. Exactly 0 below -127.
///
/// Several vectors go in step: one's chain is so long that the processor cannot look past it for other work.
#[inline(always)]
pub fn exp2_each<S: Simd, const N: usize>(s: S, mut x: [S::F; N]) -> [S::F; N] {
    /// Minimax on ±½.
    #[expect(clippy::approx_constant, reason = "the linear term is fitted, and only near ln 2")]
    const TERMS: [f32; 6] = [1.326_472_7e-3, 9.671_513e-3, 5.550_733_6e-2, 0.240_222_42, 0.693_147, 1.0];
    let (bias, mut biased, mut series) = (s.splat(ROUNDER + 127.0), x, [s.splat(TERMS[0]); N]);
    for n in 0..N {
        x[n] = s.max(s.splat(-127.0), x[n]);
        biased[n] = s.add(x[n], bias);
    }
    for n in 0..N {
        x[n] = s.sub(x[n], s.sub(biased[n], bias));
    }
    for term in 1..TERMS.len() {
        for n in 0..N {
            series[n] = s.as_float(s.pin(s.to_bits(s.mul_add(series[n], x[n], s.splat(TERMS[term])))));
        }
    }
    for n in 0..N {
        series[n] = s.mul(series[n], s.as_float(s.shift_left(s.to_bits(biased[n]), 23)));
    }
    series
}

#[inline(always)]
fn exp2<S: Simd>(s: S, x: S::F) -> S::F {
    exp2_each(s, [s.min(s.splat(127.0), x)])[0]
}

#[inline(always)]
pub fn activate<S: Simd>(s: S, activation: Activation, x: S::F) -> S::F {
    let (zero, one) = (s.splat(0.0), s.splat(1.0));
    match activation {
        Activation::Identity => x,
        Activation::Relu => s.max(zero, x),
        Activation::Silu => s.div(x, s.add(one, exp2(s, s.mul(x, s.splat(-LOG2_E))))),
        Activation::Sigmoid => s.div(one, s.add(one, exp2(s, s.mul(x, s.splat(-LOG2_E))))),
        Activation::Tanh => s.sub(one, s.div(s.splat(2.0), s.add(one, exp2(s, s.mul(x, s.splat(2.0 * LOG2_E)))))),
        Activation::ReluSquared => s.mul(s.max(zero, x), x),
        Activation::GeluTanh => {
            // ½(1 + tanh u) is sigmoid(2u).
            const FACTOR: f32 = -2.0 * 0.797_884_6 * LOG2_E;
            let power = s.mul(x, polynomial(s, s.mul(x, x), [FACTOR * 0.044715, FACTOR]));
            s.div(x, s.add(one, exp2(s, power)))
        }
        Activation::GeluErf => {
            // max(x, 0) - ½|x|·erfc(|x| / √2), with Abramowitz and Stegun's 7.1.26, which is good to 1.5e-7.
            let magnitude = s.abs(x);
            let t = s.div(one, s.mul_add(magnitude, s.splat(0.327_591_1 * FRAC_1_SQRT_2), one));
            let series = polynomial(s, t, [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0]);
            let minus_half = s.mul(magnitude, s.splat(-0.5));
            s.mul_add(s.mul(series, exp(s, s.mul(minus_half, magnitude))), minus_half, s.max(zero, x))
        }
    }
}
