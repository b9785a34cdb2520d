//! Flash attention: a tile of queries meets its head's keys a block at a time, with a running softmax.
//!
//! Blocks and lanes are fixed by the keys' positions, and a masked key adds exactly nothing. A query's result is
//! therefore the same to the bit whether it was part of a prompt, a batch or a single step.

mod append;
mod softmax;
mod words;

use bytemuck::cast_slice;

pub use self::append::append_kv;
use self::softmax::{BLOCK, Softmax};
use super::cache::{Cache, Head, Vector};
use super::fetch::{Fetch, Region};
use super::float::FloatProduct;
use super::memory::Buffer;
use super::pairs::{PairProduct, WORDS};
use super::pool::Disjoint;
use super::simd::{LANES, Simd, inlined, kernel};
use super::tiles::{Pass, Product, multiply};
use super::{Cpu, Engine, Local};
use crate::{Attention, CacheShape, Span};

/// The queries of a task, counting each head that shares its keys.
const TILE_QUERIES: usize = 24;

/// Some rows of one span, for one head of the cache.
pub struct Tile {
    span: Span,
    /// The row of the batch that the span, cut down to this tile, starts at.
    row: usize,
    head: usize,
}

pub struct Layer<'a> {
    pub attention: &'a Attention<'a, Cpu>,
    pub cache: &'a Cache,
    pub layer: usize,
}

impl Layer<'_> {
    pub fn attend<S: Simd, const COMPACT: bool>(
        &self,
        s: S,
        engine: &mut Engine,
        x: &Buffer,
        spans: &[Span],
        out: &mut Buffer,
    ) {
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
                    Tile { span: Span { rows, position, ..*span }, row: row + skipped, head }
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
            self.tile::<S, COMPACT>(s, tile, queries, outputs, local);
        });
    }

    fn tile<'a, S: Simd, const COMPACT: bool>(
        &self,
        s: S,
        tile: &Tile,
        queries: impl Iterator<Item = &'a [f32]>,
        outputs: impl Iterator<Item = &'a mut [f32]>,
        local: &mut Local,
    ) {
        let (shape, mask, Span { rows, position, slot, keys }) = (self.cache.shape, self.attention.mask, tile.span);
        let (size, group) = (shape.head_size, self.attention.heads / shape.heads);
        let (count, value_panels, depth) = (rows * group, size.div_ceil(LANES), shape.depth(size));
        let seen = mask.visible(position, keys).start / LANES * LANES..mask.visible(position + rows - 1, keys).end;

        let query_stride = depth.next_multiple_of(LANES);
        let rounded = local.widened.take::<f32>(count * query_stride);
        let mut softmax = Softmax::new(self.attention, tile, group, value_panels, &mut local.patches);
        let each = queries.flat_map(|heads| heads.chunks_exact(size)).zip(rounded.chunks_exact_mut(query_stride));
        let (scale, states) = (self.attention.scale, &mut *softmax.queries);
        kernel!(s, {
            for ((query, out), state) in each.zip(states) {
                if COMPACT {
                    state.scale = scale * words::round_by_length(s, query, out);
                } else {
                    s.update(&mut out[..size], [query], inlined!(|_, [x]: [S::F; 1]| s.mul(x, s.splat(scale))));
                }
            }
        });

        // Sized for any block, so that they do not grow from step to step.
        let scores = local.scores.take::<Vector>(count * BLOCK / LANES);
        let sums = local.sums.take::<Vector>(count * value_panels.max(BLOCK / LANES));
        let mut scales = [[[0.0; LANES]; 2]; BLOCK / LANES];
        for block in seen.start / BLOCK..seen.end.div_ceil(BLOCK) {
            let block = seen.start.max(block * BLOCK)..seen.end.min((block + 1) * BLOCK);
            let width = block.len().div_ceil(LANES);
            let (parts, scores) =
                (self.cache.head(slot, self.layer, tile.head, block.clone()), &mut scores[..count * width]);
            for Head { keys, positions, .. } in parts.clone() {
                let (first, panels) = ((positions.start - block.start) / LANES, positions.len().div_ceil(LANES));
                let (panel_stride, region) = (shape.key_panel(), Region::of(keys, shape.key_panel()));
                local.foresight.read(region.start, region.bytes * panels);
                // The product fetches only what it multiplies, and not the scales at the end of a panel.
                for scales in keys.chunks_exact(panel_stride).take(panels).flat_map(|panel| &panel[depth..]) {
                    s.prefetch(scales.as_ptr().cast());
                }
                let product = FloatProduct { panels: keys, panel_stride, x: rounded, x_stride: query_stride, depth };
                let out = if panels == width { &mut *scores } else { &mut sums[..count * panels] };
                sweep::<S, COMPACT>(s, product, panels, region.skip_panels(panels), false, out);
                if panels < width {
                    for (row, part) in scores.chunks_exact_mut(width).zip(sums.chunks_exact(panels)) {
                        row[first..][..panels].copy_from_slice(part);
                    }
                }
                if COMPACT {
                    for (scales, panel) in scales[first..][..panels].iter_mut().zip(keys.chunks_exact(panel_stride)) {
                        scales.copy_from_slice(&panel[depth..]);
                    }
                }
            }

            softmax.weigh::<S, COMPACT>(s, block.clone(), &scales[..width], scores);

            let sums = &mut sums[..count * value_panels];
            for Head { values, stride, positions, .. } in parts {
                let (skipped, depth) = (shape.depth(positions.start - block.start), shape.depth(positions.len()));
                let (x, x_stride) = (&scores.as_flattened()[skipped..], width * LANES);
                let product = FloatProduct { panels: values, panel_stride: stride, x, x_stride, depth };
                let next = Region { bytes: depth * size_of::<Vector>(), ..Region::of(&values[depth..], stride) };
                sweep::<S, COMPACT>(s, product, value_panels, next, skipped > 0, sums);
            }
            softmax.add::<S, COMPACT>(s, sums);
        }
        softmax.finish(s, outputs.flat_map(|heads| heads.chunks_exact_mut(size)));
    }
}

/// Fills `out`, which is `[queries, panels]`, and fetches `next`. A compact cache's lanes are pairs of integers.
fn sweep<S: Simd, const COMPACT: bool>(
    s: S,
    floats: FloatProduct<'_, f32>,
    panels: usize,
    next: Region,
    resumes: bool,
    out: &mut [Vector],
) {
    let (FloatProduct { panel_stride, x_stride, depth, .. }, queries) = (floats, out.len() / panels);
    let is_lone = queries <= <FloatProduct<f32> as Product<S>>::PANELS.len();
    let pass = Pass { resumes, fetch: if is_lone { Fetch::Along(next.stride) } else { Fetch::Next(next) } };
    if COMPACT {
        let (all, x) = (cast_slice(floats.panels), cast_slice(floats.x));
        let pairs = PairProduct::<WORDS> { panels: all, panel_stride, x, x_stride, depth };
        multiply(s, pairs, 0..panels, 0..queries, pass, out);
    } else {
        multiply(s, floats, 0..panels, 0..queries, pass, out);
    }
}
