//! RWKV-7's WKV. Its twin is `Reference::wkv7`.

use super::{Heads, Token};
use crate::cpu::memory::Buffer;
use crate::cpu::simd::{LANES, Simd, inlined, kernel, math};
use crate::cpu::{Cpu, Workers, rows};
use crate::{Span, Wkv7, Wkv7Inputs};

pub fn wkv7<S: Simd>(
    s: S,
    workers: &mut Workers,
    with: &Wkv7<Cpu>,
    x: Wkv7Inputs<'_, Cpu>,
    spans: &[Span],
    buffers: (&mut Buffer, &mut Buffer),
) {
    let (size, width) = (with.head_size, x.v.width);
    let heads = Heads { width, head_size: size, products: 5, scratch: 5 };
    heads.each_token(workers, spans, buffers, |Token { row, column, state, out, scratch }| {
        let [r, k] = [2, 1].map(|from_end| &x.rk.row(row)[x.rk.width - from_end * width + column..][..size]);
        let [w, a, g] = [0, 1, 2].map(|part| &x.wag.row(row)[part * width + column..][..size]);
        let [k_k, k_a, r_k] = [&with.k_k, &with.k_a, &with.r_k].map(|vector| &vector[column..][..size]);
        let v = &x.v.row(row)[column..][..size];
        let mut vectors = scratch.chunks_exact_mut(size);
        let [decay, decayed_r, removal, removed, replacement] =
            [(); 5].map(|()| vectors.next().expect("there are five"));

        let (state, sums) = (&mut *state, &mut *out);
        let bonus = kernel!(s, {
            let (one, rate) = (s.splat(1.0), s.splat(-Wkv7::<Cpu>::MAX_DECAY_RATE));
            s.update(decay, [w], inlined!(|_, [w]: [S::F; 1]| math::exp(s, s.mul(w, rate))));
            s.update(decayed_r, [r, decay], inlined!(|_, [r, decay]: [S::F; 2]| s.mul(r, decay)));
            s.update(removal, [k, k_k], inlined!(|_, [k, k_k]: [S::F; 2]| s.mul(k, k_k)));
            let gain = s.splat(sum_of_products(s, [removal, removal]).sqrt().max(with.key_epsilon).recip());
            s.update(removal, [], inlined!(|c, _| s.mul(c, gain)));
            s.update(removed, [removal, a], inlined!(|_, [c, a]: [S::F; 2]| s.sub(s.splat(0.0), s.mul(c, a))));
            s.update(
                replacement,
                [k, a, k_a],
                inlined!(|_, [k, a, k_a]: [S::F; 3]| s.mul(k, s.mul_add(s.sub(a, one), k_a, one))),
            );

            let step = Step {
                r_removed: sum_of_products(s, [r, removed]),
                r_replacement: sum_of_products(s, [r, replacement]),
                decay,
                decayed_r,
                removal,
                removed,
                replacement,
                v,
            };
            let done = if S::ROOMY { step.columns::<S, 4>(s, 0, state, sums) } else { 0 };
            let done = step.columns::<S, 2>(s, done, state, sums);
            step.last_columns(s, done, state, sums);
            sum_of_products(s, [r, step.replacement, r_k])
        });
        rows::normalise(s, &with.norm, column, out);
        kernel!(s, {
            s.update(out, [v, g], inlined!(|o, [v, g]: [S::F; 2]| s.mul(s.mul_add(v, s.splat(bonus), o), g)))
        });
    });
}

/// `Σ factors[0][i] · factors[1][i] · …`.
#[inline(always)]
fn sum_of_products<S: Simd, const N: usize>(s: S, factors: [&[f32]; N]) -> f32 {
    let mut sum = s.splat(0.0);
    for start in (0..factors[0].len()).step_by(LANES) {
        let mut product = s.load_some(&factors[0][start..], 0.0);
        for factor in &factors[1..] {
            product = s.mul(product, s.load_some(&factor[start..], 0.0));
        }
        sum = s.add(sum, product);
    }
    s.sum(sum)
}

