//! RWKV's WKV over whole sequences, and its gradients. A task is one head of one sequence.
//!
//! The way back needs the state before every token, which is far larger than the token's activations. So a task runs
//! forward keeping every sixteenth state, and works out those between again as it comes to them.

use std::ops::Range;

use super::rows::{Standardise, norm_back};
use super::{Activations, Learner, add_shares, state};
use crate::cpu::isa::dispatch;
use crate::cpu::pool::Disjoint;
use crate::cpu::simd::{LANES, Simd, inlined, kernel, math};
use crate::cpu::tiles::Sums;
use crate::cpu::{Cpu, Local, rows};
use crate::{Backend, Norm, Span, Wkv6, Wkv7, Wkv7Inputs};

/// The tokens from one kept state to the next.
const STRETCH: usize = 16;
/// The most vectors that a token, or a layer's parameters, give a head.
const VECTORS: usize = 6;
/// The vectors that a step works in.
const WORKING: usize = 16;

/// A layer's WKV, with the inputs that its operation of [`Backend`] takes.
#[derive(Clone, Copy)]
pub enum Recurrence<'a> {
    /// With `x` and `decay`. Its parameters are `bonus` and the norm's two.
    Six(&'a Wkv6<Cpu>, [&'a Activations; 2]),
    /// With `rk`, `v` and `wag`. Its parameters are `k_k`, `k_a`, `r_k` and the norm's two.
    Seven(&'a Wkv7<Cpu>, [&'a Activations; 3]),
}

impl Learner {
    /// Runs each of the `sequences` of rows from a state of zeros.
    pub fn wkv(&mut self, recurrence: Recurrence<'_>, sequences: &[Range<usize>], out: &mut Activations) {
        let span =
            |(slot, rows): (usize, &Range<usize>)| Span { rows: rows.len(), position: 0, slot, keys: rows.len() };
        let (spans, states) = (&sequences.iter().enumerate().map(span).collect::<Vec<_>>(), &mut self.states);
        states.reshape(spans.len(), recurrence.width() * recurrence.head_size());
        match recurrence {
            Recurrence::Six(with, [x, decay]) => self.cpu.wkv6(with, &x.0, &decay.0, spans, states, &mut out.0),
            Recurrence::Seven(with, [rk, v, wag]) => {
                self.cpu.wkv7(with, Wkv7Inputs { rk: &rk.0, v: &v.0, wag: &wag.0 }, spans, states, &mut out.0);
            }
        }
    }

    /// Adds to `gradients`: those of the inputs, and then those of the parameters.
    pub fn wkv_back(
        &mut self,
        recurrence: Recurrence<'_>,
        sequences: &[Range<usize>],
        dy: &Activations,
        gradients: &mut [Activations],
    ) {
        assert!(sequences.is_sorted_by(|a, b| a.end <= b.start));
        let (width, size) = (recurrence.width(), recurrence.head_size());
        let (dinputs, dparameters) = gradients.split_at_mut(recurrence.inputs().len());
        let dinputs: Vec<_> = dinputs.iter_mut().map(|gradient| Disjoint::new(gradient.values_mut())).collect();
        let shares = self.partial.take::<f32>(dparameters.len() * sequences.len() * width);
        let (heads, count, disjoint) = (width / size, dparameters.len(), Disjoint::new(shares));
        self.cpu.engine().workers.run(sequences.len() * heads, 12 * dy.values().len() * size, |task, local| {
            let head = Head { of: recurrence, column: task % heads * size, dy, dinputs: &dinputs };
            let sums = dispatch!(self.cpu.kernels, s => head.back(s, sequences[task / heads].clone(), local));
            for (index, sums) in sums.chunks_exact(size.next_multiple_of(LANES)).take(count).enumerate() {
                let start = (index * sequences.len() + task / heads) * width + head.column;
                // SAFETY: no other task has this head of this sequence.
                unsafe { disjoint.slice(start..start + size) }.copy_from_slice(&sums[..size]);
            }
        });
        for (shares, total) in shares.chunks_exact(sequences.len() * width).zip(dparameters) {
            add_shares(shares, total.values_mut());
        }
    }
}

