//! Linear layers and convolutions: one dispatch for each piece of each part.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use relume_compute::{Activation, Backend, Convolution, Epilogue, Linear, Part, Slide};
use relume_tensor::GROUP;

use crate::Gpu;
use crate::buffer::{Buffer, View, offset_runs};
use crate::gpu::Launch;
use crate::kernel::{Ending, Kernel, NONE, THREADS, TILE_OUTPUTS};
use crate::weights::{Encoding, Matrix, PANEL};

/// The slices of a row: see `product.wgsl`.
const SLICES: usize = THREADS / PANEL;
/// Up to so many rows, tiles would leave most of a GPU idle.
const FEW_ROWS: usize = 24;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Product {
    matrix: [u32; 4],
    x: [u32; 2],
    gate: [u32; 2],
    out: [u32; 2],
    /// The image's size and the result's, then the stride, the dilation and the padding.
    geometry: [[u32; 2]; 5],
    rows: u32,
    inputs: u32,
    outputs: u32,
    slice: u32,
    bias: u32,
    bias_stride: u32,
    ending: u32,
    activation: u32,
    kernel_width: u32,
    first_patch: u32,
}

/// Where the rows of a product come from.
#[derive(Clone, Copy)]
enum Input<'a> {
    /// From this column onwards.
    Rows(&'a Buffer, usize),
    /// The buffer is in one piece, and holds the pixels of the images from this one onwards.
    Patches(&'a Convolution, &'a Buffer, usize),
}

/// What is added to a product before its activation.
#[derive(Clone, Copy)]
enum Bias<'a> {
    None,
    Columns(&'a <Gpu as Backend>::Vector),
    Rows(&'a Buffer),
}

/// Where the result of one part goes.
#[derive(Clone, Copy)]
struct Target<'a> {
    out: &'a Buffer,
    column: usize,
    gate: Option<&'a Buffer>,
    ending: Ending,
    activation: Activation,
}

impl Gpu {
    pub(crate) fn multiply(&self, linear: &Linear<Self>, x: &Buffer, epilogue: Epilogue<'_, Self>) {
        assert!(x.rows == 0 || linear.parts.iter().all(|part| part.matrix.shape[1] == x.width), "the inputs fit");
        for (part, target) in self.targets(linear, x.rows, epilogue) {
            self.product(part, Input::Rows(x, 0), 0..x.rows, target);
        }
    }

    pub(crate) fn multiply_apart(
        &self,
        linear: &Linear<Self>,
        activations: &[Activation],
        x: &Buffer,
        out: &mut Buffer,
    ) {
        let mut first = 0;
        for ((part, target), &activation) in self.targets(linear, x.rows, Epilogue::Store(out)).zip(activations) {
            assert!(first + part.matrix.shape[1] <= x.width, "the inputs are within the row");
            self.product(part, Input::Rows(x, first), 0..x.rows, Target { activation, ..target });
            first += part.matrix.shape[1];
        }
    }

    pub(crate) fn slide(
        &self,
        convolution: &Convolution,
        linear: &Linear<Self>,
        x: &Buffer,
        epilogue: Epilogue<'_, Self>,
    ) {
        let (&Convolution { size: [height, width], slides: [down, _] }, [lines, across]) =
            (convolution, convolution.output_size());
        let images = x.rows / (height * width);
        let targets = self.targets(linear, images * lines * across, epilogue);
        if x.is_whole() {
            let (input, rows) = (Input::Patches(convolution, x, 0), 0..images * lines * across);
            return targets.for_each(|(part, target)| self.product(part, input, rows.clone(), target));
        }
        // Line by line, with the pixels under the kernel brought together.
        let band = self.whole_buffer([down.extent().min(height) * width, x.width]);
        for line in 0..images * lines {
            let top = line % lines * down.stride;
            let [top, bottom] = [top, top + down.extent()].map(|edge| edge.saturating_sub(down.padding[0]).min(height));
            let first = (line / lines * height + top) * width;
            self.copy_between((x, [first, 0]), (&band, [0, 0]), [(bottom - top) * width, x.width]);
            let (input, rows) = (Input::Patches(convolution, &band, first), line * across..(line + 1) * across);
            targets.clone().for_each(|(part, target)| self.product(part, input, rows.clone(), target));
        }
    }

