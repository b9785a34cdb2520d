//! Zarr, versions 2 and 3: a JSON header, and one key for each chunk of a regular grid.

mod header;
mod shard;
mod slices;
mod store;

use relume_diagnostic::Result;
use relume_tensor::{Bytes, DType};

use self::header::Header;
pub use self::store::Store;
use super::compression::Compression;
use super::strided;
use crate::error::Parsed;
use crate::files::buffer::Buffer;
use crate::files::impostor;
use crate::limits;

/// The header's key in versions 2 and 3.
pub const HEADERS: [&str; 2] = [".zarray", "zarr.json"];

/// Where an array is.
#[derive(Clone, Debug)]
pub struct Location {
    pub store: Store,
    /// Whether its writer left out the chunks that hold only the fill value.
    pub is_sparse: bool,
}

pub struct ChunkCount {
    /// Those that are not stored.
    pub absent: usize,
    pub all: usize,
}

pub struct Array<'a> {
    location: &'a Location,
    pub header: Header,
}

impl<'a> Array<'a> {
    pub fn open(location: &'a Location) -> Result<Self> {
        let store = &location.store;
        let Some(key) = HEADERS.into_iter().find(|key| store.has(key)) else {
            return Err(match store.exists() {
                true => store.error(
                    HEADERS[0],
                    "the array's header is missing; copy the checkpoint again, hidden files included",
                ),
                false => store.error("", "the array's folder is missing; download or copy the whole checkpoint"),
            });
        };
        let parse = if key == HEADERS[0] { Header::version_2 } else { Header::version_3 };
        Ok(Self { location, header: parse(&store.read_json(key)?).map_err(|cause| store.error(key, cause))? })
    }

    /// Checks that this is the array that the checkpoint lists.
    pub fn require(self, dtype: DType, shape: &[usize]) -> Result<Self> {
        let Header { dtype: own, shape: own_shape, version, .. } = &self.header;
        // Before zarr had a name for bfloat16, its bits were stored as uint16.
        if own_shape == shape && (*own == dtype || (*own, dtype) == (DType::U16, DType::BF16)) {
            return Ok(self);
        }
        let message = format!("it describes {own} {own_shape:?}, but the checkpoint lists {dtype} {shape:?}");
        Err(self.location.store.error(HEADERS[usize::from(*version == 3)], message))
    }

    /// Checks that every chunk is there and large enough, which also bounds what reading allocates.
    pub fn check_chunks(&self) -> Result<()> {
        let (Location { store, is_sparse }, header) = (self.location, &self.header);
        let (chunk_bytes, mut capacity) = (header.bytes(&header.chunk), limits::FILLED_BYTES);
        self.for_each_chunk(|_, key| {
            let Some(stored) = store.size(key)? else {
                return match *is_sparse && header.fills_with_zeros {
                    true => Ok(()),
                    false => Err(store.error(key, "this chunk is missing; download or copy the whole checkpoint")),
                };
            };
            capacity = capacity.saturating_add(header.compression.capacity(stored));
            match &header.sharding {
                Some(sharding) if stored < sharding.index_bytes() as u64 => Err(store.error(key, impostor::CUT_SHORT)),
                None if header.compression.capacity(stored) < chunk_bytes as u64 => {
                    Err(store.error(key, header.compression.mismatch(chunk_bytes)))
                }
                _ => Ok(()),
            }
        })?;
        if header.bytes(&header.shape) as u64 > capacity {
            return Err(store.error("", format!("its shape {:?} is far more than its chunks hold", header.shape)));
        }
        Ok(())
    }

    pub fn count_chunks(&self) -> Result<ChunkCount> {
        let mut count = ChunkCount { absent: 0, all: 0 };
        self.for_each_chunk(|_, key| {
            count.absent += usize::from(!self.location.store.has(key));
            count.all += 1;
            Ok(())
        })?;
        Ok(count)
    }

