//! Products in which one of the three sizes is small, as with LoRA's factors and RWKV's low ranks.
//!
//! They do little arithmetic for each value of the large operand, so that one is read in order and never packed.

use super::MatrixView;
use super::product::Place;
use crate::cpu::Workers;
use crate::cpu::memory::Scratch;
use crate::cpu::pool::Disjoint;
use crate::cpu::simd::{LANES, Simd, inlined, kernel};

/// The largest size that counts as small.
const THIN: usize = 16;
/// The rows of a tile.
const TILE: usize = 4;
/// The rows of a task, where there are many.
const ROWS: usize = 32;
/// The columns of a task, where there are few rows. Its sums stay in L1.
const COLUMNS: usize = 256;

/// Which size is small.
#[derive(Clone, Copy)]
pub enum Thin {
    Rows,
    Depth,
    Columns,
}

impl Thin {
    /// `None` if the general product suits these operands better.
    pub fn of(a: MatrixView<'_>, b: MatrixView<'_>) -> Option<Self> {
        if a.columns <= THIN && !a.transposed {
            Some(Self::Depth)
        } else if b.columns <= THIN {
            Some(Self::Columns)
        } else {
            // Only a gradient of weights: the rows of activations must not depend on how many there are.
            (a.rows <= THIN && a.transposed && !b.transposed).then_some(Self::Rows)
        }
    }