    /// Gives the output its shape, unless it is added to.
    fn targets<'a>(
        &self,
        linear: &'a Linear<Self>,
        rows: usize,
        epilogue: Epilogue<'a, Self>,
    ) -> impl Iterator<Item = (&'a Part<Self>, Target<'a>)> + Clone {
        let outputs = |parts: &[Part<Self>]| parts.iter().map(|part| part.matrix.shape[0]).sum();
        let (out, gate, ending, activations) = match epilogue {
            Epilogue::Store(out) => (out, None, Ending::Store, None),
            Epilogue::AddTo(out) => (out, None, Ending::Add, None),
            Epilogue::AddGated { gate, out } => (out, Some(gate), Ending::AddGated, None),
            Epilogue::Apply(activations, out) => (out, None, Ending::Store, Some(activations)),
        };
        let shape = [rows, outputs(if activations.is_some() { &linear.parts[..1] } else { &linear.parts })];
        match ending {
            Ending::Store => self.reshape(out, shape),
            _ => assert!(out.shape() == shape && gate.is_none_or(|gate| gate.shape() == shape), "the sum fits"),
        }
        let plain = Target { out, column: 0, gate, ending, activation: Activation::Identity };
        linear.parts.iter().enumerate().map(move |(index, part)| {
            let target = match activations {
                Some(all) if index == 0 => Target { activation: all[0], ..plain },
                Some(all) => Target { activation: all[index], ending: Ending::Multiply, ..plain },
                None => Target { column: outputs(&linear.parts[..index]), ..plain },
            };
            (part, target)
        })
    }

    fn product(&self, part: &Part<Self>, input: Input<'_>, rows: Range<usize>, target: Target<'_>) {
        let bias = part.bias.as_ref().map_or(Bias::None, Bias::Columns);
        let Some([a, b]) = &part.low_rank else { return self.dispatch(&part.matrix, bias, input, rows, target) };
        // LoRA's update joins the bias, which then differs from row to row.
        let [mut reduced, mut update] = [Buffer::default(), Buffer::default()];
        self.reshape(&mut reduced, [rows.end, a.shape[0]]);
        self.reshape(&mut update, [rows.end, b.shape[0]]);
        let into = |out| Target { out, column: 0, gate: None, ending: Ending::Store, activation: Activation::Identity };
        self.dispatch(a, Bias::None, input, rows.clone(), into(&reduced));
        self.dispatch(b, bias, Input::Rows(&reduced, 0), rows.clone(), into(&update));
        self.dispatch(&part.matrix, Bias::Rows(&update), input, rows, target);
    }

    fn dispatch(&self, matrix: &Matrix, bias: Bias<'_>, input: Input<'_>, rows: Range<usize>, target: Target<'_>) {
        let (Target { out, column, gate, ending, activation }, inputs) = (target, matrix.shape[1]);
        let by_row = if let Input::Rows(x, _) = input { x } else { out };
        let addend = if let Bias::Rows(addend) = bias { addend } else { out };
        for run in
            offset_runs(rows.len(), [by_row, out, gate.unwrap_or(out), addend].map(|buffer| (buffer, rows.start)))
        {
            let first = rows.start + run.start;
            let (x, convolution) = match input {
                Input::Rows(x, column) => (x.view(first).skip(column), None),
                // The kernel's sums wrap round, and come back to the pixels that the buffer holds.
                Input::Patches(convolution, x, pixel) => {
                    (View::new(x.view(0).memory, (pixel * x.width).wrapping_neg(), x.width), Some(convolution))
                }
            };
            let is_aligned = x.at.iter().all(|words| words % 4 == 0) && (convolution.is_some() || inputs % GROUP == 0);
            for piece in &matrix.pieces {
                let shape = [run.len(), piece.rows.len()];
                let (kernel, grid) = choose(matrix.encoding, is_aligned, convolution.is_some(), shape);
                let [gate, out] = [gate, Some(out)].map(|buffer| match buffer {
                    Some(buffer) => buffer.view(first).skip(column + piece.rows.start),
                    None => View::new(&self.blank, 0, 0),
                });
                let bias = match bias {
                    Bias::None => View::new(&self.blank, NONE as usize, 0),
                    Bias::Columns(vector) => View::new(&vector.memory, piece.rows.start, 0),
                    Bias::Rows(addend) => addend.view(first).skip(piece.rows.start),
                };
                let parameters = Product {
                    matrix: piece.layout,
                    x: x.at,
                    gate: gate.at,
                    out: out.at,
                    geometry: convolution.map(geometry).unwrap_or_default(),
                    rows: shape[0] as u32,
                    inputs: inputs as u32,
                    outputs: shape[1] as u32,
                    slice: inputs.div_ceil(GROUP * SLICES) as u32,
                    bias: bias.at[0],
                    bias_stride: bias.at[1],
                    ending: ending as u32,
                    activation: activation as u32,
                    kernel_width: convolution.map_or(0, |convolution| convolution.slides[1].kernel as u32),
                    first_patch: first as u32,
                };
                self.queue().foresee(shape[0] as u64 * shape[1] as u64 * inputs as u64);
                let reads = &[&piece.memory, &piece.memory, x.memory, bias.memory, gate.memory];
                self.run(Launch { kernel, reads, writes: &[out.memory], grid }, parameters);
            }
        }
    }
}

fn geometry(convolution: &Convolution) -> [[u32; 2]; 5] {
    let both = |field: fn(Slide) -> usize| convolution.slides.map(field);
    let steps = [both(|slide| slide.stride), both(|slide| slide.dilation), both(|slide| slide.padding[0])];
    [convolution.size, convolution.output_size(), steps[0], steps[1], steps[2]].map(|pair| pair.map(|n| n as u32))
}

/// The kernel for a result of `[rows, outputs]`, and its workgroups. They all give the same bits.
fn choose(encoding: Encoding, is_aligned: bool, patches: bool, [rows, outputs]: [usize; 2]) -> (Kernel, [usize; 2]) {
    if !patches && rows <= FEW_ROWS {
        let together = if rows == 1 { 1 } else { 4 };
        return (
            Kernel::Matvec { encoding, is_aligned, rows: together },
            [rows.div_ceil(together), outputs.div_ceil(PANEL)],
        );
    }
    let (threads, each) = (THREADS, 4);
    let grid = [rows.div_ceil(4 * threads / TILE_OUTPUTS * each), outputs.div_ceil(TILE_OUTPUTS)];
    (Kernel::Tiles { encoding, is_aligned, patches, threads, rows: each }, grid)
}
