//! Norms whose statistics run down columns, and their gradients: group norm over an image's pixels, and the
//! standardisation of a kernel's weights. Rows must be whole vectors.

use super::activation::is_positive;
use super::{Activations, Learner, add_shares};
use crate::cpu::isa::dispatch;
use crate::cpu::pool::Disjoint;
use crate::cpu::simd::{LANES, Simd, inlined, kernel};

type Vector = [f32; LANES];

/// The rows that are summed in registers. Adding up such sums also keeps a long one exact.
const BLOCK: usize = 64;

/// Normalises each group of adjacent channels over the pixels of an image.
#[derive(Clone, Copy)]
pub struct GroupNorm<'a> {
    /// The rows of one image.
    pub pixels: usize,
    /// They divide the channels.
    pub groups: usize,
    /// Keeps the root from zero.
    pub epsilon: f32,
    /// Whether a ReLU follows.
    pub rectifies: bool,
    /// One for each channel.
    pub scale: &'a [f32],
    /// One for each channel.
    pub bias: &'a [f32],
    /// The bias of the convolution before, which here takes no sweep of its own in either direction.
    pub shift: Option<&'a [f32]>,
}

/// For each column, `(x - centre) · gain` is normalised.
struct Statistics {
    means: Vec<f32>,
    centres: Vec<f32>,
    gains: Vec<f32>,
}

impl Learner {
    /// `out` has the shape of `x`.
    pub fn norm_groups(&self, norm: GroupNorm<'_>, x: &Activations, out: &mut Activations) {
        let (size, out) = (norm.pixels * x.width(), out.reshape(x.rows(), x.width()));
        self.cpu.engine().workers.run_rows(out, size, 4 * x.values().len(), |image, out, _| {
            dispatch!(self.cpu.kernels, s => norm.forward(s, &x.values()[image * size..][..size], out));
        });
    }

    /// Sets `dx`. Returns the gradients of the scale, the bias and a shift, end to end.
    pub fn norm_groups_back(
        &mut self,
        norm: GroupNorm<'_>,
        x: &Activations,
        dy: &Activations,
        dx: &mut Activations,
    ) -> Vec<f32> {
        let (width, size) = (x.width(), norm.pixels * x.width());
        let dx = Disjoint::new(dx.reshape(x.rows(), width));
        let shares = self.partial.take::<f32>(x.rows() / norm.pixels * 3 * width);
        self.cpu.engine().workers.run_rows(shares, 3 * width, 8 * x.values().len(), |image, sums, _| {
            let own = image * size..(image + 1) * size;
            // SAFETY: each image has one row of sums.
            let (x, dy, dx) = (&x.values()[own.clone()], &dy.values()[own.clone()], unsafe { dx.slice(own) });
            dispatch!(self.cpu.kernels, s => norm.back(s, x, dy, dx, sums));
        });
        let mut sums = vec![0.0; 3 * width];
        add_shares(shares, &mut sums);
        sums
    }

    /// Each column becomes `(x - mean) / (deviation + epsilon)`.
    pub fn standardise(&self, epsilon: f32, x: &Activations, out: &mut Activations) {
        let (width, out) = (x.width(), out.reshape(x.rows(), x.width()));
        dispatch!(self.cpu.kernels, s => standardise(s, epsilon, width, x.values(), out));
    }

    /// Sets `dx` to the gradient of [`standardise`](Self::standardise).
    pub fn standardise_back(&self, epsilon: f32, x: &Activations, dy: &Activations, dx: &mut Activations) {
        let (width, dx) = (x.width(), dx.reshape(x.rows(), x.width()));
        dispatch!(self.cpu.kernels, s => standardise_back(s, epsilon, width, [x.values(), dy.values()], dx));
    }
}

