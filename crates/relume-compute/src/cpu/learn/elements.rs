//! Operations that move values or combine them one by one, and their gradients.

use std::ops::Range;

use super::{Activations, BLOCK, Learner, MatrixView, add_shares};
use crate::Backend;
use crate::cpu::isa::dispatch;
use crate::cpu::pool::Disjoint;
use crate::cpu::rows;
use crate::cpu::simd::{Simd, inlined, kernel};

impl Learner {
    /// Gives `out` a shape, and fills it with zeros.
    pub fn zero(&self, [rows, width]: [usize; 2], out: &mut Activations) {
        out.reshape(rows, width);
        self.cpu.each_row(&mut out.0, 1, |_, row| row.fill(0.0));
    }

    /// `out += x`.
    pub fn add(&self, x: &Activations, out: &mut Activations) {
        self.cpu.add(1.0, &x.0, &mut out.0);
    }

    /// Adds `bias` to each row, from `column` on.
    pub fn add_bias(&self, bias: &[f32], column: usize, out: &mut Activations) {
        self.cpu.each_row(&mut out.0, 1, |_, row| row[column..].iter_mut().zip(bias).for_each(|(out, b)| *out += b));
    }

    /// Adds each row of `x` to `total`.
    pub fn sum_rows(&mut self, x: MatrixView<'_>, total: &mut [f32]) {
        let shares = self.partial.take::<f32>(x.rows.div_ceil(BLOCK) * x.columns);
        self.cpu.engine().workers.run_rows(shares, x.columns, x.rows * x.columns, |block, sums, _| {
            sums.fill(0.0);
            (block * BLOCK..x.rows.min((block + 1) * BLOCK)).for_each(|row| add_shares(x.row(row), sums));
        });
        add_shares(shares, total);
    }

    /// `out = a · b`, value by value.
    pub fn gate(&self, a: &Activations, b: &Activations, out: &mut Activations) {
        out.reshape(a.rows(), a.width());
        self.cpu.each_row(&mut out.0, 2, |index, row| {
            row.iter_mut().zip(a.0.row(index)).zip(b.0.row(index)).for_each(|((out, a), b)| *out = a * b);
        });
    }

    /// `out[i] = x[rows[i]]`.
    pub fn select(&self, x: &Activations, rows: &[u32], out: &mut Activations) {
        self.cpu.select(&x.0, rows, &mut out.0);
    }

    /// Gives each row the one before it in its sequence, or else the one after it. Where there is none, zeros.
    pub fn shift(&self, sequences: &[Range<usize>], is_back: bool, x: &Activations, out: &mut Activations) {
        out.reshape(x.rows(), x.width());
        self.cpu.each_row(&mut out.0, 1, |index, row| {
            let own = &sequences[sequences.partition_point(|rows| rows.end <= index)];
            match index.checked_add_signed(if is_back { 1 } else { -1 }).filter(|other| own.contains(other)) {
                Some(other) => row.copy_from_slice(x.0.row(other)),
                None => row.fill(0.0),
            }
        });
    }

    /// [`Backend::rope`] of a copy of `x`. Its gradient is the same turn the other way.
    pub fn rope(
        &self,
        angles: &Activations,
        [heads, head_size]: [usize; 2],
        is_back: bool,
        x: &Activations,
        out: &mut Activations,
    ) {
        let (width, work) = (x.width(), 2 * x.values().len());
        self.cpu.engine().workers.run_rows(out.reshape(x.rows(), width), width, work, |index, row, local| {
            let own = local.scores.take::<f32>(angles.width());
            own.copy_from_slice(angles.0.row(index));
            if is_back {
                own[angles.width() / 2..].iter_mut().for_each(|sine| *sine = -*sine);
            }
            row.copy_from_slice(x.0.row(index));
            dispatch!(self.cpu.kernels, s => rows::rope(s, own, head_size, &mut row[..heads * head_size]));
        });
    }

