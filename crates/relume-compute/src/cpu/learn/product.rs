//! Products of two plain matrices, on the micro-kernel of inference.
//!
//! Weights change at every step, and each is needed both ways round. So a task packs the few panels that it is about
//! to use, and they stay in its cache: no packed copy of a model is kept, or ever written out to memory.

use std::ops::Range;

use super::thin::Thin;
use super::{Learner, MatrixView};
use crate::cpu::float::FloatProduct;
use crate::cpu::isa::dispatch;
use crate::cpu::memory::Scratch;
use crate::cpu::pool::Disjoint;
use crate::cpu::simd::{LANES, Simd, inlined, kernel};
use crate::cpu::tiles::{Pass, Sums, multiply};
use crate::cpu::{Local, Workers};

/// The columns of a task: the widest tile.
const GROUP: usize = 4 * LANES;
/// A longer sum is cut into equal pieces, so that a task's rows and panels fit in L2 together.
const DEPTH: usize = 512;
/// The most rows of a task. The more there are, the less its packing counts.
const TASK_ROWS: usize = 396;
/// The rows that are multiplied before their sums are written: two tiles.
const STRIP: usize = 12;

/// Where a product's first element goes, in a matrix that several tasks write.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    values: &'a Disjoint<'a, f32>,
    start: usize,
    stride: usize,
}

impl<'a> Place<'a> {
    pub fn new(values: &'a Disjoint<'a, f32>, stride: usize) -> Self {
        Self { values, start: 0, stride }
    }

    pub fn at(self, row: usize, column: usize) -> Self {
        Self { start: self.start + row * self.stride + column, ..self }
    }

    /// The first `width` values of a row.
    ///
    /// # Safety
    /// Nothing else may be using them.
    #[inline(always)]
    pub unsafe fn row(self, row: usize, width: usize) -> &'a mut [f32] {
        let start = self.at(row, 0).start;
        // SAFETY: the caller has them alone.
        unsafe { self.values.slice(start..start + width) }
    }

    /// Stores or adds `sums`, which are `[rows, panels]`.
    ///
    /// # Safety
    /// No other thread may be using the first `width` columns of those rows.
    pub unsafe fn write<S: Simd>(self, s: S, rows: Range<usize>, width: usize, sums: &[Sums], adds: bool) {
        kernel!(s, {
            for (row, sums) in rows.zip(sums.chunks_exact(width.div_ceil(LANES))) {
                // SAFETY: the caller has them alone.
                let out = unsafe { self.row(row, width) };
                for line in out.chunks(LANES) {
                    s.prefetch(line.as_ptr().wrapping_add(STRIP * self.stride).cast());
                }
                match adds {
                    true => s.update(out, [sums.as_flattened()], inlined!(|out, [y]: [S::F; 1]| s.add(out, y))),
                    false => s.update(out, [sums.as_flattened()], inlined!(|_, [y]: [S::F; 1]| y)),
                }
            }
        });
    }
}

/// What one thread needs for a product.
pub struct Desk<'a> {
    pub upright: &'a mut Scratch,
    pub panels: &'a mut Scratch,
    pub sums: &'a mut Scratch,
}

impl Learner {
    /// `out = a · b`, or `out += a · b`. The rows of `out` are `stride` apart.
    pub fn multiply(&mut self, a: MatrixView<'_>, b: MatrixView<'_>, out: &mut [f32], stride: usize, adds: bool) {
        assert!(a.columns == b.rows && b.columns <= stride);
        let workers = &mut self.cpu.engine().workers;
        let out = Disjoint::new(out);
        if let Some(thin) = Thin::of(a, b) {
            let (room, out) = (&mut self.upright, Place::new(&out, stride));
            return dispatch!(self.cpu.kernels, s => thin.multiply(s, workers, [a, b], room, out, adds));
        }
        let depth = a.columns.div_ceil(a.columns.div_ceil(DEPTH)).next_multiple_of(LANES);
        for first in (0..a.columns).step_by(depth) {
            let piece = first..a.columns.min(first + depth);
            let (a, b, out) = (a.columns(piece.clone()), b.rows(piece), Place::new(&out, stride));
            dispatch!(self.cpu.kernels, s => {
                let a = if a.transposed { turn_upright(s, workers, a, &mut self.upright) } else { a };
                share_out(s, workers, a, b, out, adds || first > 0);
            });
        }
    }
}

fn turn_upright<'a, S: Simd>(s: S, workers: &mut Workers, a: MatrixView<'_>, room: &'a mut Scratch) -> MatrixView<'a> {
    const BAND: usize = 4 * LANES;
    let vectors = a.padded_stride() / LANES;
    let copy = room.take(a.rows.next_multiple_of(BAND) * vectors);
    workers.run_rows(copy, BAND * vectors, a.rows * a.columns, |band, out, _| {
        a.rows(band * BAND..a.rows.min((band + 1) * BAND)).copy(s, out, vectors, 1);
    });
    a.copied_to(copy)
}

fn share_out<S: Simd>(s: S, workers: &mut Workers, a: MatrixView<'_>, b: MatrixView<'_>, out: Place<'_>, adds: bool) {
    let groups = b.columns.div_ceil(GROUP);
    let blocks = a.rows.div_ceil(TASK_ROWS).max((2 * workers.threads()).div_ceil(groups));
    let block = a.rows.div_ceil(blocks).next_multiple_of(STRIP);
    workers.run(a.rows.div_ceil(block) * groups, a.rows * a.columns * b.columns, |task, local| {
        let (row, column) = (task / groups * block, task % groups * GROUP);
        let (a, b) = (a.rows(row..a.rows.min(row + block)), b.columns(column..b.columns.min(column + GROUP)));
        let Local { patches: upright, widened: panels, sums, .. } = local;
        // SAFETY: no other task has these columns of these rows.
        unsafe { Desk { upright, panels, sums }.multiply(s, a, b, out.at(row, column), adds) };
    });
}

impl Desk<'_> {
    /// `out = a · b`, or `out += a · b`, on this thread.
    ///
    /// # Safety
    /// No other thread may be using that part of `out`.
    pub unsafe fn multiply<S: Simd>(&mut self, s: S, a: MatrixView<'_>, b: MatrixView<'_>, out: Place<'_>, adds: bool) {
        let a = a.upright(s, self.upright);
        let (depth, panel_stride) = (a.columns, a.columns | 1);
        for column in (0..b.columns).step_by(GROUP) {
            let width = GROUP.min(b.columns - column);
            let count = width.div_ceil(LANES);
            let panels = self.panels.take(count * panel_stride);
            b.columns(column..column + width).copy(s, panels, 1, panel_stride);
            let product = FloatProduct { panels, panel_stride, x: a.values, x_stride: a.stride, depth };
            let sums = self.sums.take::<Sums>(STRIP * count);
            for first in (0..a.rows).step_by(STRIP) {
                let rows = first..a.rows.min(first + STRIP);
                multiply(s, product, 0..count, rows.clone(), Pass::IN_CACHE, sums);
                // SAFETY: the caller has them alone.
                unsafe { out.at(0, column).write(s, rows, width, sums, adds) };
            }
        }
    }
}
