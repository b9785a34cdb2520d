//! The running softmax of a tile's queries.

use std::array::{from_mut, from_ref};
use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::{Tile, words};
use crate::cpu::cache::Vector;
use crate::cpu::memory::Scratch;
use crate::cpu::simd::math::{activate, exp2_each};
use crate::cpu::simd::{LANES, Simd, inlined, kernel};
use crate::cpu::{Cpu, rows};
use crate::{Activation, Attention, PositionBias};

/// The keys that are weighed at once. Their scores stay in L1.
pub const BLOCK: usize = 256;
/// The vectors that are exponentiated in step, where there are registers for that.
const ABREAST: usize = 4;

/// What a query has gathered from the blocks so far.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Query {
    /// The sum of its weights, by lane.
    total: Vector,
    /// What the last block's maximum has shrunk the earlier weights by, in every lane.
    decay: Vector,
    /// Its highest score, against which the weights are measured.
    maximum: f32,
    /// Of its integers, and of the last block's weights.
    pub scale: f32,
    weight_scale: f32,
    padding: [f32; LANES - 3],
}

pub struct Softmax<'a> {
    attention: &'a Attention<'a, Cpu>,
    tile: &'a Tile,
    /// The queries of a row.
    group: usize,
    pub queries: &'a mut [Query],
    /// The weighted values, `[queries, panels]`.
    sums: &'a mut [Vector],
}

impl<'a> Softmax<'a> {
    pub fn new(
        attention: &'a Attention<'a, Cpu>,
        tile: &'a Tile,
        group: usize,
        panels: usize,
        scratch: &'a mut Scratch,
    ) -> Self {
        let (count, vectors) = (tile.span.rows * group, size_of::<Query>() / size_of::<Vector>());
        let (queries, sums) = scratch.take::<Vector>(count * (vectors + panels)).split_at_mut(count * vectors);
        let queries = cast_slice_mut(queries);
        // Finite, so that a block that is all masked gives weights of zero.
        queries.fill(Query { maximum: f32::MIN, ..Query::zeroed() });
        sums.fill([0.0; LANES]);
        Self { attention, tile, group, queries, sums }
    }

    /// Turns the dot products with the keys of `block` into weights, in place. A compact cache's have the `scales` of
    /// each panel's keys and values, and become integers again.
    pub fn weigh<S: Simd, const COMPACT: bool>(
        &mut self,
        s: S,
        block: Range<usize>,
        scales: &[[Vector; 2]],
        scores: &mut [Vector],
    ) {
        let (attention, group) = (self.attention, self.group);
        let is_plain = attention.soft_cap.is_none() && attention.bias.is_none();
        let (Tile { span, head, .. }, queries, width) = (self.tile, &mut *self.queries, scales.len());
        // Three loops, so that one query's reductions overlap the next one's work.
        kernel!(s, {
            let (mut position, mut member) = (span.position, 0);
            for (scores, query) in scores.chunks_exact_mut(width).zip(&mut *queries) {
                let mut highest = s.splat(f32::NEG_INFINITY);
                if COMPACT {
                    let scale = s.splat(query.scale);
                    for (dots, [keys, _]) in scores.iter_mut().zip(scales) {
                        let score = s.mul(s.to_floats(s.to_bits(s.load(dots))), s.mul(s.load(keys), scale));
                        highest = s.max(score, highest);
                        s.store(score, dots);
                    }
                }
                let (scores, visible) = (scores.as_flattened_mut(), attention.mask.visible(position, span.keys));
                let is_unmasked = visible.start <= block.start && block.start + scores.len() <= visible.end;
                let maximum = query.maximum.max(if COMPACT && is_plain && is_unmasked {
                    s.largest(highest)
                } else {
                    cap_bias_and_mask(s, attention, head * group + member, position, &block, visible, scores);
                    rows::largest(s, scores)
                });
                s.store(s.splat(std::mem::replace(&mut query.maximum, maximum) - maximum), &mut query.decay);
                (position, member) = if member + 1 == group { (position + 1, 0) } else { (position, member + 1) };
            }
            for (scores, query) in scores.chunks_exact_mut(width).zip(&mut *queries) {
                let [decay] = exp2_each(s, [s.mul(s.load(&query.decay), s.splat(LOG2_E))]);
                let mut sums = [s.mul(s.load(&query.total), decay), s.splat(0.0)];
                let abreast = if S::ROOMY { width - width % ABREAST } else { 0 };
                let (together, rest) = scores.split_at_mut(abreast);
                for (scores, scales) in together.as_chunks_mut().0.iter_mut().zip(scales.as_chunks().0) {
                    to_weights::<S, COMPACT, ABREAST>(s, query.maximum, scales, scores, &mut sums);
                }
                for (scores, scales) in rest.iter_mut().zip(&scales[abreast..]) {
                    to_weights::<S, COMPACT, 1>(s, query.maximum, from_ref(scales), from_mut(scores), &mut sums);
                }
                let [total, mass] = sums;
                s.store(total, &mut query.total);
                s.store(decay, &mut query.decay);
                query.weight_scale = s.sum(mass);
            }
            if COMPACT {
                for (weights, query) in scores.chunks_exact_mut(width).zip(queries) {
                    query.weight_scale = words::round_weights(s, weights, query.weight_scale);
                }
            }
        });
    }

