//! Activations on the device. Those larger than a binding are split into pieces of whole rows.

use std::collections::BTreeMap;
use std::iter;
use std::ops::Range;

use crate::Gpu;
use crate::kernel::GRID;
use crate::memory::Memory;

/// f32 `[rows, width]`.
#[derive(Default)]
pub struct Buffer {
    pub(crate) rows: usize,
    pub(crate) width: usize,
    piece_rows: usize,
    pieces: Vec<Memory>,
    /// Of a recurrent state, each with the size of the allocation that was refused: see `state.rs`.
    pub(crate) spoilt_rows: BTreeMap<usize, usize>,
}

/// Rows within a piece, as `common.wgsl` takes them.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub memory: &'a Memory,
    /// The word that the first starts at, and the step to the next.
    pub at: [u32; 2],
}

impl<'a> View<'a> {
    pub fn new(memory: &'a Memory, start: usize, step: usize) -> Self {
        Self { memory, at: [start as u32, step as u32] }
    }

    /// The same rows without their first `columns`.
    pub fn skip(self, columns: usize) -> Self {
        Self { at: [self.at[0] + columns as u32, self.at[1]], ..self }
    }
}

impl Buffer {
    pub(crate) fn shape(&self) -> [usize; 2] {
        [self.rows, self.width]
    }

    /// From `row` to the end of its piece.
    pub(crate) fn view(&self, row: usize) -> View<'_> {
        assert!(row < self.rows, "row {row} is not among {}", self.rows);
        View::new(&self.pieces[row / self.piece_rows], row % self.piece_rows * self.width, self.width)
    }

    /// The rows of each piece.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        chunks(0..self.rows, self.piece_rows.max(1))
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.rows <= self.piece_rows
    }

    pub(crate) fn refused(&self) -> Option<usize> {
        self.pieces().find_map(|rows| self.view(rows.start).memory.refused())
    }

    pub(crate) fn spoil(&self, refused: usize) {
        self.pieces.iter().for_each(|piece| piece.spoil(refused));
    }

    /// Takes so many rows, keeping those that it has, if its memory holds them.
    pub(crate) fn try_resize(&mut self, rows: usize) -> bool {
        let fits = rows <= self.rows
            || rows <= self.piece_rows && self.pieces.first().is_some_and(|piece| piece.holds(4 * rows * self.width));
        self.rows = if fits { rows } else { self.rows };
        fits
    }
}

pub fn chunks(rows: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    rows.clone().step_by(size).map(move |first| first..rows.end.min(first + size))
}

/// Cuts `count` rows into runs that one dispatch can take: in each, no buffer goes from one piece to the next. A buffer
/// comes with its row that the count starts from.
pub fn offset_runs<const N: usize>(count: usize, buffers: [(&Buffer, usize); N]) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    iter::from_fn(move || {
        let left = Some(count - start).filter(|&left| left > 0)?;
        let in_piece = buffers.map(|(buffer, first)| buffer.piece_rows - (first + start) % buffer.piece_rows);
        let end = start + in_piece.into_iter().fold(left.min(GRID), usize::min);
        Some(std::mem::replace(&mut start, end)..end)
    })
}

/// The same, for all the rows of buffers that have equally many.
pub fn runs<const N: usize>(buffers: [&Buffer; N]) -> impl Iterator<Item = Range<usize>> {
    assert!(buffers.iter().all(|buffer| buffer.rows == buffers[0].rows), "the operands have the same rows");
    offset_runs(buffers[0].rows, buffers.map(|buffer| (buffer, 0)))
}

impl Gpu {
    /// Readies `out` to be overwritten, reusing its memory.
    pub(crate) fn reshape(&self, out: &mut Buffer, [rows, width]: [usize; 2]) {
        self.cut(out, [rows, width], (self.piece_bytes / (4 * width).max(1)).max(1));
    }

    pub(crate) fn buffer(&self, shape: [usize; 2]) -> Buffer {
        let mut buffer = Buffer::default();
        self.reshape(&mut buffer, shape);
        buffer
    }

    /// In one piece, for a kernel that needs all of it at once.
    pub(crate) fn whole_buffer(&self, shape: [usize; 2]) -> Buffer {
        let mut buffer = Buffer::default();
        self.cut(&mut buffer, shape, shape[0].max(1));
        buffer
    }

    fn cut(&self, out: &mut Buffer, [rows, width]: [usize; 2], piece_rows: usize) {
        (out.rows, out.width, out.piece_rows) = (rows, width, piece_rows);
        out.spoilt_rows.clear();
        for (index, rows) in out.pieces().enumerate() {
            let bytes = 4 * rows.len() * width;
            match out.pieces.get_mut(index) {
                Some(piece) if piece.holds(bytes) => piece.mend(),
                _ => {
                    out.pieces.truncate(index);
                    out.pieces.push(self.allocate(bytes));
                }
            }
        }
    }
}
