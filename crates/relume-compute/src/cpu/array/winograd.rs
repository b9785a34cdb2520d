//! Winograd's F(4×4, 3×3): a tile of 4×4 outputs from 36 products for each pair of channels, in place of 144.
//!
//! The points are 0, ±√½, ±√2 and infinity, which round less than the usual whole numbers.

use std::f32::consts::{FRAC_1_SQRT_2 as A, SQRT_2 as B};
use std::ops::Range;

use super::product::{Product, ROWS, tallest, widest};
use super::storage::{Cells, image};
use super::{Filters, Target, function};
use crate::Slide;
use crate::cpu::patch::Image;
use crate::cpu::simd::{LANES, Simd, kernel};
use crate::cpu::{Local, Workers};

pub const POINTS: usize = 36;
/// The most tiles in a task, whose transformed inputs then stay in L2 beside the weights that pass.
const BLOCK: usize = 24;

pub fn suits(slides: &[Slide; 2]) -> bool {
    slides.iter().all(|slide| (slide.kernel, slide.stride, slide.dilation) == (3, 1, 1))
}

/// The transforms are paid for each channel and each output, and the larger weights for each block of tiles.
pub fn pays(channels: usize, outputs: usize, [height, width]: [usize; 2]) -> bool {
    let (tiles, outputs) = (height.div_ceil(4) * width.div_ceil(4), outputs.next_multiple_of(LANES));
    let transforms = 32 * (channels.next_multiple_of(LANES) + outputs);
    let cost = POINTS * (tiles.max(BLOCK) * channels * outputs + tiles * transforms);
    cost < 9 * height * width * channels * outputs
}

/// From 9 planes of taps to 36 of points.
pub fn transform_filters(taps: &[f32], points: &mut [f32]) {
    let spread = |g: [f32; 3]| {
        let at = |point: f32, norm: f32| (g[0] + point * (g[1] + point * g[2])) / norm;
        [g[0], at(A, -1.5), at(-A, -1.5), at(B, 6.0), at(-B, 6.0), g[2]]
    };
    let plane = taps.len() / 9;
    for index in 0..plane {
        let rows = [0, 3, 6].map(|row| spread([0, 1, 2].map(|column| taps[(row + column) * plane + index])));
        for column in 0..6 {
            for (row, point) in spread(rows.map(|row| row[column])).into_iter().enumerate() {
                points[(6 * row + column) * plane + index] = point;
            }
        }
    }
}

#[inline(always)]
fn to_points<S: Simd>(s: S, d: [S::F; 6]) -> [S::F; 6] {
    let (even_a, odd_a) = (s.mul_add(d[2], s.splat(-2.0), d[4]), s.mul_add(d[1], s.splat(-2.0), d[3]));
    let (even_b, odd_b) = (s.mul_add(d[2], s.splat(-0.5), d[4]), s.mul_add(d[1], s.splat(-0.5), d[3]));
    [
        s.mul_add(d[2], s.splat(-2.5), s.add(d[0], d[4])),
        s.mul_add(odd_a, s.splat(A), even_a),
        s.mul_add(odd_a, s.splat(-A), even_a),
        s.mul_add(odd_b, s.splat(B), even_b),
        s.mul_add(odd_b, s.splat(-B), even_b),
        s.mul_add(d[3], s.splat(-2.5), s.add(d[1], d[5])),
    ]
}

#[inline(always)]
fn from_points<S: Simd>(s: S, m: [S::F; 6]) -> [S::F; 4] {
    let (sum_a, sum_b, gap_a, gap_b) = (s.add(m[1], m[2]), s.add(m[3], m[4]), s.sub(m[1], m[2]), s.sub(m[3], m[4]));
    [
        s.add(m[0], s.add(sum_a, sum_b)),
        s.mul_add(gap_a, s.splat(A), s.mul(gap_b, s.splat(B))),
        s.mul_add(sum_a, s.splat(0.5), s.add(sum_b, sum_b)),
        s.mul_add(gap_a, s.splat(0.5 * A), s.mul_add(gap_b, s.splat(2.0 * B), m[5])),
    ]
}

