//! Keys and values, stored as panels so that both products of attention run on the float micro-kernel.
//!
//! A block is `[layer][head][keys, values]`. A panel of keys is sixteen positions deep in the head's columns; a panel
//! of values is sixteen of its columns, deep in the positions.
//!
//! A slot is a run of blocks. It writes only to the last, and shares the others with its forks.

use std::ops::Range;
use std::sync::Arc;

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

/// Fewer positions than this are copied by a fork, so that attention never runs over many small blocks.
const MIN_SHARED: usize = 128;

pub struct Cache {
    /// `compact` means f16.
    pub(super) shape: CacheShape,
    slots: Vec<Option<Slot>>,
}

struct Slot {
    /// Each with the position at which the next block takes over.
    shared: Vec<(Arc<Block>, usize)>,
    own: Block,
    /// The positions that it holds.
    length: usize,
}

struct Block {
    pages: Pages,
    geometry: Geometry,
    /// Its first position, at the start of a panel.
    start: usize,
    /// How many of its positions have ever been written, and so take memory.
    touched: usize,
}

/// Where things are in a block, counted in vectors.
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

    /// The runs of bytes that hold so many `positions`, from the start of the panel at `first`.
    fn runs(self, first: usize, positions: usize) -> impl Iterator<Item = Range<usize>> {
        let CacheShape { layers, heads, head_size, .. } = self.shape;
        let of_head = move |start: usize| {
            let keys = (first / LANES * head_size, positions.div_ceil(LANES) * head_size);
            let values = (0..head_size.div_ceil(LANES)).map(move |panel| self.key_vectors() + panel * self.capacity);
            let runs = [keys].into_iter().chain(values.map(move |at| (at + first, positions)));
            runs.map(move |(at, len)| (start + at) * self.vector_bytes()..(start + at + len) * self.vector_bytes())
        };
        (0..layers * heads).flat_map(move |head| of_head(head * self.head_vectors()))
    }
}

impl Block {
    /// For the positions of `room` from `start` on. It is the `spare` if that is large enough.
    fn new(shape: CacheShape, start: usize, room: Capacity, spare: Option<Self>) -> Result<Self> {
        let [certain, possible] = [room.certain, room.possible].map(|end| end.saturating_sub(start));
        if let Some(spare) = spare.filter(|spare| spare.geometry.capacity >= possible) {
            return Ok(Self { start, ..spare });
        }
        let geometry = Geometry { shape, capacity: possible.max(1).next_multiple_of(LANES) };
        let bytes = [shape.layers, shape.heads, geometry.vector_bytes()]
            .into_iter()
            .try_fold(geometry.head_vectors(), usize::checked_mul)
            .ok_or(Error::OutOfMemory(usize::MAX))?;
        Ok(Self { pages: Pages::new(bytes, 4 * certain >= 3 * possible)?, geometry, start, touched: 0 })
    }

    fn end(&self) -> usize {
        self.start + self.geometry.capacity
    }

    /// Copies what `other` has before the position `end`, as far as it belongs in this block.
    fn copy_from(&mut self, other: &Self, end: usize) {
        let first = self.start.max(other.start);
        let Some(positions @ 1..) = end.checked_sub(first) else { return };
        assert!(end <= self.end().min(other.end()));
        let [to, from] = [&*self, other].map(|block| block.geometry.runs(first - block.start, positions));
        for (to, from) in to.zip(from) {
            self.pages.get_mut::<u8>()[to].copy_from_slice(&other.pages.get()[from]);
        }
        self.touched = self.touched.max(end - self.start);
    }
}

impl Slot {
    /// Each block, and the position at which it ends in this slot.
    fn blocks(&self) -> impl Iterator<Item = (&Block, usize)> + Clone {
        self.shared.iter().map(|(block, end)| (&**block, *end)).chain([(&self.own, self.own.end())])
    }

    /// A slot with the first `room.held` positions of this one. It shares what can be shared, and copies the rest.
    fn branch(&self, room: Capacity, spare: Option<Block>) -> Result<Self> {
        let start = self.own.start.min(room.held / LANES * LANES);
        let mut own = Block::new(self.own.geometry.shape, start, room, spare)?;
        self.blocks().for_each(|(block, end)| own.copy_from(block, end.min(room.held)));
        let shared = self.shared.iter().filter(|(block, _)| block.start < start);
        let shared = shared.map(|(block, end)| (block.clone(), start.min(*end))).collect();
        Ok(Self { shared, own, length: room.held })
    }

    /// Makes its own block a shared one up to `positions`, if that is most of it, and goes on in a new block.
    fn share(&mut self, positions: usize) -> Result<()> {
        let end = positions / LANES * LANES;
        if end < self.own.start + MIN_SHARED.max(self.length.saturating_sub(end)) {
            return Ok(());
        }
        let room = Capacity { held: self.length, certain: self.length, possible: self.own.end() };
        let mut rest = Block::new(self.own.geometry.shape, end, room, None)?;
        rest.copy_from(&self.own, self.length);
        self.shared.push((Arc::new(std::mem::replace(&mut self.own, rest)), end));
        Ok(())
    }
}