    /// `out = a · b`, or `out += a · b`. The small operand may be copied into `room`.
    pub fn multiply<S: Simd>(
        self,
        s: S,
        workers: &mut Workers,
        [a, b]: [MatrixView<'_>; 2],
        room: &mut Scratch,
        out: Place<'_>,
        adds: bool,
    ) {
        let ([rows, depth], columns) = (a.shape(), b.columns);
        let (work, cut) =
            (rows * depth * columns, |task: usize, size: usize, end: usize| task * size..end.min((task + 1) * size));
        match self {
            Self::Depth => {
                let b = b.upright(s, room);
                workers.run(rows.div_ceil(ROWS), work, |task, _| {
                    // SAFETY: no other task has these rows.
                    unsafe { outer_products(s, a.rows(cut(task, ROWS, rows)), b, out.at(task * ROWS, 0), adds) };
                });
            }
            Self::Rows => {
                let a = a.upright(s, room);
                workers.run(columns.div_ceil(COLUMNS), work, |task, _| {
                    let (b, out) = (b.columns(cut(task, COLUMNS, columns)), out.at(0, task * COLUMNS));
                    // SAFETY: no other task has these columns.
                    unsafe { outer_products(s, a, b, out, adds) };
                });
            }
            Self::Columns if a.transposed => {
                let b = b.turned().upright(s, room);
                workers.run(rows.div_ceil(COLUMNS), work, |task, local| {
                    let a = a.rows(cut(task, COLUMNS, rows)).turned();
                    // SAFETY: no other task has these rows.
                    unsafe { transposed_product(s, b, a, &mut local.sums, out.at(task * COLUMNS, 0), adds) };
                });
            }
            Self::Columns => {
                let b = b.turned().upright(s, room);
                workers.run(rows.div_ceil(ROWS), work, |task, _| {
                    // SAFETY: no other task has these rows.
                    unsafe { dot_products(s, a.rows(cut(task, ROWS, rows)), b, out.at(task * ROWS, 0), adds) };
                });
            }
        }
    }
}

/// `a · b`, a few rows of `b` at a time. Neither is transposed.
///
/// # Safety
/// No other thread may be using that part of `out`.
unsafe fn outer_products<S: Simd>(s: S, a: MatrixView<'_>, b: MatrixView<'_>, out: Place<'_>, adds: bool) {
    for first in (0..b.rows).step_by(THIN) {
        let piece = first..b.rows.min(first + THIN);
        let (a, b, adds) = (a.columns(piece.clone()), b.rows(piece), adds || first > 0);
        let whole = a.rows - a.rows % TILE;
        // SAFETY: the caller has them alone.
        let row = |row: usize| unsafe { out.row(row, b.columns) };
        for first in (0..whole).step_by(TILE) {
            let rows: [usize; TILE] = std::array::from_fn(|t| first + t);
            strip(s, rows.map(|index| a.row(index)), b, rows.map(row), adds);
        }
        (whole..a.rows).for_each(|index| strip(s, [a.row(index)], b, [row(index)], adds));
    }
}

/// Some whole rows of the result.
fn strip<S: Simd, const T: usize>(s: S, a: [&[f32]; T], b: MatrixView<'_>, mut out: [&mut [f32]; T], adds: bool) {
    kernel!(s, {
        let wide = if S::ROOMY { b.columns - b.columns % (4 * LANES) } else { 0 };
        for column in (0..wide).step_by(4 * LANES) {
            tile::<S, T, 4>(s, a, b, [column, 4 * LANES], &mut out, adds);
        }
        for column in (wide..b.columns).step_by(LANES) {
            tile::<S, T, 1>(s, a, b, [column, LANES.min(b.columns - column)], &mut out, adds);
        }
    });
}

#[inline(always)]
fn tile<S: Simd, const T: usize, const P: usize>(
    s: S,
    a: [&[f32]; T],
    b: MatrixView<'_>,
    [column, width]: [usize; 2],
    out: &mut [&mut [f32]; T],
    adds: bool,
) {
    let mut sums = [[s.splat(0.0); P]; T];
    if adds {
        for t in 0..T {
            let out = &out[t][column..][..width];
            for p in 0..P {
                sums[t][p] = s.load_some(&out[p * LANES..], 0.0);
            }
        }
    }
    for k in 0..b.rows {
        let (row, mut w) = (&b.values[k * b.stride + column..][..width], [s.splat(0.0); P]);
        for p in 0..P {
            w[p] = s.load_some(&row[p * LANES..], 0.0);
        }
        for t in 0..T {
            let x = s.splat(a[t][k]);
            for p in 0..P {
                sums[t][p] = s.mul_add(x, w[p], sums[t][p]);
            }
        }
    }
    for t in 0..T {
        let out = &mut out[t][column..][..width];
        for p in 0..P {
            s.store_some(sums[t][p], &mut out[p * LANES..]);
        }
    }
}

/// `(a · b)ᵀ`, for an `a` of few rows. Neither is transposed.
///
/// # Safety
/// No other thread may be using that part of `out`.
unsafe fn transposed_product<S: Simd>(
    s: S,
    a: MatrixView<'_>,
    b: MatrixView<'_>,
    room: &mut Scratch,
    out: Place<'_>,
    adds: bool,
) {
    let stride = b.padded_stride();
    let sums = room.take::<f32>(a.rows * stride);
    // SAFETY: `sums` is borrowed mutably.
    unsafe { outer_products(s, a, b, Place::new(&Disjoint::new(sums), stride), false) };
    for row in 0..b.columns {
        // SAFETY: the caller has them alone.
        for (out, sum) in unsafe { out.row(row, a.rows) }.iter_mut().zip(sums[row..].iter().step_by(stride)) {
            *out = if adds { *out + sum } else { *sum };
        }
    }
}

/// `a · bᵀ`, for a `b` of few rows. Neither is transposed.
///
/// # Safety
/// No other thread may be using that part of `out`.
unsafe fn dot_products<S: Simd>(s: S, a: MatrixView<'_>, b: MatrixView<'_>, out: Place<'_>, adds: bool) {
    for row in (0..a.rows).step_by(TILE) {
        for column in (0..b.rows).step_by(TILE) {
            // A ragged tile repeats the last row.
            let [x, w] = [(a, row), (b, column)]
                .map(|(of, first)| std::array::from_fn(|i| of.row((first + i).min(of.rows - 1))));
            for (row, sums) in (row..a.rows).zip(dot_tile(s, x, w).chunks_exact(TILE)) {
                // SAFETY: the caller has them alone.
                for (out, sum) in unsafe { out.row(row, b.rows) }[column..].iter_mut().zip(sums) {
                    *out = if adds { *out + sum } else { *sum };
                }
            }
        }
    }
}

/// The dot product of each of `x` with each of `w`.
fn dot_tile<S: Simd>(s: S, x: [&[f32]; TILE], w: [&[f32]; TILE]) -> [f32; TILE * TILE] {
    kernel!(s, {
        let (depth, mut sums) = (x[0].len(), [s.splat(0.0); TILE * TILE]);
        let mut add = inlined!(|first: usize, width: usize| {
            let mut loaded = [s.splat(0.0); TILE];
            for p in 0..TILE {
                loaded[p] = s.load_some(&w[p][first..][..width], 0.0);
            }
            for t in 0..TILE {
                let x = s.load_some(&x[t][first..][..width], 0.0);
                for p in 0..TILE {
                    sums[t * TILE + p] = s.mul_add(x, loaded[p], sums[t * TILE + p]);
                }
            }
        });
        for index in 0..depth / LANES {
            add(index * LANES, LANES);
        }
        if depth % LANES > 0 {
            add(depth - depth % LANES, depth % LANES);
        }
        let mut out = [0.0; LANES];
        s.store(s.reduce_each(sums, inlined!(|a, b| s.add(a, b))), &mut out);
        out
    })
}