/// One token of one head: `t = removal · S`, `S = diag(decay) S + removedᵀ t + replacementᵀ v`, and `out = r · S`.
///
/// `out` is expanded to `decayed_r · S + r_removed · t + r_replacement · v`, of the old `S`. It is then summed in the
/// same sweep as `t`, whose sums alone are too few to hide the latency of a multiply-add.
struct Step<'a> {
    decay: &'a [f32],
    /// `r · decay`, element by element.
    decayed_r: &'a [f32],
    removal: &'a [f32],
    /// `-removal · a`, element by element.
    removed: &'a [f32],
    replacement: &'a [f32],
    v: &'a [f32],
    /// The dot product of `r` and `removed`.
    r_removed: f32,
    /// The dot product of `r` and `replacement`.
    r_replacement: f32,
}

impl Step<'_> {
    /// Takes the columns from `first` on, `V` vectors at a time. Returns the first column that is left.
    #[inline(always)]
    fn columns<S: Simd, const V: usize>(&self, s: S, mut first: usize, state: &mut [f32], out: &mut [f32]) -> usize {
        let size = self.v.len();
        while first + V * LANES <= size {
            let columns = first..first + V * LANES;
            let (mut t, mut sums, mut v) = ([s.splat(0.0); V], [s.splat(0.0); V], [s.splat(0.0); V]);
            for (row, (&c, &r)) in state.chunks_exact(size).zip(self.removal.iter().zip(self.decayed_r)) {
                let row = row[columns.clone()].as_chunks().0;
                for i in 0..V {
                    let old = s.load(&row[i]);
                    t[i] = s.mul_add(s.splat(c), old, t[i]);
                    sums[i] = s.mul_add(s.splat(r), old, sums[i]);
                }
            }
            for i in 0..V {
                v[i] = s.load(&self.v[columns.clone()].as_chunks().0[i]);
                s.store(self.output(s, sums[i], t[i], v[i]), &mut out[columns.clone()].as_chunks_mut().0[i]);
            }
            for (row, ((&w, &b), &k)) in
                state.chunks_exact_mut(size).zip(self.decay.iter().zip(self.removed).zip(self.replacement))
            {
                let row = row[columns.clone()].as_chunks_mut().0;
                for i in 0..V {
                    s.store(updated(s, [w, b, k], [s.load(&row[i]), t[i], v[i]]), &mut row[i]);
                }
            }
            first = columns.end;
        }
        first
    }

    /// The same for the columns from `first` on, of which the usual heads have none.
    #[inline(always)]
    fn last_columns<S: Simd>(&self, s: S, first: usize, state: &mut [f32], out: &mut [f32]) {
        let size = self.v.len();
        for start in (first..size).step_by(LANES) {
            let (mut t, mut sum, v) = (s.splat(0.0), s.splat(0.0), s.load_some(&self.v[start..], 0.0));
            for (p, row) in state.chunks_exact(size).enumerate() {
                let old = s.load_some(&row[start..], 0.0);
                t = s.mul_add(s.splat(self.removal[p]), old, t);
                sum = s.mul_add(s.splat(self.decayed_r[p]), old, sum);
            }
            s.store_some(self.output(s, sum, t, v), &mut out[start..]);
            for (p, row) in state.chunks_exact_mut(size).enumerate() {
                let (factors, old) =
                    ([self.decay[p], self.removed[p], self.replacement[p]], s.load_some(&row[start..], 0.0));
                s.store_some(updated(s, factors, [old, t, v]), &mut row[start..]);
            }
        }
    }

    #[inline(always)]
    fn output<S: Simd>(&self, s: S, sum: S::F, t: S::F, v: S::F) -> S::F {
        s.mul_add(s.splat(self.r_replacement), v, s.mul_add(s.splat(self.r_removed), t, sum))
    }
}

/// A row of the new state.
#[inline(always)]
fn updated<S: Simd>(s: S, [decay, removed, replacement]: [f32; 3], [old, t, v]: [S::F; 3]) -> S::F {
    s.mul_add(s.splat(decay), old, s.mul_add(s.splat(removed), t, s.mul(s.splat(replacement), v)))
}