impl<'a> Recurrence<'a> {
    fn inputs(&self) -> &[&'a Activations] {
        match self {
            Self::Six(_, inputs) => inputs,
            Self::Seven(_, inputs) => inputs,
        }
    }

    fn width(self) -> usize {
        self.inputs()[1].width()
    }

    fn head_size(self) -> usize {
        match self {
            Self::Six(with, _) => with.head_size,
            Self::Seven(with, _) => with.head_size,
        }
    }

    /// For `r`, `k`, `v`, `w`, `g` and any `a`: its input, and how many widths from the end of a row it starts.
    fn places(self) -> &'static [(usize, usize)] {
        match self {
            Self::Six(..) => &[(0, 2), (0, 4), (0, 3), (1, 1), (0, 1)],
            Self::Seven(..) => &[(0, 2), (0, 1), (1, 1), (2, 3), (2, 1), (2, 2)],
        }
    }
}

struct Head<'a> {
    of: Recurrence<'a>,
    column: usize,
    dy: &'a Activations,
    dinputs: &'a [Disjoint<'a, f32>],
}

/// A head's vectors, end to end. Each is padded with zeros, as its state is.
struct Vectors<'a> {
    token: &'a mut [f32],
    dtoken: &'a mut [f32],
    parameters: &'a [f32],
    dparameters: &'a mut [f32],
    working: &'a mut [f32],
}

/// The states before and after a token, and the gradient that is on its way from the one after to the one before.
struct States<'a> {
    before: &'a [Sums],
    after: &'a [Sums],
    gradient: &'a mut [Sums],
}

