//! Norms, dropout and the residual sum.

use std::ops::Range;

use super::{Activations, BLOCK, Learner, add_shares};
use crate::Norm;
use crate::cpu::isa::dispatch;
use crate::cpu::pool::Disjoint;
use crate::cpu::simd::{LANES, Simd, inlined, kernel};
use crate::cpu::{Cpu, rows};

/// Factors for a sheet's values, of which several rows may share one row.
#[derive(Clone, Copy)]
pub struct Masks<'a> {
    /// Rows as wide as the sheet's.
    pub factors: &'a [f32],
    /// For each row of the sheet, its row of `factors`.
    pub choice: &'a [u32],
}

impl<'a> Masks<'a> {
    pub(super) fn row(self, index: usize, width: usize) -> &'a [f32] {
        &self.factors[self.choice[index] as usize * width..][..width]
    }
}

impl Learner {
    /// Normalises each head that lies in `columns`, and copies the rest. A head is as wide as the norm.
    pub fn norm(&self, norm: &Norm<Cpu>, columns: Range<usize>, x: &Activations, out: &mut Activations) {
        out.reshape(x.rows(), x.width());
        self.cpu.each_row(&mut out.0, 4, |index, row| {
            row.copy_from_slice(x.0.row(index));
            for head in row[columns.clone()].chunks_exact_mut(norm.scale.len()) {
                dispatch!(self.cpu.kernels, s => rows::normalise(s, norm, 0, head));
            }
        });
    }

    /// Adds to `dx` the gradient of [`norm`](Self::norm). Returns that of its scale, and then that of a bias.
    pub fn norm_back(
        &mut self,
        norm: &Norm<Cpu>,
        columns: Range<usize>,
        x: &Activations,
        dy: &Activations,
        dx: &mut Activations,
    ) -> Vec<f32> {
        let (rows, width, size) = (x.rows(), x.width(), norm.scale.len());
        let with = Standardise { scale: &norm.scale, centred: norm.centred, epsilon: norm.epsilon };
        let shares = self.partial.take::<f32>(rows.div_ceil(BLOCK) * 2 * size);
        let dx = Disjoint::new(dx.values_mut());
        self.cpu.engine().workers.run_rows(shares, 2 * size, 8 * rows * width, |block, sums, _| {
            sums.fill(0.0);
            let (dscale, dbias) = sums.split_at_mut(size);
            for row in block * BLOCK..rows.min((block + 1) * BLOCK) {
                // SAFETY: each row is in one block.
                let (x, dy, dx) = (x.0.row(row), dy.0.row(row), unsafe { dx.slice(row * width..(row + 1) * width) });
                for rest in [0..columns.start, columns.end..width] {
                    dx[rest.clone()].iter_mut().zip(&dy[rest]).for_each(|(dx, dy)| *dx += dy);
                }
                for first in columns.clone().step_by(size) {
                    let (x, dy, dx) = (&x[first..][..size], &dy[first..][..size], &mut dx[first..][..size]);
                    dispatch!(self.cpu.kernels, s => norm_back(s, with, x, dy, [dx, dscale, dbias]));
                }
            }
        });
        let mut sums = vec![0.0; 2 * size];
        add_shares(shares, &mut sums);
        sums
    }

    /// `x = x · factor · masks + addend`. If there is a `source`, it first becomes `x`.
    pub fn mix(
        &self,
        source: Option<&Activations>,
        factor: f32,
        masks: Option<Masks<'_>>,
        addend: Option<&Activations>,
        x: &mut Activations,
    ) {
        if let Some(source) = source {
            x.reshape(source.rows(), source.width());
        }
        self.cpu.each_row(&mut x.0, 2, |index, row| {
            if let Some(source) = source {
                row.copy_from_slice(source.0.row(index));
            }
            let (mask, addend) = (masks.map(|masks| masks.row(index, row.len())), addend.map(|a| a.0.row(index)));
            dispatch!(self.cpu.kernels, s => mix(s, factor, mask, addend, row));
        });
    }
}

fn mix<S: Simd>(s: S, factor: f32, mask: Option<&[f32]>, addend: Option<&[f32]>, x: &mut [f32]) {
    kernel!(s, {
        if factor != 1.0 {
            s.update(x, [], inlined!(|x, _| s.mul(x, s.splat(factor))));
        }
        if let Some(mask) = mask {
            s.update(x, [mask], inlined!(|x, [mask]: [S::F; 1]| s.mul(x, mask)));
        }
        if let Some(addend) = addend {
            s.update(x, [addend], inlined!(|x, [addend]: [S::F; 1]| s.add(x, addend)));
        }
    });
}

/// What the gradient of a norm needs of it.
#[derive(Clone, Copy)]
pub struct Standardise<'a> {
    pub scale: &'a [f32],
    pub centred: bool,
    pub epsilon: f32,
}

/// With `n = (x - mean) · gain` and `d = dy · scale`: `dx += gain · (d - mean(d) - n · mean(d · n))`, `dscale += dy · n`
/// and `dbias += dy`. The means of `x` and `d` count only if it is centred.
pub fn norm_back<S: Simd>(s: S, with: Standardise<'_>, x: &[f32], dy: &[f32], [dx, dscale, dbias]: [&mut [f32]; 3]) {
    let Standardise { scale, centred, epsilon } = with;
    kernel!(s, {
        let (zero, count) = (s.splat(0.0), x.len() as f32);
        let mean = if centred { s.sum(s.fold(x, 0.0, zero, inlined!(|sum, v| s.add(sum, v)))) / count } else { 0.0 };
        let (mut squares, mut along, mut total, centre) = (zero, zero, zero, s.splat(mean));
        for ((x, dy), scale) in x.chunks(LANES).zip(dy.chunks(LANES)).zip(scale.chunks(LANES)) {
            let (x, d) = (s.sub(s.load_some(x, mean), centre), s.mul(s.load_some(dy, 0.0), s.load_some(scale, 0.0)));
            (squares, along, total) = (s.mul_add(x, x, squares), s.mul_add(d, x, along), s.add(total, d));
        }
        let gain = (s.sum(squares) / count + epsilon).sqrt().recip();
        let (pull, gain) = (s.splat(-s.sum(along) / count * gain * gain), s.splat(gain));
        let drift = if centred { s.splat(s.sum(total) / count) } else { zero };
        let step = inlined!(|dx, [x, dy, scale]: [S::F; 3]| {
            s.mul_add(s.mul_add(s.sub(x, centre), pull, s.sub(s.mul(dy, scale), drift)), gain, dx)
        });
        s.update(dx, [x, dy, scale], step);
        s.update(
            dscale,
            [x, dy],
            inlined!(|sum, [x, dy]: [S::F; 2]| s.mul_add(s.mul(s.sub(x, centre), gain), dy, sum)),
        );
        s.update(dbias, [dy], inlined!(|sum, [dy]: [S::F; 1]| s.add(sum, dy)));
    });
}
