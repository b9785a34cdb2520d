//! The parts of a file that listing its tensors reads.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use relume_diagnostic::{At, Diagnostic, Result};
use relume_tensor::Bytes;
use zip::ZipArchive;

use super::Remote;
use crate::containers::{gguf, pytorch, safetensors};
use crate::encodings::cursor::Cursor;
use crate::encodings::{msgpack, ocdbt, zarr};
use crate::error::Parsed;
use crate::files::impostor::CUT_SHORT;
use crate::files::map::MappedFile;
use crate::files::paths::{name, parent};

/// The least that one request asks for.
const BLOCK: u64 = 32 << 10;
/// No header is larger.
const MOST_BYTES: u64 = 256 << 20;
/// Holds the shape and the type that start a Flax array.
const ARRAY_HEAD: u64 = 512;

/// Makes `path` a file of the size of the remote's `file`, with zeros in place of its tensors' data.
pub fn fetch(remote: &dyn Remote, file: &str, path: &Path) -> Result<()> {
    let (size, own_name) = (remote.size(file), name(path));
    let local = File::options().read(true).write(true).create_new(true).open(path).at(path)?;
    local.set_len(size).at(path)?;
    let mut sparse = Sparse { remote, file, local, size, position: 0, blocks: HashSet::new() };
    let is_chunk = file.contains('/') && own_name.chars().all(|c| matches!(c, '0'..='9' | '.' | 'c'));
    if own_name == ocdbt::MANIFEST || parent(path).ends_with("d") {
        Err(Diagnostic::at(path, "OCDBT keeps its index among its data"))
    } else if is_chunk {
        Ok(())
    } else if own_name.starts_with('_') || own_name.ends_with(".txt") || zarr::HEADERS.contains(&&*own_name) {
        sparse.start(size).map(drop).at(path)
    } else {
        of_weights(&mut sparse, path).at(path)
    }
}

fn of_weights(sparse: &mut Sparse<'_>, path: &Path) -> io::Result<()> {
    let start = sparse.start(BLOCK)?;
    if start.starts_with(gguf::MAGIC) {
        let parse =
            |bytes: &[u8]| gguf::Contents::parse(&MappedFile { path: path.into(), bytes: Bytes::new(bytes.to_vec()) });
        sparse.header(parse).map(drop)
    } else if pytorch::legacy::has_signature(&start) {
        let found = sparse.header(|bytes| {
            let mut cursor = Cursor(bytes);
            let sizes = Vec::from_iter(pytorch::legacy::pickles(&mut cursor)?.1.into_iter().map(|(_, size)| size));
            Ok(((bytes.len() - cursor.0.len()) as u64, sizes))
        })?;
        let (mut start, element_sizes) = found.unwrap_or_default();
        element_sizes.into_iter().try_for_each(|size| {
            let mut count = [0; 8];
            sparse.position = start;
            sparse.read_exact(&mut count)?;
            start = sparse.position.saturating_add(u64::from_le_bytes(count).saturating_mul(size));
            Ok(())
        })
    } else if safetensors::has_signature(&start) {
        sparse.start(8 + u64::from_le_bytes(*start.first_chunk().expect("the signature is longer"))).map(drop)
    } else if start.starts_with(pytorch::ZIP) {
        let mut archive = ZipArchive::new(sparse)?;
        (0..archive.len()).try_for_each(|index| {
            // Opening an entry reads its own header.
            let mut entry = archive.by_index_raw(index)?;
            let is_storage = entry.name_raw().split(|&byte| byte == b'/').nth(1) == Some(b"data");
            if is_storage { Ok(()) } else { io::copy(&mut entry, &mut io::sink()).map(drop) }
        })
    } else if let [0x80..=0x9f | 0xdc..=0xdf, ..] = start[..] {
        sparse.rewind()?;
        of_msgpack(sparse)
    } else {
        // Its start is enough to say what is wrong with it.
        Ok(())
    }
}

/// Reads the tree, and the start of each array.
fn of_msgpack(sparse: &mut Sparse<'_>) -> io::Result<()> {
    while sparse.position < sparse.size {
        let (start, mut head) = (sparse.position, Vec::new());
        sparse.take(ARRAY_HEAD).read_to_end(&mut head)?;
        sparse.position = start + msgpack::token_length(&head).map_err(io::Error::other)?;
    }
    Ok(())
}

/// A local file that fetches each block of the remote one when it is first read.
struct Sparse<'a> {
    remote: &'a dyn Remote,
    file: &'a str,
    local: File,
    size: u64,
    position: u64,
    blocks: HashSet<u64>,
}

impl Sparse<'_> {
    /// Parses ever more of the start, where nothing states the header's length. `None` if it is damaged.
    fn header<T>(&mut self, parse: impl Fn(&[u8]) -> Parsed<T>) -> io::Result<Option<T>> {
        let mut length = BLOCK;
        loop {
            match parse(&self.start(length)?) {
                Err(cause) if cause == CUT_SHORT && length < self.size => length *= 2,
                parsed => return Ok(parsed.ok()),
            }
        }
    }

    /// Up to `length` bytes from the start.
    fn start(&mut self, length: u64) -> io::Result<Vec<u8>> {
        let length = Some(length.min(self.size)).filter(|&length| length <= MOST_BYTES);
        let mut bytes = vec![0; length.ok_or(io::ErrorKind::FileTooLarge)? as usize];
        self.rewind().and_then(|()| self.read_exact(&mut bytes)).map(|()| bytes)
    }
}

impl Read for Sparse<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let end = self.position.saturating_add(buffer.len() as u64).min(self.size);
        let last = end.div_ceil(BLOCK);
        if let Some(first) = (self.position / BLOCK..last).find(|block| !self.blocks.contains(block)) {
            let bytes = self.remote.read(self.file, first * BLOCK..self.size.min(last * BLOCK));
            self.local.seek(SeekFrom::Start(first * BLOCK))?;
            self.local.write_all(&bytes.map_err(io::Error::other)?)?;
            self.blocks.extend(first..last);
        }
        self.local.seek(SeekFrom::Start(self.position))?;
        let count = self.local.read(buffer)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Sparse<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.local.seek(SeekFrom::Start(self.position))?;
        self.position = self.local.seek(to)?;
        Ok(self.position)
    }
}
