//! The micro-kernel for block-quantised weights, against activations rounded to int8 in blocks of 32.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_mut};
use relume_tensor::GROUP;

use super::layout::{Codes, Layout, Packer, Scales};
use super::simd::math::ROUNDER;
use super::simd::{LANES, Simd, kernel};
use super::tiles::{self, Ahead, Product, Sums};

/// 32 activations of one token, made for one [`Layout`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Activations {
    /// Four signed bytes each.
    codes: [u32; GROUP / 4],
    /// In f32, because T5's activations overflow f16. Its two lowest bits are clear, so that `unbias` is exact.
    scale: f32,
    /// `-ROUNDER · scale`, or `-ROUNDER` where multiply-adds are not fused.
    unbias: f32,
    /// What the integer sum of each half starts at: the bits of `ROUNDER`, less the layout's zero times the codes.
    /// The sum is then a float as it stands, which saves converting it. An affine layout needs only the first, and
    /// has the activations' total in the second.
    starts: [f32; 2],
}

/// Rounds a row of activations.
pub fn quantize<S: Simd>(s: S, layout: Layout, x: &[f32], out: &mut [Activations]) {
    // Two unsigned bytes times two signed ones can overflow the 16 bits that AVX2 sums them in. They cannot if the
    // signed pair's sum is a byte too. That widens the step by a quarter, and saves moving signs in every product.
    let bound_pairs = S::PAIRS_SATURATE && matches!(layout.codes, Codes::Bytes | Codes::Indices);
    let start = move |codes: f32| ROUNDER - layout.zero() * codes;
    kernel!(s, {
        for (x, out) in x.as_chunks::<LANES>().0.as_chunks::<2>().0.iter().zip(out) {
            let mut halves = [s.load(&x[0]), s.load(&x[1])];
            let mut reach = s.max(s.abs(halves[0]), s.abs(halves[1]));
            if bound_pairs {
                for half in halves {
                    reach = s.max(reach, s.abs(s.add(half, s.swap_pairs(half))));
                }
            }
            let scale = (s.largest(reach) * (1.0 / 127.0)).max(f32::MIN_POSITIVE);
            let scale = f32::from_bits(scale.to_bits() & !3);
            let codes: &mut [[u8; LANES]; 2] = cast_mut(&mut out.codes);
            for half in 0..2 {
                let rounded = s.mul_add(halves[half], s.splat(scale.recip()), s.splat(ROUNDER));
                s.store_u8(s.to_bits(rounded), &mut codes[half]);
                halves[half] = s.sub(rounded, s.splat(ROUNDER));
            }
            let total = s.sum(s.add(halves[0], halves[1]));
            // A NaN among the activations reaches the result by way of the total.
            (out.scale, out.unbias) = (scale, 0.0 * total - ROUNDER * if S::FUSES { scale } else { 1.0 });
            out.starts = match layout.scales {
                Scales::Symmetric => [start(total), 0.0],
                Scales::Halves => [start(s.sum(halves[0])), start(s.sum(halves[1]))],
                Scales::Affine => [ROUNDER, scale * total],
            };
        }
    });
}

/// What [`quantize`] loses of `x`.
pub fn rounding_errors<S: Simd>(s: S, layout: Layout, x: &[f32], out: &mut [f32]) {
    for (x, out) in x.chunks_exact(GROUP).zip(out.chunks_exact_mut(GROUP)) {
        let mut block = [Activations::zeroed()];
        quantize(s, layout, x, &mut block);
        let (codes, scale): ([i8; GROUP], _) = (bytemuck::cast(block[0].codes), block[0].scale);
        out.iter_mut().zip(x).zip(codes).for_each(|((out, x), code)| *out = x - f32::from(code) * scale);
    }
}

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
    /// As [`tiles::multiply`].
    pub fn multiply<S: Simd>(self, s: S, panels: Range<usize>, tokens: Range<usize>, out: &mut [Sums]) {
        match self.packer.layout.index() {
            0 => tiles::multiply(s, IntegerProduct::<0>(self), panels, tokens, out),
            1 => tiles::multiply(s, IntegerProduct::<1>(self), panels, tokens, out),
            2 => tiles::multiply(s, IntegerProduct::<2>(self), panels, tokens, out),
            3 => tiles::multiply(s, IntegerProduct::<3>(self), panels, tokens, out),
            4 => tiles::multiply(s, IntegerProduct::<4>(self), panels, tokens, out),
            _ => tiles::multiply(s, IntegerProduct::<5>(self), panels, tokens, out),
        }
    }
}

