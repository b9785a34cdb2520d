//! A matrix within other memory, and its way into panels.

use std::ops::Range;

use crate::cpu::memory::Scratch;
use crate::cpu::simd::{LANES, Simd, kernel};

/// A copy reads a few lines of each row, which the processor does not fetch ahead by itself.
const ROWS_AHEAD: usize = 12;

/// An operand of a product: rows of floats with gaps between them, or the transpose of such.
#[derive(Clone, Copy)]
pub struct MatrixView<'a> {
    pub(super) values: &'a [f32],
    pub(super) stride: usize,
    pub(super) transposed: bool,
    /// As the product sees them: after any transposing.
    pub(super) rows: usize,
    pub(super) columns: usize,
}

impl<'a> MatrixView<'a> {
    /// Rows of `columns` values, without gaps.
    pub fn new(values: &'a [f32], columns: usize) -> Self {
        Self { values, stride: columns, transposed: false, rows: values.len() / columns, columns }
    }

    /// `[rows, columns]`.
    pub fn shape(self) -> [usize; 2] {
        [self.rows, self.columns]
    }

    /// Its transpose.
    pub fn turned(self) -> Self {
        Self { transposed: !self.transposed, rows: self.columns, columns: self.rows, ..self }
    }

    /// Some of its rows, and at least one.
    pub fn rows(self, range: Range<usize>) -> Self {
        assert!(range.start < range.end && range.end <= self.rows);
        let start = if self.transposed { range.start } else { range.start * self.stride };
        Self { values: &self.values[start..], rows: range.len(), ..self }
    }

    /// Some of its columns, and at least one.
    pub fn columns(self, range: Range<usize>) -> Self {
        self.turned().rows(range).turned()
    }

    /// One row, unless it is transposed.
    pub(super) fn row(self, index: usize) -> &'a [f32] {
        assert!(!self.transposed);
        &self.values[index * self.stride..][..self.columns]
    }

    /// The stride of a copy whose rows are whole vectors. An odd count of them spreads the rows over a cache's sets.
    pub(super) fn padded_stride(self) -> usize {
        (self.columns.div_ceil(LANES) | 1) * LANES
    }

    /// Copies it to `out`, where a row is `row_step` vectors from the last and sixteen columns are `column_step`
    /// from the sixteen before. Lanes beyond the last column are zero.
    pub(super) fn copy<S: Simd>(self, s: S, out: &mut [[f32; LANES]], row_step: usize, column_step: usize) {
        let Self { values, stride, rows, columns, transposed } = self;
        kernel!(s, {
            if !transposed {
                for row in 0..rows {
                    for (index, from) in values[row * stride..][..columns].chunks(LANES).enumerate() {
                        s.prefetch(from.as_ptr().wrapping_add(ROWS_AHEAD * stride).cast());
                        s.store(s.load_some(from, 0.0), &mut out[row * row_step + index * column_step]);
                    }
                }
                return;
            }
            for (index, first_column) in (0..columns).step_by(LANES).enumerate() {
                for first_row in (0..rows).step_by(LANES) {
                    let (mut square, height) = ([s.splat(0.0); LANES], LANES.min(rows - first_row));
                    for lane in 0..LANES.min(columns - first_column) {
                        let from = &values[(first_column + lane) * stride + first_row..][..height];
                        s.prefetch(from.as_ptr().wrapping_add(LANES * stride).cast());
                        square[lane] = s.load_some(from, 0.0);
                    }
                    s.transpose(&mut square);
                    for row in 0..height {
                        s.store(square[row], &mut out[(first_row + row) * row_step + index * column_step]);
                    }
                }
            }
        });
    }

    /// Itself, or if it is transposed, a copy in `room` that is not.
    pub(super) fn upright<S: Simd>(self, s: S, room: &'a mut Scratch) -> Self {
        if !self.transposed {
            return self;
        }
        let vectors = self.padded_stride() / LANES;
        let copy = room.take(self.rows * vectors);
        self.copy(s, copy, vectors, 1);
        self.copied_to(copy)
    }

    /// A view of this shape over a copy with [`padded_stride`](Self::padded_stride).
    pub(super) fn copied_to(self, copy: &[[f32; LANES]]) -> MatrixView<'_> {
        let Self { rows, columns, .. } = self;
        MatrixView { values: copy.as_flattened(), stride: self.padded_stride(), transposed: false, rows, columns }
    }
}
