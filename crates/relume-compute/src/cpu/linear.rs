//! Cuts a linear layer into tasks, and applies the epilogue while a task's sums are still in cache.

use std::ops::Range;

use relume_tensor::GROUP;

use super::integer::{self, Activations};
use super::layout::Layout;
use super::matrix::{Input, Matrix};
use super::memory::{Buffer, Scratch};
use super::pool::Disjoint;
use super::simd::{LANES, Simd, inlined, kernel, math};
use super::tiles::Sums;
use super::{Cpu, Local, Workers};
use crate::{Activation, Epilogue};

/// The widest tile.
const GROUP_PANELS: usize = 4;
/// A task's panels stay in L2 while its tokens pass, beside the next task's, which are on their way.
const GROUP_BYTES: usize = 160 << 10;
/// The most tokens in a task.
const TOKEN_BLOCK: usize = 264;

/// A matrix and its bias.
pub type Part<'a> = (&'a Matrix, Option<&'a [f32]>);

/// The input of the current layer, quantised for each layout that its parts have.
#[derive(Default)]
pub struct Quantized([Scratch; Layout::ALL.len()]);

impl Quantized {
    fn prepare<S: Simd>(&mut self, s: S, workers: &mut Workers, layout: Layout, x: &Buffer) {
        let out = self.0[layout.index()].take(x.values().len() / GROUP);
        workers.run_rows(out, x.width / GROUP, 4 * x.values().len(), |row, out, _| {
            integer::quantize(s, layout, x.row(row), out);
        });
    }

    pub fn input<'a>(&'a self, matrix: &Matrix, x: &'a Buffer) -> Input<'a> {
        let quantized = |layout: Layout| self.0[layout.index()].get::<Activations>(x.values().len() / GROUP);
        Input { floats: x.values(), quantized: matrix.layout().map_or(&[], quantized) }
    }
}

/// How a task's sums reach the output.
#[derive(Clone, Copy)]
enum Merge {
    Store,
    Add,
    Multiply,
}

pub fn linear<'a, S: Simd>(
    s: S,
    workers: &mut Workers,
    quantized: &mut Quantized,
    parts: impl Iterator<Item = Part<'a>> + Clone + Sync,
    x: &Buffer,
    epilogue: Epilogue<'_, Cpu>,
) {
    let matrices = parts.clone().map(|(matrix, _)| matrix);
    assert!(matrices.clone().all(|matrix| matrix.inputs == x.width));
    for layout in Layout::ALL {
        if matrices.clone().any(|matrix| matrix.layout() == Some(layout)) {
            quantized.prepare(s, workers, layout, x);
        }
    }

    let (out, activations, merge) = match epilogue {
        Epilogue::Store(out) => (out, &[][..], Merge::Store),
        Epilogue::AddTo(out) => (out, &[][..], Merge::Add),
        Epilogue::Apply(activations, out) => (out, activations, Merge::Store),
    };
    // Activated parts are multiplied together, so one task does the same columns of each.
    let side_by_side = matrices.clone().take(if activations.is_empty() { usize::MAX } else { 1 });
    let width = side_by_side.clone().map(|matrix| matrix.outputs).sum();
    assert!(!matches!(merge, Merge::Add) || (out.rows, out.width) == (x.rows, width));
    let out = Disjoint::new(out.reshape(x.rows, width));

    let panel_bytes = matrices.clone().map(Matrix::panel_bytes).max().unwrap_or(1);
    let is_tile_wide = S::ROOMY || x.rows < 4;
    let group = if is_tile_wide { GROUP_PANELS } else { (GROUP_BYTES / panel_bytes).clamp(1, GROUP_PANELS) };
    let groups: usize = side_by_side.clone().map(|matrix| matrix.panels().div_ceil(group)).sum();
    let token_blocks = x.rows.div_ceil(TOKEN_BLOCK);
    let block = x.rows.div_ceil(token_blocks.max(1)).next_multiple_of(12);

    let quantized = &*quantized;
    workers.run(x.rows.div_ceil(block.max(1)) * groups, x.values().len() * width, |task, local| {
        let tokens = task / groups * block..x.rows.min((task / groups + 1) * block);
        let (first_part, first_column, panels) = locate(side_by_side.clone(), group, task % groups);
        for (index, (matrix, bias)) in parts.clone().enumerate().skip(first_part).take(activations.len().max(1)) {
            let Local { sums, widened, .. } = local;
            let sums = sums.take(tokens.len() * panels.len());
            matrix.multiply(s, quantized.input(matrix, x), panels.clone(), tokens.clone(), sums, widened);

            let columns = panels.start * LANES..matrix.outputs.min(panels.end * LANES);
            let rows = tokens.clone().map(|token| {
                let start = token * width + first_column + columns.start;
                assert!(first_column + columns.end <= width);
                // SAFETY: no other task has these columns of this token, and this task drops them before the next.
                unsafe { out.slice(start..start + columns.len()) }
            });
            let merge = if index == first_part { merge } else { Merge::Multiply };
            let bias = bias.map(|bias| &bias[columns.clone()]);
            finish(s, sums, bias, activations.get(index).copied().unwrap_or(Activation::Identity), merge, rows);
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

/// `rows ← merge(rows, activation(sums + bias))`.
fn finish<'a, S: Simd>(
    s: S,
    sums: &mut [Sums],
    bias: Option<&[f32]>,
    activation: Activation,
    merge: Merge,
    rows: impl ExactSizeIterator<Item = &'a mut [f32]>,
) {
    kernel!(s, {
        let sums = sums.as_flattened_mut();
        let stride = sums.len() / rows.len();
        if let Some(bias) = bias {
            for y in sums.chunks_exact_mut(stride) {
                s.update(&mut y[..bias.len()], [bias], inlined!(|y, [bias]: [S::F; 1]| s.add(y, bias)));
            }
        }
        if activation != Activation::Identity {
            s.update(sums, [], inlined!(|y, _| math::activate(s, activation, y)));
        }
        for (out, y) in rows.zip(sums.chunks_exact(stride)) {
            match merge {
                Merge::Store => s.update(out, [y], inlined!(|_, [y]: [S::F; 1]| y)),
                Merge::Add => s.update(out, [y], inlined!(|out, [y]: [S::F; 1]| s.add(out, y))),
                Merge::Multiply => s.update(out, [y], inlined!(|out, [y]: [S::F; 1]| s.mul(out, y))),
            }
        }
    });
}
