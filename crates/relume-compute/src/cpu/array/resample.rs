//! Pooling and resizing: each pixel of the result blends those that its row's taps and its column's taps pick.

use super::storage::image;
use super::{Source, Target, function};
use crate::cpu::Workers;
use crate::cpu::patch::Image;
use crate::cpu::simd::{LANES, Simd, kernel};

/// How the picked pixels become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduce {
    /// Their sum, each times the weights of its two taps.
    Sum,
    /// The largest, whatever the weights; the lowest f32 if there are none.
    Max,
}

/// For each position along an axis of the result, positions along that of the image, with their weights.
#[derive(Clone, Debug, Default)]
pub struct Taps {
    taps: Vec<(usize, f32)>,
    ends: Vec<usize>,
    /// The least length of the image's axis.
    reach: usize,
}

impl Taps {
    /// Adds a position of the result.
    pub fn push(&mut self, taps: impl IntoIterator<Item = (usize, f32)>) {
        for tap in taps {
            self.reach = self.reach.max(tap.0.saturating_add(1));
            self.taps.push(tap);
        }
        self.ends.push(self.taps.len());
    }

    /// The length of the result's axis.
    pub fn outputs(&self) -> usize {
        self.ends.len()
    }

    #[inline(always)]
    fn of(&self, position: usize) -> &[(usize, f32)] {
        &self.taps[if position == 0 { 0 } else { self.ends[position - 1] }..self.ends[position]]
    }
}

pub fn run<S: Simd>(s: S, workers: &mut Workers, reduce: Reduce, taps: &[Taps; 2], x: Source<'_>, out: Target<'_>) {
    let (x, (size, _, channels)) = (x.image(0.0), image(out.view));
    assert!(x.channels == channels && (0..2).all(|i| taps[i].outputs() == size[i] && taps[i].reach <= x.size[i]));
    workers.run(size[0], taps[0].taps.len() * taps[1].taps.len() * channels, |y, _| match reduce {
        Reduce::Sum => row::<S, false>(s, taps, &x, y, &out),
        Reduce::Max => row::<S, true>(s, taps, &x, y, &out),
    });
}

fn row<S: Simd, const MAX: bool>(s: S, taps: &[Taps; 2], x: &Image<'_>, y: usize, out: &Target<'_>) {
    let ([_, width], strides, channels) = image(out.view);
    kernel!(s, {
        for column in 0..width {
            // SAFETY: the pixel is in the view, and no other task has its row.
            let pixel = unsafe { out.cells.run(y * strides[0] + column * strides[1], channels) };
            let (taps, mut done) = ([taps[0].of(y), taps[1].of(column)], 0);
            while done < channels {
                done += match (channels - done).div_ceil(LANES) {
                    1 => vectors::<S, MAX, 1>(s, taps, x, done, pixel),
                    2 | 3 => vectors::<S, MAX, 2>(s, taps, x, done, pixel),
                    _ => vectors::<S, MAX, 4>(s, taps, x, done, pixel),
                };
            }
            function::apply(s, out.functions, pixel);
        }
    });
}

/// Writes `N` vectors of a pixel from channel `first` on, each of which starts within it. Returns their lanes.
#[inline(always)]
fn vectors<S: Simd, const MAX: bool, const N: usize>(
    s: S,
    [rows, columns]: [&[(usize, f32)]; 2],
    x: &Image<'_>,
    first: usize,
    pixel: &mut [f32],
) -> usize {
    let mut blends = [s.splat(if MAX { f32::MIN } else { 0.0 }); N];
    for &(row, row_weight) in rows {
        for &(column, weight) in columns {
            for n in 0..N {
                // SAFETY: `run` has checked the reach of the taps.
                let v = unsafe { x.vector(s, row, column, first + n * LANES) };
                blends[n] =
                    if MAX { s.max(blends[n], v) } else { s.mul_add(v, s.splat(row_weight * weight), blends[n]) };
            }
        }
    }
    for n in 0..N {
        s.store_some(blends[n], &mut pixel[first + n * LANES..]);
    }
    N * LANES
}
