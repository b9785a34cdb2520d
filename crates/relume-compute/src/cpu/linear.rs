//! Cuts a linear layer into tasks.

use std::ops::Range;

use super::epilogue::{Output, Piece};
use super::matrix::{Input, Matrix, Rounding};
use super::memory::{Buffer, Scratch};
use super::simd::{LANES, Simd};
use super::tiles::GROUP_PANELS;
use super::{Cpu, Workers};
use crate::{Activation, Epilogue};

/// The most tokens in a task.
const TOKEN_BLOCK: usize = 264;

/// The first slot of [`Rounded`] that LoRA's factors use: beyond those of the parts.
const FACTOR_SLOTS: usize = 16;

/// A matrix, its bias, and LoRA's factors.
pub type Part<'a> = (&'a Matrix, Option<&'a [f32]>, Option<&'a [Matrix; 2]>);

/// The input of the current layer, rounded: once for each way, or for each part that has an input of its own.
#[derive(Default)]
pub struct Rounded {
    slots: Vec<Scratch>,
    /// `x · Aᵀ` for each part that has factors, side by side.
    reduced: Buffer,
}

impl Rounded {
    /// Fills a slot with the columns of `x` that `matrix` reads, from `first` on.
    fn prepare<S: Simd>(
        &mut self,
        s: S,
        workers: &mut Workers,
        slot: usize,
        matrix: &Matrix,
        x: &Buffer,
        first: usize,
    ) {
        let Some(rounding) = matrix.rounding() else { return };
        let (bytes, work) = (rounding.row_bytes(matrix.inputs), 4 * x.rows * matrix.inputs);
        self.slots.resize_with(self.slots.len().max(slot + 1), Scratch::default);
        workers.run_rows(self.slots[slot].take(x.rows * bytes), bytes, work, |row, out, _| {
            rounding.round(s, &x.row(row)[first..][..matrix.inputs], out);
        });
    }

    fn input<'a>(&'a self, slot: usize, matrix: &Matrix, x: &'a Buffer, first: usize) -> Input<'a> {
        let rounded =
            matrix.rounding().map(|rounding| self.slots[slot].get(x.rows * rounding.row_bytes(matrix.inputs)));
        Input {
            floats: x.values().get(first..).unwrap_or_default(),
            stride: x.width,
            rounded: rounded.unwrap_or_default(),
        }
    }
}

/// A part, with its input.
#[derive(Clone, Copy)]
struct Stage<'a> {
    matrix: &'a Matrix,
    bias: Option<&'a [f32]>,
    x: Input<'a>,
    /// LoRA's B, with its input.
    update: Option<(&'a Matrix, Input<'a>)>,
}

pub fn linear<'a, S: Simd>(
    s: S,
    workers: &mut Workers,
    rounded: &mut Rounded,
    parts: impl Iterator<Item = Part<'a>> + Clone + Sync,
    x: &Buffer,
    epilogue: Epilogue<'_, Cpu>,
) {
    let slot = |matrix: &Matrix| matrix.rounding().map_or(0, Rounding::index);
    for (index, (matrix, ..)) in parts.clone().enumerate() {
        assert_eq!(matrix.inputs, x.width);
        if parts.clone().take(index).all(|(earlier, ..)| earlier.rounding() != matrix.rounding()) {
            rounded.prepare(s, workers, slot(matrix), matrix, x, 0);
        }
    }
    let out = Output::new(epilogue, x.rows, parts.clone().map(|(matrix, ..)| matrix.outputs));
    run_parts(s, workers, rounded, parts.map(move |part| (part, slot(part.0), 0)), x, &out);
}

pub fn apart<'a, S: Simd>(
    s: S,
    workers: &mut Workers,
    rounded: &mut Rounded,
    parts: impl Iterator<Item = Part<'a>> + Clone + Sync,
    activations: &[Activation],
    x: &Buffer,
    out: &mut Buffer,
) {
    let placed = parts.scan(0, |next, part| Some((std::mem::replace(next, *next + part.0.inputs), part))).enumerate();
    for (slot, (first, (matrix, ..))) in placed.clone() {
        assert!(first + matrix.inputs <= x.width);
        rounded.prepare(s, workers, slot, matrix, x, first);
    }
    let out = Output::new(Epilogue::Store(out), x.rows, placed.clone().map(|(_, (_, part))| part.0.outputs));
    let placed = placed.map(|(slot, (first, part))| (part, slot, first));
    run_parts(s, workers, rounded, placed, x, &out.activating(activations));
}

