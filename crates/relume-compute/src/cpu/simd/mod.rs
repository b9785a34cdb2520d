//! The vocabulary that kernels are written in: sixteen 32-bit lanes on every instruction set.
//!
//! One width means one packed layout and one order of summation. An instruction set only decides how many
//! registers a vector takes, and so how large a tile can be.

/// Intrinsics that take values and no pointers.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! proven {
    ($intrinsics:expr) => {
        // SAFETY: `self` exists only if the processor has the instructions.
        unsafe { $intrinsics }
    };
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use half::f16;
#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

/// The lanes of a vector.
pub const LANES: usize = 16;

/// Proof that the processor has an instruction set, and the operations in it.
///
/// The operations are only fast inside [`Simd::enter`]. Every function and closure on the way there must be
/// `#[inline(always)]`, or it is compiled without the instruction set and each operation becomes a call.
pub trait Simd: Copy + Send + Sync {
    /// Sixteen f32.
    type F: Copy;
    /// Sixteen i32, or 64 bytes.
    type I: Copy;

    /// Whether the registers hold 32 vectors and not 8.
    const ROOMY: bool;
    /// Whether they hold so few that only the smallest tiles stay in them.
    const CRAMPED: bool = false;
    /// Whether [`Simd::mul_add`] rounds only once.
    const FUSES: bool = true;
    /// Whether [`Simd::dot_bytes`] needs each pair of products to fit 16 bits.
    const PAIRS_SATURATE: bool;
    /// Whether [`Simd::dot_bytes`] takes the bytes of `w` as signed too.
    const SIGNED_WEIGHTS: bool = false;
    /// Whether [`Simd::has_bf16`] is true on any processor.
    const MAY_HAVE_BF16: bool = false;