impl GroupNorm<'_> {
    fn statistics<S: Simd>(&self, s: S, x: &[f32]) -> Statistics {
        let (width, size) = (self.scale.len(), self.scale.len() / self.groups);
        let [means, variances] = moments(s, x, width);
        let (mut centres, mut gains) = (vec![0.0; width], vec![0.0; width]);
        let shift = |column: usize| self.shift.map_or(0.0, |shift| shift[column]);
        for group in (0..width).step_by(size).map(|first| first..first + size) {
            let mean = group.clone().map(|column| means[column] + shift(column)).sum::<f32>() / size as f32;
            group.clone().for_each(|column| centres[column] = mean - shift(column));
            let spread = |column: usize| variances[column] + (means[column] - centres[column]).powi(2);
            let variance = group.clone().map(spread).sum::<f32>() / size as f32;
            gains[group].fill((variance + self.epsilon).sqrt().recip());
        }
        Statistics { means, centres, gains }
    }

    fn factors(&self, statistics: &Statistics) -> Vec<f32> {
        statistics.gains.iter().zip(self.scale).map(|(gain, scale)| gain * scale).collect()
    }

    fn forward<S: Simd>(&self, s: S, x: &[f32], out: &mut [f32]) {
        let statistics = self.statistics(s, x);
        let columns = [&statistics.centres[..], &self.factors(&statistics), self.bias];
        let floor = if self.rectifies { 0.0 } else { f32::NEG_INFINITY };
        let normalise = inlined!(|[x]: [S::F; 1], [centre, factor, bias]: [S::F; 3]| {
            s.max(s.splat(floor), s.mul_add(s.sub(x, centre), factor, bias))
        });
        map(s, [x], columns, out, normalise);
    }

    /// With `n` the normalised value and `d = dy · scale`: `dx = gain · (d - mean(d) - n · mean(d · n))`.
    fn back<S: Simd>(&self, s: S, x: &[f32], dy: &[f32], dx: &mut [f32], sums: &mut [f32]) {
        let (width, size) = (self.scale.len(), self.scale.len() / self.groups);
        let statistics = self.statistics(s, x);
        let (Statistics { means, centres, gains }, factors) = (&statistics, self.factors(&statistics));
        let least_slope = if self.rectifies { 0.0 } else { 1.0 };
        let passed = inlined!(|centred: S::F, dy: S::F, factor: S::F, bias: S::F| {
            s.mul(dy, s.max(s.splat(least_slope), is_positive(s, s.mul_add(centred, factor, bias))))
        });
        let terms = inlined!(|[x, dy]: [S::F; 2], [centre, factor, bias]: [S::F; 3]| {
            let centred = s.sub(x, centre);
            let dy = passed(centred, dy, factor, bias);
            [dy, s.mul(dy, centred)]
        });
        let [totals, along] = sum(s, [x, dy], [&centres[..], &factors, self.bias], width, terms);

        let (mut drifts, mut pulls) = (vec![0.0; width], vec![0.0; width]);
        for group in (0..width).step_by(size).map(|first| first..first + size) {
            let mean = |of: &[f32]| {
                group.clone().map(|column| of[column] * factors[column]).sum::<f32>() / (size * self.pixels) as f32
            };
            drifts[group.clone()].fill(-mean(&totals));
            pulls[group.clone()].fill(-mean(&along) * gains[group.start].powi(2));
        }
        for column in 0..width {
            let rest = (means[column] - centres[column]) * pulls[column] + drifts[column];
            sums[column] = along[column] * gains[column];
            sums[width + column] = totals[column];
            sums[2 * width + column] = totals[column] * factors[column] + rest * self.pixels as f32;
        }
        let step = inlined!(|[x, dy]: [S::F; 2], [centre, factor, bias, drift, pull]: [S::F; 5]| {
            let centred = s.sub(x, centre);
            s.mul_add(passed(centred, dy, factor, bias), factor, s.mul_add(centred, pull, drift))
        });
        map(s, [x, dy], [&centres[..], &factors, self.bias, &drifts, &pulls], dx, step);
    }
}

fn standardise<S: Simd>(s: S, epsilon: f32, width: usize, x: &[f32], out: &mut [f32]) {
    let [means, variances] = moments(s, x, width);
    let gains = Vec::from_iter(variances.iter().map(|variance| (variance.sqrt() + epsilon).recip()));
    map(
        s,
        [x],
        [&means[..], &gains],
        out,
        inlined!(|[x]: [S::F; 1], [mean, gain]: [S::F; 2]| s.mul(s.sub(x, mean), gain)),
    );
}