impl Head<'_> {
    /// Returns the gradients of the parameters.
    fn back<'l, S: Simd>(&self, s: S, rows: Range<usize>, local: &'l mut Local) -> &'l [f32] {
        let (size, padded) = (self.of.head_size(), self.of.head_size().next_multiple_of(LANES));
        let floats = local.scores.take::<f32>((4 * VECTORS + WORKING) * padded);
        floats.fill(0.0);
        let (floats, working) = floats.split_at_mut(4 * VECTORS * padded);
        let [token, dtoken, parameters, dparameters] = cut(floats, VECTORS * padded);
        let own: &[&Vec<f32>] = match self.of {
            Recurrence::Six(with, _) => &[&with.bonus],
            Recurrence::Seven(with, _) => &[&with.k_k, &with.k_a, &with.r_k],
        };
        for (from, to) in own.iter().zip(parameters.chunks_exact_mut(padded)) {
            to[..size].copy_from_slice(&from[self.column..][..size]);
        }
        let mut x = Vectors { token, dtoken, parameters, dparameters, working };

        let (area, stretches) = (padded * padded / LANES, rows.len().div_ceil(STRETCH));
        let (gradient, states) = local.widened.take::<Sums>((2 + STRETCH + stretches) * area).split_at_mut(area);
        let (near, kept) = states.split_at_mut((1 + STRETCH) * area);
        gradient.fill([0.0; LANES]);
        kept[..area].fill([0.0; LANES]);
        for stretch in 1..stretches {
            kept.copy_within((stretch - 1) * area..stretch * area, stretch * area);
            for row in (rows.start + (stretch - 1) * STRETCH..).take(STRETCH) {
                self.advance(s, row, &mut x, &mut kept[stretch * area..][..area]);
            }
        }
        for (stretch, first) in rows.clone().step_by(STRETCH).enumerate().rev() {
            let rows = first..rows.end.min(first + STRETCH);
            near[..area].copy_from_slice(&kept[stretch * area..][..area]);
            for (index, row) in rows.clone().enumerate() {
                near.copy_within(index * area..(index + 1) * area, (index + 1) * area);
                self.advance(s, row, &mut x, &mut near[(index + 1) * area..][..area]);
            }
            for (index, row) in rows.enumerate().rev() {
                let (before, after) = near[index * area..][..2 * area].split_at(area);
                self.retreat(s, row, &mut x, States { before, after, gradient });
            }
        }
        x.dparameters
    }

    /// Where a row's vectors are: the input of each, and its place in that.
    fn places(&self, row: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.of.places().iter().map(move |&(input, from_end)| {
            let start = (row + 1) * self.of.inputs()[input].width() - from_end * self.of.width() + self.column;
            (input, start..start + self.of.head_size())
        })
    }

    /// Loads a token, and leaves at the start of `working` the share of the state that stays, the key that is
    /// written, a factor of that key, and the two keys of RWKV-7's removal. Returns the length that those had.
    fn prepare<S: Simd>(&self, s: S, row: usize, x: &mut Vectors<'_>) -> f32 {
        let n = x.token.len() / VECTORS;
        for ((input, place), to) in self.places(row).zip(x.token.chunks_exact_mut(n)) {
            to[..place.len()].copy_from_slice(&self.of.inputs()[input].values()[place]);
        }
        let ([_, k, _, w, _, a], [kept, key, factor, c, minus_ca]) = (view(x.token, n), cut(x.working, n));
        let ([k_k, k_a], of) = (view(x.parameters, n), self.of);
        kernel!(s, {
            let (zero, one, mut length) = (s.splat(0.0), s.splat(1.0), 0.0);
            match of {
                Recurrence::Six(with, _) => {
                    set(s, kept, [w], inlined!(|[w]: [S::F; 1]| math::exp(s, s.sub(zero, math::exp(s, w)))));
                    let clamp =
                        inlined!(|[w]: [S::F; 1]| if with.clamps_keys { math::exp(s, s.min(zero, w)) } else { one });
                    set(s, factor, [w], clamp);
                }
                Recurrence::Seven(with, _) => {
                    let rate = s.splat(-Wkv7::<Cpu>::MAX_DECAY_RATE);
                    set(s, kept, [w], inlined!(|[w]: [S::F; 1]| math::exp(s, s.mul(rate, w))));
                    set(s, factor, [a, k_a], inlined!(|[a, k_a]: [S::F; 2]| s.mul_add(s.sub(a, one), k_a, one)));
                    product(s, c, 1.0, k, k_k);
                    length = dot(s, c, c).sqrt();
                    product(s, c, length.max(with.key_epsilon).recip(), k, k_k);
                    product(s, minus_ca, -1.0, c, a);
                }
            }
            product(s, key, 1.0, k, factor);
            length
        })
    }

    fn advance<S: Simd>(&self, s: S, row: usize, x: &mut Vectors<'_>, state: &mut [Sums]) {
        self.prepare(s, row, x);
        let n = x.token.len() / VECTORS;
        let ([_, _, v], [kept, key, _, c, minus_ca, removed]) = (view(x.token, n), cut(x.working, n));
        if matches!(self.of, Recurrence::Six(..)) {
            return state::write(s, state, Some(kept), key, v);
        }
        state::read(s, state, c, removed);
        state::write(s, state, Some(kept), key, v);
        state::write(s, state, None, minus_ca, removed);
    }

    fn retreat<S: Simd>(&self, s: S, row: usize, x: &mut Vectors<'_>, states: States<'_>) {
        let (length, dout) = (self.prepare(s, row, x), &self.dy.0.row(row)[self.column..][..self.of.head_size()]);
        match self.of {
            Recurrence::Six(with, _) => self.retreat_six(s, with, dout, x, states),
            Recurrence::Seven(with, _) => self.retreat_seven(s, with, length, dout, x, states),
        }
        for ((input, place), gradient) in self.places(row).zip(x.dtoken.chunks_exact(x.dtoken.len() / VECTORS)) {
            // SAFETY: no other task has this head of this row.
            let out = unsafe { self.dinputs[input].slice(place) };
            kernel!(s, { s.update(out, [gradient], inlined!(|sum, [d]: [S::F; 1]| s.add(sum, d))) });
        }
    }

    /// Replaces `y` with its norm, and sets `dy` from `dnormed`.
    fn norm_back<S: Simd>(&self, s: S, norm: &Norm<Cpu>, dnormed: &[f32], [y, dy, dscale, dbias]: [&mut [f32]; 4]) {
        let size = self.of.head_size();
        let with =
            Standardise { scale: &norm.scale[self.column..][..size], centred: norm.centred, epsilon: norm.epsilon };
        dy.fill(0.0);
        norm_back(s, with, &y[..size], &dnormed[..size], [&mut dy[..size], &mut dscale[..size], &mut dbias[..size]]);
        rows::normalise(s, norm, self.column, &mut y[..size]);
    }

    fn retreat_six<S: Simd>(&self, s: S, with: &Wkv6<Cpu>, dout: &[f32], x: &mut Vectors<'_>, states: States<'_>) {
        let (n, size, States { before, gradient, .. }) = (x.token.len() / VECTORS, dout.len(), states);
        let ([r, _, v, w, g], [dr, dk, dv, dw, dg]) = (view(x.token, n), cut(x.dtoken, n));
        let ([u], [du, dscale, dbias]) = (view(x.parameters, n), cut(x.dparameters, n));
        let [kept, key, factor, ru, y, dnormed, dy, dkey, dkept] = cut(x.working, n);
        kernel!(s, {
            product(s, ru, 1.0, r, u);
            let bonus = dot(s, ru, key);
            state::read(s, before, r, y);
            add(s, y, bonus, v);
            product(s, &mut dnormed[..size], 1.0, dout, g);
            self.norm_back(s, &with.norm, dnormed, [y, dy, dscale, dbias]);
            product(s, &mut dg[..size], 1.0, dout, y);

            let dbonus = dot(s, dy, v);
            state::read_back(s, before, dy, dr);
            add_product(s, dr, dbonus, u, key);
            add_product(s, du, dbonus, r, key);
            state::read_back(s, gradient, v, dkey);
            add(s, dkey, dbonus, ru);
            state::read(s, gradient, key, dv);
            add(s, dv, bonus, dy);
            state::dot_rows(s, gradient, before, dkept);
            state::write(s, gradient, Some(kept), r, dy);

            product(s, dk, 1.0, dkey, factor);
            let slope = inlined!(|[d, kept, w]: [S::F; 3]| s.mul(s.sub(s.splat(0.0), d), s.mul(kept, math::exp(s, w))));
            set(s, dw, [dkept, kept, w], slope);
            if with.clamps_keys {
                (0..size).filter(|&p| w[p] < 0.0).for_each(|p| dw[p] += dkey[p] * key[p]);
            }
        });
    }

    fn retreat_seven<S: Simd>(
        &self,
        s: S,
        with: &Wkv7<Cpu>,
        length: f32,
        dout: &[f32],
        x: &mut Vectors<'_>,
        States { before, after, gradient }: States<'_>,
    ) {
        let (n, size) = (x.token.len() / VECTORS, dout.len());
        let ([r, k, v, _, g, a], [dr, dk, dv, dw, dg, da]) = (view(x.token, n), cut(x.dtoken, n));
        let ([k_k, k_a, r_k], [dk_k, dk_a, dr_k, dscale, dbias]) = (view(x.parameters, n), cut(x.dparameters, n));
        let [
            kept,
            key,
            factor,
            c,
            minus_ca,
            removed,
            rr_k,
            y,
            dungated,
            dy,
            dkey,
            dkept,
            dremoved,
            dminus_ca,
            dc,
            dfactor,
        ] = cut(x.working, n);
        kernel!(s, {
            product(s, rr_k, 1.0, r, r_k);
            let bonus = dot(s, rr_k, key);
            state::read(s, after, r, y);
            product(s, &mut dungated[..size], 1.0, dout, g);
            self.norm_back(s, &with.norm, dungated, [y, dy, dscale, dbias]);
            add(s, y, bonus, v);
            product(s, &mut dg[..size], 1.0, dout, y);

            let dbonus = dot(s, dungated, v);
            state::read_back(s, after, dy, dr);
            add_product(s, dr, dbonus, r_k, key);
            add_product(s, dr_k, dbonus, r, key);
            state::write(s, gradient, None, r, dy);
            state::read_back(s, gradient, v, dkey);
            add(s, dkey, dbonus, rr_k);
            state::read(s, gradient, key, dv);
            add(s, dv, bonus, dungated);
            state::dot_rows(s, gradient, before, dkept);
            product(s, dw, -Wkv7::<Cpu>::MAX_DECAY_RATE, dkept, kept);

            state::read(s, before, c, removed);
            state::read_back(s, gradient, removed, dminus_ca);
            state::read(s, gradient, minus_ca, dremoved);
            state::read_back(s, before, dremoved, dc);
            add_product(s, dc, -1.0, dminus_ca, a);
            state::write(s, gradient, Some(kept), c, dremoved);

            product(s, dfactor, 1.0, dkey, k);
            product(s, da, -1.0, dminus_ca, c);
            add_product(s, da, 1.0, dfactor, k_a);
            add_product(s, dk_a, 1.0, dfactor, a);
            add(s, dk_a, -1.0, dfactor);
            // A key of unit length cannot move along itself.
            if length > with.key_epsilon {
                let along = dot(s, dc, c);
                add(s, dc, -along, c);
            }
            let gain = length.max(with.key_epsilon).recip();
            product(s, dk, 1.0, dkey, factor);
            add_product(s, dk, gain, dc, k_k);
            add_product(s, dk_k, gain, dc, k);
        });
    }
}

