//! Keys and values, stored as panels so that both products of attention run on the float micro-kernel.
//!
//! A slot is `[layer][head][keys, values]`. A panel of keys is sixteen positions deep in the head's columns; a panel
//! of values is sixteen of its columns, deep in the positions.

use std::ops::Range;

use half::f16;

use super::Workers;
use super::float::Element;
use super::memory::{Buffer, Pages};
use super::simd::{LANES, Simd, kernel};
use crate::{CacheShape, Capacity, Error, Result, Span};

/// A type that a cache is kept in.
pub trait Cached: Element {
    fn narrow<S: Simd>(s: S, v: S::F, to: &mut [Self; LANES]);
}

impl Cached for f32 {
    #[inline(always)]
    fn narrow<S: Simd>(s: S, v: S::F, to: &mut [Self; LANES]) {
        s.store(v, to);
    }
}

impl Cached for f16 {
    #[inline(always)]
    fn narrow<S: Simd>(s: S, v: S::F, to: &mut [Self; LANES]) {
        s.store_f16(v, to);
    }
}

pub struct Cache {
    /// `compact` means f16.
    pub(super) shape: CacheShape,
    slots: Vec<Option<Slot>>,
}

struct Slot {
    pages: Pages,
    geometry: Geometry,
}

/// Where things are in a slot, counted in vectors.
#[derive(Clone, Copy)]
struct Geometry {
    shape: CacheShape,
    /// Positions: whole panels.
    capacity: usize,
}

impl Geometry {
    fn key_vectors(self) -> usize {
        self.capacity / LANES * self.shape.head_size
    }

    fn head_vectors(self) -> usize {
        self.key_vectors() + self.shape.head_size.div_ceil(LANES) * self.capacity
    }

    fn head(self, layer: usize, head: usize) -> Range<usize> {
        let start = (layer * self.shape.heads + head) * self.head_vectors();
        start..start + self.head_vectors()
    }

    fn vector_bytes(self) -> usize {
        LANES * if self.shape.compact { size_of::<f16>() } else { size_of::<f32>() }
    }

    /// The runs of bytes that hold the first `positions`.
    fn runs(self, positions: usize) -> impl Iterator<Item = Range<usize>> {
        let CacheShape { layers, heads, head_size, .. } = self.shape;
        let of_head = move |start: usize| {
            let values = (0..head_size.div_ceil(LANES)).map(move |panel| self.key_vectors() + panel * self.capacity);
            let runs =
                [(0, positions.div_ceil(LANES) * head_size)].into_iter().chain(values.map(move |at| (at, positions)));
            runs.map(move |(at, len)| (start + at) * self.vector_bytes()..(start + at + len) * self.vector_bytes())
        };
        (0..layers * heads).flat_map(move |head| of_head(head * self.head_vectors()))
    }
}

impl Slot {
    fn copy_from(&mut self, other: &Self, positions: usize) {
        assert!(positions <= self.geometry.capacity.min(other.geometry.capacity));
        for (to, from) in self.geometry.runs(positions).zip(other.geometry.runs(positions)) {
            self.pages.get_mut::<u8>()[to].copy_from_slice(&other.pages.get()[from]);
        }
    }
}

/// One head of one layer of one slot.
pub struct Head<'a, E> {
    pub keys: &'a [[E; LANES]],
    pub values: &'a [[E; LANES]],
    /// The stride of the values' panels.
    pub capacity: usize,
}

impl Cache {
    pub(super) fn new(shape: CacheShape) -> Self {
        Self { shape, slots: Vec::new() }
    }

    pub(super) fn reserve(&mut self, index: usize, room: Capacity) -> Result<()> {
        if index >= self.slots.len() {
            self.slots.resize_with(index + 1, || None);
        }
        let slot = &mut self.slots[index];
        if slot.as_ref().is_some_and(|slot| slot.geometry.capacity >= room.possible) {
            return Ok(());
        }
        let geometry = Geometry { shape: self.shape, capacity: room.possible.max(1).next_multiple_of(LANES) };
        let bytes = [self.shape.layers, self.shape.heads, geometry.vector_bytes()]
            .into_iter()
            .try_fold(geometry.head_vectors(), usize::checked_mul)
            .ok_or(Error::OutOfMemory(usize::MAX))?;
        let mut grown = Slot { pages: Pages::new(bytes, 4 * room.certain >= 3 * room.possible)?, geometry };
        if let Some(old) = slot.as_ref().filter(|_| room.held > 0) {
            grown.copy_from(old, room.held);
        }
        *slot = Some(grown);
        Ok(())
    }

