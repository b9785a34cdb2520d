//! Convolution and pooling over a batch of images, `[images · height · width, channels]`, and their gradients.
//!
//! A convolution is a product with the patches of a few images at a time, which stay in cache.

use std::ops::Range;

use super::activation::is_positive;
use super::{Activations, Learner, MatrixView};
use crate::Convolution;
use crate::cpu::convolution::gather;
use crate::cpu::isa::dispatch;
use crate::cpu::simd::{LANES, Simd, inlined, kernel};

/// About the values of the patches that are held at once.
const CHUNK_VALUES: usize = 1 << 17;
/// The fewest patches that are worth packing a kernel for.
const CHUNK_PIXELS: usize = 384;
/// The patches that one task gathers.
const BLOCK: usize = 64;

/// The sizes of a batch on its way through a window.
#[derive(Clone, Copy)]
struct Sizes {
    images: usize,
    /// The values of one image.
    values: usize,
    /// The pixels of one result.
    pixels: usize,
    /// The values of one patch.
    depth: usize,
}

impl Sizes {
    fn of(window: &Convolution, [rows, channels]: [usize; 2]) -> Self {
        let (&Convolution { size, slides: [down, across] }, area) = (window, window.size[0] * window.size[1]);
        assert!(rows.is_multiple_of(area) && down.dilation == 1 && across.dilation == 1);
        Self {
            images: rows / area,
            values: size[0] * size[1] * channels,
            pixels: window.output_size().iter().product(),
            depth: down.kernel * across.kernel * channels,
        }
    }

    fn chunks(self) -> impl Iterator<Item = Range<usize>> {
        let most = (CHUNK_VALUES / self.depth).max(CHUNK_PIXELS).div_ceil(self.pixels);
        let each = self.images.div_ceil(self.images.div_ceil(most));
        (0..self.images).step_by(each).map(move |first| first..self.images.min(first + each))
    }
}

impl Learner {
    /// About the bytes that [`convolve`](Self::convolve) works in, for patches of `depth` values.
    pub fn convolution_bytes(window: &Convolution, depth: usize) -> usize {
        let pixels: usize = window.output_size().iter().product();
        (CHUNK_VALUES + (CHUNK_PIXELS + pixels) * depth) * size_of::<f32>()
    }

    /// A row of `out` for each place of the window: `[kernel rows, kernel columns, channels]`.
    pub fn patches(&self, window: &Convolution, x: &Activations, out: &mut Activations) {
        self.patches_of(window, x, 0..Sizes::of(window, x.shape()).images, out);
    }

    /// Sets `dx`, which has the shape of the images, to the gradient of [`patches`](Self::patches).
    pub fn patches_back(&self, window: &Convolution, dy: &Activations, dx: &mut Activations) {
        let channels = dx.width();
        self.spread(window, channels, dy.values(), dx.values_mut());
    }

    /// `out = patches(x) · kernel`.
    pub fn convolve(&mut self, window: &Convolution, x: &Activations, kernel: &Activations, out: &mut Activations) {
        let (sizes, outputs, mut patches) = (Sizes::of(window, x.shape()), kernel.width(), self.take_patches());
        let out = out.reshape(sizes.images * sizes.pixels, outputs);
        for images in sizes.chunks() {
            let out = &mut out[images.start * sizes.pixels * outputs..];
            self.patches_of(window, x, images, &mut patches);
            self.multiply(patches.grid(), kernel.grid(), out, outputs, false);
        }
        self.patches = patches;
    }

    /// Sets the gradient of the kernel of [`convolve`](Self::convolve).
    pub fn convolve_back_to_kernel(
        &mut self,
        window: &Convolution,
        x: &Activations,
        dy: &Activations,
        dkernel: &mut Activations,
    ) {
        let (sizes, mut patches) = (Sizes::of(window, x.shape()), self.take_patches());
        let dkernel = dkernel.reshape(sizes.depth, dy.width());
        for images in sizes.chunks() {
            let (own, adds) = (of_images(dy, sizes, &images), images.start > 0);
            self.patches_of(window, x, images, &mut patches);
            self.multiply(patches.grid().turned(), own, dkernel, dy.width(), adds);
        }
        self.patches = patches;
    }

    /// Sets `dx`, which has the shape of the images, to their gradient.
    pub fn convolve_back(
        &mut self,
        window: &Convolution,
        kernel: &Activations,
        dy: &Activations,
        dx: &mut Activations,
    ) {
        let (sizes, channels, mut patches) = (Sizes::of(window, dx.shape()), dx.width(), self.take_patches());
        for images in sizes.chunks() {
            let dpatches = patches.reshape(images.len() * sizes.pixels, sizes.depth);
            self.multiply(of_images(dy, sizes, &images), kernel.grid().turned(), dpatches, sizes.depth, false);
            let dx = &mut dx.values_mut()[images.start * sizes.values..images.end * sizes.values];
            self.spread(window, channels, dpatches, dx);
        }
        self.patches = patches;
    }

    /// The largest value of each channel under the window. The padding does not count.
    pub fn max_pool(&self, window: &Convolution, x: &Activations, out: &mut Activations) {
        let (sizes, channels) = (Sizes::of(window, x.shape()), x.width());
        out.reshape(sizes.images * sizes.pixels, channels);
        self.cpu.each_row(&mut out.0, 8, |row, out| {
            let image = &x.values()[row / sizes.pixels * sizes.values..];
            out.fill(f32::NEG_INFINITY);
            for cell in cells(window, row % sizes.pixels) {
                out.iter_mut().zip(&image[cell * channels..]).for_each(|(out, &x)| *out = out.max(x));
            }
        });
    }

