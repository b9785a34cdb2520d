//! Writes new keys and values to the cache's panels.

use std::ops::Range;

use super::words;
use crate::cpu::Workers;
use crate::cpu::cache::{Cache, Head, Vector};
use crate::cpu::memory::Buffer;
use crate::cpu::simd::{LANES, Simd, inlined, kernel};
use crate::{CacheShape, Span};

/// The keys and then the values are the last columns of `x`.
pub fn append_kv<S: Simd>(s: S, workers: &mut Workers, x: &Buffer, spans: &[Span], cache: &mut Cache, layer: usize) {
    assert!(spans.iter().enumerate().all(|(i, span)| spans[..i].iter().all(|other| other.slot != span.slot)));
    spans.iter().for_each(|span| cache.extend(span));
    let (cache, shape @ CacheShape { heads, head_size, .. }) = (&*cache, cache.shape);
    // A task has neighbouring heads, and so reads long runs of each row.
    let per_task = heads.div_ceil(2 * workers.threads());
    let tasks = heads.div_ceil(per_task);
    // A key's columns are a cache line each, and most are misses.
    workers.run(spans.len() * tasks, 64 * x.rows * heads * head_size, |task, local| {
        let (span, first_head) = (&spans[task / tasks], task % tasks * per_task);
        let first_row: usize = spans[..task / tasks].iter().map(|span| span.rows).sum();
        let keys = local.widened.take(LANES * shape.key_panel().next_multiple_of(LANES));
        let end = span.position + span.rows;
        for panel in span.position / LANES..end.div_ceil(LANES) {
            let positions = span.position.max(panel * LANES)..end.min((panel + 1) * LANES);
            for head in first_head..heads.min(first_head + per_task) {
                // SAFETY: the cache is borrowed mutably, the slots differ, and each task has its own heads of one.
                let memory = unsafe { cache.head_mut(span.slot, layer, head) };
                let first =
                    (first_row + positions.start - span.position + 1) * x.width - (2 * heads - head) * head_size;
                write_panel(s, shape, &x.values()[first..], x.width, positions.clone(), keys, memory);
            }
        }
    });
}

/// Writes `positions`, which lie in one panel. `x` starts with the first one's key, and `stride` leads to the next.
fn write_panel<S: Simd>(
    s: S,
    shape: CacheShape,
    x: &[f32],
    stride: usize,
    positions: Range<usize>,
    keys: &mut [f32],
    head: Head<&mut [Vector]>,
) {
    let (size, depth, first) = (shape.head_size, shape.key_panel(), positions.start - head.positions.start);
    let (panel, key_stride) = (&mut head.keys[first / LANES * depth..][..depth], keys.len() / LANES);
    kernel!(s, {
        for (row, lanes) in keys.chunks_exact_mut(key_stride).take(positions.len()).enumerate() {
            let (key, value) = (&x[row * stride..][..size], &x[row * stride + shape.heads * size..][..size]);
            for column in (LANES * stride..LANES * stride + size).step_by(LANES) {
                s.prefetch(key.as_ptr().wrapping_add(column).cast());
                s.prefetch(value.as_ptr().wrapping_add(column).cast());
            }
            let position = first + row;
            if !shape.compact {
                s.update(&mut lanes[..size], [key], inlined!(|_, [key]: [S::F; 1]| key));
                for (index, value) in value.chunks(LANES).enumerate() {
                    s.store(s.load_some(value, 0.0), &mut head.values[index * head.stride + position]);
                }
                continue;
            }
            let ((value_scale, poison), key_scale) =
                (words::value_scale(s, value), words::round_by_length(s, key, lanes));
            (lanes[depth - 2], lanes[depth - 1]) = (key_scale + poison, value_scale);
            let factor = s.splat(value_scale.recip());
            for (index, value) in value.chunks(LANES).enumerate() {
                let pairs = &mut head.values[index * head.stride + position / 2];
                let mut words = words::round(s, s.load_some(value, 0.0), factor);
                if position % 2 == 1 {
                    words = s.or(s.shift_left(words, 16), s.and(s.to_bits(s.load(pairs)), s.splat_bits(0xffff)));
                }
                s.store(s.as_float(words), pairs);
            }
        }
        if positions.len() < LANES {
            for (lane, key) in (first % LANES..).zip(keys.chunks_exact(key_stride).take(positions.len())) {
                panel.iter_mut().zip(key).for_each(|(column, key)| column[lane] = *key);
            }
            return;
        }
        let mut square = [s.splat(0.0); LANES];
        for (index, columns) in panel.chunks_mut(LANES).enumerate() {
            for lane in 0..LANES {
                square[lane] = s.load(&keys[lane * key_stride..].as_chunks().0[index]);
            }
            s.transpose(&mut square);
            for (column, out) in square.iter().zip(columns) {
                s.store(*column, out);
            }
        }
    });
}