    pub(super) fn release(&mut self, index: usize) {
        self.slots[index] = None;
    }

    pub(super) fn copy_slot(&mut self, from: usize, to: usize, positions: usize) {
        let Ok([Some(from), Some(to)]) = self.slots.get_disjoint_mut([from, to]) else {
            panic!("two different slots were reserved")
        };
        to.copy_from(from, positions);
    }

    pub(super) fn head<E: Cached>(&self, slot: usize, layer: usize, head: usize) -> Head<'_, E> {
        let Slot { pages, geometry } = self.slots[slot].as_ref().expect("the slot was reserved");
        let (keys, values) = pages.get()[geometry.head(layer, head)].split_at(geometry.key_vectors());
        Head { keys, values, capacity: geometry.capacity }
    }

    pub(super) fn append_kv<S: Simd, E: Cached>(
        &mut self,
        s: S,
        workers: &mut Workers,
        x: &Buffer,
        spans: &[Span],
        layer: usize,
    ) {
        let CacheShape { heads, head_size, .. } = self.shape;
        assert!(spans.iter().enumerate().all(|(i, span)| spans[..i].iter().all(|other| other.slot != span.slot)));
        let slots = &self.slots;
        // A key's columns are a cache line each, and most are misses.
        workers.run(spans.len() * heads, 64 * x.rows * heads * head_size, |task, _| {
            let (span, head) = (&spans[task / heads], task % heads);
            let first_row: usize = spans[..task / heads].iter().map(|span| span.rows).sum();
            let Slot { pages, geometry } = slots[span.slot].as_ref().expect("the slot was reserved");
            assert!(span.position + span.rows <= geometry.capacity);
            // SAFETY: `self` is borrowed mutably, the slots differ, and each task has one head of one of them.
            let memory = unsafe { pages.part_mut::<[E; LANES]>(geometry.head(layer, head)) };
            let (keys, values) = memory.split_at_mut(geometry.key_vectors());
            let key_column = x.width - (2 * heads - head) * head_size;
            let key = move |row: usize| &x.row(first_row + row)[key_column..][..head_size];
            kernel!(s, {
                let mut row = 0;
                while row < span.rows {
                    let position = span.position + row;
                    let panel = &mut keys[position / LANES * head_size..][..head_size];
                    if position.is_multiple_of(LANES) && row + LANES <= span.rows {
                        write_panel(s, std::array::from_fn(|lane| key(row + lane)), panel);
                        row += LANES;
                    } else {
                        write_lane(s, key(row), position % LANES, panel);
                        row += 1;
                    }
                }
                for (row, position) in (first_row..first_row + span.rows).zip(span.position..) {
                    let value = &x.row(row)[key_column + heads * head_size..][..head_size];
                    for (panel, value) in value.chunks(LANES).enumerate() {
                        s.prefetch(value.as_ptr().wrapping_add(8 * x.width).cast());
                        E::narrow(s, s.load_some(value, 0.0), &mut values[panel * geometry.capacity + position]);
                    }
                }
            });
        });
    }
}

#[inline(always)]
fn write_panel<S: Simd, E: Cached>(s: S, keys: [&[f32]; LANES], panel: &mut [[E; LANES]]) {
    let mut square = [s.splat(0.0); LANES];
    for (index, columns) in panel.chunks_mut(LANES).enumerate() {
        for lane in 0..LANES {
            square[lane] = s.load_some(&keys[lane][index * LANES..], 0.0);
        }
        s.transpose(&mut square);
        for (column, out) in square.iter().zip(columns) {
            E::narrow(s, *column, out);
        }
    }
}

#[inline(always)]
fn write_lane<S: Simd, E: Cached>(s: S, key: &[f32], lane: usize, panel: &mut [[E; LANES]]) {
    for (key, columns) in key.chunks(LANES).zip(panel.chunks_mut(LANES)) {
        let mut narrowed = [E::zeroed(); LANES];
        E::narrow(s, s.load_some(key, 0.0), &mut narrowed);
        columns.iter_mut().zip(narrowed).for_each(|(column, key)| column[lane] = key);
    }
}
