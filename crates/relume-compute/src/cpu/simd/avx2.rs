//! AVX2 with FMA and F16C. A vector is two registers.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;
use half::f16;

use super::{LANES, Simd};

#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

type F = [__m256; 2];
type I = [__m256i; 2];

/// One intrinsic on both halves of its operands.
macro_rules! both {
    ($intrinsic:expr, $($operand:expr),*) => {
        proven!([$intrinsic($($operand[0]),*), $intrinsic($($operand[1]),*)])
    };
}

macro_rules! reduce {
    ($wide:ident, $narrow:ident, $v:expr) => {
        proven!({
            let eight = $wide($v[0], $v[1]);
            let four = $narrow(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = $narrow(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32($narrow(two, _mm_movehdup_ps(two)))
        })
    };
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn enter<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

/// A mask of the first `count` lanes.
#[inline(always)]
fn first_lanes(count: usize) -> I {
    static EDGE: [[i32; LANES]; 2] = [[-1; LANES], [0; LANES]];
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&EDGE.as_flattened()[LANES - count..][..LANES]))
}

#[inline]
#[target_feature(enable = "avx2")]
fn pinned(mut sum: __m256i) -> __m256i {
    // SAFETY: the template is a comment.
    unsafe { asm!("/* {0} */", inout(ymm_reg) sum, options(nostack, preserves_flags)) };
    sum
}

/// Two lanes of every four, in their order.
#[inline]
#[target_feature(enable = "avx2")]
fn picked<const WHICH: i32>([low, high]: F) -> __m256 {
    cast(_mm256_permute4x64_pd::<0xd8>(cast(_mm256_shuffle_ps::<WHICH>(low, high))))
}

/// Transposes the 8×8 block that is half `half` of `rows`.
#[inline]
#[target_feature(enable = "avx2")]
fn transposed(rows: &[F], half: usize) -> [__m256; 8] {
    let mut pairs = [_mm256_setzero_ps(); 8];
    let (mut quads, mut columns) = (pairs, pairs);
    for i in [0, 2, 4, 6] {
        pairs[i] = _mm256_unpacklo_ps(rows[i][half], rows[i + 1][half]);
        pairs[i + 1] = _mm256_unpackhi_ps(rows[i][half], rows[i + 1][half]);
    }
    for (to, from) in [(0, 0), (2, 1), (4, 4), (6, 5)] {
        quads[to] = _mm256_shuffle_ps::<0x44>(pairs[from], pairs[from + 2]);
        quads[to + 1] = _mm256_shuffle_ps::<0xee>(pairs[from], pairs[from + 2]);
    }
    for i in 0..4 {
        columns[i] = _mm256_permute2f128_ps::<0x20>(quads[i], quads[i + 4]);
        columns[i + 4] = _mm256_permute2f128_ps::<0x31>(quads[i], quads[i + 4]);
    }
    columns
}

#[rustfmt::skip]
impl Simd for Avx2 {
    type F = F;
    type I = I;

    const ROOMY: bool = false;
    const PAIRS_SATURATE: bool = true;

    #[inline(always)] fn enter<R>(self, kernel: impl FnOnce() -> R) -> R { proven!(enter(kernel)) }

    #[inline(always)] fn splat(self, value: f32) -> F { [proven!(_mm256_set1_ps(value)); 2] }
    #[inline(always)] fn load(self, from: &[f32; LANES]) -> F { cast(*from) }
    #[inline(always)] fn store(self, v: F, to: &mut [f32; LANES]) { *to = cast(v) }
    #[inline(always)] fn load_some(self, from: &[f32], fill: f32) -> F {
        if let Some(whole) = from.first_chunk() { return self.load(whole) }
        let (mask, start) = (first_lanes(from.len()), from.as_ptr());
        // SAFETY: the mask leaves out the lanes past the slice.
        let some = unsafe { [_mm256_maskload_ps(start, mask[0]), _mm256_maskload_ps(start.wrapping_add(8), mask[1])] };
        both!(_mm256_blendv_ps, self.splat(fill), some, self.as_float(mask))
    }
    #[inline(always)] fn store_some(self, v: F, to: &mut [f32]) {
        if let Some(whole) = to.first_chunk_mut() { return self.store(v, whole) }
        let (mask, start) = (first_lanes(to.len()), to.as_mut_ptr());
        // SAFETY: as in `load_some`.
        unsafe {
            _mm256_maskstore_ps(start, mask[0], v[0]);
            _mm256_maskstore_ps(start.wrapping_add(8), mask[1], v[1]);
        }
    }
    #[inline(always)] fn load_f16(self, from: &[f16; LANES]) -> F {
        both!(_mm256_cvtph_ps, cast::<_, [__m128i; 2]>(*from))
    }
    #[inline(always)] fn store_f16(self, v: F, to: &mut [f16; LANES]) {
        *to = cast(both!(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>, v));
    }

    #[inline(always)] fn add(self, a: F, b: F) -> F { both!(_mm256_add_ps, a, b) }
    #[inline(always)] fn sub(self, a: F, b: F) -> F { both!(_mm256_sub_ps, a, b) }
    #[inline(always)] fn mul(self, a: F, b: F) -> F { both!(_mm256_mul_ps, a, b) }
    #[inline(always)] fn div(self, a: F, b: F) -> F { both!(_mm256_div_ps, a, b) }
    #[inline(always)] fn mul_add(self, a: F, b: F, c: F) -> F { both!(_mm256_fmadd_ps, a, b, c) }
    #[inline(always)] fn max(self, a: F, b: F) -> F { both!(_mm256_max_ps, a, b) }
    #[inline(always)] fn min(self, a: F, b: F) -> F { both!(_mm256_min_ps, a, b) }
    #[inline(always)] fn swap_pairs(self, v: F) -> F { both!(_mm256_permute_ps::<0xb1>, v) }
    #[inline(always)] fn unzip(self, a: F, b: F) -> [F; 2] {
        proven!([[picked::<0x88>(a), picked::<0x88>(b)], [picked::<0xdd>(a), picked::<0xdd>(b)]])
    }
    #[inline(always)] fn sum(self, v: F) -> f32 { reduce!(_mm256_add_ps, _mm_add_ps, v) }
    #[inline(always)] fn largest(self, v: F) -> f32 { reduce!(_mm256_max_ps, _mm_max_ps, v) }
    #[inline(always)] fn transpose(self, rows: &mut [F; LANES]) {
        let (upper, lower) = rows.split_at(8);
        let blocks = proven!([[transposed(upper, 0), transposed(lower, 0)], [transposed(upper, 1), transposed(lower, 1)]]);
        for (i, row) in rows.iter_mut().enumerate() {
            *row = [blocks[i / 8][0][i % 8], blocks[i / 8][1][i % 8]];
        }
    }

    #[inline(always)] fn to_bits(self, v: F) -> I { cast(v) }
    #[inline(always)] fn as_float(self, bits: I) -> F { cast(bits) }
    #[inline(always)] fn to_integers(self, v: F) -> I { both!(_mm256_cvttps_epi32, v) }
    #[inline(always)] fn to_floats(self, v: I) -> F { both!(_mm256_cvtepi32_ps, v) }
    #[inline(always)] fn splat_bits(self, bits: u32) -> I { [proven!(_mm256_set1_epi32(bits as i32)); 2] }
    #[inline(always)] fn load_bytes(self, from: &[u8; 4 * LANES]) -> I { cast(*from) }
    #[inline(always)] fn load_u16(self, from: &[u16; LANES]) -> I {
        both!(_mm256_cvtepu16_epi32, cast::<_, [__m128i; 2]>(*from))
    }
    #[inline(always)] fn store_u16(self, v: I, to: &mut [u16; LANES]) {
        *to = cast(proven!(_mm256_permute4x64_epi64::<0xd8>(_mm256_packus_epi32(v[0], v[1]))));
    }
    #[inline(always)] fn store_u8(self, v: I, to: &mut [u8; LANES]) {
        let mut words = [0; LANES];
        self.store_u16(self.and(v, self.splat_bits(255)), &mut words);
        let [low, high] = cast(words);
        *to = cast(proven!(_mm_packus_epi16(low, high)));
    }
    #[inline(always)] fn and(self, a: I, b: I) -> I { both!(_mm256_and_si256, a, b) }
    #[inline(always)] fn or(self, a: I, b: I) -> I { both!(_mm256_or_si256, a, b) }
    #[inline(always)] fn shift_left(self, v: I, bits: u32) -> I { both!(_mm256_sllv_epi32, v, self.splat_bits(bits)) }
    #[inline(always)] fn shift_right(self, v: I, bits: u32) -> I { both!(_mm256_srlv_epi32, v, self.splat_bits(bits)) }
    #[inline(always)] fn look_up(self, table: &[u8; 16], v: I) -> I {
        both!(_mm256_shuffle_epi8, cast::<_, I>([*table; 4]), v)
    }

    #[inline(always)] fn dot_words(self, sums: I, w: I, x: I) -> I {
        let products = both!(_mm256_madd_epi16, w, x);
        both!(_mm256_add_epi32, sums, products)
    }
    #[inline(always)] fn dot_bytes(self, sums: I, w: I, x: I) -> I {
        self.total_nibbles(both!(_mm256_maddubs_epi16, w, x), sums)
    }
    // With the weight's sign moved to the activation, two products are at most 2 × 128 × 127.
    #[inline(always)] fn dot_int8(self, sums: I, x: I, w: I) -> I {
        self.dot_bytes(sums, both!(_mm256_abs_epi8, w), both!(_mm256_sign_epi8, x, w))
    }
    // Two 16-bit sums a lane, each of sixteen products up to 15 × 127.
    #[inline(always)] fn dot_nibbles(self, partial: I, w: I, x: I) -> I {
        let products = both!(_mm256_maddubs_epi16, w, x);
        both!(_mm256_add_epi16, partial, products)
    }
    #[inline(always)] fn start_nibbles(self, _: I) -> I { self.splat_bits(0) }
    #[inline(always)] fn total_nibbles(self, partial: I, start: I) -> I {
        let pairs = both!(_mm256_madd_epi16, partial, self.splat_bits(0x0001_0001));
        both!(_mm256_add_epi32, start, pairs)
    }

    #[inline(always)] fn pin(self, v: I) -> I { both!(pinned, v) }
}
