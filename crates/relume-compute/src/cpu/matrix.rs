//! A packed matrix, and which kernel multiplies it.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};
use relume_tensor::{GROUP, Tensor};

use super::activations::{self, Activations};
use super::argmax::Screen;
use super::fetch::Region;
use super::float::{Element, FloatProduct};
use super::integer::Operands;
use super::layout::{Layout, Packer};
use super::memory::{Pages, Scratch};
use super::pack;
use super::pairs::{self, NATIVE, PairProduct, WIDENED};
use super::simd::{LANES, Simd, kernel};
use super::tiles::{GROUP_PANELS, Pass, Product, Sums, multiply};

/// For more tokens than this, sixteen-bit weights are widened once, and not in the registers of every tile.
const WORTH_WIDENING: usize = 12;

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
    /// Multiplied in bf16.
    Pairs(Pages),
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
    /// The same rows without gaps, in the matrix's [`Rounding`] if it has one.
    pub rounded: &'a [u8],
}

/// What activations are turned into for a matrix.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rounding {
    Blocks(Layout),
    Pairs,
}

impl Rounding {
    /// A small number of its own.
    pub fn index(self) -> usize {
        if let Self::Blocks(layout) = self { layout.index() } else { Layout::ALL.len() }
    }

    pub fn row_bytes(self, inputs: usize) -> usize {
        match self {
            Self::Blocks(_) => inputs / GROUP * size_of::<Activations>(),
            Self::Pairs => inputs.div_ceil(2) * size_of::<u32>(),
        }
    }

    pub fn round<S: Simd>(self, s: S, row: &[f32], out: &mut [u8]) {
        match self {
            Self::Blocks(layout) => activations::quantize(s, layout, row, cast_slice_mut(out)),
            Self::Pairs => pairs::round(s, row, cast_slice_mut(out)),
        }
    }
}

impl Matrix {
    pub(super) fn panels(&self) -> usize {
        self.outputs.div_ceil(LANES)
    }

    pub(super) fn rounding(&self) -> Option<Rounding> {
        match &self.packed {
            Packed::Integers(packer, _) => Some(Rounding::Blocks(packer.layout)),
            Packed::Pairs(_) => Some(Rounding::Pairs),
            _ => None,
        }
    }

    pub(super) fn bytes(&self) -> &[u8] {
        match &self.packed {
            Packed::F32(pages) | Packed::F16(pages) | Packed::BF16(pages) => pages.get(),
            Packed::Pairs(pages) | Packed::Integers(_, pages) => pages.get(),
            Packed::Stored(tensor) => tensor.bytes(),
        }
    }

