//! Attention in one pass: a tile of queries meets its head's keys, and their scores never leave the cache.
//!
//! A query's softmax is over its whole row, in lanes fixed by the keys' positions. Its result is therefore the same
//! to the bit whether it was part of a prompt, a batch or a single step.

use std::ops::Range;

use super::cache::{Cache, Cached, Head};
use super::float::FloatProduct;
use super::memory::Buffer;
use super::pool::Disjoint;
use super::simd::math::activate;
use super::simd::{LANES, Simd, inlined, kernel};
use super::tiles::{Pass, Sums, multiply};
use super::{Cpu, Engine, Local, rows};
use crate::{Activation, Attention, CacheShape, PositionBias, Span};

/// The queries of a task, counting each head that shares its keys.
const TILE_QUERIES: usize = 12;

/// Some rows of one span, for one head of the cache.
pub struct Tile {
    span: Span,
    /// The row of the batch that the span, cut down to this tile, starts at.
    row: usize,
    head: usize,
    is_first: bool,
}

pub struct Layer<'a> {
    pub attention: &'a Attention<'a, Cpu>,
    pub cache: &'a Cache,
    pub layer: usize,
}

impl Layer<'_> {
    pub fn attend<S: Simd, E: Cached>(&self, s: S, engine: &mut Engine, x: &Buffer, spans: &[Span], out: &mut Buffer) {
        let Engine { workers, tiles, .. } = engine;
        let CacheShape { heads, head_size, .. } = self.cache.shape;
        let (group, width) = (self.attention.heads / heads, self.attention.heads * head_size);
        let per_tile = (TILE_QUERIES / group).max(1);

        tiles.clear();
        let mut row = 0;
        for span in spans {
            for head in 0..heads {
                tiles.extend((0..span.rows).step_by(per_tile).map(|skipped| {
                    let (rows, position) = (per_tile.min(span.rows - skipped), span.position + skipped);
                    Tile { span: Span { rows, position, ..*span }, row: row + skipped, head, is_first: skipped == 0 }
                }));
            }
            row += span.rows;
        }
        assert_eq!(row, x.rows);

        let out = Disjoint::new(out.reshape(x.rows, width));
        let work = spans.iter().map(|span| 2 * span.rows * span.keys * width).sum();
        workers.run(tiles.len(), work, |task, local| {
            let tile = &tiles[task];
            let columns = tile.head * group * head_size..(tile.head + 1) * group * head_size;
            let queries = (tile.row..tile.row + tile.span.rows).map(|row| &x.row(row)[columns.clone()]);
            let outputs = (tile.row..tile.row + tile.span.rows).map(|row| {
                // SAFETY: no other tile has these heads of this row.
                unsafe { out.slice(row * width + columns.start..row * width + columns.end) }
            });
            self.tile::<S, E>(s, tile, queries, outputs, local);
        });
    }

    fn tile<'a, S: Simd, E: Cached>(
        &self,
        s: S,
        tile: &Tile,
        queries: impl Iterator<Item = &'a [f32]>,
        outputs: impl Iterator<Item = &'a mut [f32]>,
        local: &mut Local,
    ) {
        let (&Attention { scale, soft_cap, mask, bias, .. }, Span { rows, position, slot, keys }) =
            (self.attention, tile.span);
        let (head_size, group) = (self.cache.shape.head_size, self.attention.heads / self.cache.shape.heads);
        let seen = mask.visible(position, keys).start..mask.visible(position + rows - 1, keys).end;
        let panels = seen.start / LANES..seen.end.div_ceil(LANES);
        let (count, first_key) = (rows * group, panels.start * LANES);
        let blocks = self.cache.head::<E>(slot, self.layer, tile.head, first_key..seen.end);

        let (scaled, totals) = local.widened.take(count * head_size + count).split_at_mut(count * head_size);
        for (scaled, queries) in scaled.chunks_exact_mut(group * head_size).zip(queries) {
            scaled.iter_mut().zip(queries).for_each(|(scaled, query)| *scaled = query * scale);
        }
        // Sized for the whole slot, so that it does not grow from step to step.
        let most_scores = count * self.cache.capacity(slot) / LANES;
        let scores = &mut local.scores.take::<Sums>(most_scores)[..count * panels.len()];
        // A span's later tiles find the head in cache.
        let pass = |region, panels| match tile.is_first {
            true => Pass::whole::<S, FloatProduct<E>>(region, panels, count),
            false => Pass::IN_CACHE,
        };
        for Head { keys, positions, .. } in blocks.clone() {
            let (scored, width) = (FloatProduct::dense(keys, scaled, head_size), positions.len().div_ceil(LANES));
            let region = scored.region(0);
            local.foresight.read(region.start, region.bytes * width);
            if width == panels.len() {
                multiply(s, scored, 0..width, 0..count, pass(region, width), scores);
                continue;
            }
            let part = &mut local.sums.take::<Sums>(most_scores)[..count * width];
            multiply(s, scored, 0..width, 0..count, pass(region, width), part);
            for (row, part) in scores.chunks_exact_mut(panels.len()).zip(part.chunks_exact(width)) {
                row[(positions.start - first_key) / LANES..][..width].copy_from_slice(part);
            }
        }

        let rows_and_totals = scores.chunks_exact_mut(panels.len()).zip(&mut *totals).enumerate();
        kernel!(s, {
            for (query, (scores, total)) in rows_and_totals {
                let (position, flat) = (position + query / group, scores.as_flattened_mut());
                let visible = mask.visible(position, keys);
                let within = visible.start - first_key..visible.end - first_key;
                if let Some(cap) = soft_cap {
                    let (cap, inverse) = (s.splat(cap), s.splat(cap.recip()));
                    s.update(flat, [], inlined!(|x, _| s.mul(cap, activate(s, Activation::Tanh, s.mul(x, inverse)))));
                }
                if let Some(bias) = bias {
                    add_bias(s, bias, tile.head * group + query % group, position, visible, &mut flat[within.clone()]);
                }
                flat[..within.start].fill(f32::NEG_INFINITY);
                flat[within.end..].fill(f32::NEG_INFINITY);
                *total = rows::exponentiate(s, scores);
            }
        });

        let value_panels = head_size.div_ceil(LANES);
        let sums = local.sums.take(count * value_panels);
        for Head { values, stride, positions, .. } in blocks {
            let weighted = FloatProduct {
                panels: values,
                panel_stride: stride,
                x: &scores.as_flattened()[positions.start - first_key..],
                x_stride: panels.len() * LANES,
                depth: positions.len(),
            };
            let pass = Pass { resumes: positions.start > first_key, ..pass(weighted.region(0), value_panels) };
            multiply(s, weighted, 0..value_panels, 0..count, pass, sums);
        }
        let outputs = outputs.flat_map(|heads| heads.chunks_exact_mut(head_size));
        kernel!(s, {
            for ((out, sums), total) in outputs.zip(sums.chunks_exact(value_panels)).zip(totals) {
                let share = s.splat(total.recip());
                s.update(out, [sums.as_flattened()], inlined!(|_, [sum]: [S::F; 1]| s.mul(sum, share)));
            }
        });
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
