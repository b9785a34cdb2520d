//! NEON with the dot-product instructions. A vector is four registers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;
use half::f16;

use super::{LANES, Simd};

#[derive(Clone, Copy, Debug)]
pub struct Neon {
    has_bf16: bool,
}

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then(|| Self { has_bf16: is_aarch64_feature_detected!("bf16") })
    }
}

type F = [float32x4_t; 4];
type I = [uint32x4_t; 4];

/// One expression on each quarter of its operands.
macro_rules! each {
    ($function:expr, $($operand:expr),*) => {
        proven!([
            $function($($operand[0]),*), $function($($operand[1]),*), $function($($operand[2]),*), $function($($operand[3]),*)
        ])
    };
}

/// Instructions whose intrinsics are not stable yet.
macro_rules! instruction {
    ($name:ident, $template:literal, $sum:ty) => {
        #[inline(always)]
        unsafe fn $name(mut sum: $sum, w: uint32x4_t, x: uint32x4_t) -> $sum {
            // SAFETY: it touches only these registers, and the caller knows that the processor has it.
            unsafe { asm!($template, inout(vreg) sum, in(vreg) w, in(vreg) x, options(pure, nomem, nostack, preserves_flags)) };
            sum
        }
    };
}

instruction!(sdot, ".arch_extension dotprod\nsdot {0:v}.4s, {1:v}.16b, {2:v}.16b", uint32x4_t);
instruction!(bfdot, ".arch_extension bf16\nbfdot {0:v}.4s, {1:v}.8h, {2:v}.8h", float32x4_t);

/// The halves are parted once for a whole tile, which leaves two multiplications.
#[inline]
#[target_feature(enable = "neon")]
fn dot_words(sums: uint32x4_t, w: uint32x4_t, x: uint32x4_t) -> uint32x4_t {
    let [sums, w, x]: [int32x4_t; 3] = cast([sums, w, x]);
    cast(vmlal_s16(vmlal_s16(sums, vmovn_s32(w), vmovn_s32(x)), vshrn_n_s32::<16>(w), vshrn_n_s32::<16>(x)))
}