    /// Adds the products of the last block's weights and its values, `[queries, panels]`.
    pub fn add<S: Simd, const COMPACT: bool>(&mut self, s: S, products: &[Vector]) {
        let panels = self.sums.len() / self.queries.len();
        let each = self.sums.chunks_exact_mut(panels).zip(products.chunks_exact(panels)).zip(&*self.queries);
        kernel!(s, {
            for ((sums, products), query) in each {
                let (decay, scale) = (s.load(&query.decay), s.splat(query.weight_scale));
                for (sum, product) in sums.iter_mut().zip(products) {
                    let product = s.load(product);
                    let product = if COMPACT { s.mul(s.to_floats(s.to_bits(product)), scale) } else { product };
                    s.store(s.mul_add(s.load(sum), decay, product), sum);
                }
            }
        });
    }

    pub fn finish<'o, S: Simd>(self, s: S, outputs: impl Iterator<Item = &'o mut [f32]>) {
        let each = outputs.zip(self.sums.chunks_exact(self.sums.len() / self.queries.len())).zip(&*self.queries);
        kernel!(s, {
            for ((out, sums), query) in each {
                let inverse = s.splat(s.sum(s.load(&query.total)).recip());
                s.update(out, [sums.as_flattened()], inlined!(|_, [sum]: [S::F; 1]| s.mul(sum, inverse)));
            }
        });
    }
}

/// Finishes one query's `scores` for the keys of `block`.
#[inline(always)]
fn cap_bias_and_mask<S: Simd>(
    s: S,
    attention: &Attention<'_, Cpu>,
    head: usize,
    position: usize,
    block: &Range<usize>,
    visible: Range<usize>,
    scores: &mut [f32],
) {
    let [start, end] = [visible.start, visible.end].map(inlined!(|at: usize| at.clamp(block.start, block.end)));
    let within = start - block.start..end - block.start;
    if let Some(cap) = attention.soft_cap {
        let (cap, inverse) = (s.splat(cap), s.splat(cap.recip()));
        s.update(scores, [], inlined!(|x, _| s.mul(cap, activate(s, Activation::Tanh, s.mul(x, inverse)))));
    }
    if let Some(bias) = attention.bias {
        add_bias(s, bias, head, position, start..end, &mut scores[within.clone()]);
    }
    scores[..within.start].fill(f32::NEG_INFINITY);
    scores[within.end..].fill(f32::NEG_INFINITY);
}

/// Turns scores into weights, and adds those to `total`. A compact cache's then take their values' scales, and are
/// added to `mass`.
#[inline(always)]
fn to_weights<S: Simd, const COMPACT: bool, const N: usize>(
    s: S,
    maximum: f32,
    scales: &[[Vector; 2]; N],
    scores: &mut [Vector; N],
    [total, mass]: &mut [S::F; 2],
) {
    let mut powers = [s.splat(0.0); N];
    for n in 0..N {
        // The product's rounding grows with the distance from the maximum, where the weight is nothing.
        powers[n] = s.mul(s.sub(s.load(&scores[n]), s.splat(maximum)), s.splat(LOG2_E));
    }
    let mut weights = exp2_each(s, powers);
    for n in 0..N {
        *total = s.add(*total, weights[n]);
        if COMPACT {
            weights[n] = s.mul(weights[n], s.load(&scales[n][1]));
            *mass = s.add(*mass, weights[n]);
        }
        s.store(weights[n], &mut scores[n]);
    }
}

/// Adds to the `scores` of `keys` the bias for their distance from `position`.
#[inline(always)]
fn add_bias<S: Simd>(
    s: S,
    bias: &PositionBias<Cpu>,
    head: usize,
    position: usize,
    keys: Range<usize>,
    scores: &mut [f32],
) {
    let reach = bias.reach;
    let table = &bias.table[head * (2 * reach + 1)..][..2 * reach + 1];
    let near_start = position.saturating_sub(reach).clamp(keys.start, keys.end);
    let near_end = (position + reach + 1).clamp(keys.start, keys.end);
    let (before, rest) = scores.split_at_mut(near_start - keys.start);
    let (near, after) = rest.split_at_mut(near_end - near_start);
    for (far, bias) in [(before, table[0]), (after, table[2 * reach])] {
        s.update(far, [], inlined!(|score, _| s.add(score, s.splat(bias))));
    }
    let by_distance = &table[(near_start + reach).saturating_sub(position).min(2 * reach)..];
    s.update(near, [by_distance], inlined!(|score, [bias]: [S::F; 1]| s.add(score, bias)));
}
