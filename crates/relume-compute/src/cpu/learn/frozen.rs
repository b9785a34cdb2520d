//! Products with a matrix that stays packed as inference has it: `x · Wᵀ`, and `dy · W` for the way back.
//!
//! A block's scale belongs to one output and 32 inputs, so it cannot be taken out of a sum over outputs. On the way
//! back a task therefore turns the blocks that it is about to use, and rounds them to int8 in blocks of 32 outputs.
//! They stay in its cache while hundreds of tokens pass, and both directions run on the integer micro-kernel.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};
use relume_tensor::{DType, GROUP, Quantization};

use super::product::Place;
use super::{Activations, Learner, MatrixView};
use crate::Backend;
use crate::cpu::float::Element;
use crate::cpu::integer::Operands;
use crate::cpu::isa::dispatch;
use crate::cpu::layout::{Codes, Layout, Packer, byte_zero};
use crate::cpu::matrix::{Input, Matrix, Packed, Rounding};
use crate::cpu::memory::Scratch;
use crate::cpu::pairs::Pairs;
use crate::cpu::pool::Disjoint;
use crate::cpu::simd::math::ROUNDER;
use crate::cpu::simd::{LANES, Simd, kernel};
use crate::cpu::tiles::{GROUP_PANELS, Sums};
use crate::cpu::{Local, Workers};

/// The columns of a task: the widest tile.
const COLUMNS: usize = GROUP_PANELS * LANES;
/// The most tokens of a task on the way forward, so that they stay in L2.
const TOKENS: usize = 264;
/// The same on the way back, where turning a weight takes about as long as multiplying it with forty.
const TOKENS_BACK: usize = 768;
/// The outputs whose blocks a task turns at once: 140 KB.
const TURNED_OUTPUTS: usize = 2048;
/// The outputs of a float matrix that are in f32 at once.
const WIDENED_OUTPUTS: usize = 512;
/// A task reads a few lines of each panel, which the processor does not fetch ahead by itself.
const PANELS_AHEAD: usize = 4;

impl Learner {
    /// The bytes of a frozen matrix of this stored type and `[outputs, inputs]`.
    pub fn packed_bytes(&self, dtype: DType, [outputs, inputs]: [usize; 2], quantize: Option<Quantization>) -> usize {
        let (weights, options) = (outputs.next_multiple_of(LANES) * inputs, &self.cpu.options);
        let bytes = |dtype: DType| match dtype {
            DType::Blocks(blocks) => match Layout::of(blocks).filter(|_| !options.exact) {
                Some(layout) => weights / (LANES * GROUP) * layout.block_bytes(),
                None => weights / blocks.weights() * blocks.bytes(),
            },
            DType::F16 | DType::BF16 => 2 * weights,
            _ => (if options.bf16 { 2 } else { 4 }) * weights,
        };
        let quantized = quantize.filter(|_| inputs.is_multiple_of(GROUP)).map(|to| bytes(DType::Blocks(to.blocks())));
        bytes(dtype).min(quantized.unwrap_or(usize::MAX))
    }

    /// `out[i] = table[ids[i]]`.
    pub fn gather_frozen(&self, table: &relume_tensor::Tensor, ids: &[u32], out: &mut Activations) {
        self.cpu.gather(table, ids, &mut out.0);
    }

    /// `out = x · Wᵀ`, or `out += x · Wᵀ`. The rows of `out` are `stride` apart.
    pub fn multiply_frozen(&mut self, x: MatrixView<'_>, w: &Matrix, out: &mut [f32], stride: usize, adds: bool) {
        assert!(!x.transposed && x.columns == w.inputs && w.outputs <= stride);
        let (workers, out) = (&mut self.cpu.engine().workers, Disjoint::new(out));
        let out = Target { place: Place::new(&out, stride), shape: [x.rows, w.outputs], adds };
        dispatch!(self.cpu.kernels, s => {
            let rounded = w.rounding().map_or(&[][..], |rounding| round(s, workers, rounding, x, &mut self.upright));
            let x = Input { floats: x.values, stride: x.stride, rounded };
            out.fill(s, workers, [TOKENS, w.inputs], |tokens, panels, sums, [widened, _]| {
                w.multiply(s, x, panels, tokens, sums, widened);
            });
        });
    }

