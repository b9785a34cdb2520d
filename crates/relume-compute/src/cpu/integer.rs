//! The micro-kernel for block-quantised weights, against activations rounded to int8 in blocks of 32.

use std::ops::Range;

use relume_tensor::GROUP;

use super::activations::Activations;
use super::fetch::{Ahead, Region};
use super::layout::{CODE_VECTOR, Layout, Packer};
use super::memory::Scratch;
use super::simd::math::ROUNDER;
use super::simd::{Simd, kernel};
use super::tiles::{Pass, Product, Sums, multiply, runs};

/// The unpacked blocks from one prefetch to the next.
const TURN: usize = 4;

/// Packed weights, and activations quantised for their layout.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    pub packer: &'a Packer,
    pub panels: &'a [u8],
    pub x: &'a [Activations],
    /// In a panel, and in a row of `x`.
    pub blocks: usize,
}

impl Operands<'_> {
    /// Fills `out`, which is `[tokens, panels]`.
    pub fn multiply<S: Simd>(
        self,
        s: S,
        panels: Range<usize>,
        tokens: Range<usize>,
        out: &mut [Sums],
        scratch: &mut Scratch,
    ) {
        macro_rules! for_layouts {
            ($($index:literal)*) => { [$(Self::in_layout::<S, $index, { Layout::widest_like($index) }>),*] };
        }
        const { assert!(Layout::ALL.len() == 8) };
        let in_layout = for_layouts!(0 1 2 3 4 5 6 7);
        in_layout[self.packer.layout.index()](self, s, panels, tokens, out, scratch);
    }

    /// A few tokens take the blocks as they lie. For more, each stretch is first unpacked to whole, aligned vectors,
    /// so that a tile has nothing to do but load and multiply. Layouts with the same kind of scales then share the
    /// tiles of the widest of them, `U`.
    fn in_layout<S: Simd, const L: usize, const U: usize>(
        self,
        s: S,
        panels: Range<usize>,
        tokens: Range<usize>,
        out: &mut [Sums],
        scratch: &mut Scratch,
    ) {
        let Self { packer: Packer { table, .. }, x, blocks, .. } = self;
        let (count, panel_bytes) = (panels.len(), blocks * Layout::ALL[L].block_bytes());
        let packed = IntegerProduct::<L, false> {
            table,
            panels: &self.panels[panels.start * panel_bytes..],
            blocks,
            x,
            x_stride: blocks,
        };
        let own = Region::of(packed.panels, panel_bytes);
        if tokens.len() <= <IntegerProduct<L, false> as Product<S>>::PANELS.len() {
            let pass = Pass::whole::<S, IntegerProduct<L, false>>(own, count, tokens.len());
            return multiply(s, packed, 0..count, tokens, pass, out);
        }
        for (stretch, pass) in Pass::stretches(own, count, blocks, Pass::longest_stretch(tokens.len()) / GROUP) {
            let panels = scratch.take(count * stretch.len() * IntegerProduct::<L, true>::BLOCK);
            packed.unpack(s, stretch.clone(), panels);
            let (x, x_stride, blocks, tokens) = (&x[stretch.start..], blocks, stretch.len(), tokens.clone());
            if const { S::PAIRS_SATURATE && Layout::ALL[L].is_narrow() } {
                let narrow = IntegerProduct::<L, true> { table, panels, blocks, x, x_stride };
                multiply(s, narrow, 0..count, tokens, pass, out);
            } else {
                let shared = IntegerProduct::<U, true> { table, panels, blocks, x, x_stride };
                multiply(s, shared, 0..count, tokens, pass, out);
            }
        }
    }
}

/// `L` is an index into [`Layout::ALL`]. An `UNPACKED` block has a byte for each code, and its scales in f32.
#[derive(Clone, Copy)]
struct IntegerProduct<'a, const L: usize, const UNPACKED: bool> {
    table: &'a [u8; 16],
    panels: &'a [u8],
    /// In a panel.
    blocks: usize,
    x: &'a [Activations],
    x_stride: usize,
}

