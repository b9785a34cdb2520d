//! Each operation as its formula reads, with sums in f64.

use std::f64::consts::{FRAC_2_PI, FRAC_2_SQRT_PI, SQRT_2};
use std::ops::Range;

use relume_tensor::{DType, Tensor};

use crate::{
    Activation, Attention, Backend, CacheShape, Capacity, Convolution, Epilogue, Error, LerpWeights, Linear, Norm,
    Part, Result, Span, Weights, Wkv6, Wkv7, Wkv7Inputs,
};

/// The slow, obvious backend that the others are tested against.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reference;

type Rows = Vec<Vec<f32>>;

pub struct Cache {
    shape: CacheShape,
    /// `[slot][layer][position]`: all keys, then all values.
    slots: Vec<Vec<Rows>>,
}

impl Backend for Reference {
    type Buffer = Rows;
    type Vector = Vec<f32>;
    type Table = Rows;
    type Matrix = Rows;
    type Cache = Cache;

    fn vector(&self, values: Vec<f32>) -> Vec<f32> {
        values
    }

    fn table(&self, rows: Tensor) -> Rows {
        rows.to_f32().chunks(rows.shape()[1]).map(<[f32]>::to_vec).collect()
    }

    fn matrix(&self, weights: &Weights<'_>) -> Result<Rows> {
        let mut rows =
            self.table(if weights.transposed { weights.tensor.transposed() } else { weights.tensor.clone() });
        if let Some(quantization) = weights.quantization() {
            let dtype = DType::Blocks(quantization.blocks());
            for row in &mut rows {
                let mut blocks = vec![0; dtype.byte_count(&[row.len()]).expect("rows are whole blocks")];
                quantization.encode(row, &mut blocks);
                dtype.decode(&blocks, row);
            }
        }
        Ok(rows)
    }

    fn cache(&self, shape: CacheShape) -> Cache {
        Cache { shape, slots: Vec::new() }
    }

    fn reserve(&self, cache: &mut Cache, slot: usize, _: Capacity) -> Result<()> {
        cache.slots.resize(cache.slots.len().max(slot + 1), vec![Rows::new(); cache.shape.layers]);
        Ok(())
    }

    fn fork_slot(&self, cache: &mut Cache, from: usize, to: usize, room: Capacity) -> Result<()> {
        self.reserve(cache, to, room).map(|()| cache.slots[to] = cache.slots[from].clone())
    }

    fn write(&self, values: &[f32], width: usize, out: &mut Rows) {
        *out = values.chunks(width).map(<[f32]>::to_vec).collect();
    }

    fn gather(&self, table: &Rows, ids: &[u32], out: &mut Rows) {
        self.select(table, ids, out);
    }

    fn select(&self, x: &Rows, rows: &[u32], out: &mut Rows) {
        *out = rows.iter().map(|&row| x[row as usize].clone()).collect();
    }

    fn copy_row(&self, from: usize, to: usize, x: &mut Rows) {
        x[to] = x[from].clone();
    }

    fn place(&self, x: &Rows, first: usize, rows: usize, out: &mut Rows) {
        out.resize(rows, Vec::new());
        out[first..][..x.len()].clone_from_slice(x);
    }

    fn add(&self, factor: f32, x: &Rows, out: &mut Rows) {
        out.iter_mut().flatten().zip(x.iter().flatten()).for_each(|(out, x)| *out += factor * x);
    }

    fn clamp(&self, low: &Rows, high: &Rows, x: &mut Rows) {
        let bounds = low.iter().flatten().zip(high.iter().flatten());
        x.iter_mut().flatten().zip(bounds).for_each(|(x, (&low, &high))| *x = x.clamp(low, high));
    }

    fn activate(&self, activation: Activation, x: &mut Rows) {
        x.iter_mut().flatten().for_each(|x| *x = activate(activation, (*x).into()) as f32);
    }

    fn scale(&self, factor: f32, x: &mut Rows) {
        x.iter_mut().flatten().for_each(|value| *value *= factor);
    }

    fn norm(&self, norm: &Norm<Self>, x: &Rows, out: &mut Rows) {
        out.clone_from(x);
        out.iter_mut().for_each(|row| normalise(norm, 0, row));
    }

    fn norm_heads(&self, norm: &Norm<Self>, columns: Range<usize>, x: &mut Rows) {
        for row in x {
            row[columns.clone()].chunks_mut(norm.scale.len()).for_each(|head| normalise(norm, 0, head));
        }
    }