    /// Runs `kernel` in a function of its own that is compiled for this instruction set.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::F;
    fn load(self, from: &[f32; LANES]) -> Self::F;
    fn store(self, v: Self::F, to: &mut [f32; LANES]);
    fn load_f16(self, from: &[f16; LANES]) -> Self::F;
    fn store_f16(self, v: Self::F, to: &mut [f16; LANES]);

    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`.
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// `b` if either is NaN.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// `b` if either is NaN.
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    /// Exchanges lanes 0 and 1, 2 and 3, and so on.
    fn swap_pairs(self, v: Self::F) -> Self::F;
    /// The even lanes of `a` and then of `b`, and the odd ones.
    fn unzip(self, a: Self::F, b: Self::F) -> [Self::F; 2];
    /// Adds the upper half of the lanes to the lower, until one is left.
    fn sum(self, v: Self::F) -> f32;
    fn largest(self, v: Self::F) -> f32;
    fn transpose(self, rows: &mut [Self::F; LANES]);

    fn to_bits(self, v: Self::F) -> Self::I;
    fn as_float(self, bits: Self::I) -> Self::F;
    /// Toward zero. The lanes must be within i32.
    fn to_integers(self, v: Self::F) -> Self::I;
    fn to_floats(self, v: Self::I) -> Self::F;
    fn splat_bits(self, bits: u32) -> Self::I;
    fn load_bytes(self, from: &[u8; 4 * LANES]) -> Self::I;
    /// Zero-extends.
    fn load_u16(self, from: &[u16; LANES]) -> Self::I;
    /// The lanes must be below 2¹⁶.
    fn store_u16(self, v: Self::I, to: &mut [u16; LANES]);
    /// The low byte of each lane.
    fn store_u8(self, v: Self::I, to: &mut [u8; LANES]);
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    fn shift_left(self, v: Self::I, bits: u32) -> Self::I;
    /// Shifts zeros in.
    fn shift_right(self, v: Self::I, bits: u32) -> Self::I;
    /// Replaces each byte, which must be below 16, with its entry in `table`.
    fn look_up(self, table: &[u8; 16], v: Self::I) -> Self::I;

    /// Adds to each lane the four products of its unsigned bytes in `w` and its signed bytes in `x`.
    fn dot_bytes(self, sums: Self::I, w: Self::I, x: Self::I) -> Self::I;

    /// What [`Simd::dot_int8`] wants added to its activations.
    const INT8_ZERO: u8 = if Self::SIGNED_WEIGHTS || Self::PAIRS_SATURATE { 0 } else { 128 };

    /// [`Simd::dot_bytes`] that never saturates: `x` is -127 to 127 plus [`Simd::INT8_ZERO`], and `w` is signed.
    #[inline(always)]
    fn dot_int8(self, sums: Self::I, x: Self::I, w: Self::I) -> Self::I {
        self.dot_bytes(sums, x, w)
    }

    /// [`Simd::dot_bytes`] for `w` below 16, at most eight times before [`Simd::total_nibbles`].
    #[inline(always)]
    fn dot_nibbles(self, partial: Self::I, w: Self::I, x: Self::I) -> Self::I {
        self.dot_bytes(partial, w, x)
    }

    /// What [`Simd::dot_nibbles`] begins with, if the sums are to start at `start`.
    #[inline(always)]
    fn start_nibbles(self, start: Self::I) -> Self::I {
        start
    }

    /// The i32 sums that [`Simd::dot_nibbles`] has gathered since that `start`.
    #[inline(always)]
    fn total_nibbles(self, partial: Self::I, _start: Self::I) -> Self::I {
        partial
    }

    /// Adds to each lane the two products of its signed 16-bit halves in `w` and in `x`.
    fn dot_words(self, sums: Self::I, w: Self::I, x: Self::I) -> Self::I;

    /// Whether [`Simd::dot_pairs`] is an instruction.
    #[inline(always)]
    fn has_bf16(self) -> bool {
        false
    }

    /// Adds to each lane the two products of its bf16s in `w` and in `x`.
    #[inline(always)]
    fn dot_pairs(self, sums: Self::F, w: Self::I, x: Self::I) -> Self::F {
        self.widen_pairs(sums, w, x)
    }

    /// [`Simd::dot_pairs`] by way of f32, in the order of x86's instruction.
    #[inline(always)]
    fn widen_pairs(self, sums: Self::F, w: Self::I, x: Self::I) -> Self::F {
        let high = self.splat_bits(0xffff_0000);
        let sums = self.mul_add(self.as_float(self.and(w, high)), self.as_float(self.and(x, high)), sums);
        self.mul_add(self.as_float(self.shift_left(w, 16)), self.as_float(self.shift_left(x, 16)), sums)
    }

    /// `v`, computed here and not later. Left alone, the optimiser regroups a tile's sums, gathers its loads at the
    /// top, and spills them.
    #[inline(always)]
    fn pin(self, v: Self::I) -> Self::I {
        v
    }

    /// A hint, for any address at all.
    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        prefetch(address.addr());
    }

    #[inline(always)]
    fn abs(self, v: Self::F) -> Self::F {
        self.as_float(self.and(self.to_bits(v), self.splat_bits(0x7fff_ffff)))
    }

    /// Up to sixteen values, then `fill`.
    #[inline(always)]
    fn load_some(self, from: &[f32], fill: f32) -> Self::F {
        if let Some(whole) = from.first_chunk() {
            return self.load(whole);
        }
        let mut padded = [fill; LANES];
        padded[..from.len()].copy_from_slice(from);
        self.load(&padded)
    }

    /// As many lanes as fit.
    #[inline(always)]
    fn store_some(self, v: Self::F, to: &mut [f32]) {
        if let Some(whole) = to.first_chunk_mut() {
            return self.store(v, whole);
        }
        let mut padded = [0.0; LANES];
        self.store(v, &mut padded);
        to.copy_from_slice(&padded[..to.len()]);
    }

    /// Brings each vector down to one lane of the result.
    #[inline(always)]
    fn reduce_each(self, mut vectors: [Self::F; LANES], join: impl Fn(Self::F, Self::F) -> Self::F) -> Self::F {
        for count in [8, 4, 2, 1] {
            for i in 0..count {
                let [even, odd] = self.unzip(vectors[2 * i], vectors[2 * i + 1]);
                vectors[i] = join(even, odd);
            }
        }
        vectors[0]
    }

    /// Folds the vectors of `x`, the last padded with `fill`.
    #[inline(always)]
    fn fold<A>(self, x: &[f32], fill: f32, start: A, mut step: impl FnMut(A, Self::F) -> A) -> A {
        let (whole, rest) = x.as_chunks();
        let mut state = start;
        for chunk in whole {
            state = step(state, self.load(chunk));
        }
        if rest.is_empty() { state } else { step(state, self.load_some(rest, fill)) }
    }

    /// `out[i] = f(out[i], inputs[0][i], inputs[1][i], …)`. The inputs may be longer than `out`.
    #[inline(always)]
    fn update<const N: usize>(
        self,
        out: &mut [f32],
        inputs: [&[f32]; N],
        mut f: impl FnMut(Self::F, [Self::F; N]) -> Self::F,
    ) {
        let count = out.len();
        let (whole, rest) = out.as_chunks_mut();
        let mut operands = [self.splat(0.0); N];
        for (i, out) in whole.iter_mut().enumerate() {
            for n in 0..N {
                operands[n] = self.load(&inputs[n][..count].as_chunks().0[i]);
            }
            self.store(f(self.load(out), operands), out);
        }
        if !rest.is_empty() {
            for n in 0..N {
                operands[n] = self.load_some(&inputs[n][count - rest.len()..count], 0.0);
            }
            self.store_some(f(self.load_some(rest, 0.0), operands), rest);
        }
    }
}

/// Asks for a line to be brought to L2.
#[inline(always)]
pub fn prefetch(_address: usize) {
    // SAFETY: a prefetch cannot fault.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(_address));
    }
    // SAFETY: a prefetch cannot fault.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}

/// Runs a block through [`Simd::enter`].
macro_rules! kernel {
    ($s:expr, $body:block) => {
        $s.enter(
            #[inline(always)]
            move || $body,
        )
    };
}

/// A closure that is sure to be inlined, as every closure inside a kernel must be.
macro_rules! inlined {
    ($closure:expr) => {
        std::convert::identity(
            #[inline(always)]
            $closure,
        )
    };
}

pub(crate) use {inlined, kernel};
