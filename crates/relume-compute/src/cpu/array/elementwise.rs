//! Copies and binary operations between any layouts.

use super::function::{self, Function};
use super::storage::Cells;
use super::view::RANK;
use super::{Source, Target};
use crate::cpu::Workers;
use crate::cpu::simd::{LANES, Simd, inlined, kernel};

/// The most elements in a task, and in one of its rows. A transposing task then finds its lines still in L1.
const BLOCK: usize = 8192;
const ROW: usize = 512;

/// A function of two values.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Max,
    Min,
    /// `a`, times `b` where it is negative.
    Leaky,
    /// One that is too rare to vectorise.
    Scalar(fn(f32, f32) -> f32),
}

/// A loop, with its strides in the two operands and in the result.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    strides: [usize; 3],
}

/// The loops over the result as it lies in memory, innermost first, and as few as can be.
fn loops(operands: &[Source<'_>; 2], out: &Target<'_>) -> [Axis; RANK] {
    let views = [operands[0].view, operands[1].view, out.view];
    assert!(views.iter().all(|view| view.shape() == out.view.shape()));
    let (mut loops, mut count) = ([Axis { size: 1, strides: [1; 3] }; RANK], 0_usize);
    for axis in out.view.order().rev().filter(|&axis| out.view.shape()[axis] > 1) {
        let next = Axis { size: out.view.shape()[axis], strides: views.map(|view| view.strides()[axis]) };
        match loops[..count].last_mut() {
            Some(inner) if inner.strides.map(|stride| stride * inner.size) == next.strides => inner.size *= next.size,
            _ => (loops[count], count) = (next, count + 1),
        }
    }
    // A short loop spends its time starting and stopping, so a task takes two long ones.
    if loops[0].size < LANES / 4 && loops[1].size > loops[0].size {
        loops.swap(0, 1);
    }
    if loops[1].size < LANES {
        let longest = (1..RANK).rev().max_by_key(|&axis| loops[axis].size).expect("there are axes");
        loops.swap(1, longest);
    }
    loops
}

/// Without an operator, the result is the first operand.
pub fn run<S: Simd>(s: S, workers: &mut Workers, operator: Option<Operator>, x: [Source<'_>; 2], out: Target<'_>) {
    let [columns, rows, outer @ ..] = loops(&x, &out);
    let is_gathered = columns.strides.iter().any(|&stride| stride > 1);
    let width = columns.size.min(if is_gathered { ROW } else { BLOCK });
    let height = BLOCK / width;
    let (across, down) = (columns.size.div_ceil(width), rows.size.div_ceil(height));
    let tasks = across * down * outer.iter().map(|axis| axis.size).product::<usize>();
    workers.run(tasks, out.view.elements(), |mut task, _| {
        let mut start = [x[0].view.offset(), x[1].view.offset(), 0];
        let mut enter = |axis: Axis, blocks: usize, block: usize| {
            let first = if blocks == 1 { 0 } else { task % blocks * block };
            task = if blocks == 1 { task } else { task / blocks };
            start = std::array::from_fn(|operand| start[operand] + first * axis.strides[operand]);
            Axis { size: block.min(axis.size - first), ..axis }
        };
        let columns = enter(columns, across, width);
        outer.iter().for_each(|&axis| _ = enter(axis, axis.size, 1));
        let rows = enter(rows, down, height);
        let block = Block { x: [x[0].values, x[1].values], out: out.cells, start, rows, columns };
        macro_rules! with {
            (|$a:pat_param, $b:pat_param| $y:expr) => {
                kernel!(s, { block.compute(s, out.functions, inlined!(|$a, $b| $y)) })
            };
        }
        match operator {
            None if out.functions.is_empty() && is_gathered => kernel!(s, { block.rearrange() }),
            None => with!(|a, _| a),
            Some(Operator::Add) => with!(|a, b| s.add(a, b)),
            Some(Operator::Multiply) => with!(|a, b| s.mul(a, b)),
            Some(rarer) => with!(|a, b| match rarer {
                Operator::Subtract => s.sub(a, b),
                Operator::Divide => s.div(a, b),
                Operator::Max => s.max(a, b),
                Operator::Min => s.min(a, b),
                Operator::Scalar(scalar) => function::scalar(s, scalar, a, b),
                _ => function::leaky(s, a, b),
            }),
        }
    });
}

/// Rows and columns that lie within the three views, and whose results no other task has.
#[derive(Clone, Copy)]
struct Block<'a> {
    x: [&'a [f32]; 2],
    out: Cells<'a>,
    start: [usize; 3],
    rows: Axis,
    columns: Axis,
}

impl Block<'_> {
    #[inline(always)]
    fn place(&self, operand: usize, row: usize, column: usize) -> usize {
        self.start[operand] + row * self.rows.strides[operand] + column * self.columns.strides[operand]
    }

    #[inline(always)]
    fn rearrange(self) {
        #[inline(always)]
        fn copy(block: Block<'_>, from: usize, to: usize) {
            for row in 0..block.rows.size {
                let (source, target) = (block.place(0, row, 0), block.place(2, row, 0));
                for column in 0..block.columns.size {
                    // SAFETY: both elements are in the block.
                    unsafe {
                        block.out.run(target + column * to, 1)[0] = *block.x[0].get_unchecked(source + column * from);
                    }
                }
            }
        }
        match self.columns.strides {
            // With constant strides, the compiler uses shuffles. This is how ShuffleNets split their channels.
            [2, _, 1] => copy(self, 2, 1),
            [from, _, to] => copy(self, from, to),
        }
    }

    #[inline(always)]
    fn compute<S: Simd>(self, s: S, functions: &[Function], operator: impl Fn(S::F, S::F) -> S::F) {
        let ((short, rest), width) = (function::split(functions), self.columns.size);
        let (is_scattered, mut spare) = (self.columns.strides[2] != 1, [0.0; ROW]);
        for row in 0..self.rows.size {
            let out = match is_scattered {
                true => &mut spare[..width],
                // SAFETY: the row is in the block.
                false => unsafe { self.out.run(self.place(2, row, 0), width) },
            };
            let mut column = 0;
            while column < width {
                let mut y = [[operator(self.load(s, 0, row, column), self.load(s, 1, row, column))]];
                function::apply_short(s, short, &mut y);
                s.store_some(y[0][0], &mut out[column..]);
                column += LANES;
            }
            function::apply(s, rest, out);
            if is_scattered {
                for (column, &value) in out.iter().enumerate() {
                    // SAFETY: the element is in the block.
                    unsafe { self.out.run(self.place(2, row, column), 1)[0] = value };
                }
            }
        }
    }

    /// Lanes past the last column are of no particular value.
    #[inline(always)]
    fn load<S: Simd>(&self, s: S, operand: usize, row: usize, column: usize) -> S::F {
        let from = &self.x[operand][self.place(operand, row, column)..];
        match self.columns.strides[operand] {
            0 => s.splat(from[0]),
            1 => s.load_some(from, 0.0),
            stride => {
                let mut lanes = [0.0; LANES];
                for lane in 0..LANES.min(self.columns.size - column) {
                    lanes[lane] = from[lane * stride];
                }
                s.load(&lanes)
            }
        }
    }
}