/// Each part comes with the slot of its rounded input, and its first column of `x`.
fn run_parts<'a, S: Simd>(
    s: S,
    workers: &mut Workers,
    rounded: &mut Rounded,
    parts: impl Iterator<Item = (Part<'a>, usize, usize)> + Clone + Sync,
    x: &Buffer,
    out: &Output<'_>,
) {
    // With the first of the factors' two slots, and their first column of `reduced`.
    let parts = parts.scan((FACTOR_SLOTS, 0), |next, placed| {
        let rank = placed.0.2.map_or(0, |[a, _]| a.outputs);
        Some((placed, std::mem::replace(next, (next.0 + 2, next.1 + rank))))
    });
    let adapted = parts.clone().filter_map(|((part, _, first), (slot, column))| Some((part.2?, first, slot, column)));
    if adapted.clone().next().is_some() {
        let mut reduced = std::mem::take(&mut rounded.reduced);
        adapted.clone().for_each(|([a, _], first, slot, _)| rounded.prepare(s, workers, slot, a, x, first));
        let ranks = Output::new(Epilogue::Store(&mut reduced), x.rows, adapted.clone().map(|([a, _], ..)| a.outputs));
        let stage = |([a, _], first, slot, _): (&'a [Matrix; 2], _, _, _)| Stage {
            matrix: a,
            bias: None,
            x: rounded.input(slot, a, x, first),
            update: None,
        };
        run(s, workers, adapted.clone().map(stage), x.rows, &ranks);
        adapted.for_each(|([_, b], _, slot, column)| rounded.prepare(s, workers, slot + 1, b, &reduced, column));
        rounded.reduced = reduced;
    }
    let stages = parts.map(|(((matrix, bias, factors), slot, first), (factor_slot, column))| Stage {
        matrix,
        bias,
        x: rounded.input(slot, matrix, x, first),
        update: factors.map(|[_, b]| (b, rounded.input(factor_slot + 1, b, &rounded.reduced, column))),
    });
    run(s, workers, stages, x.rows, out);
}

fn run<'a, S: Simd>(
    s: S,
    workers: &mut Workers,
    stages: impl Iterator<Item = Stage<'a>> + Clone + Sync,
    rows: usize,
    out: &Output<'_>,
) {
    // One task does the same columns of each factor of a product.
    let (beside, factors) = if out.is_product { (1, usize::MAX) } else { (usize::MAX, 1) };
    let matrices = stages.clone().map(|stage| stage.matrix);
    let side_by_side = matrices.clone().take(beside);

    let groups = |group: usize| side_by_side.clone().map(|matrix| matrix.panels().div_ceil(group)).sum::<usize>();
    let longest_share = |group: usize| groups(group).div_ceil(workers.threads()) * group;
    let halves_share_better = rows == 1 && 8 * longest_share(GROUP_PANELS / 2) < 7 * longest_share(GROUP_PANELS);
    let group = if halves_share_better { GROUP_PANELS / 2 } else { GROUP_PANELS };
    let groups = groups(group);
    let block = rows.div_ceil(rows.div_ceil(TOKEN_BLOCK).max(1)).next_multiple_of(12);
    let work = rows * matrices.map(|matrix| matrix.inputs * matrix.outputs).sum::<usize>();

    workers.run(rows.div_ceil(block.max(1)) * groups, work, |task, local| {
        let tokens = task / groups * block..rows.min((task / groups + 1) * block);
        let (first_part, first_column, panels) = locate(side_by_side.clone(), group, task % groups);
        for (part, Stage { matrix, bias, x, update }) in stages.clone().enumerate().skip(first_part).take(factors) {
            let sums = local.sums.take(tokens.len() * panels.len());
            let region = matrix.region(panels.start);
            local.foresight.read(region.start, region.bytes * panels.len());
            matrix.multiply(s, x, panels.clone(), tokens.clone(), sums, &mut local.widened);
            if let Some((b, reduced)) = update {
                let more = local.scores.take(tokens.len() * panels.len());
                b.multiply(s, reduced, panels.clone(), tokens.clone(), more, &mut local.widened);
                sums.as_flattened_mut().iter_mut().zip(more.as_flattened()).for_each(|(sum, more)| *sum += more);
            }
            let columns = panels.start * LANES..matrix.outputs.min(panels.end * LANES);
            // SAFETY: no other task has these columns of these tokens.
            unsafe { out.write(s, Piece { sums, rows: tokens.clone(), part, first_column, columns, bias }) };
        }
    });
}

/// The part that group `index` lies in, that part's first column in the output, and the group's panels in it.
fn locate<'a>(
    matrices: impl Iterator<Item = &'a Matrix>,
    group: usize,
    mut index: usize,
) -> (usize, usize, Range<usize>) {
    let mut column = 0;
    for (part, matrix) in matrices.enumerate() {
        if index * group < matrix.panels() {
            return (part, column, index * group..matrix.panels().min((index + 1) * group));
        }
        index -= matrix.panels().div_ceil(group);
        column += matrix.outputs;
    }
    unreachable!("the groups were counted from the same matrices")
}
