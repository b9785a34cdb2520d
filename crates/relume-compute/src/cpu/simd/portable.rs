//! Plain arrays, which the compiler vectorises as far as the target's baseline allows.

use std::array::from_fn;

use bytemuck::cast;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{LANES, Simd};

#[derive(Clone, Copy, Debug)]
pub struct Portable;

type F = [f32; LANES];
type I = [u32; LANES];

#[inline(always)]
fn zip<T: Copy>(mut a: [T; LANES], b: [T; LANES], f: impl Fn(T, T) -> T) -> [T; LANES] {
    for lane in 0..LANES {
        a[lane] = f(a[lane], b[lane]);
    }
    a
}

#[inline(always)]
fn reduce(mut v: F, f: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            v[lane] = f(v[lane], v[lane + half]);
        }
    }
    v[0]
}

#[rustfmt::skip]
impl Simd for Portable {
    type F = F;
    type I = I;

    const ROOMY: bool = false;
    const CRAMPED: bool = true;
    const FUSES: bool = cfg!(target_arch = "aarch64");
    const PAIRS_SATURATE: bool = false;

    #[inline(never)] fn enter<R>(self, kernel: impl FnOnce() -> R) -> R { kernel() }

    #[inline(always)] fn splat(self, value: f32) -> F { [value; LANES] }
    #[inline(always)] fn load(self, from: &F) -> F { *from }
    #[inline(always)] fn store(self, v: F, to: &mut F) { *to = v }
    #[inline(always)] fn store_f16(self, v: F, to: &mut [f16; LANES]) { to.convert_from_f32_slice(&v) }
    #[inline(always)] fn load_f16(self, from: &[f16; LANES]) -> F {
        let mut v = [0.0; LANES];
        from.convert_to_f32_slice(&mut v);
        v
    }

    #[inline(always)] fn add(self, a: F, b: F) -> F { zip(a, b, |a, b| a + b) }
    #[inline(always)] fn sub(self, a: F, b: F) -> F { zip(a, b, |a, b| a - b) }
    #[inline(always)] fn mul(self, a: F, b: F) -> F { zip(a, b, |a, b| a * b) }
    #[inline(always)] fn div(self, a: F, b: F) -> F { zip(a, b, |a, b| a / b) }
    #[inline(always)] fn max(self, a: F, b: F) -> F { zip(a, b, |a, b| if a > b { a } else { b }) }
    #[inline(always)] fn min(self, a: F, b: F) -> F { zip(a, b, |a, b| if a < b { a } else { b }) }
    #[inline(always)] fn mul_add(self, a: F, b: F, c: F) -> F {
        // Where the baseline has no such instruction, `mul_add` is a library call.
        if Self::FUSES { from_fn(|i| a[i].mul_add(b[i], c[i])) } else { self.add(self.mul(a, b), c) }
    }
    #[inline(always)] fn swap_pairs(self, v: F) -> F { from_fn(|lane| v[lane ^ 1]) }
    #[inline(always)] fn unzip(self, a: F, b: F) -> [F; 2] { from_fn(|odd| from_fn(|i| [a, b].as_flattened()[2 * i + odd])) }
    #[inline(always)] fn sum(self, v: F) -> f32 { reduce(v, |a, b| a + b) }
    #[inline(always)] fn largest(self, v: F) -> f32 { reduce(v, f32::max) }
    #[inline(always)] fn transpose(self, rows: &mut [F; LANES]) { *rows = from_fn(|i| from_fn(|j| rows[j][i])) }

    #[inline(always)] fn to_bits(self, v: F) -> I { cast(v) }
    #[inline(always)] fn as_float(self, bits: I) -> F { cast(bits) }
    #[inline(always)] fn to_integers(self, v: F) -> I { v.map(|lane| lane as i32 as u32) }
    #[inline(always)] fn to_floats(self, v: I) -> F { v.map(|lane| lane as i32 as f32) }
    #[inline(always)] fn splat_bits(self, bits: u32) -> I { [bits; LANES] }
    #[inline(always)] fn load_bytes(self, from: &[u8; 4 * LANES]) -> I { cast(*from) }
    #[inline(always)] fn load_u16(self, from: &[u16; LANES]) -> I { from.map(u32::from) }
    #[inline(always)] fn store_u16(self, v: I, to: &mut [u16; LANES]) { *to = v.map(|lane| lane as u16) }
    #[inline(always)] fn store_u8(self, v: I, to: &mut [u8; LANES]) { *to = v.map(|lane| lane as u8) }
    #[inline(always)] fn and(self, a: I, b: I) -> I { zip(a, b, |a, b| a & b) }
    #[inline(always)] fn or(self, a: I, b: I) -> I { zip(a, b, |a, b| a | b) }
    #[inline(always)] fn shift_left(self, v: I, bits: u32) -> I { v.map(|lane| lane << bits) }
    #[inline(always)] fn shift_right(self, v: I, bits: u32) -> I { v.map(|lane| lane >> bits) }
    #[inline(always)] fn look_up(self, table: &[u8; 16], v: I) -> I {
        cast(cast::<I, [u8; 4 * LANES]>(v).map(|byte| table[usize::from(byte & 15)]))
    }

    #[inline(always)] fn dot_words(self, sums: I, w: I, x: I) -> I {
        let (low, high) = (|lane: u32| i32::from(lane as i16), |lane: u32| lane as i32 >> 16);
        zip(sums, zip(w, x, |w, x| (low(w) * low(x)).wrapping_add(high(w) * high(x)) as u32), u32::wrapping_add)
    }
    #[inline(always)] fn dot_bytes(self, sums: I, w: I, x: I) -> I {
        // Even and odd bytes apart, as 16-bit products, which every baseline can vectorise.
        let (w, x) = (cast::<I, [u16; 2 * LANES]>(w), cast::<I, [i16; 2 * LANES]>(x));
        let even: [i16; 2 * LANES] = from_fn(|i| (w[i] & 255) as i16 * (x[i] << 8 >> 8));
        let odd: [i16; 2 * LANES] = from_fn(|i| (w[i] >> 8) as i16 * (x[i] >> 8));
        let both_halves = |lane: u32| (lane as i32 >> 16) + i32::from(lane as i16);
        let products = zip(cast(even), cast(odd), |even, odd| (both_halves(even) + both_halves(odd)) as u32);
        zip(sums, products, u32::wrapping_add)
    }
}
