//! Arrays, and the checks that let kernels address them by strides.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

use super::{Function, View};
use crate::cpu::patch::Image;
use crate::cpu::simd::{LANES, Simd};
use crate::{Error, Result};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f32; LANES]);

/// Aligned f32 memory, followed by a spare vector, so that a kernel can load whole vectors up to its very end.
#[derive(Default)]
pub struct Array {
    lines: Vec<Line>,
    len: usize,
}

impl Array {
    /// So many zeros.
    pub fn zeroed(len: usize) -> Result<Self> {
        let (mut lines, count) = (Vec::new(), len.div_ceil(LANES) + 1);
        lines.try_reserve_exact(count).map_err(|_| Error::OutOfMemory(len.saturating_mul(4)))?;
        lines.resize(count, Line::zeroed());
        Ok(Self { lines, len })
    }

    /// A copy of `values`.
    pub fn of(values: &[f32]) -> Result<Self> {
        let mut array = Self::zeroed(values.len())?;
        array.values_mut().copy_from_slice(values);
        Ok(array)
    }

    /// Its elements.
    pub fn values(&self) -> &[f32] {
        &self.padded()[..self.len]
    }

    /// Its elements.
    pub fn values_mut(&mut self) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.len]
    }

    pub(super) fn padded(&self) -> &[f32] {
        bytemuck::cast_slice(&self.lines)
    }

    /// A part of it to read.
    pub fn source<'a>(&'a self, view: &'a View) -> Source<'a> {
        assert!(view.end().is_some_and(|end| end <= self.len));
        Source { values: self.padded(), view }
    }

    /// A part of it to write, with what is to be applied to each value on the way.
    pub fn target<'a>(&'a mut self, view: &'a View, functions: &'a [Function]) -> Target<'a> {
        Target::of(self.values_mut(), view, functions)
    }
}

/// What a kernel reads.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    /// The view lies within them.
    pub(super) values: &'a [f32],
    pub(super) view: &'a View,
}

impl<'a> Source<'a> {
    /// As an image from any channel of which a whole vector can be loaded.
    pub(super) fn image(self, fill: f32) -> Image<'a> {
        let (size, strides, channels) = image(self.view);
        assert!(self.view.end().is_some_and(|end| end + LANES <= self.values.len()));
        Image { values: &self.values[self.view.offset()..], size, strides, channels, fill }
    }

    pub(super) fn dense(self) -> &'a [f32] {
        assert!(self.view.is_dense());
        &self.values[self.view.offset()..][..self.view.elements()]
    }
}

impl Image<'_> {
    /// Sixteen channels of a pixel. Lanes past its last channel hold whatever comes next.
    ///
    /// # Safety
    /// The image must come from [`Source::image`], and have this row, column and channel.
    #[inline(always)]
    pub(super) unsafe fn vector<S: Simd>(&self, s: S, row: usize, column: usize, channel: usize) -> S::F {
        let at = row * self.strides[0] + column * self.strides[1] + channel;
        // SAFETY: the element is in the view, after which a vector is spare.
        s.load(unsafe { &*self.values.as_ptr().add(at).cast() })
    }
}

/// The size, the strides and the channels of an image.
pub fn image(view: &View) -> ([usize; 2], [usize; 2], usize) {
    let &[height, width, channels] = view.shape() else { panic!("an image has three axes") };
    assert!(view.is_adjacent(2));
    ([height, width], [view.strides()[0], view.strides()[1]], channels)
}

/// What a kernel writes.
pub struct Target<'a> {
    pub(super) cells: Cells<'a>,
    /// No two of its elements share a place.
    pub(super) view: &'a View,
    pub(super) functions: &'a [Function],
}

impl<'a> Target<'a> {
    pub(super) fn of(values: &'a mut [f32], view: &'a View, functions: &'a [Function]) -> Self {
        assert!(view.end().is_some_and(|end| end <= values.len()) && view.is_disjoint());
        Self { cells: Cells::new(&mut values[view.offset()..]), view, functions }
    }

    /// All its axes but the last, together.
    pub(super) fn rows(&self) -> usize {
        self.view.shape().iter().rev().skip(1).product()
    }

    pub(super) fn dense(&mut self) -> &mut [f32] {
        assert!(self.view.is_dense());
        // SAFETY: `self` is borrowed mutably.
        unsafe { self.cells.run(0, self.view.elements()) }
    }
}

/// Memory whose parts are written by different tasks.
#[derive(Clone, Copy)]
pub struct Cells<'a> {
    start: *mut f32,
    len: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: it only lends `&mut [f32]`, which `run`'s callers keep apart.
unsafe impl Sync for Cells<'_> {}

impl<'a> Cells<'a> {
    pub fn new(values: &'a mut [f32]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), borrow: PhantomData }
    }

    /// # Safety
    /// The run must lie within the memory, and no other that overlaps it may be in use.
    #[inline(always)]
    pub unsafe fn run(self, start: usize, count: usize) -> &'a mut [f32] {
        debug_assert!(start + count <= self.len);
        // SAFETY: as the caller promises.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), count) }
    }
}
