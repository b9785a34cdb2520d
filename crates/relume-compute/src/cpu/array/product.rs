//! The f32 micro-kernel of convolutions and of products of two arrays.
//!
//! The depth of a convolution is often only a few dozen, so what surrounds the inner loop counts: a tile starts from
//! the bias, is activated in registers, and is stored straight to its pixels, which may lie anywhere.

use std::ops::Range;

use super::function::{self, Function};
use super::storage::Cells;
use super::{Source, Target};
use crate::cpu::Workers;
use crate::cpu::simd::{LANES, Simd, kernel};

/// The most rows that a task multiplies at once: a whole number of tiles on every instruction set.
pub const ROWS: usize = 48;

/// How many panels of sixteen columns a tile has at most.
pub const fn widest<S: Simd>() -> usize {
    if S::ROOMY { 3 } else { 1 }
}

/// The rows of a tile.
pub const fn tallest<S: Simd>() -> usize {
    if S::ROOMY { 8 } else { 6 }
}

/// Columns, cut into strips of nearly equal width that each fit a tile.
#[derive(Clone, Copy, PartialEq)]
pub struct Strips {
    pub columns: usize,
    pub count: usize,
}

impl Strips {
    pub fn new<S: Simd>(columns: usize) -> Self {
        Self { columns, count: columns.div_ceil(LANES * widest::<S>()) }
    }

    pub fn get(self, index: usize) -> Range<usize> {
        let boundary = |index: usize| self.columns.div_ceil(LANES) * index / self.count * LANES;
        boundary(index)..boundary(index + 1).min(self.columns)
    }

    /// The strips of one of `shares` tasks.
    pub fn share(self, index: usize, shares: usize) -> impl Iterator<Item = Range<usize>> {
        (self.count * index / shares..self.count * (index + 1) / shares).map(move |strip| self.get(strip))
    }
}

/// `out[row][column] = functions(bias[column] + Σ x[row][k] · weights[k][column])`, for one strip.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub x: &'a [f32],
    /// Where each row starts in `x`.
    pub x_rows: &'a [usize],
    pub depth: usize,
    /// Readable in whole vectors, as the bias is.
    pub weights: &'a [f32],
    pub weight_stride: usize,
    pub columns: usize,
    pub bias: Option<&'a [f32]>,
    pub functions: &'a [Function],
    pub out: Cells<'a>,
    /// Where each row starts in `out`, less `out_start`.
    pub out_rows: &'a [usize],
    pub out_start: usize,
}

impl Product<'_> {
    /// # Safety
    /// The rows of `out` must lie within it, and be the caller's alone.
    #[inline(always)]
    pub unsafe fn run<S: Simd>(&self, s: S) {
        // Constant conditions keep the tiles that cannot occur from being compiled.
        match (self.columns.div_ceil(LANES), self.x_rows.len()) {
            (3, 1 | 2) if const { S::ROOMY } => self.tiles::<S, 3, 1>(s),
            (2, 1 | 2) if const { S::ROOMY } => self.tiles::<S, 2, 1>(s),
            (_, 1 | 2) => self.tiles::<S, 1, 1>(s),
            (3, _) if const { S::ROOMY } => self.tiles::<S, 3, 8>(s),
            (2, _) if const { S::ROOMY } => self.tiles::<S, 2, 8>(s),
            _ if const { S::ROOMY } => self.tiles::<S, 1, 8>(s),
            _ => self.tiles::<S, 1, 6>(s),
        }
    }

    fn tiles<S: Simd, const P: usize, const T: usize>(&self, s: S) {
        let (rows, columns) = (self.x_rows.len(), self.columns);
        assert!(columns.div_ceil(LANES) == P && self.out_rows.len() == rows);
        assert!((self.depth - 1) * self.weight_stride + P * LANES <= self.weights.len());
        let functions = function::split(self.functions);
        kernel!(s, {
            let mut first = 0;
            while first < rows {
                let mut sums = self.tile::<S, P, T>(s, first);
                function::apply_to_tile(s, functions, &mut sums);
                for t in 0..T {
                    // Rows past the last have repeated it.
                    let start = self.out_start + self.out_rows[(first + t).min(rows - 1)];
                    for p in 0..P {
                        let count = if p + 1 < P { LANES } else { columns - p * LANES };
                        // SAFETY: as `run`'s caller promises.
                        s.store_some(sums[t][p], unsafe { self.out.run(start + p * LANES, count) });
                    }
                }
                first += T;
            }
        });
    }

    #[inline(always)]
    fn tile<S: Simd, const P: usize, const T: usize>(&self, s: S, first: usize) -> [[S::F; P]; T] {
        let mut x = [&self.x[..self.depth]; T];
        for t in 0..T {
            x[t] = &self.x[self.x_rows[(first + t).min(self.x_rows.len() - 1)]..][..self.depth];
        }
        let mut w = [s.splat(0.0); P];
        if let Some(bias) = self.bias {
            for p in 0..P {
                w[p] = s.load(&bias.as_chunks().0[p]);
            }
        }
        let mut sums = [w; T];
        for k in 0..self.depth {
            for p in 0..P {
                // SAFETY: `tiles` has checked the last of these.
                w[p] = s.load(unsafe { &*self.weights.as_ptr().add(k * self.weight_stride + p * LANES).cast() });
            }
            for t in 0..T {
                let x = s.splat(x[t][k]);
                for p in 0..P {
                    sums[t][p] = s.mul_add(x, w[p], sums[t][p]);
                }
            }
        }
        sums
    }
}

/// Multiplies matrices along the last two axes.
pub fn batched<S: Simd>(s: S, workers: &mut Workers, a: Source<'_>, b: Source<'_>, out: Target<'_>) {
    let ([batch @ .., rows, columns], [.., depth]) = (out.view.shape(), a.view.shape()) else {
        panic!("the operands are matrices")
    };
    let (&rows, &columns, &depth, axis) = (rows, columns, depth, batch.len());
    assert!(a.view.shape().split_at(axis) == (batch, &[rows, depth]));
    assert!(b.view.shape().split_at(axis) == (batch, &[depth, columns]));
    assert!([a.view, b.view, out.view].iter().all(|view| view.is_adjacent(axis + 1)));

    let (strips, blocks) = (Strips::new::<S>(columns), rows.div_ceil(ROWS));
    let tasks = batch.iter().product::<usize>() * blocks * strips.count;
    workers.run(tasks, out.view.elements() * depth / 8, |task, _| {
        let (strip, block) = (strips.get(task % strips.count), task / strips.count % blocks);
        let (mut matrix, mut start) = (task / strips.count / blocks, [a.view.offset(), b.view.offset(), 0]);
        for (axis, size) in batch.iter().enumerate().rev() {
            for (start, view) in start.iter_mut().zip([a.view, b.view, out.view]) {
                *start += matrix % size * view.strides()[axis];
            }
            matrix /= size;
        }
        let count = ROWS.min(rows - block * ROWS);
        let starts = |stride: usize| std::array::from_fn::<_, ROWS, _>(|row| (block * ROWS + row) * stride);
        let product = Product {
            x: &a.values[start[0]..],
            x_rows: &starts(a.view.strides()[axis])[..count],
            depth,
            weights: &b.values[start[1] + strip.start..],
            weight_stride: b.view.strides()[axis],
            columns: strip.len(),
            bias: None,
            functions: out.functions,
            out: out.cells,
            out_rows: &starts(out.view.strides()[axis])[..count],
            out_start: start[2] + strip.start,
        };
        // SAFETY: these rows and columns are in the view, and in no other task.
        unsafe { product.run(s) };
    });
}
