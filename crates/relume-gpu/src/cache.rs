//! Attention's keys and values. Sequences take pages from a shared stock as they grow, so that one dispatch serves a
//! whole batch and nothing is set aside for an answer that may never come. Forks share their whole pages. A layer larger
//! than a binding is split by heads.

use std::ops::Range;

use relume_compute::{CacheShape, Capacity, Error, Result};

use crate::Gpu;
use crate::buffer::{View, chunks};
use crate::memory::Memory;

/// The positions in a page.
pub const PAGE: usize = 32;
/// The widest head whose queries fit workgroup memory.
const WIDEST_HEAD: usize = 512;
/// When the stock must grow, each sequence is expected to go this much further.
const FORESIGHT: usize = 256;

/// What a cache holds for each position and head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Entries {
    pub head_size: usize,
    pub are_halves: bool,
}

impl Entries {
    pub fn quads(self) -> usize {
        self.head_size.div_ceil(4)
    }

    /// The 32-bit words of one head in one page.
    fn page_words(self) -> usize {
        2 * PAGE * self.quads() * if self.are_halves { 2 } else { 4 }
    }
}

#[derive(Clone, Default)]
struct Slot {
    pages: Vec<u32>,
    /// The pages that it is likely to reach.
    expected: usize,
    /// The size of a refused allocation that spoilt its contents.
    refused: Option<usize>,
}

/// Some heads of every page of a layer.
pub struct Piece {
    pub memory: Memory,
    pub heads: Range<usize>,
    /// At least those of the cache.
    pages: usize,
}

/// The keys and values of every layer.
pub struct Cache {
    pub(crate) shape: CacheShape,
    pub(crate) entries: Entries,
    slots: Vec<Slot>,
    free: Vec<u32>,
    /// Free or not.
    pages: usize,
    /// For each page, the slots that have it.
    users: Vec<u32>,
    pub(crate) layers: Vec<Vec<Piece>>,
}

impl Cache {
    pub(crate) fn new(shape: CacheShape) -> Self {
        let entries = Entries { head_size: shape.head_size, are_halves: shape.compact };
        Self { shape, entries, slots: Vec::new(), free: Vec::new(), pages: 0, users: Vec::new(), layers: Vec::new() }
    }

    pub(crate) fn pages(&self, slot: usize) -> &[u32] {
        &self.slots[slot].pages
    }

    pub(crate) fn refused(&self, slot: usize) -> Option<usize> {
        self.slots[slot].refused
    }

    pub(crate) fn spoil(&mut self, slot: usize, refused: usize) {
        self.slots[slot].refused = Some(refused);
    }

    /// Frees a slot, and all memory if it was the last.
    pub(crate) fn release(&mut self, slot: usize) {
        self.truncate(slot, 0);
        if self.free.len() == self.pages {
            (self.free, self.pages, self.users, self.layers) = Default::default();
        }
    }

    pub(crate) fn position_bytes(&self) -> usize {
        self.shape.layers * self.shape.heads * self.entries.page_words() * size_of::<u32>() / PAGE
    }

    pub(crate) fn positions(&self) -> usize {
        (self.pages - self.free.len()) * PAGE
    }

    /// Gives the slot `to` the very pages that hold the first `positions` of `from`.
    pub(crate) fn share(&mut self, from: usize, to: usize, positions: usize) {
        self.truncate(to, 0);
        let mut slot = self.slots[from].clone();
        slot.pages.truncate(positions.div_ceil(PAGE));
        slot.pages.iter().for_each(|&page| self.users[page as usize] += 1);
        self.slots[to] = slot;
    }

    /// Frees all but the first so many positions of a slot.
    fn truncate(&mut self, slot: usize, positions: usize) {
        self.slots.resize(self.slots.len().max(slot + 1), Slot::default());
        let slot = &mut self.slots[slot];
        for page in slot.pages.drain(positions.div_ceil(PAGE).min(slot.pages.len())..).rev() {
            self.users[page as usize] -= 1;
            self.free.extend((self.users[page as usize] == 0).then_some(page));
        }
        if positions == 0 {
            (slot.expected, slot.refused) = (0, None);
        }
    }
}