/// One head of one layer, within one block.
pub struct Head<'a, E> {
    /// From the first of `positions` on.
    pub keys: &'a [[E; LANES]],
    pub values: &'a [[E; LANES]],
    /// The stride of the values' panels.
    pub stride: usize,
    pub positions: Range<usize>,
}

impl Cache {
    pub(super) fn new(shape: CacheShape) -> Self {
        Self { shape, slots: Vec::new() }
    }

    fn place(&mut self, index: usize) -> &mut Option<Slot> {
        self.slots.resize_with(self.slots.len().max(index + 1), || None);
        &mut self.slots[index]
    }

    fn slot(&self, index: usize) -> &Slot {
        self.slots[index].as_ref().expect("the slot was reserved")
    }

    pub(super) fn reserve(&mut self, index: usize, room: Capacity) -> Result<()> {
        let (shape, place) = (self.shape, self.place(index));
        match place {
            Some(slot) if room.held >= slot.own.start && room.possible <= slot.own.end() => slot.length = room.held,
            Some(slot) if room.held > 0 => *slot = slot.branch(room, None)?,
            _ => {
                let own = Block::new(shape, 0, room, place.take().map(|slot| slot.own))?;
                *place = Some(Slot { shared: Vec::new(), own, length: 0 });
            }
        }
        Ok(())
    }

    pub(super) fn release(&mut self, index: usize) {
        *self.place(index) = None;
    }

    pub(super) fn fork(&mut self, from: usize, to: usize, room: Capacity) -> Result<()> {
        let spare = self.place(to).take().map(|slot| slot.own);
        let source = self.slots[from].as_mut().expect("another slot was reserved");
        source.share(room.held)?;
        self.slots[to] = Some(source.branch(room, spare)?);
        Ok(())
    }

    pub(super) fn positions(&self) -> usize {
        let share = |(block, _): &(Arc<Block>, usize)| block.touched.div_ceil(Arc::strong_count(block));
        self.slots.iter().flatten().map(|slot| slot.own.touched + slot.shared.iter().map(share).sum::<usize>()).sum()
    }

    /// The positions that a slot has room for.
    pub(super) fn capacity(&self, slot: usize) -> usize {
        self.slot(slot).own.end()
    }

    /// A head's part of each block that has some of `positions`, which start with a panel.
    pub(super) fn head<E: Cached>(
        &self,
        slot: usize,
        layer: usize,
        head: usize,
        positions: Range<usize>,
    ) -> impl Iterator<Item = Head<'_, E>> + Clone {
        self.slot(slot).blocks().filter_map(move |(Block { pages, geometry, start, .. }, end)| {
            let positions = positions.start.max(*start)..positions.end.min(end);
            let skipped = (!positions.is_empty()).then(|| positions.start - start)?;
            let (keys, values) = pages.get()[geometry.head(layer, head)].split_at(geometry.key_vectors());
            let (keys, values) = (&keys[skipped / LANES * geometry.shape.head_size..], &values[skipped..]);
            Some(Head { keys, values, stride: geometry.capacity, positions })
        })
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
        for span in spans {
            let Slot { own, length, .. } = self.slots[span.slot].as_mut().expect("the slot was reserved");
            *length = span.position + span.rows;
            assert!(own.start <= span.position && *length <= own.end());
            own.touched = own.touched.max(*length - own.start);
        }
        let cache = &*self;
        // A key's columns are a cache line each, and most are misses.
        workers.run(spans.len() * heads, 64 * x.rows * heads * head_size, |task, _| {
            let (span, head) = (&spans[task / heads], task % heads);
            let first_row: usize = spans[..task / heads].iter().map(|span| span.rows).sum();
            let Block { pages, geometry, start, .. } = &cache.slot(span.slot).own;
            let first = span.position - start;
            // SAFETY: `self` is borrowed mutably, the slots differ, and each task has one head of one of them.
            let memory = unsafe { pages.part_mut::<[E; LANES]>(geometry.head(layer, head)) };
            let (keys, values) = memory.split_at_mut(geometry.key_vectors());
            let key_column = x.width - (2 * heads - head) * head_size;
            let key = move |row: usize| &x.row(first_row + row)[key_column..][..head_size];
            kernel!(s, {
                let mut row = 0;
                while row < span.rows {
                    let position = first + row;
                    let panel = &mut keys[position / LANES * head_size..][..head_size];
                    if position.is_multiple_of(LANES) && row + LANES <= span.rows {
                        write_panel(s, std::array::from_fn(|lane| key(row + lane)), panel);
                        row += LANES;
                    } else {
                        write_lane(s, key(row), position % LANES, panel);
                        row += 1;
                    }
                }
                for (row, position) in (first_row..first_row + span.rows).zip(first..) {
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