/// `L` is an index into [`Layout::ALL`].
#[derive(Clone, Copy)]
struct IntegerProduct<'a, const L: usize>(Operands<'a>);

impl<const L: usize> IntegerProduct<'_, L> {
    const LAYOUT: Layout = Layout::ALL[L];
    const BLOCK: usize = Self::LAYOUT.block_bytes();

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
                codes[p] = Self::LAYOUT.code_vector(s, w[p], &self.0.packer.table, half, step);
            }
            for t in 0..T {
                let four = s.splat_bits(x[t].codes[4 * half + step]);
                for p in 0..P {
                    dots[t][p] = s.pin(match Self::LAYOUT.codes {
                        Codes::Nibbles => s.dot_nibbles(dots[t][p], codes[p], four),
                        _ => s.dot_bytes(dots[t][p], codes[p], four),
                    });
                }
            }
        }
    }

    /// The integer sums before the first or second half of a block.
    #[inline(always)]
    fn start<S: Simd, const P: usize, const T: usize>(s: S, x: [&Activations; T], which: usize) -> [[S::I; P]; T] {
        let mut dots = [[s.splat_bits(0); P]; T];
        for t in 0..T {
            let start = s.to_bits(s.splat(x[t].starts[which]));
            dots[t] = [if matches!(Self::LAYOUT.codes, Codes::Nibbles) { s.start_nibbles(start) } else { start }; P];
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
            scales[p] = Self::LAYOUT.scale_vector(s, w[p], which);
        }
        for t in 0..T {
            for p in 0..P {
                let dot = match Self::LAYOUT.codes {
                    Codes::Nibbles => s.total_nibbles(dots[t][p], s.to_bits(s.splat(x[t].starts[which]))),
                    _ => dots[t][p],
                };
                let (dot, scale, unbias) = (s.as_float(dot), s.splat(x[t].scale), s.splat(x[t].unbias));
                let product = if S::FUSES { s.mul_add(dot, scale, unbias) } else { s.mul(s.add(dot, unbias), scale) };
                sums[t][p] = s.mul_add(product, scales[p], sums[t][p]);
                if matches!(Self::LAYOUT.scales, Scales::Affine) {
                    sums[t][p] = s.mul_add(s.splat(x[t].starts[1]), Self::LAYOUT.scale_vector(s, w[p], 1), sums[t][p]);
                }
                sums[t][p] = s.as_float(s.pin(s.to_bits(sums[t][p])));
            }
        }
    }
}

impl<S: Simd, const L: usize> Product<S> for IntegerProduct<'_, L> {
    const PANELS: &'static [usize] = if S::ROOMY { &[4, 4, 2, 2, 2, 2] } else { &[2, 1, 1, 1] };

    fn bytes(self) -> (usize, usize) {
        (self.0.blocks * Self::BLOCK, Self::BLOCK)
    }

    #[inline(always)]
    fn tile<const P: usize, const T: usize>(self, s: S, panel: usize, token: usize, ahead: Ahead) -> [[S::F; P]; T] {
        let blocks = self.0.blocks;
        let (mut panels, mut rows) = ([self.0.panels; P], [&self.0.x[..blocks]; T]);
        for p in 0..P {
            panels[p] = &self.0.panels[(panel + p) * blocks * Self::BLOCK..];
        }
        for t in 0..T {
            rows[t] = &self.0.x[(token + t) * blocks..][..blocks];
        }

        let mut sums = [[s.splat(0.0); P]; T];
        for block in 0..blocks {
            let (mut w, mut x) = (panels, [&rows[0][block]; T]);
            for p in 0..P {
                w[p] = &panels[p][block * Self::BLOCK..][..Self::BLOCK];
            }
            ahead.fetch(s, panels, block, Self::BLOCK);
            for t in 0..T {
                x[t] = &rows[t][block];
            }
            let has_halves = matches!(Self::LAYOUT.scales, Scales::Halves);
            let mut dots = Self::start(s, x, 0);
            self.dot_half(s, w, x, 0, &mut dots);
            if has_halves {
                Self::settle(s, w, x, 0, &dots, &mut sums);
                dots = Self::start(s, x, 1);
            }
            self.dot_half(s, w, x, 1, &mut dots);
            Self::settle(s, w, x, has_halves.into(), &dots, &mut sums);
        }
        sums
    }
}
