//! The RMS norm, dropout and the residual sum.

use super::{Activations, Learner, add_shares};
use crate::cpu::isa::dispatch;
use crate::cpu::pool::Disjoint;
use crate::cpu::simd::{LANES, Simd, inlined, kernel};
use crate::{Backend, Norm};

/// The rows whose share of a scale's gradient is summed by one task.
const BLOCK: usize = 32;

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
    /// `out = x / √(mean(x²) + epsilon) · scale`.
    pub fn norm(&self, scale: &[f32], epsilon: f32, x: &Activations, out: &mut Activations) {
        self.cpu.norm(&Norm { scale: scale.to_vec(), bias: None, centred: false, epsilon }, &x.0, &mut out.0);
    }

    /// Adds the gradients of [`norm`](Self::norm) to `dx` and `dscale`.
    pub fn norm_back(
        &mut self,
        (scale, epsilon): (&[f32], f32),
        x: &Activations,
        dy: &Activations,
        dx: &mut Activations,
        dscale: &mut [f32],
    ) {
        let (rows, width) = (x.rows(), x.width());
        let shares = self.partial.take::<f32>(rows.div_ceil(BLOCK) * width);
        let dx = Disjoint::new(dx.values_mut());
        self.cpu.engine().workers.run_rows(shares, width, 8 * rows * width, |block, dscale, _| {
            dscale.fill(0.0);
            for row in block * BLOCK..rows.min((block + 1) * BLOCK) {
                // SAFETY: each row is in one block.
                let dx = unsafe { dx.slice(row * width..(row + 1) * width) };
                dispatch!(self.cpu.kernels, s => norm_back(s, scale, epsilon, x.0.row(row), dy.0.row(row), dx, dscale));
            }
        });
        add_shares(shares, dscale);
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

/// With `n = x · gain`: `dx += gain · (dy · scale - n · mean(dy · scale · n))`, and `dscale += dy · n`.
fn norm_back<S: Simd>(s: S, scale: &[f32], epsilon: f32, x: &[f32], dy: &[f32], dx: &mut [f32], dscale: &mut [f32]) {
    kernel!(s, {
        let (mut squares, mut along, count) = (s.splat(0.0), s.splat(0.0), x.len() as f32);
        for ((x, dy), scale) in x.chunks(LANES).zip(dy.chunks(LANES)).zip(scale.chunks(LANES)) {
            let x = s.load_some(x, 0.0);
            squares = s.mul_add(x, x, squares);
            along = s.mul_add(s.mul(s.load_some(dy, 0.0), s.load_some(scale, 0.0)), x, along);
        }
        let gain = (s.sum(squares) / count + epsilon).sqrt().recip();
        let (pull, gain) = (s.splat(-s.sum(along) / count * gain * gain), s.splat(gain));
        let step = inlined!(|dx, [x, dy, scale]: [S::F; 3]| s.mul_add(s.mul_add(x, pull, s.mul(dy, scale)), gain, dx));
        s.update(dx, [x, dy, scale], step);
        s.update(dscale, [x, dy], inlined!(|sum, [x, dy]: [S::F; 2]| s.mul_add(s.mul(x, gain), dy, sum)));
    });
}
