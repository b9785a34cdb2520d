//! Convolution of each channel by itself. A tile is sixteen channels of a few neighbouring pixels.

use super::dense::flushed;
use super::storage::image;
use super::{Array, Source, Target, Window, function};
use crate::cpu::Workers;
use crate::cpu::patch::Image;
use crate::cpu::profile::Work;
use crate::cpu::simd::{LANES, Simd, kernel};
use crate::{Result, Slide};

/// The weights of a convolution with one filter for each channel.
pub struct ChannelFilters {
    channels: usize,
    kernel: [usize; 2],
    /// For each sixteen channels, a vector of biases and then one for each tap.
    weights: Array,
    /// What the sums are then multiplied by, and what is added to that.
    rescaling: Option<[Array; 2]>,
}

impl ChannelFilters {
    pub(super) fn work(&self, pixels: usize) -> Work {
        Work::floats("depthwise", pixels, [self.kernel[0] * self.kernel[1], self.channels])
    }

    /// `weights` are `[bias.len(), kernel rows, kernel columns]`.
    pub fn new(weights: &[f32], kernel: [usize; 2], bias: &[f32]) -> Result<Self> {
        let (channels, taps) = (bias.len(), kernel[0] * kernel[1]);
        assert_eq!(weights.len(), channels * taps);
        let mut packed = Array::zeroed(channels.next_multiple_of(LANES) * (1 + taps))?;
        for (channel, (weights, bias)) in weights.chunks_exact(taps).zip(bias).enumerate() {
            let vectors = &mut packed.values_mut().as_chunks_mut::<LANES>().0[channel / LANES * (1 + taps)..];
            for (vector, &weight) in vectors.iter_mut().zip([bias].into_iter().chain(weights)) {
                vector[channel % LANES] = flushed(weight);
            }
        }
        Ok(Self { channels, kernel, weights: packed, rescaling: None })
    }

    /// Gives `sum · gain + bias`. The sums of whole numbers stay exact so, which they would not with scaled weights.
    pub fn rescaled(weights: &[f32], kernel: [usize; 2], gains: &[f32], bias: &[f32]) -> Result<Self> {
        assert_eq!(gains.len(), bias.len());
        let rescaling = Some([Array::of(gains)?, Array::of(bias)?]);
        Ok(Self { rescaling, ..Self::new(weights, kernel, &vec![0.0; bias.len()])? })
    }

    pub(super) fn convolve<S: Simd>(&self, s: S, workers: &mut Workers, at: &Window, x: Source<'_>, out: Target<'_>) {
        let (x, slides, ([height, width], _, channels)) = (x.image(at.fill), at.slides, image(out.view));
        assert!([x.channels, channels] == [self.channels; 2] && slides.map(|slide| slide.kernel) == self.kernel);
        workers.run(height, out.view.elements() * self.kernel[0] * self.kernel[1] / 2, |y, _| {
            let row = Row { filters: self, slides, x, out: &out, y };
            match width {
                8.. if const { S::ROOMY } => row.choose::<S, 8>(s),
                4.. => row.choose::<S, 4>(s),
                _ => row.tiles::<S, 1, 0, 0>(s),
            }
        });
    }
}

/// A row of the result, which no other task has.
#[derive(Clone, Copy)]
struct Row<'a> {
    filters: &'a ChannelFilters,
    slides: [Slide; 2],
    x: Image<'a>,
    out: &'a Target<'a>,
    y: usize,
}

impl Row<'_> {
    fn choose<S: Simd, const T: usize>(self, s: S) {
        let Slide { kernel, stride, dilation, .. } = self.slides[1];
        match (kernel, stride, dilation) {
            (3, 1, 1) => self.tiles::<S, T, 3, 1>(s),
            (3, 2, 1) => self.tiles::<S, T, 3, 2>(s),
            (5, 1, 1) if const { S::ROOMY } => self.tiles::<S, T, 5, 1>(s),
            _ => self.tiles::<S, T, 0, 0>(s),
        }
    }

    /// `K` and `STRIDE` are those across, or 0 to read them at run time.
    fn tiles<S: Simd, const T: usize, const K: usize, const STRIDE: usize>(self, s: S) {
        let (functions, ([_, width], strides, channels)) = (function::split(self.out.functions), image(self.out.view));
        let (cells, start) = (self.out.cells, self.y * strides[0]);
        let per_vector = 1 + self.slides[0].kernel * self.slides[1].kernel;
        let weights = self.filters.weights.values().as_chunks().0;
        kernel!(s, {
            for tile in 0..width.div_ceil(T) {
                // The last tile goes over some pixels again, and so is whole.
                let first = (tile * T).min(width - T);
                for vector in 0..channels.div_ceil(LANES) {
                    let (channel, weights) = (vector * LANES, &weights[vector * per_vector..][..per_vector]);
                    let mut sums = self.tile::<S, T, K, STRIDE>(s, weights, first, channel);
                    if let Some([gains, bias]) = &self.filters.rescaling {
                        let gain = s.load(&gains.padded().as_chunks().0[vector]);
                        let bias = s.load(&bias.padded().as_chunks().0[vector]);
                        for t in 0..T {
                            sums[0][t] = s.mul_add(sums[0][t], gain, bias);
                        }
                    }
                    function::apply_to_tile(s, functions, &mut sums);
                    for t in 0..T {
                        let start = start + (first + t) * strides[1] + channel;
                        // SAFETY: these channels of this pixel are in the row.
                        s.store_some(sums[0][t], unsafe { cells.run(start, LANES.min(channels - channel)) });
                    }
                }
            }
        });
    }

    #[inline(always)]
    fn tile<S: Simd, const T: usize, const K: usize, const STRIDE: usize>(
        &self,
        s: S,
        weights: &[[f32; LANES]],
        first: usize,
        channel: usize,
    ) -> [[S::F; T]; 1] {
        let ([down, across], x) = (&self.slides, &self.x);
        let mut sums = [s.load(&weights[0]); T];
        for tap_row in 0..down.kernel {
            let (row, weights) = (down.source(self.y, tap_row), &weights[1 + tap_row * across.kernel..]);
            // A row outside the image has no columns inside it.
            let width = if row < x.size[0] { x.size[1] } else { 0 };
            macro_rules! load {
                ($column:expr) => {
                    match $column {
                        // SAFETY: the row and the column are in the image, and `tiles` stays within the channels.
                        column if column < width => unsafe { x.vector(s, row, column, channel) },
                        _ => s.splat(x.fill),
                    }
                };
            }
            if K == 0 {
                for tap in 0..across.kernel {
                    let w = s.load(&weights[tap]);
                    for t in 0..T {
                        sums[t] = s.mul_add(load!(across.source(first + t, tap)), w, sums[t]);
                    }
                }
                continue;
            }
            // Neighbours share their inputs: a window of them moves along, and each is loaded once.
            let (left, weights) = (across.source(first, 0), &weights[..K]);
            let mut window = [s.splat(0.0); K];
            for t in 0..T {
                for tap in 0..K {
                    let is_held = t > 0 && tap + STRIDE < K;
                    window[tap] =
                        if is_held { window[tap + STRIDE] } else { load!(left.wrapping_add(t * STRIDE + tap)) };
                    sums[t] = s.mul_add(window[tap], s.load(&weights[tap]), sums[t]);
                }
            }
        }
        [sums]
    }
}
