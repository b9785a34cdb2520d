//! RWKV-6's WKV. Its twin is `Reference::wkv6`.

use super::{Heads, Token};
use crate::cpu::memory::Buffer;
use crate::cpu::simd::{LANES, Simd, inlined, kernel, math};
use crate::cpu::{Cpu, Workers, rows};
use crate::{Span, Wkv6};

pub fn wkv6<S: Simd>(
    s: S,
    workers: &mut Workers,
    with: &Wkv6<Cpu>,
    (kvrg, w): (&Buffer, &Buffer),
    spans: &[Span],
    buffers: (&mut Buffer, &mut Buffer),
) {
    let (size, width) = (with.head_size, w.width);
    let heads = Heads { width, head_size: size, products: 3, scratch: 3 };
    heads.each_token(workers, spans, buffers, |Token { row, column, state, out, scratch }| {
        let [k, v, r, g] =
            [4, 3, 2, 1].map(|from_end| &kvrg.row(row)[kvrg.width - from_end * width + column..][..size]);
        let (w, u) = (&w.row(row)[column..][..size], &with.bonus[column..][..size]);
        let (decay, rest) = scratch.split_at_mut(size);
        let (keys, products) = rest.split_at_mut(size);
        let (state, sums) = (&mut *state, &mut *out);
        kernel!(s, {
            let zero = s.splat(0.0);
            s.update(decay, [w], inlined!(|_, [w]: [S::F; 1]| math::exp(s, s.sub(zero, math::exp(s, w)))));
            let clamped = inlined!(|_, [k, w]: [S::F; 2]| {
                if with.clamps_keys { s.mul(k, math::exp(s, s.min(zero, w))) } else { k }
            });
            s.update(keys, [k, w], clamped);
            s.update(products, [r, u, keys], inlined!(|_, [r, u, k]: [S::F; 3]| s.mul(s.mul(r, u), k)));
            let bonus = s.sum(s.fold(products, 0.0, zero, inlined!(|sum, v| s.add(sum, v))));

            let step = Step { receptance: r, decay, keys, value: v, bonus };
            let done =
                if S::ROOMY { step.columns::<S, 4>(s, state, sums) } else { step.columns::<S, 2>(s, state, sums) };
            step.last_columns(s, done, state, sums);
        });
        rows::normalise(s, &with.norm, column, out);
        kernel!(s, { s.update(out, [g], inlined!(|out, [g]: [S::F; 1]| s.mul(out, g))) });
    });
}

/// One token of one head.
struct Step<'a> {
    receptance: &'a [f32],
    decay: &'a [f32],
    keys: &'a [f32],
    value: &'a [f32],
    /// How much of `value` goes straight to the output.
    bonus: f32,
}

impl Step<'_> {
    /// Reads and updates the state, `V` vectors of columns at a time. Returns how many columns that covered.
    #[inline(always)]
    fn columns<S: Simd, const V: usize>(&self, s: S, state: &mut [f32], out: &mut [f32]) -> usize {
        let size = self.value.len();
        let (values, outs) =
            (self.value.as_chunks().0.as_chunks::<V>().0, out.as_chunks_mut().0.as_chunks_mut::<V>().0);
        for (index, (value, out)) in values.iter().zip(outs).enumerate() {
            let (mut v, mut sums) = ([s.splat(0.0); V], [s.splat(0.0); V]);
            for i in 0..V {
                v[i] = s.load(&value[i]);
                sums[i] = s.mul(v[i], s.splat(self.bonus));
            }
            for (row, ((&r, &decay), &key)) in
                state.chunks_exact_mut(size).zip(self.receptance.iter().zip(self.decay).zip(self.keys))
            {
                let row = &mut row.as_chunks_mut().0.as_chunks_mut::<V>().0[index];
                for i in 0..V {
                    let old = s.load(&row[i]);
                    sums[i] = s.mul_add(s.splat(r), old, sums[i]);
                    s.store(s.mul_add(s.splat(decay), old, s.mul(s.splat(key), v[i])), &mut row[i]);
                }
            }
            for i in 0..V {
                s.store(sums[i], &mut out[i]);
            }
        }
        values.len() * V * LANES
    }

    /// The same for the columns from `first` on, of which the usual heads have none.
    #[inline(always)]
    fn last_columns<S: Simd>(&self, s: S, first: usize, state: &mut [f32], out: &mut [f32]) {
        let (value, out) = (&self.value[first..], &mut out[first..]);
        if value.is_empty() {
            return;
        }
        s.update(out, [value], inlined!(|_, [v]: [S::F; 1]| s.mul(v, s.splat(self.bonus))));
        for (p, row) in state.chunks_exact_mut(self.value.len()).enumerate() {
            let (r, decay, key) = (s.splat(self.receptance[p]), s.splat(self.decay[p]), s.splat(self.keys[p]));
            s.update(out, [&row[first..]], inlined!(|sum, [old]: [S::F; 1]| s.mul_add(r, old, sum)));
            s.update(&mut row[first..], [value], inlined!(|old, [v]: [S::F; 1]| s.mul_add(decay, old, s.mul(key, v))));
        }
    }
}