    /// Drops each value of `x` with probability `rate`, as the key of its row decides. It is its own gradient.
    pub fn drop_out(&self, rate: f32, key: impl Fn(usize) -> u64 + Sync, x: &Activations, out: &mut Activations) {
        let (least, gain) = ((f64::from(rate) * 2f64.powi(32)) as u32, (1.0 - rate).recip());
        out.reshape(x.rows(), x.width());
        self.cpu.each_row(&mut out.0, 8, |index, row| {
            let (key, x) = (key(index), x.0.row(index));
            dispatch!(self.cpu.kernels, s => kernel!(s, {
                for (column, (out, x)) in row.iter_mut().zip(x).enumerate() {
                    let bits = scramble(scramble((key as u32).wrapping_add(column as u32)) ^ (key >> 32) as u32);
                    *out = x * if bits >= least { gain } else { 0.0 };
                }
            }));
        });
    }

    /// [`Backend::lerp`]. `shares` has a row for each of `from`, or one for all.
    pub fn lerp(&self, [from, to, shares]: [&Activations; 3], out: &mut Activations) {
        out.reshape(from.rows(), shares.width());
        self.cpu.each_row(&mut out.0, 2, |index, row| {
            let shares = shares.0.row(index % shares.rows());
            dispatch!(self.cpu.kernels, s => rows::lerp(s, from.0.row(index), to.0.row(index), shares, row));
        });
    }

    /// Sets the gradients of the three operands of [`lerp`](Self::lerp).
    pub fn lerp_back(&mut self, operands: [&Activations; 3], dy: &Activations, gradients: [&mut Activations; 3]) {
        let ([from, to, shares], [dfrom, dto, dshares]) = (operands, gradients);
        let (rows, width, wide, is_fixed) = (from.rows(), from.width(), shares.width(), shares.rows() < from.rows());
        let dshares = dshares.reshape(shares.rows(), wide);
        let sums = if is_fixed { self.partial.take(rows.div_ceil(BLOCK) * wide) } else { &mut *dshares };
        let out = [dfrom.reshape(rows, width), dto.reshape(rows, width), &mut *sums].map(Disjoint::new);
        self.cpu.engine().workers.run(rows.div_ceil(BLOCK), 4 * rows * wide, |block, _| {
            for row in block * BLOCK..rows.min((block + 1) * BLOCK) {
                let at = if is_fixed { block } else { row };
                // SAFETY: each row is in one block, and so is each row of sums.
                let [dfrom, dto, dshares] = [(0, row, width), (1, row, width), (2, at, wide)]
                    .map(|(which, row, width)| unsafe { out[which].slice(row * width..(row + 1) * width) });
                if !is_fixed || row == block * BLOCK {
                    dshares.fill(0.0);
                }
                let operands = [from.0.row(row), to.0.row(row), shares.0.row(row % shares.rows())];
                dispatch!(self.cpu.kernels, s => lerp_back(s, operands, dy.0.row(row), [dfrom, dto, dshares]));
            }
        });
        if is_fixed {
            dshares.fill(0.0);
            add_shares(self.partial.get(rows.div_ceil(BLOCK) * wide), dshares);
        }
    }
}

/// MurmurHash3's finaliser.
#[inline(always)]
fn scramble(bits: u32) -> u32 {
    let bits = (bits ^ bits >> 16).wrapping_mul(0x85eb_ca6b);
    let bits = (bits ^ bits >> 13).wrapping_mul(0xc2b2_ae35);
    bits ^ bits >> 16
}

fn lerp_back<S: Simd>(s: S, [from, to, shares]: [&[f32]; 3], dy: &[f32], [dfrom, dto, dshares]: [&mut [f32]; 3]) {
    dfrom.fill(0.0);
    dto.fill(0.0);
    kernel!(s, {
        for first in (0..dy.len()).step_by(from.len()) {
            let (dy, shares, dshares) = (&dy[first..], &shares[first..], &mut dshares[first..][..from.len()]);
            s.update(dto, [dy, shares], inlined!(|sum, [dy, share]: [S::F; 2]| s.mul_add(dy, share, sum)));
            let rest = inlined!(|sum, [dy, share]: [S::F; 2]| s.mul_add(dy, s.sub(s.splat(1.0), share), sum));
            s.update(dfrom, [dy, shares], rest);
            let along = inlined!(|sum, [dy, from, to]: [S::F; 3]| s.mul_add(dy, s.sub(to, from), sum));
            s.update(dshares, [dy, from, to], along);
        }
    });
}
