//! Gathers what lies under a kernel into one row, so that a convolution becomes a product.

use super::simd::{LANES, Simd};
use crate::Slide;

/// An image whose channels are adjacent.
#[derive(Clone, Copy)]
pub struct Image<'a> {
    /// From its first pixel on.
    pub values: &'a [f32],
    /// Height and width.
    pub size: [usize; 2],
    /// From row to row, and from pixel to pixel.
    pub strides: [usize; 2],
    pub channels: usize,
    /// What lies outside it.
    pub fill: f32,
}

impl Image<'_> {
    /// Writes `[kernel rows, kernel columns, channels]` for the output at `y`, `x`. It may write up to a vector more,
    /// if `out` is that long.
    #[inline(always)]
    pub fn patch<S: Simd>(&self, s: S, [down, across]: &[Slide; 2], [y, x]: [usize; 2], out: &mut [f32]) {
        let (left, run) = (across.source(x, 0), across.kernel * self.channels);
        let is_inside = left < self.size[1] && left + across.kernel <= self.size[1];
        let is_one_run = is_inside && across.dilation == 1 && self.strides[1] == self.channels;
        for tap in 0..down.kernel {
            let (row, out) = (down.source(y, tap), &mut out[tap * run..]);
            if row >= self.size[0] {
                out[..run].fill(self.fill);
            } else if is_one_run {
                copy(s, &self.values[row * self.strides[0] + left * self.channels..], out, run);
            } else {
                for tap in 0..across.kernel {
                    let (column, out) = (across.source(x, tap), &mut out[tap * self.channels..]);
                    if column < self.size[1] {
                        copy(s, &self.values[row * self.strides[0] + column * self.strides[1]..], out, self.channels);
                    } else {
                        out[..self.channels].fill(self.fill);
                    }
                }
            }
        }
    }
}

/// Copies at least `count` values, in whole vectors where both have room. Runs are too short to pay for `memcpy`.
#[inline(always)]
fn copy<S: Simd>(s: S, from: &[f32], to: &mut [f32], count: usize) {
    let vectors = count.div_ceil(LANES);
    let (Some(from), Some(to)) = (from.as_chunks().0.get(..vectors), to.as_chunks_mut().0.get_mut(..vectors)) else {
        return to[..count].copy_from_slice(&from[..count]);
    };
    // Without the addition, the compiler would turn this back into that call.
    for (from, to) in from.iter().zip(to) {
        s.store(s.add(s.load(from), s.splat(0.0)), to);
    }
}
