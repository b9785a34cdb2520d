//! Attention's operands as 16-bit integers with a scale, which multiply twice as fast as floats and lose less than f16.
//!
//! No sum of products can overflow an i32. Queries and keys are scaled by their length, which bounds their dot product.
//! Values are scaled by their largest, and the weights that multiply them add up to one word.

use bytemuck::cast_slice_mut;

use crate::cpu::cache::Vector;
use crate::cpu::simd::math::ROUNDER;
use crate::cpu::simd::{LANES, Simd, inlined};

/// A little under the largest word, for the rounding of a scale.
const FULL: f32 = 32_760.0;
/// The least that is scaled to [`FULL`], so that the factor is finite.
const LEAST: f32 = 1e-30;

/// `x · factor`, rounded, in the low half of each lane.
#[inline(always)]
pub fn round<S: Simd>(s: S, x: S::F, factor: S::F) -> S::I {
    s.and(s.to_bits(s.mul_add(x, factor, s.splat(ROUNDER))), s.splat_bits(0xffff))
}

/// Rounds a query or a key into the pairs of `out`, and gives its scale. It writes whole vectors of words.
#[inline(always)]
pub fn round_by_length<S: Simd>(s: S, x: &[f32], out: &mut [f32]) -> f32 {
    let length = s.sum(s.fold(x, 0.0, s.splat(0.0), inlined!(|sum, v| s.mul_add(v, v, sum)))).sqrt() + LEAST;
    let factor = s.splat(FULL / length);
    for (x, out) in x.chunks(LANES).zip(cast_slice_mut::<_, u16>(out).as_chunks_mut().0) {
        s.store_u16(round(s, s.load_some(x, 0.0), factor), out);
    }
    length / FULL
}

/// The scale of a value, which is finite as masked weights multiply it; and zero, or NaN if the value is not finite.
#[inline(always)]
pub fn value_scale<S: Simd>(s: S, x: &[f32]) -> (f32, f32) {
    let zero = s.splat(0.0);
    let step = inlined!(|[most, poison]: [S::F; 2], v| [s.max(s.abs(v), most), s.mul_add(v, zero, poison)]);
    let [most, poison] = s.fold(x, 0.0, [s.splat(LEAST), zero], step);
    (s.largest(most).min(f32::MAX) / FULL, s.sum(poison))
}

/// Rounds weights that add up to `mass` into the first half of their own memory, and gives their scale.
#[inline(always)]
pub fn round_weights<S: Simd>(s: S, weights: &mut [Vector], mass: f32) -> f32 {
    let factor = s.splat(FULL / (mass + LEAST));
    for index in 0..weights.len() {
        let words = round(s, s.load(&weights[index]), factor);
        s.store_u16(words, &mut cast_slice_mut(weights)[index]);
    }
    (mass + LEAST) / FULL
}