    /// Where the panels lie, from this one on.
    pub(super) fn region(&self, panel: usize) -> Region {
        Region::of(self.bytes(), self.bytes().len() / self.panels()).skip_panels(panel)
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
            Packed::F32(_) => self.floats::<S, f32>(s, x, panels, tokens, out, scratch),
            Packed::F16(_) => self.floats::<S, f16>(s, x, panels, tokens, out, scratch),
            Packed::BF16(_) => self.floats::<S, bf16>(s, x, panels, tokens, out, scratch),
            Packed::Pairs(_) => {
                if const { S::MAY_HAVE_BF16 } && s.has_bf16() {
                    return self.pairs::<S, NATIVE>(s, x, panels, tokens, out);
                }
                self.pairs::<S, WIDENED>(s, x, panels, tokens, out);
            }
            Packed::Integers(packer, pages) => {
                let operands =
                    Operands { packer, panels: pages.get(), x: cast_slice(x.rounded), blocks: self.inputs / GROUP };
                operands.multiply(s, panels, tokens, out, scratch);
            }
            Packed::Stored(tensor) => {
                let widened = pack::widen_panels(s, tensor, panels.clone(), scratch);
                let product =
                    FloatProduct { x_stride: x.stride, ..FloatProduct::dense(widened, x.floats, self.inputs) };
                multiply(s, product, 0..panels.len(), tokens, Pass::IN_CACHE, out);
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
        let rows = x.len() / self.inputs;
        let rounded = self.rounding().map_or(&[][..], |rounding| {
            let row_bytes = rounding.row_bytes(self.inputs);
            let rounded = rounded.take(rows * row_bytes);
            x.chunks_exact(self.inputs)
                .zip(rounded.chunks_exact_mut(row_bytes))
                .for_each(|(row, out)| rounding.round(s, row, out));
            rounded
        });
        let input = Input { floats: x, stride: self.inputs, rounded };
        for first in (0..self.panels()).step_by(GROUP_PANELS) {
            let panels = first..self.panels().min(first + GROUP_PANELS);
            let sums = sums.take(rows * panels.len());
            self.multiply(s, input, panels.clone(), 0..rows, sums, widened);
            take(first * LANES..self.outputs.min(panels.end * LANES), sums);
        }
    }

    fn floats<S: Simd, E: Element>(
        &self,
        s: S,
        x: Input<'_>,
        panels: Range<usize>,
        tokens: Range<usize>,
        out: &mut [Sums],
        scratch: &mut Scratch,
    ) {
        let whole = FloatProduct::<E> {
            x_stride: x.stride,
            ..FloatProduct::dense(cast_slice(self.bytes()), x.floats, self.inputs)
        };
        let (count, is_many) = (panels.len(), tokens.len() > WORTH_WIDENING);
        for (stretch, pass) in self.passes::<S, FloatProduct<E>>(&panels, tokens.len(), self.inputs) {
            let (first, depth) = (stretch.start, stretch.len());
            let stored = FloatProduct { panels: &whole.panels[first..], x: &x.floats[first..], depth, ..whole };
            if !is_many || size_of::<E>() == size_of::<f32>() {
                multiply(s, stored, panels.clone(), tokens.clone(), pass, out);
                continue;
            }
            let widened = scratch.take::<Sums>(count * depth);
            for (panel, out) in panels.clone().zip(widened.chunks_exact_mut(depth)) {
                kernel!(s, {
                    for (from, to) in stored.panels[panel * stored.panel_stride..].iter().zip(out) {
                        s.store(E::widen(s, from), to);
                    }
                });
            }
            let product = FloatProduct { x_stride: x.stride, ..FloatProduct::dense(widened, stored.x, depth) };
            multiply(s, product, 0..count, tokens.clone(), pass, out);
        }
    }

    fn pairs<S: Simd, const KIND: u8>(
        &self,
        s: S,
        x: Input<'_>,
        panels: Range<usize>,
        tokens: Range<usize>,
        out: &mut [Sums],
    ) {
        let (all, x, stride): (&[_], &[_], _) =
            (cast_slice(self.bytes()), cast_slice(x.rounded), self.inputs.div_ceil(2));
        for (stretch, pass) in self.passes::<S, PairProduct<KIND>>(&panels, tokens.len(), stride) {
            let product = PairProduct::<KIND> {
                panels: &all[stretch.start..],
                panel_stride: stride,
                x: &x[stretch.start..],
                x_stride: stride,
                depth: stretch.len(),
            };
            multiply(s, product, panels.clone(), tokens.clone(), pass, out);
        }
    }

    /// One for a lone row of tiles, which streams through its panels, and else one for each stretch of `depth`.
    fn passes<S: Simd, K: Product<S>>(
        &self,
        panels: &Range<usize>,
        tokens: usize,
        depth: usize,
    ) -> impl Iterator<Item = (Range<usize>, Pass)> + use<S, K> {
        let (own, count, is_lone) = (self.region(panels.start), panels.len(), tokens <= K::PANELS.len());
        let most = if is_lone { depth } else { Pass::longest_stretch(tokens) };
        Pass::stretches(own, count, depth, most)
            .map(move |(stretch, pass)| (stretch, if is_lone { Pass::whole::<S, K>(own, count, tokens) } else { pass }))
    }
}