    fn norm_groups(&self, norm: &Norm<Self>, groups: usize, activation: Activation, x: &mut Rows) {
        let size = norm.scale.len() / groups;
        for columns in (0..groups).map(|group| group * size..(group + 1) * size) {
            let values: Vec<f64> = x.iter().flat_map(|row| &row[columns.clone()]).map(|&v| v.into()).collect();
            let mean = values.iter().sum::<f64>() / values.len() as f64;
            let variance = values.iter().map(|v| (v - mean).powi(2)).sum::<f64>() / values.len() as f64;
            for (row, i) in (0..x.len()).flat_map(|row| columns.clone().map(move |i| (row, i))) {
                let unit = (f64::from(x[row][i]) - mean) / (variance + f64::from(norm.epsilon)).sqrt();
                x[row][i] = unit as f32 * norm.scale[i] + norm.bias.as_ref().map_or(0.0, |bias| bias[i]);
            }
        }
        self.activate(activation, x);
    }

    fn linear(&self, linear: &Linear<Self>, x: &Rows, epilogue: Epilogue<'_, Self>) {
        let products = x.iter().map(|row| products(linear, row));
        match epilogue {
            Epilogue::Store(out) => *out = products.map(|parts| parts.concat()).collect(),
            Epilogue::AddTo(out) => {
                for (out, parts) in out.iter_mut().zip(products) {
                    out.iter_mut().zip(parts.concat()).for_each(|(out, y)| *out += y);
                }
            }
            Epilogue::AddGated { gate, out } => {
                for ((out, gate), parts) in out.iter_mut().zip(gate).zip(products) {
                    out.iter_mut().zip(gate).zip(parts.concat()).for_each(|((out, gate), y)| *out += y * gate);
                }
            }
            Epilogue::Apply(activations, out) => {
                let column = |parts: &Rows, i: usize| {
                    parts.iter().zip(activations).map(|(y, &f)| activate(f, y[i].into())).product::<f64>() as f32
                };
                *out = products.map(|parts| (0..parts[0].len()).map(|i| column(&parts, i)).collect()).collect();
            }
        }
    }

    fn convolve(&self, convolution: &Convolution, linear: &Linear<Self>, x: &Rows, epilogue: Epilogue<'_, Self>) {
        let &Convolution { size: [height, width], slides: [down, across] } = convolution;
        let grid = |[rows, columns]: [usize; 2]| (0..rows).flat_map(move |i| (0..columns).map(move |j| (i, j)));
        let patch = |image: &[Vec<f32>], (y, x)| {
            let pixel = |(i, j)| match (down.source(y, i), across.source(x, j)) {
                (row, column) if row < height && column < width => image[row * width + column].clone(),
                _ => vec![0.0; image[0].len()],
            };
            grid([down.kernel, across.kernel]).flat_map(pixel).collect()
        };
        let images = x.chunks(height * width);
        let patches = images.flat_map(|image| grid(convolution.output_size()).map(|at| patch(image, at)));
        self.linear(linear, &patches.collect(), epilogue);
    }

    fn linear_apart(&self, linear: &Linear<Self>, activations: &[Activation], x: &Rows, out: &mut Rows) {
        let row = |mut rest: &[f32]| {
            let results = linear.parts.iter().zip(activations).flat_map(|(part, &f)| {
                let own = rest.split_off(..part.matrix[0].len()).expect("the inputs are within the row");
                product(part, own).into_iter().map(move |y| activate(f, y.into()) as f32)
            });
            results.collect()
        };
        *out = x.iter().map(|x| row(x)).collect();
    }

    fn rope(&self, angles: &Rows, heads: usize, head_size: usize, x: &mut Rows) {
        for (row, angles) in x.iter_mut().zip(angles) {
            let n = angles.len() / 2;
            for head in row.chunks_mut(head_size).take(heads) {
                for i in 0..n {
                    let (cos, sin) = (angles[i], angles[n + i]);
                    (head[i], head[n + i]) = (head[i] * cos - head[n + i] * sin, head[n + i] * cos + head[i] * sin);
                }
            }
        }
    }

    fn append_kv(&self, x: &Rows, spans: &[Span], cache: &mut Cache, layer: usize) {
        let width = 2 * cache.shape.heads * cache.shape.head_size;
        for (row, (span, position)) in x.iter().zip(positions(spans)) {
            let entries = &mut cache.slots[span.slot][layer];
            entries.truncate(position);
            entries.push(row[row.len() - width..].to_vec());
        }
    }