#[inline(always)]
fn widened(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: every AArch64 has it, and it touches only these registers.
    unsafe { asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
    floats
}

#[inline(always)]
fn narrowed(floats: float32x4_t) -> uint16x4_t {
    let halves;
    // SAFETY: as in `widened`.
    unsafe { asm!("fcvtn {0:v}.4h, {1:v}.4s", lateout(vreg) halves, in(vreg) floats, options(pure, nomem, nostack)) };
    halves
}

#[inline]
#[target_feature(enable = "neon")]
fn transposed([a, b, c, d]: F) -> F {
    let (low, high) = ([vzip1q_f32(a, c), vzip1q_f32(b, d)], [vzip2q_f32(a, c), vzip2q_f32(b, d)]);
    [vzip1q_f32(low[0], low[1]), vzip2q_f32(low[0], low[1]), vzip1q_f32(high[0], high[1]), vzip2q_f32(high[0], high[1])]
}

#[rustfmt::skip]
impl Simd for Neon {
    type F = F;
    type I = I;

    const ROOMY: bool = false;
    const PAIRS_SATURATE: bool = false;
    const SIGNED_WEIGHTS: bool = true;
    const MAY_HAVE_BF16: bool = true;

    #[inline(never)] fn enter<R>(self, kernel: impl FnOnce() -> R) -> R { kernel() }

    #[inline(always)] fn splat(self, value: f32) -> F { [proven!(vdupq_n_f32(value)); 4] }
    #[inline(always)] fn load(self, from: &[f32; LANES]) -> F { cast(*from) }
    #[inline(always)] fn store(self, v: F, to: &mut [f32; LANES]) { *to = cast(v) }
    #[inline(always)] fn load_f16(self, from: &[f16; LANES]) -> F { cast::<_, [uint16x4_t; 4]>(*from).map(widened) }
    #[inline(always)] fn store_f16(self, v: F, to: &mut [f16; LANES]) { *to = cast(v.map(narrowed)) }

    #[inline(always)] fn add(self, a: F, b: F) -> F { each!(vaddq_f32, a, b) }
    #[inline(always)] fn sub(self, a: F, b: F) -> F { each!(vsubq_f32, a, b) }
    #[inline(always)] fn mul(self, a: F, b: F) -> F { each!(vmulq_f32, a, b) }
    #[inline(always)] fn div(self, a: F, b: F) -> F { each!(vdivq_f32, a, b) }
    #[inline(always)] fn mul_add(self, a: F, b: F, c: F) -> F { each!(vfmaq_f32, c, a, b) }
    // NEON's own maximum and minimum would also give a NaN in `a`.
    #[inline(always)] fn max(self, a: F, b: F) -> F { let a_wins = each!(vcgtq_f32, a, b); each!(vbslq_f32, a_wins, a, b) }
    #[inline(always)] fn min(self, a: F, b: F) -> F { let a_wins = each!(vcltq_f32, a, b); each!(vbslq_f32, a_wins, a, b) }
    #[inline(always)] fn swap_pairs(self, v: F) -> F { each!(vrev64q_f32, v) }
    #[inline(always)] fn unzip(self, a: F, b: F) -> [F; 2] {
        let (left, right) = ([a[0], a[2], b[0], b[2]], [a[1], a[3], b[1], b[3]]);
        [each!(vuzp1q_f32, left, right), each!(vuzp2q_f32, left, right)]
    }
    #[inline(always)] fn sum(self, v: F) -> f32 {
        proven!({
            let four = vaddq_f32(vaddq_f32(v[0], v[2]), vaddq_f32(v[1], v[3]));
            vaddv_f32(vadd_f32(vget_low_f32(four), vget_high_f32(four)))
        })
    }
    #[inline(always)] fn largest(self, v: F) -> f32 {
        proven!(vmaxnmvq_f32(vmaxnmq_f32(vmaxnmq_f32(v[0], v[2]), vmaxnmq_f32(v[1], v[3]))))
    }
    #[inline(always)] fn transpose(self, rows: &mut [F; LANES]) {
        let before = *rows;
        for (down, four) in before.as_chunks::<4>().0.iter().enumerate() {
            for across in 0..4 {
                let block = proven!(transposed([four[0][across], four[1][across], four[2][across], four[3][across]]));
                for i in 0..4 {
                    rows[4 * across + i][down] = block[i];
                }
            }
        }
    }

    #[inline(always)] fn to_bits(self, v: F) -> I { cast(v) }
    #[inline(always)] fn as_float(self, bits: I) -> F { cast(bits) }
    #[inline(always)] fn to_integers(self, v: F) -> I { cast(each!(vcvtq_s32_f32, v)) }
    #[inline(always)] fn to_floats(self, v: I) -> F { each!(vcvtq_f32_s32, cast::<_, [int32x4_t; 4]>(v)) }
    #[inline(always)] fn splat_bits(self, bits: u32) -> I { [proven!(vdupq_n_u32(bits)); 4] }
    #[inline(always)] fn load_bytes(self, from: &[u8; 4 * LANES]) -> I { cast(*from) }
    #[inline(always)] fn load_u16(self, from: &[u16; LANES]) -> I { each!(vmovl_u16, cast::<_, [uint16x4_t; 4]>(*from)) }
    #[inline(always)] fn store_u16(self, v: I, to: &mut [u16; LANES]) { *to = cast(each!(vmovn_u32, v)) }
    #[inline(always)] fn store_u8(self, v: I, to: &mut [u8; LANES]) {
        let [a, b, c, d]: [uint16x8_t; 4] = cast(v);
        let [low, high]: [uint8x16_t; 2] = cast(proven!([vuzp1q_u16(a, b), vuzp1q_u16(c, d)]));
        *to = cast(proven!(vuzp1q_u8(low, high)));
    }
    #[inline(always)] fn and(self, a: I, b: I) -> I { each!(vandq_u32, a, b) }
    #[inline(always)] fn or(self, a: I, b: I) -> I { each!(vorrq_u32, a, b) }
    #[inline(always)] fn shift_left(self, v: I, bits: u32) -> I { each!(vshlq_u32, v, [vdupq_n_s32(bits as i32); 4]) }
    #[inline(always)] fn shift_right(self, v: I, bits: u32) -> I { each!(vshlq_u32, v, [vdupq_n_s32(-(bits as i32)); 4]) }
    #[inline(always)] fn look_up(self, table: &[u8; 16], v: I) -> I {
        cast(each!(vqtbl1q_u8, [cast::<_, uint8x16_t>(*table); 4], cast::<_, [uint8x16_t; 4]>(v)))
    }

    #[inline(always)] fn dot_words(self, sums: I, w: I, x: I) -> I { each!(dot_words, sums, w, x) }
    #[inline(always)] fn dot_bytes(self, sums: I, w: I, x: I) -> I { each!(sdot, sums, w, x) }
    #[inline(always)] fn has_bf16(self) -> bool { self.has_bf16 }
    #[inline(always)] fn dot_pairs(self, sums: F, w: I, x: I) -> F {
        if self.has_bf16 { each!(bfdot, sums, w, x) } else { self.widen_pairs(sums, w, x) }
    }
}