impl<const L: usize, const UNPACKED: bool> IntegerProduct<'_, L, UNPACKED> {
    const LAYOUT: Layout = Layout::ALL[L];
    const BLOCK: usize =
        if UNPACKED { (8 + Self::LAYOUT.scale_vectors()) * CODE_VECTOR } else { Self::LAYOUT.block_bytes() };

    #[inline(always)]
    fn codes<S: Simd>(self, s: S, block: &[u8], half: usize, step: usize) -> S::I {
        match UNPACKED {
            true => s.load_bytes(&block.as_chunks().0[4 * half + step]),
            false => Self::LAYOUT.code_vector(s, block, self.table, half, step),
        }
    }

    #[inline(always)]
    fn scales<S: Simd>(s: S, block: &[u8], which: usize) -> S::F {
        match UNPACKED {
            true => s.as_float(s.load_bytes(&block.as_chunks().0[8 + which])),
            false => Self::LAYOUT.scale_vector(s, block, which),
        }
    }

    /// Unpacks a stretch of as many panels as `out` holds.
    fn unpack<S: Simd>(self, s: S, stretch: Range<usize>, out: &mut [u8]) {
        kernel!(s, {
            let vectors = 8 + Self::LAYOUT.scale_vectors();
            for (panel, out) in bytemuck::cast_slice_mut(out).chunks_exact_mut(stretch.len() * vectors).enumerate() {
                let blocks =
                    self.panels[(panel * self.blocks + stretch.start) * Self::BLOCK..].chunks_exact(Self::BLOCK);
                for (block, out) in blocks.zip(out.chunks_exact_mut(vectors)) {
                    for i in 0..8 {
                        s.store(s.as_float(self.codes(s, block, i / 4, i % 4)), &mut out[i]);
                    }
                    for which in 0..vectors - 8 {
                        s.store(Self::scales(s, block, which), &mut out[8 + which]);
                    }
                }
            }
        });
    }

    /// Adds the products of one half of a block to `dots`.
    #[inline(always)]
    fn dot_half<S: Simd, const P: usize, const T: usize>(
        self,
        s: S,
        w: [&[u8]; P],
        x: [&Activations; T],
        half: usize,
        dots: &mut [[S::I; P]; T],
    ) {
        let mut codes = [s.splat_bits(0); P];
        for step in 0..4 {
            for p in 0..P {
                codes[p] = self.codes(s, w[p], half, step);
            }
            for t in 0..T {
                let four = s.splat_bits(x[t].codes[4 * half + step]);
                for p in 0..P {
                    dots[t][p] = s.pin(match Self::LAYOUT.is_narrow() {
                        true => s.dot_nibbles(dots[t][p], codes[p], four),
                        false => s.dot_bytes(dots[t][p], codes[p], four),
                    });
                }
            }
        }
    }

    #[inline(always)]
    fn first_sum<S: Simd>(s: S, x: &Activations, which: usize) -> S::I {
        s.to_bits(s.splat(if Self::LAYOUT.is_affine() { ROUNDER } else { x.starts[which] }))
    }

    /// The integer sums before the first or second half of a block.
    #[inline(always)]
    fn start<S: Simd, const P: usize, const T: usize>(s: S, x: [&Activations; T], which: usize) -> [[S::I; P]; T] {
        let mut dots = [[s.splat_bits(0); P]; T];
        for t in 0..T {
            let start = Self::first_sum(s, x[t], which);
            dots[t] = [if Self::LAYOUT.is_narrow() { s.start_nibbles(start) } else { start }; P];
        }
        dots
    }

    /// Adds `dots` to `sums`, by the first or second scale of the block.
    #[inline(always)]
    fn settle<S: Simd, const P: usize, const T: usize>(
        s: S,
        w: [&[u8]; P],
        x: [&Activations; T],
        which: usize,
        dots: &[[S::I; P]; T],
        sums: &mut [[S::F; P]; T],
    ) {
        let mut scales = [s.splat(0.0); P];
        for p in 0..P {
            scales[p] = Self::scales(s, w[p], which);
        }
        for t in 0..T {
            let (scale, unbias) = (s.splat(x[t].scale), s.splat(x[t].unbias));
            for p in 0..P {
                let dot = match Self::LAYOUT.is_narrow() {
                    true => s.total_nibbles(dots[t][p], Self::first_sum(s, x[t], which)),
                    false => dots[t][p],
                };
                let dot = s.as_float(dot);
                let product = if S::FUSES { s.mul_add(dot, scale, unbias) } else { s.mul(s.add(dot, unbias), scale) };
                sums[t][p] = s.mul_add(product, scales[p], sums[t][p]);
                if Self::LAYOUT.is_affine() {
                    let mins = Self::scales(s, w[p], Self::LAYOUT.parts() + which);
                    sums[t][p] = s.mul_add(s.splat(x[t].starts[which]), mins, sums[t][p]);
                }
            }
        }
    }
}

impl<S: Simd, const L: usize, const UNPACKED: bool> Product<S> for IntegerProduct<'_, L, UNPACKED> {
    // A tile has two registers for each sum. Among those of twelve sums, 4 × 3 needs the fewest loads.
    const FITTING: &'static [usize] = match (S::ROOMY, UNPACKED) {
        (true, true) => &[4, 4, 4],
        (true, false) => &[4, 4, 2, 2, 2, 2],
        (false, true) => &[1, 1, 1, 1],
        (false, false) => &[2, 1, 1, 1],
    };

    fn turns(self) -> usize {
        if UNPACKED { self.blocks.div_ceil(TURN) } else { self.blocks }
    }

    #[inline(always)]
    fn tile<const P: usize, const T: usize>(
        self,
        s: S,
        [panel, token]: [usize; 2],
        ahead: &mut Ahead,
        sums: &mut [[S::F; P]; T],
    ) {
        let blocks = self.blocks;
        let panels: [_; P] = runs(self.panels, panel, blocks * Self::BLOCK, blocks * Self::BLOCK);
        let rows: [_; T] = runs(self.x, token, self.x_stride, blocks);
        for block in 0..blocks {
            let (mut w, mut x) = (panels, [&rows[0][block]; T]);
            for p in 0..P {
                // SAFETY: each panel was cut to so many blocks.
                w[p] = unsafe { panels[p].get_unchecked(block * Self::BLOCK..(block + 1) * Self::BLOCK) };
            }
            if !UNPACKED {
                ahead.along(panels, block, Self::BLOCK);
            } else if block % TURN == 0 {
                ahead.next();
            }
            for t in 0..T {
                x[t] = &rows[t][block];
            }
            let has_halves = Self::LAYOUT.parts() == 2;
            let mut dots = Self::start(s, x, 0);
            self.dot_half(s, w, x, 0, &mut dots);
            if has_halves {
                Self::settle(s, w, x, 0, &dots, sums);
                dots = Self::start(s, x, 1);
            }
            self.dot_half(s, w, x, 1, &mut dots);
            Self::settle(s, w, x, has_halves.into(), &dots, sums);
        }
    }
}
