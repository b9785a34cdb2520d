//! RWKV's time mixing. A task takes one head of one sequence through all its rows, while its state stays in L1.

use super::memory::Buffer;
use super::pool::Disjoint;
use super::simd::{LANES, Simd, inlined, kernel, math};
use super::{Cpu, Workers, rows};
use crate::{Span, Wkv6};

pub fn wkv6<S: Simd>(
    s: S,
    workers: &mut Workers,
    with: &Wkv6<Cpu>,
    (x, decay): (&Buffer, &Buffer),
    spans: &[Span],
    (state, out): (&mut Buffer, &mut Buffer),
) {
    let (size, width) = (with.head_size, decay.width);
    let (heads, first_column) = (width / size, x.width - 4 * width);
    assert!(state.width == width * size && x.rows == spans.iter().map(|span| span.rows).sum::<usize>());
    assert!(spans.iter().enumerate().all(|(i, span)| spans[..i].iter().all(|other| other.slot != span.slot)));
    let (state, out) = (Disjoint::new(state.values_mut()), Disjoint::new(out.reshape(x.rows, width)));

    workers.run(spans.len() * heads, 3 * x.rows * width * size, |task, local| {
        let (span, column) = (&spans[task / heads], task % heads * size);
        let first_row: usize = spans[..task / heads].iter().map(|span| span.rows).sum();
        let start = (span.slot * width + column) * size;
        // SAFETY: the slots differ, and each task has one head of one of them.
        let state = unsafe { state.slice(start..start + size * size) };
        if span.position == 0 {
            state.fill(0.0);
        }
        for row in first_row..first_row + span.rows {
            // SAFETY: no other task has this head of this row.
            let out = unsafe { out.slice(row * width + column..row * width + column + size) };
            let [key, value, receptance, gate] =
                [0, 1, 2, 3].map(|part| &x.row(row)[first_column + part * width + column..][..size]);
            let (z, bonus) = (&decay.row(row)[column..][..size], &with.bonus[column..][..size]);
            let (kept, rest) = local.widened.take(3 * size).split_at_mut(size);
            let (keys, products) = rest.split_at_mut(size);
            let sums = &mut *out;
            let state = &mut *state;
            kernel!(s, {
                let zero = s.splat(0.0);
                s.update(kept, [z], inlined!(|_, [z]: [S::F; 1]| math::exp(s, s.sub(zero, math::exp(s, z)))));
                let clamped = inlined!(|_, [key, z]: [S::F; 2]| {
                    if with.clamps_keys { s.mul(key, math::exp(s, s.min(zero, z))) } else { key }
                });
                s.update(keys, [key, z], clamped);
                s.update(
                    products,
                    [receptance, bonus, keys],
                    inlined!(|_, [r, u, k]: [S::F; 3]| s.mul(s.mul(r, u), k)),
                );
                let bonus = s.sum(s.fold(products, 0.0, zero, inlined!(|sum, v| s.add(sum, v))));

                let step = Step { receptance, kept, keys, value, bonus };
                let done =
                    if S::ROOMY { step.columns::<S, 4>(s, state, sums) } else { step.columns::<S, 2>(s, state, sums) };
                step.last_columns(s, done, state, sums);
            });
            rows::normalise(s, &with.norm, column, out);
            kernel!(s, { s.update(out, [gate], inlined!(|out, [gate]: [S::F; 1]| s.mul(out, gate))) });
        }
    });
}

/// One token of one head. The state has a row for each key, and a column for each value.
struct Step<'a> {
    receptance: &'a [f32],
    /// The share of each row of the state that stays.
    kept: &'a [f32],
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
            for (row, ((&r, &kept), &key)) in
                state.chunks_exact_mut(size).zip(self.receptance.iter().zip(self.kept).zip(self.keys))
            {
                let row = &mut row.as_chunks_mut().0.as_chunks_mut::<V>().0[index];
                for i in 0..V {
                    let old = s.load(&row[i]);
                    sums[i] = s.mul_add(s.splat(r), old, sums[i]);
                    s.store(s.mul_add(s.splat(kept), old, s.mul(s.splat(key), v[i])), &mut row[i]);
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
            let (r, kept, key) = (s.splat(self.receptance[p]), s.splat(self.kept[p]), s.splat(self.keys[p]));
            s.update(out, [&row[first..]], inlined!(|sum, [old]: [S::F; 1]| s.mul_add(r, old, sum)));
            s.update(&mut row[first..], [value], inlined!(|old, [v]: [S::F; 1]| s.mul_add(kept, old, s.mul(key, v))));
        }
    }
}
