//! Dense convolution of bytes, with exact sums.
//!
//! The image is first rounded to bytes, with its padding written out and its channels filled up to a multiple of four.
//! A row of the kernel is then one run of words, so a tile reads its patches where they lie.

use std::ops::Range;

use super::dense::strips_of;
use super::product::{ROWS, Strips};
use super::storage::image;
use super::{Array, Source, Target, Window, function};
use crate::cpu::isa::dispatch;
use crate::cpu::memory::Scratch;
use crate::cpu::patch::Image;
use crate::cpu::profile::Work;
use crate::cpu::simd::{LANES, Simd, kernel};
use crate::cpu::{Cpu, Workers};
use crate::{Result, Slide};

/// The channels that a lane multiplies at once.
const WORD: usize = 4;

/// The weights of a dense int8 convolution, packed for one [`Cpu`].
pub struct Int8Filters {
    channels: usize,
    kernel: [usize; 2],
    strips: Strips,
    input_scale: f32,
    /// For each strip, `[taps, words of channels, its columns in whole vectors]`, as bits.
    weights: Array,
    /// What each sum starts at, as the bits of an i32: it takes the activations' zero off.
    starts: Array,
    gains: Array,
    bias: Array,
}

impl Int8Filters {
    /// `weights` are `[gains.len(), channels, kernel rows, kernel columns]`. The result is `sum · gain + bias`, where
    /// the sum is over an image that went through [`Function::Quantise`](super::Function::Quantise) by `input_scale`.
    pub fn new(
        cpu: &Cpu,
        weights: &[i8],
        kernel: [usize; 2],
        input_scale: f32,
        [gains, bias]: [&[f32]; 2],
    ) -> Result<Self> {
        let (outputs, taps) = (gains.len(), kernel[0] * kernel[1]);
        let channels = weights.len() / taps / outputs;
        assert!(weights.len() == outputs * channels * taps && bias.len() == outputs);
        let (strips, zero) = dispatch!(cpu.kernels, s => (strips_of(s, outputs), zero_of(s)));
        let words = channels.div_ceil(WORD);
        let mut packed = Array::zeroed(outputs.next_multiple_of(LANES) * taps * words)?;
        let mut starts = Array::zeroed(outputs)?;
        for strip in strips.share(0, 1) {
            let width = strip.len().next_multiple_of(LANES);
            let out: &mut [[i8; WORD]] =
                bytemuck::cast_slice_mut(&mut packed.values_mut()[strip.start * taps * words..]);
            for (column, output) in strip.enumerate() {
                let own = &weights[output * channels * taps..][..channels * taps];
                for (channel, own) in own.chunks_exact(taps).enumerate() {
                    for (tap, &weight) in own.iter().enumerate() {
                        out[(tap * words + channel / WORD) * width + column][channel % WORD] = weight;
                    }
                }
                let total = own.iter().fold(0_i32, |total, &weight| total.wrapping_add(weight.into()));
                bytemuck::cast_slice_mut::<_, i32>(starts.values_mut())[output] = total.wrapping_mul(-i32::from(zero));
            }
        }
        let (gains, bias) = (Array::of(gains)?, Array::of(bias)?);
        Ok(Self { channels, kernel, strips, input_scale, weights: packed, starts, gains, bias })
    }

    pub(super) fn work(&self, pixels: usize) -> Work {
        Work::integers(
            "int8 convolution",
            pixels,
            [self.kernel[0] * self.kernel[1] * self.channels, self.strips.columns],
        )
    }