    /// `out = dy · W`, or `out += dy · W`. The rows of `out` are `stride` apart.
    pub fn multiply_frozen_back(&mut self, dy: MatrixView<'_>, w: &Matrix, out: &mut [f32], stride: usize, adds: bool) {
        assert!(!dy.transposed && dy.columns == w.outputs && w.inputs <= stride);
        let is_integer = matches!(w.packed, Packed::Integers(..));
        let most = if is_integer { TURNED_OUTPUTS } else { WIDENED_OUTPUTS };
        let depth = w.outputs.div_ceil(w.outputs.div_ceil(most)).next_multiple_of(GROUP);
        let mut room = std::mem::take(&mut self.widened);
        for first in (0..w.outputs).step_by(depth) {
            let (outputs, adds) = (first..w.outputs.min(first + depth), adds || first > 0);
            let dy = dy.columns(outputs.clone());
            if let Packed::Integers(packer, _) = &w.packed {
                let (workers, out) = (&mut self.cpu.engine().workers, Disjoint::new(out));
                let out = Target { place: Place::new(&out, stride), shape: [dy.rows, w.inputs], adds };
                dispatch!(self.cpu.kernels, s => back_in_integers(s, workers, dy, (w, packer), first, &mut room, out));
            } else {
                let rows =
                    dispatch!(self.cpu.kernels, s => widen(s, &mut self.cpu.engine().workers, w, outputs, &mut room));
                self.multiply(dy, rows, out, stride, adds);
            }
        }
        self.widened = room;
    }
}

/// The result of a product.
struct Target<'a> {
    place: Place<'a>,
    shape: [usize; 2],
    adds: bool,
}

impl Target<'_> {
    /// `product` is given some tokens and panels, fills their sums, and has two kinds of room to work in.
    fn fill<S: Simd>(
        &self,
        s: S,
        workers: &mut Workers,
        [most_tokens, depth]: [usize; 2],
        product: impl Fn(Range<usize>, Range<usize>, &mut [Sums], [&mut Scratch; 2]) + Sync,
    ) {
        let [rows, columns] = self.shape;
        let (groups, block) =
            (columns.div_ceil(COLUMNS), rows.div_ceil(rows.div_ceil(most_tokens)).next_multiple_of(12));
        workers.run(rows.div_ceil(block) * groups, rows * depth * columns, |task, local| {
            let (row, column) = (task / groups * block, task % groups * COLUMNS);
            let (tokens, width) = (row..rows.min(row + block), COLUMNS.min(columns - column));
            let Local { sums, widened, patches, .. } = local;
            let (count, place, adds) = (width.div_ceil(LANES), self.place.at(0, column), self.adds);
            let sums = sums.take(tokens.len() * count);
            product(tokens.clone(), column / LANES..column / LANES + count, sums, [widened, patches]);
            // SAFETY: no other task has these columns of these rows.
            unsafe { place.write(s, tokens, width, sums, adds) };
        });
    }
}

/// Rounds each row, with zeros after it up to a whole block.
fn round<'a, S: Simd>(
    s: S,
    workers: &mut Workers,
    rounding: Rounding,
    x: MatrixView<'_>,
    room: &'a mut Scratch,
) -> &'a [u8] {
    let width = if rounding == Rounding::Pairs { x.columns } else { x.columns.next_multiple_of(GROUP) };
    let rounded = room.take(x.rows * rounding.row_bytes(width));
    workers.run_rows(rounded, rounding.row_bytes(width), 4 * x.rows * width, |index, out, local| {
        if width == x.columns {
            return rounding.round(s, x.row(index), out);
        }
        let padded = local.scores.take(width);
        padded[..x.columns].copy_from_slice(x.row(index));
        padded[x.columns..].fill(0.0);
        rounding.round(s, padded, out);
    });
    rounded
}