impl Gpu {
    pub(crate) fn make_room(&self, cache: &mut Cache, slot: usize, room: Capacity) -> Result<()> {
        check_head_size(cache.shape.head_size)?;
        cache.truncate(slot, room.held);
        cache.slots[slot].expected = room.possible.min(room.certain + FORESIGHT).div_ceil(PAGE);
        let outcome = self.unshare(cache, slot, room.held).and_then(|()| self.extend(cache, slot, room.certain));
        outcome.map_err(|bytes| self.full(bytes))
    }

    /// Gives a slot that ends at `position` a copy of its last page, if that is unfinished and another slot has it too.
    fn unshare(&self, cache: &mut Cache, slot: usize, position: usize) -> std::result::Result<(), usize> {
        let index = position / PAGE;
        let Some(&page) = cache.pages(slot).get(index).filter(|&&page| cache.users[page as usize] > 1) else {
            return Ok(());
        };
        self.extend(cache, slot, (index + 2) * PAGE)?;
        cache.slots[slot].pages.remove(index);
        cache.users[page as usize] -= 1;
        let pair = [[page, cache.pages(slot)[index]]];
        for piece in cache.layers.iter().flatten() {
            self.duplicate(&piece.memory, &pair, piece.heads.len() * cache.entries.page_words());
        }
        Ok(())
    }

    /// Gives a slot pages for so many positions, or says how many bytes were refused.
    pub(crate) fn extend(&self, cache: &mut Cache, slot: usize, positions: usize) -> std::result::Result<(), usize> {
        let wanted = positions.div_ceil(PAGE).saturating_sub(cache.slots[slot].pages.len());
        if wanted > cache.free.len() {
            let least = cache.pages + wanted - cache.free.len();
            let to_come: usize = cache.slots.iter().map(|slot| slot.expected.saturating_sub(slot.pages.len())).sum();
            let expected = cache.pages - cache.free.len() + to_come;
            self.grow(cache, least.max(expected).max(cache.pages * 3 / 2)).or_else(|_| self.grow(cache, least))?;
        }
        for page in cache.free.drain(cache.free.len() - wanted..).rev() {
            cache.users[page as usize] = 1;
            cache.slots[slot].pages.push(page);
        }
        Ok(())
    }

    /// Moves the layers to memory for so many pages one at a time, so that no more than one is held twice. If that is
    /// refused, the cache keeps the pages that it had.
    fn grow(&self, cache: &mut Cache, pages: usize) -> std::result::Result<(), usize> {
        let (CacheShape { layers, heads, .. }, words) = (cache.shape, cache.entries.page_words());
        let step = (self.piece_bytes / (4 * words * pages)).max(1);
        let piece = |heads: Range<usize>| {
            let memory = self.allocate(4 * words * pages * heads.len());
            memory.refused().map_or(Ok(Piece { memory, heads, pages }), Err)
        };
        cache.layers.resize_with(layers, Vec::new);
        for layer in cache.layers.iter_mut().filter(|layer| layer.first().is_none_or(|piece| piece.pages < pages)) {
            let grown: Vec<Piece> = chunks(0..heads, step).map(piece).collect::<std::result::Result<_, _>>()?;
            for (old, new) in layer.iter().flat_map(|old| grown.iter().map(move |new| (old, new))) {
                let shared = old.heads.start.max(new.heads.start)..old.heads.end.min(new.heads.end);
                if !shared.is_empty() && cache.free.len() < cache.pages {
                    let [from, to] = [old, new].map(|Piece { memory, heads, .. }| {
                        View::new(memory, (shared.start - heads.start) * words, heads.len() * words)
                    });
                    self.copy(from, to, [cache.pages, shared.len() * words]);
                }
            }
            *layer = grown;
        }
        cache.free.splice(..0, (cache.pages as u32..pages as u32).rev());
        cache.pages = pages;
        cache.users.resize(pages, 0);
        Ok(())
    }
}

pub(crate) fn check_head_size(size: usize) -> Result<()> {
    let refusal =
        || Error::Unsupported(format!("the model's heads are {size} wide, and a GPU takes at most {WIDEST_HEAD}"));
    if size > WIDEST_HEAD { Err(refusal()) } else { Ok(()) }
}
