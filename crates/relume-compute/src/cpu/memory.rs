//! Where weights, caches and activations live.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::{Pod, Zeroable};
#[cfg(target_os = "linux")]
use memmap2::Advice;
use memmap2::{MmapOptions, MmapRaw};

use crate::{Error, Result};

/// The bytes of a cache line.
pub const LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;
const ARENA_CHUNK: usize = 256 << 20;
/// The least that lies unused on either side of [`Pages`].
const GUARD: usize = if cfg!(guard_cells) { 256 } else { 0 };

/// Zeroed memory, aligned to a cache line, that costs nothing until it is touched.
pub struct Pages {
    /// Shared with the neighbours from the same arena, which own other ranges of it.
    map: Arc<MmapRaw>,
    start: usize,
    len: usize,
}

impl Pages {
    /// `dense` asks for huge pages: 512 times fewer faults and TLB entries, but touching one byte takes 2 MiB.
    pub fn new(len: usize, dense: bool) -> Result<Self> {
        let padded = len.checked_add(HUGE_PAGE + 2 * GUARD).ok_or(Error::OutOfMemory(len))?;
        let map = MmapRaw::from(MmapOptions::new().len(padded).map_anon().map_err(|_| Error::OutOfMemory(len))?);
        let start = GUARD + map.as_ptr().wrapping_add(GUARD).align_offset(HUGE_PAGE);
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(if dense { Advice::HugePage } else { Advice::NoHugePage }, start, len); // Only a hint.
        #[cfg(not(target_os = "linux"))]
        let _ = dense;
        Ok(Self { map: Arc::new(map), start, len }.guarded())
    }

    /// Has AddressSanitizer report any use of the guards, as it does by itself on the heap.
    fn guarded(self) -> Self {
        #[cfg(guard_cells)]
        for guard in [self.start - GUARD, self.start + self.len] {
            unsafe extern "C" {
                safe fn __asan_poison_memory_region(start: *const u8, bytes: usize);
            }
            __asan_poison_memory_region(self.map.as_ptr().wrapping_add(guard), GUARD);
        }
        self
    }

    /// Splits off the first `len` bytes. What remains starts on a cache line.
    fn take(&mut self, len: usize) -> Option<Self> {
        let remaining = self.len.checked_sub(len.checked_next_multiple_of(LINE)? + GUARD)?;
        let taken = Self { map: self.map.clone(), start: self.start, len };
        (self.start, self.len) = (self.start + self.len - remaining, remaining);
        Some(taken.guarded())
    }

    pub fn get<T: Pod>(&self) -> &[T] {
        // SAFETY: the range is within the map, and no other `Pages` has any of it.
        bytemuck::cast_slice(unsafe { std::slice::from_raw_parts(self.map.as_ptr().add(self.start), self.len) })
    }

    pub fn get_mut<T: Pod>(&mut self) -> &mut [T] {
        // SAFETY: as in `get`, and `self` is borrowed mutably.
        let bytes = unsafe { std::slice::from_raw_parts_mut(self.map.as_mut_ptr().add(self.start), self.len) };
        bytemuck::cast_slice_mut(bytes)
    }

    /// A range of `T`s, for one of several tasks that write at once.
    ///
    /// # Safety
    /// Nothing else may read or write that range while the slice is in use.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn part_mut<T: Pod>(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len / size_of::<T>());
        let (start, len) = (self.start + range.start * size_of::<T>(), range.len() * size_of::<T>());
        // SAFETY: the range is within the map, and the caller has it alone.
        bytemuck::cast_slice_mut(unsafe { std::slice::from_raw_parts_mut(self.map.as_mut_ptr().add(start), len) })
    }
}

/// Lays matrices end to end, so that small ones share huge pages.
#[derive(Default)]
pub struct Arena(Mutex<Option<Pages>>);

impl Arena {
    pub fn allocate(&self, len: usize) -> Result<Pages> {
        if len > ARENA_CHUNK / 2 {
            return Pages::new(len, true);
        }
        let mut free = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match free.as_mut().and_then(|free| free.take(len)) {
            Some(pages) => Ok(pages),
            None => Ok(free.insert(Pages::new(ARENA_CHUNK, true)?).take(len).expect("a new chunk has room")),
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; LINE]);

/// Aligned working memory that only grows, so that a steady state allocates nothing.
#[derive(Default)]
pub struct Scratch(Vec<Line>);

impl Scratch {
    /// `count` values, of no particular content.
    pub fn take<T: Pod>(&mut self, count: usize) -> &mut [T] {
        let bytes = count * size_of::<T>();
        if bytes > self.0.len() * LINE {
            self.0.resize(bytes.div_ceil(LINE), Line::zeroed());
        }
        bytemuck::cast_slice_mut(&mut bytemuck::cast_slice_mut::<_, u8>(&mut self.0)[..bytes])
    }

    /// The first `count` values of the last [`Scratch::take`].
    pub fn get<T: Pod>(&self, count: usize) -> &[T] {
        bytemuck::cast_slice(&bytemuck::cast_slice::<_, u8>(&self.0)[..count * size_of::<T>()])
    }
}

/// Activations, `[rows, width]`.
#[derive(Default)]
pub struct Buffer {
    data: Scratch,
    pub(super) rows: usize,
    pub(super) width: usize,
}

impl Buffer {
    pub(super) fn reshape(&mut self, rows: usize, width: usize) -> &mut [f32] {
        (self.rows, self.width) = (rows, width);
        self.values_mut()
    }

    pub(super) fn values(&self) -> &[f32] {
        self.data.get(self.rows * self.width)
    }

    pub(super) fn values_mut(&mut self) -> &mut [f32] {
        self.data.take(self.rows * self.width)
    }

    pub(super) fn row(&self, index: usize) -> &[f32] {
        &self.values()[index * self.width..][..self.width]
    }
}
