//! The element-wise functions that a kernel applies to its results. A NaN stays a NaN, unless it is quantised.

use crate::Activation;
use crate::cpu::simd::{LANES, Simd, inlined, kernel, math};

/// A function of one value.
#[derive(Clone, Copy, Debug)]
pub enum Function {
    /// `x · scale + shift`.
    Affine(f32, f32),
    /// `min(max(x, low), high)`.
    Clamp(f32, f32),
    /// `x`, times this where it is negative.
    Leaky(f32),
    /// `x · clamp(x · α + β, 0, 1)`.
    HardSwish(f32, f32),
    /// `x · scale` as a whole number from -127 to 127, with ties away from zero.
    Quantise(f32),
    /// `x²`.
    Square,
    /// `eˣ`, which stops growing at `x` = 88.
    Exp,
    /// `x · tanh(ln(1 + eˣ))`.
    Mish,
    /// One that models have too.
    Activation(Activation),
    /// One that is too rare to vectorise, with its second argument.
    Scalar(fn(f32, f32) -> f32, f32),
}

/// The start of a chain that is short enough to run on a tile in registers, and the rest.
pub fn split(functions: &[Function]) -> (&[Function], &[Function]) {
    let is_short = |function: &&Function| {
        use Function::{Affine, Clamp, HardSwish, Leaky, Quantise};
        matches!(function, Affine(..) | Clamp(..) | Leaky(_) | HardSwish(..) | Quantise(_))
    };
    functions.split_at(functions.iter().take_while(is_short).count())
}

/// Applies the first half of a [`split`].
#[inline(always)]
pub fn apply_short<S: Simd, const P: usize, const T: usize>(s: S, functions: &[Function], tile: &mut [[S::F; P]; T]) {
    macro_rules! each {
        ($x:ident => $y:expr) => {
            for t in 0..T {
                for p in 0..P {
                    let $x = tile[t][p];
                    tile[t][p] = $y;
                }
            }
        };
    }
    let (zero, one) = (s.splat(0.0), s.splat(1.0));
    for &function in functions {
        match function {
            Function::Affine(scale, shift) => each!(x => s.mul_add(x, s.splat(scale), s.splat(shift))),
            Function::Clamp(low, high) => each!(x => s.min(s.splat(high), s.max(s.splat(low), x))),
            Function::Leaky(slope) => each!(x => leaky(s, x, s.splat(slope))),
            Function::HardSwish(alpha, beta) => {
                each!(x => s.mul(x, s.min(one, s.max(zero, s.mul_add(x, s.splat(alpha), s.splat(beta))))));
            }
            Function::Quantise(scale) => each!(x => s.to_floats(quantise(s, x, scale))),
            _ => {}
        }
    }
}

/// Applies both halves of a [`split`]. The second goes over a copy of the tile in memory, as one run.
#[inline(always)]
pub fn apply_to_tile<S: Simd, const P: usize, const T: usize>(
    s: S,
    (short, rest): (&[Function], &[Function]),
    tile: &mut [[S::F; P]; T],
) {
    apply_short(s, short, tile);
    if !rest.is_empty() {
        let mut copy = [[[0.0; LANES]; P]; T];
        for t in 0..T {
            for p in 0..P {
                s.store(tile[t][p], &mut copy[t][p]);
            }
        }
        apply(s, rest, copy.as_flattened_mut().as_flattened_mut());
        for t in 0..T {
            for p in 0..P {
                tile[t][p] = s.load(&copy[t][p]);
            }
        }
    }
}

#[inline(always)]
pub fn leaky<S: Simd>(s: S, x: S::F, slope: S::F) -> S::F {
    s.mul_add(s.min(s.splat(0.0), x), slope, s.max(s.splat(0.0), x))
}

/// [`Function::Quantise`], as i32. A NaN becomes -127, as in ncnn.
#[inline(always)]
pub fn quantise<S: Simd>(s: S, x: S::F, scale: f32) -> S::I {
    let x = s.min(s.max(s.mul(x, s.splat(scale)), s.splat(-127.0)), s.splat(127.0));
    let half = s.or(s.and(s.to_bits(x), s.splat_bits(1 << 31)), s.to_bits(s.splat(0.5)));
    s.to_integers(s.add(x, s.as_float(half)))
}

/// Applies any chain to a run of values.
#[inline(always)]
pub fn apply<S: Simd>(s: S, functions: &[Function], values: &mut [f32]) {
    for &function in functions {
        apply_one(s, function, values);
    }
}

fn apply_one<S: Simd>(s: S, function: Function, values: &mut [f32]) {
    macro_rules! each {
        ($x:ident => $y:expr) => {
            s.update(values, [], inlined!(|$x, _| $y))
        };
    }
    kernel!(s, {
        let two = s.splat(2.0);
        match function {
            Function::Square => each!(x => s.mul(x, x)),
            Function::Exp => each!(x => math::exp(s, x)),
            Function::Mish => each!(x => {
                // With n = eˣ(eˣ + 2), the tanh is n / (n + 2), which is 1 long before n overflows.
                let e = math::exp(s, s.min(s.splat(20.0), x));
                let n = s.mul(e, s.add(e, two));
                s.mul(x, s.div(n, s.add(n, two)))
            }),
            Function::Activation(activation) => each!(x => math::activate(s, activation, x)),
            Function::Scalar(function, other) => values.iter_mut().for_each(|x| *x = function(*x, other)),
            short => each!(x => {
                let mut tile = [[x]];
                apply_short(s, &[short], &mut tile);
                tile[0][0]
            }),
        }
    });
}

/// Applies a function of two values lane by lane.
#[inline(always)]
pub fn scalar<S: Simd>(s: S, function: fn(f32, f32) -> f32, a: S::F, b: S::F) -> S::F {
    let mut lanes = [[0.0; LANES]; 2];
    s.store(a, &mut lanes[0]);
    s.store(b, &mut lanes[1]);
    for lane in 0..LANES {
        lanes[0][lane] = function(lanes[0][lane], lanes[1][lane]);
    }
    s.load(&lanes[0])
}