    pub(super) fn convolve<S: Simd>(
        &self,
        s: S,
        workers: &mut Workers,
        at: &Window,
        x: Source<'_>,
        scratch: &mut Scratch,
        out: Target<'_>,
    ) {
        let (x, [down, across], ([height, width], out_strides, outputs)) =
            (x.image(at.fill), at.slides, image(out.view));
        assert!(x.channels == self.channels && self.strips == Strips::new::<S>(outputs));
        assert!([down.kernel, across.kernel] == self.kernel);
        assert!([height, width] == [down.outputs(x.size[0]), across.outputs(x.size[1])]);

        let words = self.channels.div_ceil(WORD);
        let padded = |axis: usize| at.slides[axis].padding[0] + x.size[axis] + at.slides[axis].padding[1];
        // Rounding stores whole vectors, and so may go past a row's last pixel.
        let pitch = padded(1) * words + LANES / WORD;
        let codes = scratch.take::<u32>(padded(0) * pitch);
        workers.run_rows(codes, pitch, x.size[0] * x.size[1] * x.channels.max(LANES), |row, out, _| {
            self.round_row(s, &x, row.wrapping_sub(down.padding[0]), across.padding[0], bytemuck::cast_slice_mut(out));
        });

        let (pixels, depth, codes) = (height * width, down.kernel * across.kernel * words, &*codes);
        let blocks = pixels.div_ceil(ROWS);
        // With few pixels, tasks share out the columns too, and each reads fewer weights.
        let shares = if blocks >= 4 * workers.threads() { 1 } else { workers.threads().min(self.strips.count) };
        workers.run(blocks * shares, pixels * depth * outputs / 8, |task, _| {
            let first = task % blocks * ROWS;
            let (count, mut places) = (ROWS.min(pixels - first), [[0; 2]; ROWS]);
            let [mut row, mut column] = [first / width, first % width];
            for place in &mut places[..count] {
                let patch = row * down.stride * pitch + column * across.stride * words;
                *place = [patch, row * out_strides[0] + column * out_strides[1]];
                [row, column] = if column + 1 == width { [row + 1, 0] } else { [row, column + 1] };
            }
            for strip in self.strips.share(task / blocks, shares) {
                Block { filters: self, codes, pitch, slides: at.slides, places: &places[..count], strip, out: &out }
                    .run(s);
            }
        });
    }

    /// One row of the padded image. A `row` that the image lacks is all padding.
    fn round_row<S: Simd>(&self, s: S, x: &Image<'_>, row: usize, left: usize, out: &mut [u8]) {
        let (fill, pixel) =
            (((x.fill as i8).max(-127) as u8).wrapping_add(S::INT8_ZERO), x.channels.next_multiple_of(WORD));
        if row >= x.size[0] {
            return out.fill(fill);
        }
        let (before, out) = out.split_at_mut(left * pixel);
        before.fill(fill);
        let (inside, scale) = (&mut *out, self.input_scale);
        kernel!(s, {
            for column in 0..x.size[1] {
                for channel in (0..x.channels).step_by(LANES) {
                    // SAFETY: the row, the column and the channel are in the image.
                    let mut codes = function::quantise(s, unsafe { x.vector(s, row, column, channel) }, scale);
                    if S::INT8_ZERO != 0 {
                        codes = s.to_integers(s.add(s.to_floats(codes), s.splat(S::INT8_ZERO.into())));
                    }
                    // What lands past the pixel's channels is overwritten, or meets weights of zero.
                    s.store_u8(codes, inside[column * pixel + channel..].first_chunk_mut().expect("a vector is spare"));
                }
            }
        });
        out[x.size[1] * pixel..].fill(fill);
    }
}

fn zero_of<S: Simd>(_: S) -> u8 {
    S::INT8_ZERO
}

/// A strip of the channels of some pixels, which no other task has.
struct Block<'a> {
    filters: &'a Int8Filters,
    codes: &'a [u32],
    /// The words from one row of `codes` to the next.
    pitch: usize,
    slides: [Slide; 2],
    /// For each pixel, where its patch starts in `codes`, and where it lies in `out`.
    places: &'a [[usize; 2]],
    strip: Range<usize>,
    out: &'a Target<'a>,
}

