//! AVX-512 with VNNI. A vector is one register.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;
use half::f16;

use super::{Avx2, LANES, Simd};

/// What only runs once per row, or at load, is left to AVX2.
#[derive(Clone, Copy, Debug)]
pub struct Avx512 {
    narrow: Avx2,
    has_bf16: bool,
}

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        Avx2::detect()
            .filter(|_| present)
            .map(|narrow| Self { narrow, has_bf16: is_x86_feature_detected!("avx512bf16") })
    }
}

type F = __m512;
type I = __m512i;

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni")]
fn enter<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

#[inline]
#[target_feature(enable = "avx512f")]
fn pinned(mut sum: I) -> I {
    // SAFETY: the template is a comment.
    unsafe { asm!("/* {0} */", inout(zmm_reg) sum, options(nostack, preserves_flags)) };
    sum
}

/// LLVM splits the intrinsic into a multiplication and an addition, which is slower.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn dpwssd(mut sums: I, w: I, x: I) -> I {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!("vpdpwssd {}, {}, {}", inout(zmm_reg) sums, in(zmm_reg) w, in(zmm_reg) x, options(pure, nomem, nostack));
    }
    sums
}

/// As an intrinsic, it would need a second copy of every kernel, compiled for processors that have it.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn dpbf16(mut sums: F, w: I, x: I) -> F {
    // SAFETY: it touches only these registers, and the caller knows that the processor has it.
    unsafe {
        asm!("vdpbf16ps {}, {}, {}", inout(zmm_reg) sums, in(zmm_reg) w, in(zmm_reg) x, options(pure, nomem, nostack));
    }
    sums
}

#[rustfmt::skip]
impl Simd for Avx512 {
    type F = F;
    type I = I;

    const ROOMY: bool = true;
    const PAIRS_SATURATE: bool = false;
    const MAY_HAVE_BF16: bool = true;

    #[inline(always)] fn enter<R>(self, kernel: impl FnOnce() -> R) -> R { proven!(enter(kernel)) }

    #[inline(always)] fn splat(self, value: f32) -> F { proven!(_mm512_set1_ps(value)) }
    #[inline(always)] fn load(self, from: &[f32; LANES]) -> F { cast(*from) }
    #[inline(always)] fn store(self, v: F, to: &mut [f32; LANES]) { *to = cast(v) }
    #[inline(always)] fn load_some(self, from: &[f32], fill: f32) -> F {
        if let Some(whole) = from.first_chunk() { return self.load(whole) }
        // SAFETY: the mask leaves out the lanes past the slice.
        unsafe { _mm512_mask_loadu_ps(self.splat(fill), (1 << from.len()) - 1, from.as_ptr()) }
    }
    #[inline(always)] fn store_some(self, v: F, to: &mut [f32]) {
        if let Some(whole) = to.first_chunk_mut() { return self.store(v, whole) }
        // SAFETY: as in `load_some`.
        unsafe { _mm512_mask_storeu_ps(to.as_mut_ptr(), (1 << to.len()) - 1, v) }
    }
    #[inline(always)] fn load_f16(self, from: &[f16; LANES]) -> F { proven!(_mm512_cvtph_ps(cast(*from))) }
    #[inline(always)] fn store_f16(self, v: F, to: &mut [f16; LANES]) {
        *to = cast(proven!(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(v)));
    }

    #[inline(always)] fn add(self, a: F, b: F) -> F { proven!(_mm512_add_ps(a, b)) }
    #[inline(always)] fn sub(self, a: F, b: F) -> F { proven!(_mm512_sub_ps(a, b)) }
    #[inline(always)] fn mul(self, a: F, b: F) -> F { proven!(_mm512_mul_ps(a, b)) }
    #[inline(always)] fn div(self, a: F, b: F) -> F { proven!(_mm512_div_ps(a, b)) }
    #[inline(always)] fn mul_add(self, a: F, b: F, c: F) -> F { proven!(_mm512_fmadd_ps(a, b, c)) }
    #[inline(always)] fn max(self, a: F, b: F) -> F { proven!(_mm512_max_ps(a, b)) }
    #[inline(always)] fn min(self, a: F, b: F) -> F { proven!(_mm512_min_ps(a, b)) }
    #[inline(always)] fn swap_pairs(self, v: F) -> F { proven!(_mm512_permute_ps::<0xb1>(v)) }
    #[inline(always)] fn unzip(self, a: F, b: F) -> [F; 2] {
        let even: I = cast([0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30]);
        proven!([_mm512_permutex2var_ps(a, even, b), _mm512_permutex2var_ps(a, self.or(even, self.splat_bits(1)), b)])
    }
    #[inline(always)] fn sum(self, v: F) -> f32 { self.narrow.sum(cast(v)) }
    #[inline(always)] fn largest(self, v: F) -> f32 { self.narrow.largest(cast(v)) }
    #[inline(always)] fn transpose(self, rows: &mut [F; LANES]) { self.narrow.transpose(bytemuck::cast_mut(rows)) }

    #[inline(always)] fn to_bits(self, v: F) -> I { cast(v) }
    #[inline(always)] fn as_float(self, bits: I) -> F { cast(bits) }
    #[inline(always)] fn to_integers(self, v: F) -> I { proven!(_mm512_cvttps_epi32(v)) }
    #[inline(always)] fn to_floats(self, v: I) -> F { proven!(_mm512_cvtepi32_ps(v)) }
    #[inline(always)] fn splat_bits(self, bits: u32) -> I { proven!(_mm512_set1_epi32(bits as i32)) }
    #[inline(always)] fn load_bytes(self, from: &[u8; 4 * LANES]) -> I { cast(*from) }
    #[inline(always)] fn load_u16(self, from: &[u16; LANES]) -> I { proven!(_mm512_cvtepu16_epi32(cast(*from))) }
    #[inline(always)] fn store_u16(self, v: I, to: &mut [u16; LANES]) { *to = cast(proven!(_mm512_cvtepi32_epi16(v))) }
    #[inline(always)] fn store_u8(self, v: I, to: &mut [u8; LANES]) { *to = cast(proven!(_mm512_cvtepi32_epi8(v))) }
    #[inline(always)] fn and(self, a: I, b: I) -> I { proven!(_mm512_and_si512(a, b)) }
    #[inline(always)] fn or(self, a: I, b: I) -> I { proven!(_mm512_or_si512(a, b)) }
    #[inline(always)] fn shift_left(self, v: I, bits: u32) -> I { proven!(_mm512_sllv_epi32(v, self.splat_bits(bits))) }
    #[inline(always)] fn shift_right(self, v: I, bits: u32) -> I { proven!(_mm512_srlv_epi32(v, self.splat_bits(bits))) }
    #[inline(always)] fn look_up(self, table: &[u8; 16], v: I) -> I { proven!(_mm512_shuffle_epi8(cast([*table; 4]), v)) }

    #[inline(always)] fn dot_words(self, sums: I, w: I, x: I) -> I { proven!(dpwssd(sums, w, x)) }
    #[inline(always)] fn dot_bytes(self, sums: I, w: I, x: I) -> I { proven!(_mm512_dpbusd_epi32(sums, w, x)) }
    #[inline(always)] fn has_bf16(self) -> bool { self.has_bf16 }
    #[inline(always)] fn dot_pairs(self, sums: F, w: I, x: I) -> F {
        if self.has_bf16 { proven!(dpbf16(sums, w, x)) } else { self.widen_pairs(sums, w, x) }
    }

    #[inline(always)] fn pin(self, v: I) -> I { proven!(pinned(v)) }
}
