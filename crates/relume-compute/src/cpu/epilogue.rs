//! What becomes of a task's sums while they are still in its cache.

use std::ops::Range;

use super::Cpu;
use super::memory::Buffer;
use super::pool::Disjoint;
use super::simd::{LANES, Simd, inlined, kernel, math};
use super::tiles::Sums;
use crate::{Activation, Epilogue};

/// A piece is a few lines of each row, which the processor does not fetch ahead by itself.
const ROWS_AHEAD: usize = 8;

/// The result of a product, which many tasks write at once.
pub struct Output<'a> {
    values: Disjoint<'a, f32>,
    width: usize,
    /// For each part, if there are any.
    activations: &'a [Activation],
    adds: bool,
    gate: Option<&'a Buffer>,
    /// Whether the parts are multiplied together, and do not stand side by side.
    pub is_product: bool,
}

/// The sums of some panels of one part, for some rows.
pub struct Piece<'a> {
    /// `[rows, panels]`.
    pub sums: &'a mut [Sums],
    pub rows: Range<usize>,
    pub part: usize,
    /// Where the part starts in the output.
    pub first_column: usize,
    /// Among the part's own.
    pub columns: Range<usize>,
    pub bias: Option<&'a [f32]>,
}

impl<'a> Output<'a> {
    /// `widths` are those of the parts.
    pub fn new(epilogue: Epilogue<'a, Cpu>, rows: usize, widths: impl Iterator<Item = usize>) -> Self {
        let (out, activations, adds, gate) = match epilogue {
            Epilogue::Store(out) => (out, &[][..], false, None),
            Epilogue::AddTo(out) => (out, &[][..], true, None),
            Epilogue::AddGated { gate, out } => (out, &[][..], true, Some(gate)),
            Epilogue::Apply(activations, out) => (out, activations, false, None),
        };
        let is_product = !activations.is_empty();
        let width = widths.take(if is_product { 1 } else { usize::MAX }).sum();
        assert!(!adds || (out.rows, out.width) == (rows, width));
        Self { values: Disjoint::new(out.reshape(rows, width)), width, activations, adds, gate, is_product }
    }

    /// The same, with an activation for each of the parts that stand side by side.
    pub fn activating(self, activations: &'a [Activation]) -> Self {
        Self { activations, ..self }
    }

    /// The factors of a product must come in order.
    ///
    /// # Safety
    /// No other thread may be writing these columns of these rows.
    pub unsafe fn write<S: Simd>(&self, s: S, piece: Piece<'_>) {
        let Piece { sums, rows, part, first_column, columns, bias } = piece;
        let (stride, count, first) = (sums.len() / rows.len() * LANES, columns.len(), first_column + columns.start);
        assert!(first + count <= self.width);
        let (bias, activation) = (bias.map(|bias| &bias[columns]), self.activations.get(part));
        kernel!(s, {
            let sums = sums.as_flattened_mut();
            if let Some(bias) = bias {
                for y in sums.chunks_exact_mut(stride) {
                    s.update(&mut y[..count], [bias], inlined!(|y, [bias]: [S::F; 1]| s.add(y, bias)));
                }
            }
            if let Some(&activation) = activation.filter(|&&activation| activation != Activation::Identity) {
                s.update(sums, [], inlined!(|y, _| math::activate(s, activation, y)));
            }
            for (row, y) in rows.zip(sums.chunks_exact(stride)) {
                // SAFETY: the caller has them alone.
                let out = unsafe { self.values.slice(row * self.width + first..row * self.width + first + count) };
                for line in (0..count).step_by(LANES) {
                    s.prefetch(out.as_ptr().wrapping_add(ROWS_AHEAD * self.width + line).cast());
                }
                if let Some(gate) = self.gate {
                    let add_gated = inlined!(|out, [y, gate]: [S::F; 2]| s.mul_add(y, gate, out));
                    s.update(out, [y, &gate.row(row)[first..]], add_gated);
                } else if self.adds {
                    s.update(out, [y], inlined!(|out, [y]: [S::F; 1]| s.add(out, y)));
                } else if self.is_product && part > 0 {
                    s.update(out, [y], inlined!(|out, [y]: [S::F; 1]| s.mul(out, y)));
                } else {
                    s.update(out, [y], inlined!(|_, [y]: [S::F; 1]| y));
                }
            }
        });
    }
}