/// `dy` has the outputs from `first_output` on.
fn back_in_integers<S: Simd>(
    s: S,
    workers: &mut Workers,
    dy: MatrixView<'_>,
    (w, packer): (&Matrix, &Packer),
    first_output: usize,
    room: &mut Scratch,
    out: Target<'_>,
) {
    let bytes = &Packer::new::<S>(Quantization::Q8.blocks()).expect("its codes are integers");
    let x = cast_slice(round(s, workers, Rounding::Blocks(bytes.layout), dy, room));
    let (blocks, size) = (dy.columns.div_ceil(GROUP), bytes.layout.block_bytes());
    out.fill(s, workers, [TOKENS_BACK, dy.columns], |tokens, panels, sums, [unpacked, turned]| {
        let turned = turned.take::<u8>(panels.len() * blocks * size);
        let mut floats = [[[0.0; LANES]; GROUP]; 2];
        for block in 0..blocks {
            for pair in (0..panels.len()).step_by(2) {
                for (half, floats) in floats.iter_mut().enumerate() {
                    widen_block(
                        s,
                        w,
                        packer,
                        [first_output / LANES + 2 * block + half, (panels.start + pair) / 2],
                        floats,
                    );
                }
                for half in 0..2 {
                    let out = &mut turned[((pair + half) * blocks + block) * size..][..size];
                    turn(s, floats.each_ref().map(|floats| &floats.as_chunks().0[half]), out);
                }
            }
        }
        Operands { packer: bytes, panels: turned, x, blocks }.multiply(s, 0..panels.len(), tokens, sums, unpacked);
    });
}

/// A vector of sixteen outputs for each input of a block. A panel beyond the last is zeros.
fn widen_block<S: Simd>(s: S, w: &Matrix, packer: &Packer, [panel, index]: [usize; 2], out: &mut [Sums; GROUP]) {
    let (layout, size) = (packer.layout, packer.layout.block_bytes());
    let panel_bytes = w.inputs / GROUP * size;
    if panel >= w.panels() {
        return out.fill([0.0; LANES]);
    }
    let block = &w.bytes()[panel * panel_bytes + index * size..][..size];
    kernel!(s, {
        for line in block.chunks(64) {
            s.prefetch(line.as_ptr().wrapping_add(PANELS_AHEAD * panel_bytes));
        }
        let is_signed = S::SIGNED_WEIGHTS && matches!(layout.codes, Codes::Bytes | Codes::Indices);
        let (rounder, is_affine) = (s.to_bits(s.splat(ROUNDER)), layout.is_affine());
        let zero = s.splat(if is_affine { ROUNDER } else { ROUNDER + layout.zero::<S>() });
        for half in 0..2 {
            let part = half % layout.parts();
            let scale = layout.scale_vector(s, block, part);
            let least = if is_affine { layout.scale_vector(s, block, layout.parts() + part) } else { s.splat(0.0) };
            for step in 0..4 {
                let codes = layout.code_vector(s, block, &packer.table, half, step);
                for byte in 0..4 {
                    let code = s.shift_right(codes, 8 * byte as u32);
                    let [low, sign, whole] = [0x7f, 0x80, 0xff];
                    let level = if is_signed {
                        let sign = s.as_float(s.or(s.and(code, s.splat_bits(sign)), rounder));
                        s.sub(s.as_float(s.or(s.and(code, s.splat_bits(low)), rounder)), sign)
                    } else {
                        s.sub(s.as_float(s.or(s.and(code, s.splat_bits(whole)), rounder)), zero)
                    };
                    s.store(s.mul_add(level, scale, least), &mut out[LANES * half + 4 * step + byte]);
                }
            }
        }
    });
}

