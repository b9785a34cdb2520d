//! Memory for decoded tensors.

use std::ops::{Deref, DerefMut, Range};

use memmap2::MmapMut;
use relume_tensor::Storage;

use crate::error::Parsed;

const HUGE_PAGE: usize = 2 << 20;

/// Zeroed bytes whose allocation can fail. Large ones take a page fault every 2 MiB and not every 4 KiB.
pub enum Buffer {
    Heap(Vec<u8>),
    Mapped(MmapMut, Range<usize>),
}

impl Buffer {
    pub fn zeroed(size: usize) -> Parsed<Self> {
        let buffer = match size {
            ..HUGE_PAGE => bytemuck::allocation::try_zeroed_vec(size).ok().map(Self::Heap),
            _ => Self::on_huge_pages(size),
        };
        buffer.ok_or_else(|| format!("there is not enough memory for {size} bytes"))
    }

    fn on_huge_pages(size: usize) -> Option<Self> {
        // The slack lets the bytes start on a huge page. It is never touched, so it costs nothing.
        let map = MmapMut::map_anon(size.checked_add(HUGE_PAGE)?).ok()?;
        let start = map.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::HugePage, start, size - size % HUGE_PAGE);
        Some(Self::Mapped(map, start..start + size))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Mapped(map, range) => &map[range.clone()],
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Mapped(map, range) => &mut map[range.clone()],
        }
    }
}

// `release` stays a no-op: dropping anonymous pages would zero them.
impl Storage for Buffer {
    fn bytes(&self) -> &[u8] {
        self
    }
}