    /// Sets `dx` to the gradient of [`max_pool`](Self::max_pool). Of equal values, the first gets it.
    pub fn max_pool_back(&self, window: &Convolution, x: &Activations, dy: &Activations, dx: &mut Activations) {
        let (sizes, channels) = (Sizes::of(window, x.shape()), x.width());
        let dx = dx.reshape(x.rows(), channels);
        self.cpu.engine().workers.run_rows(dx, sizes.values, 8 * x.values().len(), |image, dx, _| {
            let (x, dy) = (&x.values()[image * sizes.values..], &dy.values()[image * sizes.pixels * channels..]);
            let dy = &dy[..sizes.pixels * channels];
            dispatch!(self.cpu.kernels, s => max_pool_back(s, window, channels, [x, dy], dx));
        });
    }

    fn take_patches(&mut self) -> Activations {
        std::mem::take(&mut self.patches)
    }

    fn patches_of(&self, window: &Convolution, x: &Activations, images: Range<usize>, out: &mut Activations) {
        let Sizes { pixels, depth, .. } = Sizes::of(window, x.shape());
        let out = out.reshape(images.len() * pixels, depth);
        let (work, mut blocks) = (out.len(), Vec::from_iter(out.chunks_mut(BLOCK * depth)));
        self.cpu.engine().workers.run_rows(&mut blocks, 1, work, |index, block, _| {
            let first = images.start * pixels + index * BLOCK;
            dispatch!(self.cpu.kernels, s => gather(s, window, &x.0, first, depth, block[0]));
        });
    }

    /// Gives each pixel the sum of its places in the patches. A task is a row of an image.
    fn spread(&self, window: &Convolution, channels: usize, patches: &[f32], out: &mut [f32]) {
        let (&Convolution { size, slides: [down, across] }, [height, width]) = (window, window.output_size());
        let run = across.kernel * channels;
        let line = width * down.kernel * run;
        self.cpu.engine().workers.run_rows(out, size[1] * channels, patches.len(), |row, out, _| {
            let (image, padded) = (row / size[0], row % size[0] + down.padding[0]);
            out.fill(0.0);
            for tap in (padded % down.stride..down.kernel.min(padded + 1)).step_by(down.stride) {
                let output = (padded - tap) / down.stride;
                if output < height {
                    let from = &patches[(image * height + output) * line..][..line][tap * run..];
                    dispatch!(self.cpu.kernels, s => spread_line(s, window, channels, from, out));
                }
            }
        });
    }
}

fn of_images<'a>(dy: &'a Activations, sizes: Sizes, images: &Range<usize>) -> MatrixView<'a> {
    dy.grid().rows(images.start * sizes.pixels..images.end * sizes.pixels)
}

/// Adds one kernel row of a line of patches, which `from` starts with, to the row of the image that lay under it.
fn spread_line<S: Simd>(s: S, window: &Convolution, channels: usize, from: &[f32], out: &mut [f32]) {
    let Convolution { size: [_, width], slides: [down, across] } = *window;
    kernel!(s, {
        for (output, from) in from.chunks(down.kernel * across.kernel * channels).enumerate() {
            let (left, before) = (output * across.stride, across.padding[0]);
            let (first, end) = (left.max(before), (left + across.kernel).min(width + before));
            if first < end {
                let out = &mut out[(first - before) * channels..(end - before) * channels];
                s.update(out, [&from[(first - left) * channels..]], inlined!(|sum, [d]: [S::F; 1]| s.add(sum, d)));
            }
        }
    });
}

/// The pixels of an image that lie under the window at one of its places.
fn cells(window: &Convolution, place: usize) -> impl Iterator<Item = usize> {
    let (Convolution { size, slides: [down, across] }, width) = (*window, window.output_size()[1]);
    let rows = (0..down.kernel).map(move |tap| down.source(place / width, tap)).filter(move |&row| row < size[0]);
    rows.flat_map(move |row| {
        let columns = (0..across.kernel).map(move |tap| across.source(place % width, tap));
        columns.filter(move |&column| column < size[1]).map(move |column| row * size[1] + column)
    })
}

fn max_pool_back<S: Simd>(s: S, window: &Convolution, channels: usize, [x, dy]: [&[f32]; 2], dx: &mut [f32]) {
    let mut under = Vec::new();
    dx.fill(0.0);
    kernel!(s, {
        for (place, dy) in dy.chunks_exact(channels).enumerate() {
            under.clear();
            under.extend(cells(window, place));
            for (index, dy) in dy.chunks(LANES).enumerate() {
                let own = inlined!(|cell: usize| {
                    let first = cell * channels + index * LANES;
                    first..first + dy.len()
                });
                let (mut most, mut left) = (s.splat(f32::NEG_INFINITY), s.load_some(dy, 0.0));
                for &cell in &under {
                    most = s.max(most, s.load_some(&x[own(cell)], 0.0));
                }
                for &cell in &under {
                    let kept = s.mul(left, is_positive(s, s.sub(most, s.load_some(&x[own(cell)], 0.0))));
                    let dx = &mut dx[own(cell)];
                    s.store_some(s.add(s.load_some(dx, 0.0), s.sub(left, kept)), dx);
                    left = kept;
                }
            }
        }
    });
}
