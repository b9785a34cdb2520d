//! The state of one head of a WKV, or its gradient: `[keys, values]`, both padded with zeros to whole vectors.
//!
//! It is stored as strips of sixteen values, each with a vector for every key.

use crate::cpu::simd::{LANES, Simd, inlined, kernel};
use crate::cpu::tiles::Sums;

/// `out = by_key · state`.
pub fn read<S: Simd>(s: S, state: &[Sums], by_key: &[f32], out: &mut [f32]) {
    kernel!(s, {
        for (strip, out) in state.chunks_exact(by_key.len()).zip(out.as_chunks_mut().0) {
            // Four sums, or each step would wait for the last.
            let mut sums = [s.splat(0.0); 4];
            for (rows, factors) in strip.as_chunks::<4>().0.iter().zip(by_key.as_chunks::<4>().0) {
                for i in 0..4 {
                    sums[i] = s.mul_add(s.splat(factors[i]), s.load(&rows[i]), sums[i]);
                }
            }
            s.store(s.add(s.add(sums[0], sums[1]), s.add(sums[2], sums[3])), out);
        }
    });
}

/// `out = state · by_value`.
pub fn read_back<S: Simd>(s: S, state: &[Sums], by_value: &[f32], out: &mut [f32]) {
    let by_value = by_value.as_chunks().0;
    kernel!(s, { sum_values(s, state, out, inlined!(|strip: usize, _| s.load(&by_value[strip]))) });
}

/// `out[key] = a[key] · b[key]`.
pub fn dot_rows<S: Simd>(s: S, a: &[Sums], b: &[Sums], out: &mut [f32]) {
    let size = out.len();
    kernel!(s, { sum_values(s, a, out, inlined!(|strip: usize, key: usize| s.load(&b[strip * size + key]))) });
}

#[inline(always)]
fn sum_values<S: Simd>(s: S, state: &[Sums], out: &mut [f32], factor: impl Fn(usize, usize) -> S::F) {
    let size = out.len();
    for (group, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
        let mut sums = [s.splat(0.0); LANES];
        for (index, strip) in state.chunks_exact(size).enumerate() {
            let rows = &strip.as_chunks::<LANES>().0[group];
            for i in 0..LANES {
                sums[i] = s.mul_add(s.load(&rows[i]), factor(index, group * LANES + i), sums[i]);
            }
        }
        s.store(s.reduce_each(sums, inlined!(|a, b| s.add(a, b))), out);
    }
}

/// `state = diag(kept) · state + by_keyᵀ · by_value`. Without `kept`, all is kept.
pub fn write<S: Simd>(s: S, state: &mut [Sums], kept: Option<&[f32]>, by_key: &[f32], by_value: &[f32]) {
    kernel!(s, {
        for (strip, values) in state.chunks_exact_mut(by_key.len()).zip(by_value.as_chunks().0) {
            let (values, rows) = (s.load(values), strip.iter_mut().zip(by_key));
            if let Some(kept) = kept {
                for ((row, &key), &kept) in rows.zip(kept) {
                    s.store(s.mul_add(s.splat(kept), s.load(row), s.mul(s.splat(key), values)), row);
                }
            } else {
                for (row, &key) in rows {
                    s.store(s.mul_add(s.splat(key), values, s.load(row)), row);
                }
            }
        }
    });
}