    pub fn read(&self) -> Result<Bytes> {
        self.check_chunks()?;
        let (store, header) = (&self.location.store, &self.header);
        let (bytes, first) = (header.bytes(&header.shape), header.key(&vec![0; header.shape.len()]));
        let is_raw = header.compression == Compression::None && header.sharding.is_none() && !header.has_checksums;
        if is_raw && !header.is_int4 && header.chunk == header.shape && bytes > 0 && store.has(&first) {
            return store.read(&first);
        }
        let array = Buffer::zeroed(bytes).map_err(|cause| store.error("", cause))?;
        let mut assembly = Assembly { header, array, scratch: None };
        self.for_each_chunk(|position, key| {
            if !store.has(key) {
                return Ok(());
            }
            let stored = store.read(key)?;
            stored.prefetch();
            let origin: Vec<_> = position.iter().zip(&header.chunk).map(|(index, size)| index * size).collect();
            let added = assembly.add_chunk(&origin, &stored);
            added.map_err(|cause| store.error(key, impostor::describe(&stored).map_or(cause, String::from)))
        })?;
        if header.is_int4 {
            assembly.array.iter_mut().for_each(|byte| *byte = ((*byte << 4).cast_signed() >> 4).cast_unsigned());
        }
        Ok(Bytes::new(assembly.array))
    }

    fn for_each_chunk(&self, mut visit: impl FnMut(&[usize], &str) -> Result<()>) -> Result<()> {
        if self.header.shape.contains(&0) {
            return Ok(());
        }
        let grid = self.header.grid();
        let mut position = vec![0; grid.len()];
        loop {
            visit(&position, &self.header.key(&position))?;
            if !strided::advance(&mut position, &grid) {
                return Ok(());
            }
        }
    }
}

/// An array while its chunks are decoded into it.
struct Assembly<'a> {
    header: &'a Header,
    array: Buffer,
    /// For an inner chunk that is not one run of the array.
    scratch: Option<Buffer>,
}

impl Assembly<'_> {
    fn add_chunk(&mut self, origin: &[usize], stored: &[u8]) -> Parsed<()> {
        let header = self.header;
        let Some(sharding) = &header.sharding else { return self.add_inner_chunk(origin, stored) };
        let mut position = vec![0; origin.len()];
        for inner in sharding.inner_chunks(stored)? {
            let origin: Vec<_> =
                (0..origin.len()).map(|a| origin[a].saturating_add(position[a] * sharding.inner_shape[a])).collect();
            match inner {
                _ if origin.iter().zip(&header.shape).any(|(start, size)| start >= size) => {}
                Some(inner) => self.add_inner_chunk(&origin, inner)?,
                None if header.fills_with_zeros => {}
                None => return Err("it leaves data to a fill_value other than zero, which is not supported".into()),
            }
            strided::advance(&mut position, &sharding.grid);
        }
        Ok(())
    }

    fn add_inner_chunk(&mut self, origin: &[usize], stored: &[u8]) -> Parsed<()> {
        let Header { shape, compression, dtype, has_checksums, .. } = self.header;
        let (inner, element) = (self.header.inner_shape(), dtype.unit().1);
        let stored = if *has_checksums { shard::without_checksum(stored)? } else { stored };
        let inner_bytes = self.header.bytes(inner);
        if compression.capacity(stored.len() as u64) < inner_bytes as u64 {
            return Err(compression.mismatch(inner_bytes));
        }
        let strides = strided::c_order(shape, element);
        let extent: Vec<_> = (0..origin.len()).map(|a| inner[a].min(shape[a] - origin[a])).collect();
        let target = &mut self.array[strided::offset(origin, &strides)..];
        if extent == inner && strided::is_contiguous(&extent, &strides, element) {
            return compression.decode(stored, &mut target[..inner_bytes]);
        }
        let scratch = match &mut self.scratch {
            Some(scratch) => scratch,
            empty => empty.insert(Buffer::zeroed(inner_bytes)?),
        };
        compression.decode(stored, scratch)?;
        strided::copy(&extent, element, scratch, &strided::c_order(inner, element), target, &strides);
        Ok(())
    }
}