pub fn convolve<S: Simd>(
    s: S,
    workers: &mut Workers,
    filters: &Filters,
    at: &[Slide; 2],
    x: Image<'_>,
    out: Target<'_>,
) {
    assert!(suits(at));
    let ([height, width], _, outputs) = image(out.view);
    let (across, tiles) = (width.div_ceil(4), height.div_ceil(4) * width.div_ceil(4));
    let block = tiles.div_ceil(tiles.div_ceil(BLOCK)).next_multiple_of(tallest::<S>());
    let blocks = tiles.div_ceil(block);
    let shares = if blocks >= 3 * workers.threads() { 1 } else { workers.threads().min(filters.strips.count) };
    // In vectors. An odd plane keeps the 36 of them from falling into one set of the cache.
    let (x_width, sum_width) = (x.channels.div_ceil(LANES), widest::<S>());
    let (x_plane, sum_plane) = ((block * x_width) | 1, (block * sum_width) | 1);
    let starts = |width: usize| std::array::from_fn::<_, ROWS, _>(|tile| tile * width * LANES);
    let (x_rows, sum_rows) = (starts(x_width), starts(sum_width));

    workers.run(blocks * shares, tiles * POINTS * x.channels * outputs / 8, |task, local| {
        let Local { patches, sums, .. } = local;
        let (points, sums) = (patches.take(POINTS * x_plane), sums.take::<[f32; LANES]>(POINTS * sum_plane));
        let own = task % blocks * block..tiles.min((task % blocks + 1) * block);
        let corners = own.clone().map(|tile| [tile / across * 4, tile % across * 4]).enumerate();
        for (index, corner) in corners.clone() {
            transform_tile(s, &x, at, corner, &mut points[index * x_width..], x_plane);
        }
        for strip in filters.strips.share(task / blocks, shares) {
            let columns = strip.len().next_multiple_of(LANES);
            for (point, sums) in sums.chunks_exact_mut(sum_plane).enumerate() {
                let product = Product {
                    x: points[point * x_plane..].as_flattened(),
                    x_rows: &x_rows[..own.len()],
                    depth: x.channels,
                    weights: &filters.strip(&strip)[point * x.channels * columns..],
                    weight_stride: columns,
                    columns,
                    bias: None,
                    functions: &[],
                    out: Cells::new(sums.as_flattened_mut()),
                    out_rows: &sum_rows[..own.len()],
                    out_start: 0,
                };
                // SAFETY: a plane holds a block of rows of the widest strip.
                unsafe { product.run(s) };
            }
            for (index, corner) in corners.clone() {
                // SAFETY: no other task has this strip of this tile.
                unsafe { finish_tile(s, (&sums[index * sum_width..], sum_plane), filters, &strip, corner, &out) };
            }
        }
    });
}

/// Writes the points of a tile to the start of each plane.
fn transform_tile<S: Simd>(
    s: S,
    x: &Image<'_>,
    slides: &[Slide; 2],
    corner: [usize; 2],
    points: &mut [[f32; LANES]],
    plane: usize,
) {
    kernel!(s, {
        let fill = s.splat(x.fill);
        for vector in 0..x.channels.div_ceil(LANES) {
            let mut halfway = [[fill; 6]; 6];
            for i in 0..6 {
                let mut d = [fill; 6];
                for j in 0..6 {
                    let (row, column) = (slides[0].source(corner[0], i), slides[1].source(corner[1], j));
                    if row < x.size[0] && column < x.size[1] {
                        // SAFETY: just checked.
                        d[j] = unsafe { x.vector(s, row, column, vector * LANES) };
                    }
                }
                halfway[i] = to_points(s, d);
            }
            for j in 0..6 {
                let [a, b, c, d, e, f] = &halfway;
                let column = to_points(s, [a[j], b[j], c[j], d[j], e[j], f[j]]);
                for i in 0..6 {
                    s.store(column[i], &mut points[(6 * i + j) * plane + vector]);
                }
            }
        }
    });
}

/// Writes the pixels of a tile, from the sums at the start of each plane.
///
/// # Safety
/// They must be the caller's alone in these channels, which `out` must have.
unsafe fn finish_tile<S: Simd>(
    s: S,
    (sums, plane): (&[[f32; LANES]], usize),
    filters: &Filters,
    strip: &Range<usize>,
    [top, left]: [usize; 2],
    out: &Target<'_>,
) {
    let (functions, ([height, width], strides, _)) = (function::split(out.functions), image(out.view));
    let (rows, columns, cells) = (4.min(height - top), 4.min(width - left), out.cells);
    let start = top * strides[0] + left * strides[1] + strip.start;
    kernel!(s, {
        for vector in 0..strip.len().div_ceil(LANES) {
            let bias = s.load_some(&filters.bias.padded()[strip.start + vector * LANES..], 0.0);
            let mut halfway = [[bias; 4]; 6];
            for j in 0..6 {
                let mut m = [bias; 6];
                for i in 0..6 {
                    m[i] = s.load(&sums[(6 * i + j) * plane + vector]);
                }
                halfway[j] = from_points(s, m);
            }
            let count = LANES.min(strip.len() - vector * LANES);
            for i in 0..rows {
                let [a, b, c, d, e, f] = &halfway;
                let mut y = [from_points(s, [a[i], b[i], c[i], d[i], e[i], f[i]])];
                for j in 0..4 {
                    y[0][j] = s.add(y[0][j], bias);
                }
                function::apply_to_tile(s, functions, &mut y);
                for j in 0..4 {
                    if j < columns {
                        // SAFETY: the pixel is in the view.
                        let out = unsafe { cells.run(start + i * strides[0] + j * strides[1] + vector * LANES, count) };
                        s.store_some(y[0][j], out);
                    }
                }
            }
        }
    });
}
