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
    /// Writes `[kernel rows, kernel columns, channels]` for the output at `y`, `x`.
    #[inline(always)]
    pub fn patch<S: Simd>(&self, s: S, [down, across]: &[Slide; 2], [y, x]: [usize; 2], out: &mut [f32]) {
        let (left, run) = (across.source(x, 0), across.kernel * self.channels);
        let is_inside = left < self.size[1] && left + across.kernel <= self.size[1];
        let is_one_run = is_inside && across.dilation == 1 && self.strides[1] == self.channels;
        for tap in 0..down.kernel {
            let (row, out) = (down.source(y, tap), &mut out[tap * run..][..run]);
            if row >= self.size[0] {
                out.fill(self.fill);
            } else if is_one_run {
                copy(s, &self.values[row * self.strides[0] + left * self.channels..], out);
            } else {
                for tap in 0..across.kernel {
                    let (column, out) = (across.source(x, tap), &mut out[tap * self.channels..][..self.channels]);
                    match column < self.size[1] {
                        true => copy(s, &self.values[row * self.strides[0] + column * self.strides[1]..], out),
                        false => out.fill(self.fill),
                    }
                }
            }
        }
    }
}

/// Fills `to` from the start of `from`. The runs are too short to pay for a call to `memcpy`.
#[inline(always)]
fn copy<S: Simd>(s: S, from: &[f32], to: &mut [f32]) {
    let mut done = 0;
    while done < to.len() {
        s.store_some(s.load_some(&from[done..], 0.0), &mut to[done..]);
        done += LANES;
    }
}
