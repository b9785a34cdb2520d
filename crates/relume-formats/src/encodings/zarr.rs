//! Zarr v2: a folder with a JSON header, and one file for each chunk of a regular grid.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use relume_tensor::{Bytes, DType};
use serde_json::Value;

use super::compression::Compression;
use super::{json, numpy, strided};
use crate::error::{At, Parsed};
use crate::files::buffer::Buffer;
use crate::files::folder::Glimpse;
use crate::files::impostor;
use crate::files::map::MappedFile;
use crate::files::paths::is_present;
use crate::{Error, Result, limits};

pub const HEADER: &str = ".zarray";

/// Git LFS pointers are smaller than this.
const POINTER_BYTES: u64 = 1024;

pub struct Array<'a> {
    folder: &'a Path,
    pub dtype: DType,
    pub compression: Compression,
    shape: Vec<usize>,
    chunk: Vec<usize>,
    bytes: usize,
    chunk_bytes: usize,
    separator: &'static str,
}

impl<'a> Array<'a> {
    pub fn open(folder: &'a Path) -> Result<Self> {
        let header = folder.join(HEADER);
        if is_present(&header) {
            Self::parse(folder, &Value::Object(json::read_object(&header)?)).at(&header)
        } else if folder.is_dir() {
            Err(Error::new(header, "the array's header is missing; copy the checkpoint again, hidden files included"))
        } else {
            Err(Error::new(folder, "the array's folder is missing; download or copy the whole checkpoint"))
        }
    }

    fn parse(folder: &'a Path, header: &Value) -> Parsed<Self> {
        let refuse = |key: &str| format!("its {key} is {}, which is not supported", header[key]);
        if header["zarr_format"] != 2 {
            return Err(refuse("zarr_format"));
        }
        if header["order"] != "C" {
            return Err(refuse("order"));
        }
        if !(header["filters"].is_null() || header["filters"].as_array().is_some_and(Vec::is_empty)) {
            return Err(refuse("filters"));
        }
        let dtype = header["dtype"].as_str().and_then(numpy::dtype).ok_or_else(|| refuse("dtype"))?;
        let compression = match &header["compressor"] {
            Value::Null => Compression::None,
            compressor => compressor["id"].as_str().and_then(Compression::named).ok_or_else(|| refuse("compressor"))?,
        };
        let separator = match header["dimension_separator"].as_str() {
            None | Some(".") => ".",
            Some("/") => "/",
            Some(_) => return Err(refuse("dimension_separator")),
        };
        let sizes = |key: &str| {
            let sizes = json::sizes(&header[key]).filter(|sizes| sizes.len() <= limits::RANK);
            sizes.and_then(|sizes| Some((dtype.byte_count(&sizes)?, sizes))).ok_or_else(|| refuse(key))
        };
        let ((bytes, shape), (chunk_bytes, chunk)) = (sizes("shape")?, sizes("chunks")?);
        if chunk.len() != shape.len() || (chunk_bytes == 0 && bytes > 0) {
            return Err(format!("chunks of {chunk:?} cannot tile the shape {shape:?}"));
        }
        Ok(Self { folder, dtype, compression, shape, chunk, bytes, chunk_bytes, separator })
    }

    /// Checks that this is the array that the checkpoint lists.
    pub fn require(self, dtype: DType, shape: &[usize]) -> Result<Self> {
        // Before zarr had a name for bfloat16, its bits were stored as uint16.
        if self.shape == shape && (self.dtype == dtype || (self.dtype, dtype) == (DType::U16, DType::BF16)) {
            return Ok(self);
        }
        let message =
            format!("it describes {} {:?}, but the checkpoint lists {dtype} {shape:?}", self.dtype, self.shape);
        Err(Error::new(self.folder.join(HEADER), message))
    }

    /// Checks that every chunk is there and large enough, which also bounds what reading allocates.
    pub fn check_chunks(&self) -> Result<()> {
        self.for_each_chunk(|_, path| {
            let stored = match path.metadata() {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    return Err(Error::new(path, "this chunk is missing; download or copy the whole checkpoint"));
                }
                metadata => metadata.at(path)?.len(),
            };
            if stored == 0 {
                Err(Error::new(path, impostor::EMPTY))
            } else if stored < POINTER_BYTES && impostor::is_lfs_pointer(&Glimpse::of(path).start) {
                Err(Error::new(path, impostor::LFS_POINTER))
            } else if self.compression.capacity(stored) < self.chunk_bytes as u64 {
                Err(Error::new(path, self.compression.mismatch(self.chunk_bytes)))
            } else {
                Ok(())
            }
        })
    }

    pub fn read(&self) -> Result<Bytes> {
        self.check_chunks()?;
        if self.compression == Compression::None && self.chunk == self.shape && self.bytes > 0 {
            return Ok(MappedFile::open(&self.chunk_path(&vec![0; self.shape.len()]))?.bytes);
        }
        let element = self.dtype.unit().1;
        let mut array = Buffer::zeroed(self.bytes).at(self.folder)?;
        let mut scratch = None;
        self.for_each_chunk(|position, path| {
            let strides = strided::c_order(&self.shape, element);
            let origin: Vec<_> = position.iter().zip(&self.chunk).map(|(index, size)| index * size).collect();
            let extent: Vec<_> = (0..origin.len()).map(|a| self.chunk[a].min(self.shape[a] - origin[a])).collect();
            let target = &mut array[strided::offset(&origin, &strides)..];
            if extent == self.chunk && strided::is_contiguous(&extent, &strides, element) {
                return self.decode(path, &mut target[..self.chunk_bytes]);
            }
            let scratch = match &mut scratch {
                Some(scratch) => scratch,
                None => scratch.insert(Buffer::zeroed(self.chunk_bytes).at(path)?),
            };
            self.decode(path, scratch)?;
            strided::copy(&extent, element, scratch, &strided::c_order(&self.chunk, element), target, &strides);
            Ok(())
        })?;
        Ok(Bytes::new(array))
    }

    fn decode(&self, path: &Path, out: &mut [u8]) -> Result<()> {
        let file = MappedFile::open(path)?;
        file.bytes.prefetch();
        file.parse(|file| self.compression.decode(&file.bytes, out))
    }

    fn for_each_chunk(&self, mut visit: impl FnMut(&[usize], &Path) -> Result<()>) -> Result<()> {
        if self.bytes == 0 {
            return Ok(());
        }
        let grid: Vec<_> = self.shape.iter().zip(&self.chunk).map(|(size, &chunk)| size.div_ceil(chunk)).collect();
        let mut position = vec![0; grid.len()];
        loop {
            visit(&position, &self.chunk_path(&position))?;
            if !strided::advance(&mut position, &grid) {
                return Ok(());
            }
        }
    }

    fn chunk_path(&self, position: &[usize]) -> PathBuf {
        let indices: Vec<_> = position.iter().map(usize::to_string).collect();
        self.folder.join(if indices.is_empty() { "0".into() } else { indices.join(self.separator) })
    }
}