impl Block<'_> {
    fn run<S: Simd>(&self, s: S) {
        // Constant conditions keep the tiles that cannot occur from being compiled.
        match (self.strip.len().div_ceil(LANES), self.places.len()) {
            (3, 1 | 2) if const { S::ROOMY } => self.tiles::<S, 3, 1>(s),
            (2, 1 | 2) if const { S::ROOMY } => self.tiles::<S, 2, 1>(s),
            (_, 1 | 2) => self.tiles::<S, 1, 1>(s),
            (3, _) if const { S::ROOMY } => self.tiles::<S, 3, 8>(s),
            (2, _) if const { S::ROOMY } => self.tiles::<S, 2, 8>(s),
            _ if const { S::ROOMY } => self.tiles::<S, 1, 8>(s),
            _ => self.tiles::<S, 1, 4>(s),
        }
    }

    fn tiles<S: Simd, const P: usize, const T: usize>(&self, s: S) {
        let (rows, columns, first_vector) = (self.places.len(), self.strip.len(), self.strip.start / LANES);
        assert!(columns.div_ceil(LANES) == P);
        let functions = function::split(self.out.functions);
        let [starts, gains, bias] = [&self.filters.starts, &self.filters.gains, &self.filters.bias]
            .map(|array| &array.padded().as_chunks::<LANES>().0[first_vector..][..P]);
        kernel!(s, {
            for first in (0..rows).step_by(T) {
                let (mut places, mut start) = ([[0; 2]; T], [s.splat_bits(0); P]);
                for t in 0..T {
                    // Rows past the last repeat it.
                    places[t] = self.places[(first + t).min(rows - 1)];
                }
                for p in 0..P {
                    start[p] = s.to_bits(s.load(&starts[p]));
                }
                let (sums, mut tile) = (self.sums(s, places, start), [[s.splat(0.0); P]; T]);
                for p in 0..P {
                    for t in 0..T {
                        tile[t][p] = s.mul_add(s.to_floats(sums[t][p]), s.load(&gains[p]), s.load(&bias[p]));
                    }
                }
                function::apply_to_tile(s, functions, &mut tile);
                for t in 0..T {
                    for p in 0..P {
                        let count = if p + 1 < P { LANES } else { columns - p * LANES };
                        let start = places[t][1] + self.strip.start + p * LANES;
                        // SAFETY: these channels of this pixel are in the view, and in no other task.
                        s.store_some(tile[t][p], unsafe { self.out.cells.run(start, count) });
                    }
                }
            }
        });
    }

    #[inline(always)]
    fn sums<S: Simd, const P: usize, const T: usize>(
        &self,
        s: S,
        places: [[usize; 2]; T],
        start: [S::I; P],
    ) -> [[S::I; P]; T] {
        let ([down, across], words) = (self.slides, self.filters.channels.div_ceil(WORD));
        let (runs, length) = if across.dilation == 1 { (1, across.kernel * words) } else { (across.kernel, words) };
        let weights = &self.filters.weights.padded()[self.strip.start * down.kernel * across.kernel * words..];
        let mut weights = weights.as_chunks::<LANES>().0.as_chunks::<P>().0;
        let reach = (down.extent() - 1) * self.pitch + across.extent() * words;
        let mut patches = [self.codes.as_ptr(); T];
        for t in 0..T {
            patches[t] = self.codes[places[t][0]..][..reach].as_ptr();
        }
        let (mut sums, mut w) = ([start; T], start);
        for tap_row in 0..down.kernel {
            for run in 0..runs {
                let (offset, own) =
                    (tap_row * down.dilation * self.pitch + run * across.dilation * words, &weights[..length]);
                weights = &weights[length..];
                for k in 0..length {
                    for p in 0..P {
                        w[p] = s.to_bits(s.load(&own[k][p]));
                    }
                    for t in 0..T {
                        // SAFETY: the word is within the patch's reach.
                        let x = s.splat_bits(unsafe { *patches[t].add(offset + k) });
                        for p in 0..P {
                            sums[t][p] = s.pin(s.dot_int8(sums[t][p], x, w[p]));
                        }
                    }
                }
            }
        }
        sums
    }
}
