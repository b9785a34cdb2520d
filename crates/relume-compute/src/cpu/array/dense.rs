//! Convolution in which every output reads every channel.

use std::ops::Range;

use super::product::{Product, ROWS, Strips};
use super::storage::image;
use super::{Array, Source, Target, Window, winograd};
use crate::cpu::isa::dispatch;
use crate::cpu::profile::Work;
use crate::cpu::simd::{LANES, Simd, kernel};
use crate::cpu::{Cpu, Workers};
use crate::{Result, Slide};

/// The weights of a dense convolution, packed for one [`Cpu`].
pub struct Filters {
    pub(super) channels: usize,
    kernel: [usize; 2],
    pub(super) strips: Strips,
    /// For each strip, `[taps, channels, its columns in whole vectors]`.
    weights: Array,
    pub(super) bias: Array,
    /// Whether the taps are those of Winograd's method.
    is_transformed: bool,
}

impl Filters {
    /// `weights` are `[bias.len(), channels, kernel rows, kernel columns]`.
    pub fn new(cpu: &Cpu, weights: &[f32], kernel: [usize; 2], bias: &[f32]) -> Result<Self> {
        let taps = kernel[0] * kernel[1];
        let channels = weights.len() / taps / bias.len();
        assert_eq!(weights.len(), bias.len() * channels * taps);
        let strips = dispatch!(cpu.kernels, s => strips_of(s, bias.len()));
        let mut packed = Array::zeroed(bias.len().next_multiple_of(LANES) * taps * channels)?;
        for strip in strips.share(0, 1) {
            let (width, out) = (strip.len().next_multiple_of(LANES), packed.values_mut());
            let out = &mut out[strip.start * taps * channels..];
            for channel in 0..channels {
                for (column, output) in strip.clone().enumerate() {
                    for (tap, &weight) in weights[(output * channels + channel) * taps..][..taps].iter().enumerate() {
                        out[(tap * channels + channel) * width + column] = flushed(weight);
                    }
                }
            }
        }
        Ok(Self { channels, kernel, strips, weights: packed, bias: Array::of(bias)?, is_transformed: false })
    }

    /// Whether [`Self::transformed`] would be faster for a result of this height and width.
    pub fn gains_by_transform(&self, window: &Window, size: [usize; 2]) -> bool {
        winograd::suits(&window.slides) && winograd::pays(self.channels, self.strips.columns, size)
    }

    /// The same 3×3 filters for Winograd's method, which takes a quarter of the products, four times the memory,
    /// and no stride or dilation. Its error is about ten times that of the plain sum.
    pub fn transformed(&self) -> Result<Self> {
        assert!(self.kernel == [3, 3] && !self.is_transformed);
        let mut weights = Array::zeroed(self.weights.values().len() / 9 * winograd::POINTS)?;
        for strip in self.strips.share(0, 1) {
            let (start, plane) = (strip.start * self.channels, strip.len().next_multiple_of(LANES) * self.channels);
            let out = &mut weights.values_mut()[start * winograd::POINTS..][..plane * winograd::POINTS];
            winograd::transform_filters(&self.weights.values()[start * 9..][..plane * 9], out);
        }
        Ok(Self { weights, bias: Array::of(self.bias.values())?, is_transformed: true, ..*self })
    }

    /// Whether they came from [`Self::transformed`].
    pub fn is_transformed(&self) -> bool {
        self.is_transformed
    }

    /// Winograd's method is held to the products of the plain sum, and so can pass their limit.
    pub(super) fn work(&self, pixels: usize) -> Work {
        let name = if self.is_transformed { "winograd" } else { "convolution" };
        Work::floats(name, pixels, [self.kernel[0] * self.kernel[1] * self.channels, self.strips.columns])
    }

    /// From the weights of a strip on.
    pub(super) fn strip(&self, strip: &Range<usize>) -> &[f32] {
        let taps = if self.is_transformed { winograd::POINTS } else { self.kernel[0] * self.kernel[1] };
        &self.weights.values()[strip.start * taps * self.channels..]
    }

    pub(super) fn convolve<S: Simd>(&self, s: S, workers: &mut Workers, at: &Window, x: Source<'_>, out: Target<'_>) {
        let (x, slides, ([height, width], out_strides, outputs)) = (x.image(at.fill), &at.slides, image(out.view));
        assert!(x.channels == self.channels && self.strips == Strips::new::<S>(outputs));
        assert!(slides.map(|slide| slide.kernel) == self.kernel);
        assert!([height, width] == [slides[0].outputs(x.size[0]), slides[1].outputs(x.size[1])]);
        if self.is_transformed {
            return winograd::convolve(s, workers, self, slides, x, out);
        }

        let (pixels, depth) = (height * width, self.kernel[0] * self.kernel[1] * self.channels);
        let reads_in_place = slides.iter().all(|slide: &Slide| slide.kernel == 1 && slide.padding == [0, 0]);
        let blocks = pixels.div_ceil(ROWS);
        // With few pixels, tasks share out the columns too, and each reads fewer weights.
        let shares = if blocks >= 4 * workers.threads() { 1 } else { workers.threads().min(self.strips.count) };
        workers.run(blocks * shares, pixels * depth * outputs / 8, |task, local| {
            let first = task % blocks * ROWS;
            let count = ROWS.min(pixels - first);
            let patches = local.patches.take(if reads_in_place { 0 } else { count * depth + LANES });
            let (mut x_rows, mut out_rows) = ([0; ROWS], [0; ROWS]);
            let (starts, gathered) = (x_rows.iter_mut().zip(&mut out_rows).take(count), &mut *patches);
            kernel!(s, {
                let [mut row, mut column] = [first / width, first % width];
                for (index, (x_row, out_row)) in starts.enumerate() {
                    *out_row = row * out_strides[0] + column * out_strides[1];
                    if reads_in_place {
                        *x_row = row * slides[0].stride * x.strides[0] + column * slides[1].stride * x.strides[1];
                    } else {
                        *x_row = index * depth;
                        x.patch(s, slides, [row, column], &mut gathered[index * depth..]);
                    }
                    [row, column] = if column + 1 == width { [row + 1, 0] } else { [row, column + 1] };
                }
            });
            for strip in self.strips.share(task / blocks, shares) {
                let product = Product {
                    x: if reads_in_place { x.values } else { patches },
                    x_rows: &x_rows[..count],
                    depth,
                    weights: self.strip(&strip),
                    weight_stride: strip.len().next_multiple_of(LANES),
                    columns: strip.len(),
                    bias: Some(&self.bias.padded()[strip.start..]),
                    functions: out.functions,
                    out: out.cells,
                    out_rows: &out_rows[..count],
                    out_start: strip.start,
                };
                // SAFETY: these channels of these pixels are in the view, and in no other task.
                unsafe { product.run(s) };
            }
        });
    }
}

pub fn strips_of<S: Simd>(_: S, columns: usize) -> Strips {
    Strips::new::<S>(columns)
}

/// Weight decay leaves dead channels with weights so small that their products are subnormal, which takes a processor
/// a hundred times as long. They are far below the rounding of any sum.
pub fn flushed(weight: f32) -> f32 {
    if weight.abs() < 1e-30 { 0.0 } else { weight }
}