    fn attend(
        &self,
        with: &Attention<'_, Self>,
        x: &Rows,
        spans: &[Span],
        cache: &Cache,
        layer: usize,
        out: &mut Rows,
    ) {
        let CacheShape { heads, head_size, .. } = cache.shape;
        let attend_head = |row: &[f32], span: &Span, position: usize, head: usize| {
            let entries = &cache.slots[span.slot][layer];
            let key = head / (with.heads / heads) * head_size;
            let value = heads * head_size + key;
            let visible = with.mask.visible(position, span.keys);
            let score = |j: usize| {
                let bias = with.bias.map_or(0.0, |bias| {
                    let distance = (j + bias.reach).saturating_sub(position).min(2 * bias.reach);
                    bias.table[head * (2 * bias.reach + 1) + distance]
                });
                let product = dot(&row[head * head_size..][..head_size], &entries[j][key..][..head_size]);
                let score = f64::from(with.scale) * product;
                with.soft_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh()) + f64::from(bias)
            };
            let most = visible.clone().map(score).fold(f64::NEG_INFINITY, f64::max);
            let weights: Vec<f64> = visible.clone().map(|j| (score(j) - most).exp()).collect();
            let total: f64 = weights.iter().sum();
            (0..head_size).map(move |i| {
                let terms = visible.clone().zip(&weights).map(|(j, weight)| weight * f64::from(entries[j][value + i]));
                (terms.sum::<f64>() / total) as f32
            })
        };
        *out = (x.iter().zip(positions(spans)))
            .map(|(row, (span, position))| (0..with.heads).flat_map(|h| attend_head(row, span, position, h)).collect())
            .collect();
    }

    fn shift(&self, x: &Rows, spans: &[Span], carried: &mut Rows, out: &mut Rows) {
        out.clear();
        for (row, (span, position)) in x.iter().zip(positions(spans)) {
            let before = std::mem::replace(&mut carried[span.slot], row.clone());
            out.push(if position == 0 { vec![0.0; row.len()] } else { before });
        }
    }

    fn lerp(&self, from: &Rows, to: &Rows, weights: LerpWeights<'_, Self>, out: &mut Rows) {
        let row = |index: usize| {
            let weights = match weights {
                LerpWeights::Fixed(weights) => weights,
                LerpWeights::Rows(weights) => &weights[index],
            };
            let ends = from[index].iter().zip(&to[index]).cycle();
            weights.iter().zip(ends).map(|(share, (from, to))| from + (to - from) * share).collect()
        };
        *out = (0..from.len()).map(row).collect();
    }

    fn wkv6(&self, with: &Wkv6<Self>, x: &Rows, decay: &Rows, spans: &[Span], state: &mut Rows, out: &mut Rows) {
        out.clear();
        for ((row, z), (span, position)) in x.iter().zip(decay).zip(positions(spans)) {
            let (size, width, state) = (with.head_size, z.len(), &mut state[span.slot]);
            let [k, v, r, g] = [4, 3, 2, 1].map(|from_end| &row[row.len() - from_end * width..]);
            let mut sums = vec![0.0; width];
            for p in 0..width {
                let key = if with.clamps_keys { k[p] * z[p].min(0.0).exp() } else { k[p] };
                for (old, q) in state[p * size..][..size].iter_mut().zip(p - p % size..) {
                    let held = if position == 0 { 0.0 } else { *old };
                    sums[q] += r[p] * (held + with.bonus[p] * key * v[q]);
                    *old = (-z[p].exp()).exp() * held + key * v[q];
                }
            }
            sums.chunks_mut(size).enumerate().for_each(|(index, head)| normalise(&with.norm, index * size, head));
            out.push(sums.iter().zip(g).map(|(sum, gate)| sum * gate).collect());
        }
    }

    fn wkv7(&self, with: &Wkv7<Self>, x: Wkv7Inputs<'_, Self>, spans: &[Span], state: &mut Rows, out: &mut Rows) {
        out.clear();
        for (row, (span, position)) in positions(spans).enumerate() {
            let (size, width, state) = (with.head_size, x.v[row].len(), &mut state[span.slot]);
            if position == 0 {
                state.fill(0.0);
            }
            let head = |(index, state): (usize, &mut [f32])| {
                let first = index * size;
                let [r, k] = [2, 1].map(|from_end| &x.rk[row][x.rk[row].len() - from_end * width + first..][..size]);
                let [w, a, g] = [0, 1, 2].map(|part| &x.wag[row][part * width + first..][..size]);
                let [v, k_k, k_a, r_k] = [&x.v[row], &with.k_k, &with.k_a, &with.r_k].map(|all| &all[first..][..size]);
                let each = |f: &dyn Fn(usize) -> f32| (0..size).map(f).collect::<Vec<_>>();

                let c = each(&|p| k[p] * k_k[p]);
                let c = each(&|p| c[p] / (dot(&c, &c).sqrt() as f32).max(with.key_epsilon));
                let k = each(&|p| k[p] * (1.0 + (a[p] - 1.0) * k_a[p]));
                let mut o = Vec::new();
                for q in 0..size {
                    let t = dot(&c, &each(&|p| state[p * size + q])) as f32;
                    for p in 0..size {
                        let decay = (-Wkv7::<Self>::MAX_DECAY_RATE * w[p]).exp();
                        state[p * size + q] = decay * state[p * size + q] - c[p] * a[p] * t + k[p] * v[q];
                    }
                    o.push(dot(r, &each(&|p| state[p * size + q])) as f32);
                }
                normalise(&with.norm, first, &mut o);
                let bonus = dot(r, &each(&|p| k[p] * r_k[p])) as f32;
                each(&|q| (o[q] + bonus * v[q]) * g[q])
            };
            out.push(state.chunks_mut(size * size).enumerate().flat_map(head).collect());
        }
    }

    fn read(&self, x: &Rows, out: &mut Vec<f32>) -> Result<()> {
        out.extend(x.iter().flatten());
        if x.iter().flatten().all(|value| value.is_finite()) { Ok(()) } else { Err(Error::NotFinite) }
    }

    fn argmax(&self, head: &Linear<Self>, x: &Rows, out: &mut Vec<u32>) -> Result<()> {
        for row in x {
            let mut scores = Vec::new();
            self.read(&products(head, row), &mut scores)?;
            out.push((0..scores.len()).fold(0, |best, i| if scores[i] > scores[best] { i } else { best }) as u32);
        }
        Ok(())
    }
}

