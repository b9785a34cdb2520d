//! A packed matrix, and which kernel multiplies it.

use std::ops::Range;

use half::{bf16, f16};
use relume_tensor::{GROUP, Tensor};

use super::best::Screen;
use super::float::{Element, FloatProduct};
use super::integer::{self, Activations, Operands};
use super::layout::{Layout, Packer};
use super::memory::{Pages, Scratch};
use super::pack;
use super::simd::{LANES, Simd};
use super::tiles::{GROUP_PANELS, Sums, multiply};

pub struct Matrix {
    pub(super) outputs: usize,
    pub(super) inputs: usize,
    pub(super) packed: Packed,
    pub(super) screen: Option<Box<Screen>>,
}

pub enum Packed {
    F32(Pages),
    F16(Pages),
    BF16(Pages),
    Integers(Packer, Pages),
    /// Blocks as they were stored, widened a few panels at a time: exact, and slow for few tokens.
    Stored(Tensor),
}

/// The rows that a matrix is multiplied with.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub floats: &'a [f32],
    /// From one row of `floats` to the next.
    pub stride: usize,
    /// The same rows without gaps, for the matrix's layout, if it has one.
    pub quantized: &'a [Activations],
}

impl Matrix {
    pub(super) fn panels(&self) -> usize {
        self.outputs.div_ceil(LANES)
    }

    pub(super) fn layout(&self) -> Option<Layout> {
        if let Packed::Integers(packer, _) = &self.packed { Some(packer.layout) } else { None }
    }

    /// The bytes that the kernel reads for a panel.
    pub(super) fn panel_bytes(&self) -> usize {
        match &self.packed {
            Packed::F32(_) | Packed::Stored(_) => self.inputs * LANES * 4,
            Packed::F16(_) | Packed::BF16(_) => self.inputs * LANES * 2,
            Packed::Integers(packer, _) => self.inputs / GROUP * packer.layout.block_bytes(),
        }
    }

    /// Fills `out`, which is `[tokens, panels]`.
    pub(super) fn multiply<S: Simd>(
        &self,
        s: S,
        x: Input<'_>,
        panels: Range<usize>,
        tokens: Range<usize>,
        out: &mut [Sums],
        scratch: &mut Scratch,
    ) {
        match &self.packed {
            Packed::F32(pages) => multiply(s, self.floats::<f32>(pages.get(), x), panels, tokens, out),
            Packed::F16(pages) => multiply(s, self.floats::<f16>(pages.get(), x), panels, tokens, out),
            Packed::BF16(pages) => multiply(s, self.floats::<bf16>(pages.get(), x), panels, tokens, out),
            Packed::Integers(packer, pages) => {
                let operands = Operands { packer, panels: pages.get(), x: x.quantized, blocks: self.inputs / GROUP };
                operands.multiply(s, panels, tokens, out);
            }
            Packed::Stored(tensor) => {
                let widened = pack::widen_panels(s, tensor, panels.clone(), scratch);
                multiply(s, self.floats(widened, x), 0..panels.len(), tokens, out);
            }
        }
    }

    /// The whole product of a few rows, on this thread. `take` is handed each group of columns with its sums, which
    /// are `[rows, panels]`.
    pub(super) fn multiply_whole<S: Simd>(
        &self,
        s: S,
        x: &[f32],
        [sums, rounded, widened]: [&mut Scratch; 3],
        mut take: impl FnMut(Range<usize>, &mut [Sums]),
    ) {
        let quantized = rounded.take(self.layout().map_or(0, |_| x.len() / GROUP));
        if let Some(layout) = self.layout() {
            integer::quantize(s, layout, x, quantized);
        }
        let (input, rows) = (Input { floats: x, stride: self.inputs, quantized }, x.len() / self.inputs);
        for first in (0..self.panels()).step_by(GROUP_PANELS) {
            let panels = first..self.panels().min(first + GROUP_PANELS);
            let sums = sums.take(rows * panels.len());
            self.multiply(s, input, panels.clone(), 0..rows, sums, widened);
            take(first * LANES..self.outputs.min(panels.end * LANES), sums);
        }
    }

    fn floats<'a, E: Element>(&self, panels: &'a [[E; LANES]], x: Input<'a>) -> FloatProduct<'a, E> {
        FloatProduct { x_stride: x.stride, ..FloatProduct::dense(panels, x.floats, self.inputs) }
    }
}
