//! Operations that take each value, or each pair, on its own.

use bytemuck::{Pod, Zeroable};
use relume_compute::LerpWeights;

use crate::Gpu;
use crate::buffer::{Buffer, View, chunks, runs};
use crate::chain::Step;
use crate::gpu::{Launch, striding};
use crate::kernel::{Kernel, Operation, THREADS};
use crate::queue::UPLOAD_WORDS;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Lerp {
    /// Both ends, and the weights.
    inputs: [[u32; 2]; 3],
    out: [u32; 2],
    rows: u32,
    width: u32,
    period: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Rope {
    angles: [u32; 2],
    x: [u32; 2],
    heads: u32,
    head_size: u32,
    pairs: u32,
}

impl Gpu {
    pub(crate) fn upload(&self, values: &[f32], width: usize, out: &mut Buffer) {
        self.reshape(out, [values.len().checked_div(width).unwrap_or(0), width]);
        for rows in out.pieces() {
            let (words, out) = (bytemuck::cast_slice(&values[rows.start * width..]), out.view(rows.start).memory);
            for range in chunks(0..rows.len() * width, UPLOAD_WORDS) {
                let step = Step { operation: Operation::Write, argument: 0, out, inputs: [out; 2], range };
                self.run_step(&words[step.range.clone()], step);
            }
        }
    }

    pub(crate) fn apply(&self, operation: Operation, argument: u32, inputs: &[&Buffer], out: &Buffer) {
        assert!(inputs.iter().all(|input| input.shape() == out.shape()), "the operands have one shape");
        for rows in out.pieces() {
            let inputs = [0, 1].map(|index| inputs.get(index).unwrap_or(&out).view(rows.start).memory);
            let (range, out) = (0..rows.len() * out.width, out.view(rows.start).memory);
            self.run_step(&[], Step { operation, argument, out, inputs, range });
        }
    }

    /// `out` has its shape.
    pub(crate) fn mix(&self, [from, to]: [&Buffer; 2], weights: LerpWeights<'_, Self>, out: &Buffer) {
        assert!(from.width == to.width && out.width.is_multiple_of(from.width), "the ends repeat along a row");
        for rows in runs([from, to, out, if let LerpWeights::Rows(weights) = weights { weights } else { out }]) {
            let weights = match weights {
                LerpWeights::Fixed(weights) => View::new(&weights.memory, 0, 0),
                LerpWeights::Rows(weights) => weights.view(rows.start),
            };
            let (inputs, result) = ([from.view(rows.start), to.view(rows.start), weights], out.view(rows.start));
            let (reads, grid) = (&inputs.map(|input| input.memory), [striding(rows.len() * out.width), 1]);
            let [rows, width, period] = [rows.len(), out.width, from.width].map(|number| number as u32);
            let parameters = Lerp { inputs: inputs.map(|input| input.at), out: result.at, rows, width, period };
            self.run(Launch { kernel: Kernel::Lerp, reads, writes: &[result.memory], grid }, parameters);
        }
    }

    pub(crate) fn turn(&self, angles: &Buffer, heads: usize, head_size: usize, x: &Buffer) {
        let pairs = angles.width / 2;
        assert!(2 * pairs <= head_size && heads * head_size <= x.width, "the pairs are within the row");
        for rows in (pairs > 0).then(|| runs([angles, x])).into_iter().flatten() {
            let (angles, x) = (angles.view(rows.start), x.view(rows.start));
            let grid = [(heads * pairs).div_ceil(THREADS), rows.len()];
            let [heads, head_size, pairs] = [heads, head_size, pairs].map(|number| number as u32);
            let launch = Launch { kernel: Kernel::Rope, reads: &[angles.memory], writes: &[x.memory], grid };
            self.run(launch, Rope { angles: angles.at, x: x.at, heads, head_size, pairs });
        }
    }
}