fn standardise_back<S: Simd>(s: S, epsilon: f32, width: usize, [x, dy]: [&[f32]; 2], dx: &mut [f32]) {
    let ([means, variances], rows) = (moments(s, x, width), (x.len() / width) as f32);
    let terms = inlined!(|[x, dy]: [S::F; 2], [mean]: [S::F; 1]| [dy, s.mul(dy, s.sub(x, mean))]);
    let [mut drifts, mut pulls] = sum(s, [x, dy], [&means[..]], width, terms);
    let mut gains = vec![0.0; width];
    for column in 0..width {
        let deviation = variances[column].sqrt();
        let gain = (deviation + epsilon).recip();
        gains[column] = gain;
        drifts[column] *= -gain / rows;
        pulls[column] *= if deviation > 0.0 { -gain * gain / (rows * deviation) } else { 0.0 };
    }
    let step = inlined!(|[x, dy]: [S::F; 2], [mean, gain, drift, pull]: [S::F; 4]| {
        s.mul_add(dy, gain, s.mul_add(s.sub(x, mean), pull, drift))
    });
    map(s, [x, dy], [&means[..], &gains, &drifts, &pulls], dx, step);
}

/// Each column's mean and variance.
fn moments<S: Simd>(s: S, x: &[f32], width: usize) -> [Vec<f32>; 2] {
    let share = ((x.len() / width) as f32).recip();
    let [mut means] = sum(s, [x], [], width, inlined!(|x: [S::F; 1], _: [S::F; 0]| x));
    means.iter_mut().for_each(|mean| *mean *= share);
    let square = inlined!(|[x]: [S::F; 1], [mean]: [S::F; 1]| [s.mul(s.sub(x, mean), s.sub(x, mean))]);
    let [mut variances] = sum(s, [x], [&means[..]], width, square);
    variances.iter_mut().for_each(|variance| *variance *= share);
    [means, variances]
}

#[inline(always)]
fn load<S: Simd, const N: usize>(s: S, from: [&[Vector]; N], at: usize) -> [S::F; N] {
    let mut vectors = [s.splat(0.0); N];
    for n in 0..N {
        vectors[n] = s.load(&from[n][at]);
    }
    vectors
}

fn as_vectors(values: &[f32]) -> &[Vector] {
    let (vectors, rest) = values.as_chunks();
    assert!(rest.is_empty());
    vectors
}

/// The sums down each column of the `terms` of some matrices' values and that column's own.
fn sum<S: Simd, const M: usize, const C: usize, const T: usize>(
    s: S,
    matrices: [&[f32]; M],
    columns: [&[f32]; C],
    width: usize,
    terms: impl Fn([S::F; M], [S::F; C]) -> [S::F; T],
) -> [Vec<f32>; T] {
    assert!(width.is_multiple_of(LANES));
    let (matrices, columns, vectors) = (matrices.map(as_vectors), columns.map(as_vectors), width / LANES);
    let (rows, mut totals) = (matrices[0].len() / vectors, std::array::from_fn(|_| vec![0.0; width]));
    kernel!(s, {
        for first in (0..rows).step_by(BLOCK) {
            for column in 0..vectors {
                let (own, mut sums) = (load(s, columns, column), [s.splat(0.0); T]);
                for row in first..rows.min(first + BLOCK) {
                    let terms = terms(load(s, matrices, row * vectors + column), own);
                    for t in 0..T {
                        sums[t] = s.add(sums[t], terms[t]);
                    }
                }
                for t in 0..T {
                    let total: &mut Vec<f32> = &mut totals[t];
                    let total = &mut total.as_chunks_mut().0[column];
                    s.store(s.add(s.load(total), sums[t]), total);
                }
            }
        }
        totals
    })
}

/// Each value of `out` from those of some matrices, and its column's own.
fn map<S: Simd, const M: usize, const C: usize>(
    s: S,
    matrices: [&[f32]; M],
    columns: [&[f32]; C],
    out: &mut [f32],
    value: impl Fn([S::F; M], [S::F; C]) -> S::F,
) {
    let (matrices, columns) = (matrices.map(as_vectors), columns.map(as_vectors));
    let vectors = columns[0].len();
    kernel!(s, {
        for (row, out) in out.as_chunks_mut().0.chunks_exact_mut(vectors).enumerate() {
            for (column, out) in out.iter_mut().enumerate() {
                s.store(value(load(s, matrices, row * vectors + column), load(s, columns, column)), out);
            }
        }
    });
}
