//! Writing to a cache, and attending over it. Each is one dispatch for a whole batch.

use bytemuck::{Pod, Zeroable};
use relume_compute::{Attention, Mask, Span};

use super::spans_within;
use crate::Gpu;
use crate::buffer::{Buffer, chunks, runs};
use crate::cache::{Cache, PAGE, Piece};
use crate::gpu::Launch;
use crate::kernel::{GRID, Kernel, NONE, THREADS};

/// The queries in a block of `attend.wgsl`.
const BLOCK: usize = 4;
/// The words that describe a tile.
const TILE: usize = 6;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct AppendKv {
    x: [u32; 2],
    cells: u32,
    heads: u32,
    to_value: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Attend {
    x: [u32; 2],
    out: [u32; 2],
    tiles: u32,
    first_head: u32,
    heads: u32,
    sharing: u32,
    scale: f32,
    soft_cap: f32,
    is_causal: u32,
    window: u32,
    reach: u32,
}

impl Gpu {
    pub(crate) fn store_keys(&self, x: &Buffer, spans: &[Span], cache: &mut Cache, layer: usize) {
        let short = || spans.iter().find_map(|span| self.extend(cache, span.slot, span.position + span.rows).err());
        if let Some(bytes) = x.refused().or_else(short) {
            return spans.iter().for_each(|span| cache.spoil(span.slot, bytes));
        }
        let (entries, to_value) = (cache.entries, cache.shape.heads * cache.shape.head_size);
        for rows in runs([x]) {
            let cells = Vec::from_iter(spans_within(spans, rows.clone()).flat_map(|(_, span)| {
                let pages = cache.pages(span.slot);
                (span.position..span.position + span.rows).map(|at| pages[at / PAGE] * PAGE as u32 + (at % PAGE) as u32)
            }));
            for Piece { memory, heads, .. } in &cache.layers[layer] {
                let keys = x.view(rows.start).skip(x.width - 2 * to_value + heads.start * entries.head_size);
                let launch = Launch {
                    kernel: Kernel::AppendKv(entries),
                    reads: &[&self.lists, keys.memory],
                    writes: &[memory],
                    grid: [(heads.len() * entries.quads()).div_ceil(THREADS), cells.len()],
                };
                let (heads, to_value) = (heads.len() as u32, to_value as u32);
                self.run_with(&cells, launch, |cells| AppendKv { x: keys.at, cells, heads, to_value });
            }
        }
    }

    /// `out` has its shape.
    pub(crate) fn attend_over(
        &self,
        with: &Attention<'_, Self>,
        x: &Buffer,
        spans: &[Span],
        cache: &Cache,
        layer: usize,
        out: &Buffer,
    ) {
        if let Some(bytes) = spans.iter().find_map(|span| cache.refused(span.slot)) {
            return out.spoil(bytes);
        }
        let (entries, sharing) = (cache.entries, with.heads / cache.shape.heads);
        // The queries of a workgroup have 8 KiB of its memory.
        let blocks =
            if spans.iter().all(|span| span.rows * sharing <= 2 * BLOCK) { 1 } else { (128 / entries.quads()).min(4) };
        for rows in runs([x, out]).flat_map(|rows| chunks(rows, GRID / sharing)) {
            let (list, tiles) = tiles(spans_within(spans, rows.clone()), [sharing, blocks * BLOCK], with.mask, cache);
            let (x, out) = (x.view(rows.start), out.view(rows.start));
            for Piece { memory, heads, .. } in &cache.layers[layer] {
                let launch = Launch {
                    kernel: Kernel::Attend { entries, blocks },
                    reads: &[&self.lists, x.memory, memory, with.bias.map_or(&self.blank, |bias| &bias.table.memory)],
                    writes: &[out.memory],
                    grid: [tiles, heads.len()],
                };
                self.run_with(&list, launch, |tiles| Attend {
                    x: x.at,
                    out: out.at,
                    tiles,
                    first_head: heads.start as u32,
                    heads: heads.len() as u32,
                    sharing: sharing as u32,
                    scale: with.scale,
                    soft_cap: with.soft_cap.unwrap_or(0.0),
                    is_causal: (with.mask != Mask::None).into(),
                    window: if let Mask::Window(size) = with.mask { size.try_into().unwrap_or(NONE) } else { NONE },
                    reach: with.bias.map_or(NONE, |bias| bias.reach as u32),
                });
            }
        }
    }
}

/// The tiles of at most `size` queries, of which a row has `sharing`, followed by the pages that they read; and how
/// many tiles there are.
fn tiles(
    spans: impl Iterator<Item = (usize, Span)> + Clone,
    [sharing, size]: [usize; 2],
    mask: Mask,
    cache: &Cache,
) -> (Vec<u32>, usize) {
    let count: usize = spans.clone().map(|(_, span)| (span.rows * sharing).div_ceil(size)).sum();
    let (mut list, mut pages) = (Vec::with_capacity(TILE * count), Vec::new());
    for (row, span) in spans {
        for first in (0..span.rows * sharing).step_by(size) {
            let queries = size.min(span.rows * sharing - first);
            let keys = mask.visible(span.position + (first + queries - 1) / sharing, span.keys).end;
            list.extend([row, span.position, first, queries, keys, TILE * count + pages.len()].map(|word| word as u32));
        }
        pages.extend_from_slice(&cache.pages(span.slot)[..span.keys.div_ceil(PAGE)]);
    }
    list.append(&mut pages);
    (list, count)
}