/// Makes a block of bytes, with a lane for each of sixteen inputs, from those inputs of two panels.
fn turn<S: Simd>(s: S, panels: [&[Sums; LANES]; 2], out: &mut [u8]) {
    let (codes, scales) = out.split_at_mut(GROUP * LANES);
    let (codes, scales): (&mut [[u8; 4 * LANES]], &mut [[f16; LANES]]) =
        (cast_slice_mut(codes), cast_slice_mut(scales));
    kernel!(s, {
        let (mut outputs, mut reach) = ([[s.splat(0.0); LANES]; 2], s.splat(0.0));
        for half in 0..2 {
            for input in 0..LANES {
                outputs[half][input] = s.load(&panels[half][input]);
            }
            s.transpose(&mut outputs[half]);
            for output in 0..LANES {
                reach = s.max(reach, s.abs(outputs[half][output]));
            }
        }
        // A little over a 127th, so that no rounding to f16 takes a code out of its byte, or the scale to zero.
        s.store_f16(s.mul_add(reach, s.splat(1.001 / 127.0), s.splat(6e-8)), &mut scales[0]);
        let (step, rounder) = (s.div(s.splat(1.0), s.load_f16(&scales[0])), s.splat(ROUNDER + byte_zero::<S>() as f32));
        for vector in 0..GROUP / 4 {
            let mut word = s.splat_bits(0);
            for byte in 0..4 {
                let code = s.to_bits(s.mul_add(outputs[vector / 4][vector % 4 * 4 + byte], step, rounder));
                word = s.or(word, s.shift_left(s.and(code, s.splat_bits(0xff)), 8 * byte as u32));
            }
            let mut lanes = [0.0; LANES];
            s.store(s.as_float(word), &mut lanes);
            codes[vector] = bytemuck::cast(lanes);
        }
    });
}

/// Some rows of a matrix that is not multiplied in integers, in f32. The first starts a panel.
fn widen<'a, S: Simd>(
    s: S,
    workers: &mut Workers,
    w: &Matrix,
    outputs: Range<usize>,
    room: &'a mut Scratch,
) -> MatrixView<'a> {
    let vectors = w.inputs.div_ceil(LANES) | 1;
    let rows = room.take::<Sums>(outputs.len().next_multiple_of(LANES) * vectors);
    workers.run_rows(rows, LANES * vectors, 2 * outputs.len() * w.inputs, |index, out, local| {
        let (panel, floats) = (outputs.start / LANES + index, local.widened.take::<Sums>(w.inputs));
        match &w.packed {
            Packed::F32(pages) => widen_panel::<S, f32>(s, pages.get(), panel, floats),
            Packed::F16(pages) => widen_panel::<S, f16>(s, pages.get(), panel, floats),
            Packed::BF16(pages) => widen_panel::<S, bf16>(s, pages.get(), panel, floats),
            Packed::Pairs(pages) => {
                let pairs = &pages.get::<Pairs>()[panel * w.inputs.div_ceil(2)..];
                for (input, out) in floats.iter_mut().enumerate() {
                    *out = pairs[input / 2].map(|pair| f32::from_bits(pair >> (input % 2 * 16) << 16));
                }
            }
            Packed::Stored(tensor) => {
                for (row, out) in (panel * LANES..w.outputs).zip(out.chunks_exact_mut(vectors)) {
                    kernel!(s, { tensor.dtype().decode(tensor.row(row), &mut out.as_flattened_mut()[..w.inputs]) });
                }
                return;
            }
            Packed::Integers(..) => unreachable!("those are turned as they are"),
        }
        MatrixView::new(floats.as_flattened(), LANES).turned().copy(s, out, vectors, 1);
    });
    MatrixView::new(rows.as_flattened(), vectors * LANES).rows(0..outputs.len()).columns(0..w.inputs)
}

fn widen_panel<S: Simd, E: Element>(s: S, all: &[[E; LANES]], panel: usize, out: &mut [Sums]) {
    kernel!(s, {
        for (from, to) in all[panel * out.len()..].iter().zip(out) {
            s.store(E::widen(s, from), to);
        }
    });
}
