//! Kernels over strided arrays, for an interpreter of graphs. They exist on the CPU only.
//!
//! A layout is just the strides of a [`View`], so a transpose, a slice or a broadcast costs nothing until a kernel
//! reads it. Images are `[height, width, channels]` with adjacent channels, which then fill the lanes. Each kernel
//! ends by applying a chain of [`Function`]s, and panics on operands that do not fit together.

mod dense;
mod depthwise;
mod elementwise;
mod function;
mod int8;
mod product;
mod resample;
mod rows;
mod storage;
mod view;
mod winograd;

pub use dense::Filters;
pub use depthwise::ChannelFilters;
pub use elementwise::Operator;
pub use function::Function;
pub use int8::Int8Filters;
pub use resample::{Reduce, Taps};
pub use rows::{Fold, Normalisation};
pub use storage::{Array, Source, Target};
pub use view::View;

use super::Cpu;
use super::isa::dispatch;
use super::memory::{Buffer, Scratch};
use super::profile::Work;
use crate::{Backend, Epilogue, Linear, Slide};

/// The kernels of a [`Cpu`], with the working memory of one caller.
pub struct Runner<'a> {
    cpu: &'a Cpu,
    rows: Buffer,
    products: Buffer,
    codes: Scratch,
}

/// The way of a kernel over an image.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    /// Down, and across.
    pub slides: [Slide; 2],
    /// What the image is padded with.
    pub fill: f32,
}

impl<'a> Runner<'a> {
    /// Allocates nothing until a kernel needs it.
    pub fn new(cpu: &'a Cpu) -> Self {
        Self { cpu, rows: Buffer::default(), products: Buffer::default(), codes: Scratch::default() }
    }

    /// `out = x`, in any layouts.
    pub fn copy(&self, x: Source<'_>, out: Target<'_>) {
        let _timer = self.cpu.time(|| Work::rows("copy", out.rows()));
        dispatch!(self.cpu.kernels, s => elementwise::run(s, &mut self.cpu.engine().workers, None, [x, x], out));
    }

    /// `out = a ∘ b`, in any layouts.
    pub fn combine(&self, operator: Operator, a: Source<'_>, b: Source<'_>, out: Target<'_>) {
        let _timer = self.cpu.time(|| Work::rows("combine", out.rows()));
        let workers = &mut self.cpu.engine().workers;
        dispatch!(self.cpu.kernels, s => elementwise::run(s, workers, Some(operator), [a, b], out));
    }

    /// `out = x · Wᵀ + bias` for rows in any layout, with weights in their stored precision.
    pub fn linear(&mut self, linear: &Linear<Cpu>, x: Source<'_>, out: Target<'_>) {
        let &[rows, width] = x.view.shape() else { panic!("x is a matrix") };
        let mut dense = std::mem::take(&mut self.rows);
        self.copy(x, Target::of(dense.reshape(rows, width), &View::dense(&[rows, width]), &[]));
        self.cpu.linear(linear, &dense, Epilogue::Store(&mut self.products));
        self.rows = dense;
        let view = &View::dense(&[rows, self.products.width]);
        self.copy(Source { values: self.products.values(), view }, out);
    }

    /// `out[…, m, n] = Σ a[…, m, k] · b[…, k, n]`. The last axis of each is adjacent.
    pub fn multiply(&self, a: Source<'_>, b: Source<'_>, out: Target<'_>) {
        let _timer = self.cpu.time(|| Work::floats("multiply", out.rows(), [a.view, out.view].map(last_axis)));
        dispatch!(self.cpu.kernels, s => product::batched(s, &mut self.cpu.engine().workers, a, b, out));
    }

    /// Convolves an image, with every output reading every channel.
    pub fn convolve(&self, filters: &Filters, window: &Window, x: Source<'_>, out: Target<'_>) {
        let _timer = self.cpu.time(|| filters.work(out.rows()));
        dispatch!(self.cpu.kernels, s => filters.convolve(s, &mut self.cpu.engine().workers, window, x, out));
    }

    /// Rounds an image to bytes, and convolves those with exact sums. The window's fill is such a byte already.
    pub fn convolve_int8(&mut self, filters: &Int8Filters, window: &Window, x: Source<'_>, out: Target<'_>) {
        let _timer = self.cpu.time(|| filters.work(out.rows()));
        let workers = &mut self.cpu.engine().workers;
        dispatch!(self.cpu.kernels, s => filters.convolve(s, workers, window, x, &mut self.codes, out));
    }

    /// Convolves each channel of an image by itself.
    pub fn convolve_channels(&self, filters: &ChannelFilters, window: &Window, x: Source<'_>, out: Target<'_>) {
        let _timer = self.cpu.time(|| filters.work(out.rows()));
        dispatch!(self.cpu.kernels, s => filters.convolve(s, &mut self.cpu.engine().workers, window, x, out));
    }

    /// Blends the pixels of an image that the taps of a row and of a column pick: pooling, and resizing.
    pub fn resample(&self, reduce: Reduce, taps: &[Taps; 2], x: Source<'_>, out: Target<'_>) {
        let _timer = self.cpu.time(|| Work::rows("resample", out.rows()));
        dispatch!(self.cpu.kernels, s => resample::run(s, &mut self.cpu.engine().workers, reduce, taps, x, out));
    }

    /// Normalises along the last axis. Both operands are dense.
    pub fn normalise(&self, normalisation: Normalisation, x: Source<'_>, out: Target<'_>) {
        let _timer = self.cpu.time(|| Work::rows("normalise", out.rows()));
        dispatch!(self.cpu.kernels, s => rows::normalise(s, &mut self.cpu.engine().workers, normalisation, x, out));
    }

    /// Folds the last axis away. Both operands are dense.
    pub fn fold(&self, fold: Fold, x: Source<'_>, out: Target<'_>) {
        let _timer = self.cpu.time(|| Work::rows("fold", out.rows()));
        dispatch!(self.cpu.kernels, s => rows::fold(s, &mut self.cpu.engine().workers, fold, x, out));
    }
}

fn last_axis(view: &View) -> usize {
    view.shape().last().copied().unwrap_or(1)
}