/// The first `N` runs of `length`.
fn cut<const N: usize>(all: &mut [f32], length: usize) -> [&mut [f32]; N] {
    let mut runs = all.chunks_exact_mut(length);
    std::array::from_fn(|_| runs.next().expect("there is room for each"))
}

fn view<const N: usize>(all: &[f32], length: usize) -> [&[f32]; N] {
    std::array::from_fn(|index| &all[index * length..][..length])
}

#[inline(always)]
fn set<S: Simd, const N: usize>(s: S, out: &mut [f32], inputs: [&[f32]; N], f: impl Fn([S::F; N]) -> S::F) {
    s.update(out, inputs, inlined!(|_, inputs| f(inputs)));
}

/// `out = factor · a · b`.
fn product<S: Simd>(s: S, out: &mut [f32], factor: f32, a: &[f32], b: &[f32]) {
    kernel!(s, { set(s, out, [a, b], inlined!(|[a, b]: [S::F; 2]| s.mul(s.mul(a, b), s.splat(factor)))) });
}

/// `out += factor · a · b`.
fn add_product<S: Simd>(s: S, out: &mut [f32], factor: f32, a: &[f32], b: &[f32]) {
    kernel!(s, {
        s.update(out, [a, b], inlined!(|sum, [a, b]: [S::F; 2]| s.mul_add(s.mul(a, b), s.splat(factor), sum)))
    });
}

/// `out += factor · x`.
fn add<S: Simd>(s: S, out: &mut [f32], factor: f32, x: &[f32]) {
    kernel!(s, { s.update(out, [x], inlined!(|sum, [x]: [S::F; 1]| s.mul_add(x, s.splat(factor), sum))) });
}

fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    kernel!(s, {
        let mut sum = s.splat(0.0);
        for (a, b) in a.as_chunks().0.iter().zip(b.as_chunks().0) {
            sum = s.mul_add(s.load(a), s.load(b), sum);
        }
        s.sum(sum)
    })
}
