//! The passes of a factored optimizer over one matrix and its gradient.

use std::ops::Range;

use super::{Learner, add_shares};
use crate::cpu::isa::dispatch;
use crate::cpu::pool::Disjoint;
use crate::cpu::simd::{LANES, Simd, inlined, kernel};

/// A gradient counts as `g[i][j] · rows[i] · columns[j]`.
#[derive(Clone, Copy)]
pub struct Factors<'a> {
    /// One for each row.
    pub rows: &'a [f32],
    /// One for each column.
    pub columns: &'a [f32],
}

/// A matrix's rows in at most 64 blocks, each long enough that adding up the blocks' sums costs little.
#[derive(Clone, Copy)]
struct Blocks {
    rows: usize,
    size: usize,
}

impl Blocks {
    fn of(rows: usize) -> Self {
        Self { rows, size: rows.div_ceil(64).max(32) }
    }

    fn count(self) -> usize {
        self.rows.div_ceil(self.size)
    }

    fn rows(self, block: usize) -> Range<usize> {
        block * self.size..self.rows.min((block + 1) * self.size)
    }
}

impl Learner {
    /// Sets the sums of `g² + floor` over each row, and over each column.
    pub fn sum_squares(&mut self, g: &[f32], floor: f32, of_rows: &mut [f32], of_columns: &mut [f32]) {
        let (blocks, width) = (Blocks::of(of_rows.len()), of_columns.len());
        let (shares, of_rows) = (self.partial.take::<f32>(blocks.count() * width), Disjoint::new(of_rows));
        self.cpu.engine().workers.run_rows(shares, width, g.len(), |block, of_columns, _| {
            let rows = blocks.rows(block);
            // SAFETY: each row is in one block.
            let (g, of_rows) = (&g[rows.start * width..rows.end * width], unsafe { of_rows.slice(rows) });
            dispatch!(self.cpu.kernels, s => sum_squares(s, g, floor, of_rows, of_columns));
        });
        of_columns.fill(0.0);
        add_shares(shares, of_columns);
    }

    /// The sum of the squares of a matrix with `width` columns, after its factors if it has any.
    pub fn square_norm(&self, x: &[f32], width: usize, factors: Option<Factors<'_>>) -> f64 {
        let blocks = Blocks::of(x.len() / width);
        let mut shares = vec![0.0; blocks.count()];
        self.cpu.engine().workers.run_rows(&mut shares, 1, x.len(), |block, share, _| {
            for row in blocks.rows(block) {
                let (x, factors) = (&x[row * width..][..width], factors.map(|f| (f.rows[row], f.columns)));
                share[0] += f64::from(dispatch!(self.cpu.kernels, s => square_norm(s, x, factors)));
            }
        });
        shares.iter().sum()
    }

    /// `out = keep · out + rate · g`, with the factors of `g`, which is left as zeros.
    pub fn spend(&self, g: &mut [f32], factors: Factors<'_>, keep: f32, rate: f32, out: &mut [f32]) {
        let (width, work, g) = (factors.columns.len(), 2 * g.len(), Disjoint::new(g));
        self.cpu.engine().workers.run_rows(out, width, work, |row, out, _| {
            // SAFETY: each row of `out` has its own.
            let g = unsafe { g.slice(row * width..(row + 1) * width) };
            dispatch!(self.cpu.kernels, s => spend(s, g, (factors.rows[row], factors.columns), keep, rate, out));
        });
    }
}

fn sum_squares<S: Simd>(s: S, g: &[f32], floor: f32, of_rows: &mut [f32], of_columns: &mut [f32]) {
    let width = of_columns.len();
    of_columns.fill(floor * of_rows.len() as f32);
    kernel!(s, {
        for (g, of_row) in g.chunks_exact(width).zip(of_rows) {
            // Starting from the floor keeps the squares of tiny gradients from being subnormal.
            let mut total = s.splat(floor * width as f32 / LANES as f32);
            let add = inlined!(|sum, [g]: [S::F; 1]| {
                total = s.mul_add(g, g, total);
                s.mul_add(g, g, sum)
            });
            s.update(of_columns, [g], add);
            *of_row = s.sum(total);
        }
    });
}

fn square_norm<S: Simd>(s: S, x: &[f32], factors: Option<(f32, &[f32])>) -> f32 {
    kernel!(s, {
        let mut total = s.splat(f32::MIN_POSITIVE);
        let Some((row, columns)) = factors else {
            return s.sum(s.fold(x, 0.0, total, inlined!(|sum, v| s.mul_add(v, v, sum))));
        };
        for (x, columns) in x.chunks(LANES).zip(columns.chunks(LANES)) {
            let v = s.mul(s.mul(s.load_some(x, 0.0), s.splat(row)), s.load_some(columns, 0.0));
            total = s.mul_add(v, v, total);
        }
        s.sum(total)
    })
}

fn spend<S: Simd>(s: S, g: &mut [f32], (row, columns): (f32, &[f32]), keep: f32, rate: f32, out: &mut [f32]) {
    kernel!(s, {
        let step = inlined!(|out, [g, column]: [S::F; 2]| {
            s.mul_add(s.mul(s.mul(g, s.splat(row)), column), s.splat(rate), s.mul(out, s.splat(keep)))
        });
        s.update(out, [g, columns], step);
        g.fill(0.0);
    });
}
