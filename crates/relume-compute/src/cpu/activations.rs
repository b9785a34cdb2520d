//! Activations rounded to int8 in blocks of 32, for the integer micro-kernel.

use bytemuck::{Pod, Zeroable, cast_mut};
use relume_tensor::GROUP;

use super::layout::{Codes, Layout, Scales};
use super::simd::math::ROUNDER;
use super::simd::{LANES, Simd, inlined, kernel};

/// 32 activations of one token, made for one [`Layout`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Activations {
    /// Four signed bytes each.
    pub codes: [u32; GROUP / 4],
    /// In f32, because T5's activations overflow f16. Its two lowest bits are clear, so that `unbias` is exact.
    pub scale: f32,
    /// `-ROUNDER · scale`, or `-ROUNDER` where multiply-adds are not fused.
    pub unbias: f32,
    /// What the integer sum of each half starts at: the bits of `ROUNDER`, less the layout's zero times the codes.
    /// The sum is then a float as it stands, which saves converting it. An affine layout has no zero, and keeps here
    /// the activations' total over each part, which its minimums multiply.
    pub starts: [f32; 2],
}

/// Rounds a row of activations. Sixteen blocks go together, so that their scales are the lanes of one vector.
pub fn quantize<S: Simd>(s: S, layout: Layout, x: &[f32], out: &mut [Activations]) {
    // Two unsigned bytes times two signed ones can overflow the 16 bits that AVX2 sums them in. They cannot if the
    // signed pair's sum is a byte too. That widens the step by a quarter, and saves moving signs in every product.
    let bound_pairs = S::PAIRS_SATURATE && matches!(layout.codes, Codes::Bytes | Codes::Indices);
    kernel!(s, {
        let (zero, rounder, add) = (s.splat(0.0), s.splat(ROUNDER), inlined!(|a, b| s.add(a, b)));
        let start = inlined!(|codes| s.mul_add(codes, s.splat(-layout.zero::<S>()), rounder));
        let lanes = inlined!(|v| {
            let mut lanes = [0.0; LANES];
            s.store(v, &mut lanes);
            lanes
        });
        for (blocks, out) in x.as_chunks::<LANES>().0.as_chunks::<2>().0.chunks(LANES).zip(out.chunks_mut(LANES)) {
            let mut reaches = [zero; LANES];
            for (block, reach) in blocks.iter().zip(&mut reaches) {
                for half in block {
                    let half = s.load(half);
                    *reach = s.max(*reach, s.abs(half));
                    if bound_pairs {
                        *reach = s.max(*reach, s.abs(s.add(half, s.swap_pairs(half))));
                    }
                }
            }
            let reach = s.reduce_each(reaches, inlined!(|a, b| s.max(a, b)));
            let scale = s.max(s.mul(reach, s.splat(1.0 / 127.0)), s.splat(f32::MIN_POSITIVE));
            let scale = s.as_float(s.and(s.to_bits(scale), s.splat_bits(!3)));

            let (steps, mut firsts, mut wholes) = (lanes(s.div(s.splat(1.0), scale)), [zero; LANES], [zero; LANES]);
            for (i, (block, out)) in blocks.iter().zip(&mut *out).enumerate().take(LANES) {
                let (codes, mut halves): (&mut [[u8; LANES]; 2], _) = (cast_mut(&mut out.codes), [zero; 2]);
                for half in 0..2 {
                    let rounded = s.mul_add(s.load(&block[half]), s.splat(steps[i]), rounder);
                    s.store_u8(s.to_bits(rounded), &mut codes[half]);
                    halves[half] = s.sub(rounded, rounder);
                }
                (firsts[i], wholes[i]) = (halves[0], s.add(halves[0], halves[1]));
            }
            let total = s.reduce_each(wholes, add);
            // A NaN among the activations reaches the result by way of the total.
            let unbias = s.sub(s.mul(zero, total), if S::FUSES { s.mul(rounder, scale) } else { rounder });
            let starts = match layout.scales {
                Scales::Symmetric => [start(total), zero],
                Scales::Halves => {
                    let first = s.reduce_each(firsts, add);
                    [start(first), start(s.sub(total, first))]
                }
                Scales::Affine => [s.mul(scale, total), zero],
                Scales::AffineHalves => {
                    let first = s.reduce_each(firsts, add);
                    [s.mul(scale, first), s.mul(scale, s.sub(total, first))]
                }
            };
            let (scale, unbias, starts) = (lanes(scale), lanes(unbias), [lanes(starts[0]), lanes(starts[1])]);
            for (i, out) in out.iter_mut().enumerate().take(LANES) {
                (out.scale, out.unbias, out.starts) = (scale[i], unbias[i], [starts[0][i], starts[1][i]]);
            }
        }
    });
}

/// What [`quantize`] loses of `x`.
pub fn rounding_errors<S: Simd>(s: S, layout: Layout, x: &[f32], out: &mut [f32]) {
    for (x, out) in x.chunks(LANES * GROUP).zip(out.chunks_mut(LANES * GROUP)) {
        let mut blocks = [Activations::zeroed(); LANES];
        quantize(s, layout, x, &mut blocks[..x.len() / GROUP]);
        for ((x, out), block) in x.chunks_exact(GROUP).zip(out.chunks_exact_mut(GROUP)).zip(blocks) {
            let codes: [i8; GROUP] = bytemuck::cast(block.codes);
            out.iter_mut().zip(x).zip(codes).for_each(|((out, x), code)| *out = x - f32::from(code) * block.scale);
        }
    }
}
