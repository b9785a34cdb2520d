//! Operations that move rows about and compute nothing.

use bytemuck::{Pod, Zeroable};

use crate::Gpu;
use crate::buffer::{Buffer, View, offset_runs, runs};
use crate::gpu::{Launch, striding};
use crate::kernel::{Kernel, NONE, THREADS};
use crate::memory::Memory;
use crate::weights::{Matrix, Piece};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Rows {
    x: [u32; 2],
    out: [u32; 2],
    list: u32,
    first_listed: u32,
    listed_rows: u32,
    rows: u32,
    width: u32,
}

impl Rows {
    fn in_order(x: [u32; 2], out: [u32; 2], [rows, width]: [usize; 2]) -> Self {
        Self { x, out, list: NONE, first_listed: 0, listed_rows: 0, rows: rows as u32, width: width as u32 }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Duplicate {
    list: u32,
    pairs: u32,
    width: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Gather {
    matrix: [u32; 4],
    out: [u32; 2],
    ids: u32,
    first_id: u32,
    rows: u32,
    width: u32,
}

impl Gpu {
    fn run_copy(&self, list: &[u32], [x, out]: [&Memory; 2], words: usize, parameters: impl FnOnce(u32) -> Rows) {
        let launch =
            Launch { kernel: Kernel::Copy, reads: &[&self.lists, x], writes: &[out], grid: [striding(words), 1] };
        self.run_with(list, launch, parameters);
    }

    /// Between two pieces.
    pub(crate) fn copy(&self, x: View<'_>, out: View<'_>, shape: [usize; 2]) {
        self.run_copy(&[], [x.memory, out.memory], shape[0] * shape[1], |_| Rows::in_order(x.at, out.at, shape));
    }

    /// A rectangle of `shape`. Each buffer comes with the row and the column of its corner.
    pub(crate) fn copy_between(&self, x: (&Buffer, [usize; 2]), out: (&Buffer, [usize; 2]), shape: [usize; 2]) {
        for rows in offset_runs(shape[0], [x, out].map(|(buffer, [row, _])| (buffer, row))) {
            let [x, out] = [x, out].map(|(buffer, [row, column])| buffer.view(row + rows.start).skip(column));
            self.copy(x, out, [rows.len(), shape[1]]);
        }
    }

    /// Within one piece, whose rows are `width` words: each pair is a row, and the row that it replaces.
    pub(crate) fn duplicate(&self, memory: &Memory, pairs: &[[u32; 2]], width: usize) {
        let grid = [striding(pairs.len() * width), 1];
        let launch = Launch { kernel: Kernel::Duplicate, reads: &[&self.lists], writes: &[memory], grid };
        self.run_with(pairs.as_flattened(), launch, |list| Duplicate {
            list,
            pairs: pairs.len() as u32,
            width: width as u32,
        });
    }

    pub(crate) fn look_up(&self, table: &Matrix, ids: &[u32], out: &mut Buffer) {
        let [count, width] = table.shape;
        assert!(ids.iter().all(|&id| (id as usize) < count), "the ids are within the table");
        self.reshape(out, [ids.len(), width]);
        for run in runs([out]) {
            let (ids, out) = (&ids[run.clone()], out.view(run.start));
            for Piece { memory, rows, layout } in &table.pieces {
                if !ids.iter().any(|&id| rows.contains(&(id as usize))) {
                    continue;
                }
                let launch = Launch {
                    kernel: Kernel::Gather(table.encoding),
                    reads: &[memory, memory, &self.lists],
                    writes: &[out.memory],
                    grid: [width.div_ceil(4 * THREADS), ids.len()],
                };
                let [first_id, rows, width] = [rows.start, rows.len(), width].map(|number| number as u32);
                self.run_with(ids, launch, |ids| Gather { matrix: *layout, out: out.at, ids, first_id, rows, width });
            }
        }
    }

    pub(crate) fn pick(&self, x: &Buffer, rows: &[u32], out: &mut Buffer) {
        assert!(rows.iter().all(|&row| (row as usize) < x.rows), "the rows are within the buffer");
        self.reshape(out, [rows.len(), x.width]);
        let spoilt = |(to, &from): (usize, &u32)| Some((to, *x.spoilt_rows.get(&(from as usize))?));
        out.spoilt_rows.extend(rows.iter().enumerate().filter_map(spoilt));
        for run in runs([out]) {
            let (listed, to) = (&rows[run.clone()], out.view(run.start));
            for piece in x.pieces().filter(|piece| listed.iter().any(|&row| piece.contains(&(row as usize)))) {
                let from = x.view(piece.start);
                self.run_copy(listed, [from.memory, to.memory], run.len() * x.width, |list| Rows {
                    list,
                    first_listed: piece.start as u32,
                    listed_rows: piece.len() as u32,
                    ..Rows::in_order(from.at, to.at, [run.len(), x.width])
                });
            }
        }
    }

    pub(crate) fn repeat_row(&self, from: usize, to: usize, x: &mut Buffer) {
        match x.spoilt_rows.get(&from) {
            Some(&bytes) => x.spoilt_rows.insert(to, bytes),
            None => x.spoilt_rows.remove(&to),
        };
        let (from, to) = (x.view(from), x.view(to));
        if std::ptr::eq(from.memory, to.memory) {
            self.duplicate(from.memory, &[[from, to].map(|view| view.at[0] / view.at[1])], x.width);
        } else {
            self.copy(from, to, [1, x.width]);
        }
    }

    pub(crate) fn insert(&self, x: &Buffer, first: usize, rows: usize, out: &mut Buffer) {
        assert!(first + x.rows <= rows, "what is placed fits");
        if out.width != x.width {
            self.reshape(out, [rows, x.width]);
        } else if !out.try_resize(rows) {
            let old = std::mem::replace(out, self.buffer([rows, x.width]));
            self.copy_between((&old, [0, 0]), (out, [0, 0]), old.shape());
        }
        self.copy_between((x, [0, 0]), (out, [first, 0]), x.shape());
    }
}