/// The span and position of each row.
fn positions(spans: &[Span]) -> impl Iterator<Item = (&Span, usize)> {
    spans.iter().flat_map(|span| (0..span.rows).map(move |row| (span, span.position + row)))
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn product(part: &Part<Reference>, x: &[f32]) -> Vec<f32> {
    let bias = |i: usize| part.bias.as_ref().map_or(0.0, |bias| bias[i]);
    let reduced: Vec<_> = part.low_rank.iter().flat_map(|[a, _]| a).map(|row| dot(row, x) as f32).collect();
    let update = |i: usize| part.low_rank.as_ref().map_or(0.0, |[_, b]| dot(&b[i], &reduced));
    part.matrix.iter().enumerate().map(|(i, row)| (dot(row, x) + update(i)) as f32 + bias(i)).collect()
}

fn products(linear: &Linear<Reference>, x: &[f32]) -> Rows {
    linear.parts.iter().map(|part| product(part, x)).collect()
}

/// `x` starts at column `first` of the norm.
fn normalise(norm: &Norm<Reference>, first: usize, x: &mut [f32]) {
    let count = x.len() as f64;
    let mean = if norm.centred { x.iter().map(|&v| f64::from(v)).sum::<f64>() / count } else { 0.0 };
    let variance = x.iter().map(|&v| (f64::from(v) - mean).powi(2)).sum::<f64>() / count;
    for (i, v) in x.iter_mut().enumerate() {
        let unit = (f64::from(*v) - mean) / (variance + f64::from(norm.epsilon)).sqrt();
        *v = unit as f32 * norm.scale[first + i] + norm.bias.as_ref().map_or(0.0, |bias| bias[first + i]);
    }
}

fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Identity => x,
        Activation::Relu => x.clamp(0.0, f64::INFINITY),
        Activation::GeluTanh => 0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()),
        Activation::GeluErf => 0.5 * x * (1.0 + erf(x / SQRT_2)),
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Activation::Tanh => x.tanh(),
        Activation::ReluSquared => x.clamp(0.0, f64::INFINITY).powi(2),
    }
}

/// By the series of positive terms, `2/√π · e^(-x²) · Σ 2ⁿx²ⁿ⁺¹ / (2n + 1)!!`. Beyond ±6 it is ±1 in f64.
fn erf(x: f64) -> f64 {
    let x = x.clamp(-6.0, 6.0);
    let terms = (0..200).scan(x, |term, n| Some(std::mem::replace(term, *term * 2.0 * x * x / f64::from(2 * n + 3))));
    FRAC_2_SQRT_PI * (-x * x).exp() * terms.sum::<f64>()
}
