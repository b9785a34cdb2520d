//! Keys and values, stored as panels so that both products of attention run on the micro-kernels of matrices.
//!
//! A block is `[layer][head][keys, values]`. A panel of keys is sixteen positions deep in the head's columns; a panel
//! of values is sixteen of its columns, deep in the positions. In a compact cache a lane has two integers, and a panel
//! of keys ends with the scales of its keys and of its values.
//!
//! A slot is a run of blocks. It writes only to the last, and shares the others with its forks.

use std::ops::Range;
use std::sync::Arc;

use super::memory::Pages;
use super::simd::LANES;
use crate::{CacheShape, Capacity, Error, Result, Span};

/// Sixteen floats, or sixteen pairs of integers.
pub type Vector = [f32; LANES];

impl CacheShape {
    /// The lanes that so many numbers take.
    pub(super) fn depth(self, numbers: usize) -> usize {
        if self.compact { numbers.div_ceil(2) } else { numbers }
    }

    /// The vectors of a panel of keys.
    pub(super) fn key_panel(self) -> usize {
        self.depth(self.head_size) + if self.compact { 2 } else { 0 }
    }
}

/// Fewer positions than this are copied by a fork, so that attention never runs over many small blocks.
const MIN_SHARED: usize = 128;

pub struct Cache {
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
        self.capacity / LANES * self.shape.key_panel()
    }

    fn value_stride(self) -> usize {
        self.shape.depth(self.capacity)
    }

    fn head_vectors(self) -> usize {
        self.key_vectors() + self.shape.head_size.div_ceil(LANES) * self.value_stride()
    }

    fn head(self, layer: usize, head: usize) -> Range<usize> {
        let start = (layer * self.shape.heads + head) * self.head_vectors();
        start..start + self.head_vectors()
    }

    /// The runs of vectors that hold so many `positions`, from the start of the panel at `first`.
    fn runs(self, first: usize, positions: usize) -> impl Iterator<Item = Range<usize>> {
        let shape = self.shape;
        let of_head = move |start: usize| {
            let keys = (first / LANES * shape.key_panel(), positions.div_ceil(LANES) * shape.key_panel());
            let values = (0..shape.head_size.div_ceil(LANES)).map(move |panel| {
                (self.key_vectors() + panel * self.value_stride() + shape.depth(first), shape.depth(positions))
            });
            [keys].into_iter().chain(values).map(move |(at, len)| start + at..start + at + len)
        };
        (0..shape.layers * shape.heads).flat_map(move |head| of_head(head * self.head_vectors()))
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
        let bytes = [shape.layers, shape.heads, size_of::<Vector>()]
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
            self.pages.get_mut::<Vector>()[to].copy_from_slice(&other.pages.get()[from]);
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

/// One head of one layer, within one block: `V` is a slice of vectors.
pub struct Head<V> {
    /// From the first of `positions` on.
    pub keys: V,
    pub values: V,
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

    pub(super) fn position_bytes(&self) -> usize {
        let (shape, panel) = (self.shape, Geometry { shape: self.shape, capacity: LANES });
        shape.layers * shape.heads * panel.head_vectors() * size_of::<Vector>() / LANES
    }

    pub(super) fn positions(&self) -> usize {
        let share = |(block, _): &(Arc<Block>, usize)| block.touched.div_ceil(Arc::strong_count(block));
        self.slots.iter().flatten().map(|slot| slot.own.touched + slot.shared.iter().map(share).sum::<usize>()).sum()
    }

    /// A head's part of each block that has some of `positions`, which start with a panel.
    pub(super) fn head(
        &self,
        slot: usize,
        layer: usize,
        head: usize,
        positions: Range<usize>,
    ) -> impl Iterator<Item = Head<&[Vector]>> + Clone {
        self.slot(slot).blocks().filter_map(move |(Block { pages, geometry, start, .. }, end)| {
            let positions = positions.start.max(*start)..positions.end.min(end);
            let skipped = (!positions.is_empty()).then(|| positions.start - start)?;
            let (keys, values) = pages.get()[geometry.head(layer, head)].split_at(geometry.key_vectors());
            Some(Head {
                keys: &keys[skipped / LANES * self.shape.key_panel()..],
                values: &values[self.shape.depth(skipped)..],
                stride: geometry.value_stride(),
                positions,
            })
        })
    }

    /// Makes a span's rows the last that its slot holds.
    pub(super) fn extend(&mut self, span: &Span) {
        let Slot { own, length, .. } = self.slots[span.slot].as_mut().expect("the slot was reserved");
        *length = span.position + span.rows;
        assert!(own.start <= span.position && *length <= own.end());
        own.touched = own.touched.max(*length - own.start);
    }

    /// A head's part of the block that a slot writes to.
    ///
    /// # Safety
    /// Nothing else may use that head of that slot while the result is in use.
    #[allow(clippy::mut_from_ref)]
    pub(super) unsafe fn head_mut(&self, slot: usize, layer: usize, head: usize) -> Head<&mut [Vector]> {
        let own @ Block { pages, geometry, start, .. } = &self.slot(slot).own;
        // SAFETY: the caller has it alone, and no other slot shares this block.
        let (keys, values) = unsafe { pages.part_mut(geometry.head(layer, head)) }.split_at_mut(geometry.key_vectors());
        Head { keys, values, stride: geometry.value_stride(), positions: *start..own.end() }
    }
}
