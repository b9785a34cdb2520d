//! A chunk of zarr v3 that is a shard: a grid of compressed inner chunks, and an index of where they lie.

use relume_tensor::element_count;

use crate::encodings::cursor::Cursor;
use crate::error::Parsed;
use crate::files::impostor::CUT_SHORT;
use crate::limits;

/// An offset and a length.
const ENTRY_BYTES: usize = 16;

pub struct Sharding {
    pub inner_shape: Vec<usize>,
    /// The inner chunks along each axis of a shard.
    pub grid: Vec<usize>,
    index_comes_first: bool,
    index_has_checksum: bool,
}

impl Sharding {
    pub fn new(
        shard: &[usize],
        inner_shape: Vec<usize>,
        index_comes_first: bool,
        index_has_checksum: bool,
    ) -> Parsed<Self> {
        let divide = |(&whole, &part): (&usize, &usize)| whole.checked_div(part).filter(|_| whole.is_multiple_of(part));
        let grid = shard.iter().zip(&inner_shape).map(divide).collect::<Option<Vec<_>>>();
        let is_sound = |grid: &Vec<usize>| element_count(grid).is_some_and(|count| count <= limits::CHUNKS);
        match grid.filter(is_sound).filter(|_| shard.len() == inner_shape.len()) {
            Some(grid) => Ok(Self { inner_shape, grid, index_comes_first, index_has_checksum }),
            None => Err(format!("inner chunks of {inner_shape:?} cannot tile a shard of {shard:?}")),
        }
    }

    pub fn index_bytes(&self) -> usize {
        ENTRY_BYTES * self.grid.iter().product::<usize>() + 4 * usize::from(self.index_has_checksum)
    }

    /// The stored bytes of each inner chunk in C order, or `None` for one that was left out.
    pub fn inner_chunks<'a>(&self, shard: &'a [u8]) -> Parsed<Vec<Option<&'a [u8]>>> {
        let data_bytes = shard.len().checked_sub(self.index_bytes()).ok_or(CUT_SHORT)?;
        let index = &shard[if self.index_comes_first { 0 } else { data_bytes }..][..self.index_bytes()];
        let index = if self.index_has_checksum { without_checksum(index)? } else { index };
        let locate = |entry| {
            let (mut entry, mut data) = (Cursor(entry), Cursor(shard));
            match (entry.little(8)?, entry.little(8)?) {
                (u64::MAX, u64::MAX) => Ok(None),
                (offset, length) => data.take(offset).and_then(|_| data.take(length)).map(Some),
            }
        };
        index.chunks_exact(ENTRY_BYTES).map(locate).collect()
    }
}

/// Checks and removes the CRC-32C that ends `bytes`.
pub fn without_checksum(bytes: &[u8]) -> Parsed<&[u8]> {
    match bytes.split_last_chunk() {
        Some((content, &checksum)) if crc32c::crc32c(content) == u32::from_le_bytes(checksum) => Ok(content),
        _ => Err("its checksum does not match, so it is cut short or damaged; download or copy it again".into()),
    }
}
