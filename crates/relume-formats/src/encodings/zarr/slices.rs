//! Decodes an array one step of its first axis at a time, so that a stack of layers is never in memory whole.

use std::io::{self, Read};

use relume_diagnostic::Result;
use relume_tensor::Bytes;
use zstd::stream::read::Decoder;

use super::Array;
use crate::encodings::compression::Compression;
use crate::encodings::strided;
use crate::files::buffer::Buffer;

/// The chunks that one slice runs through. Each has a decoder, with a window of some megabytes.
const MOST_DECODERS: usize = 64;

impl Array<'_> {
    /// Whether it is stored as Orbax stores arrays by default, which [`stream`](Self::stream) needs.
    pub fn can_stream(&self) -> bool {
        let header = &self.header;
        let is_plain = header.sharding.is_none() && !header.has_checksums && !header.is_int4;
        let is_whole = || self.count_chunks().is_ok_and(|count| count.absent == 0 && count.all > 0);
        let decoders = header.grid().into_iter().skip(1).fold(1, usize::saturating_mul);
        header.compression == Compression::Zstd
            && is_plain
            && header.shape.len() > 1
            && decoders <= MOST_DECODERS
            && is_whole()
    }

    /// Hands `take` each slice in turn.
    pub fn stream(&self, take: &mut dyn FnMut(Bytes) -> Result<()>) -> Result<()> {
        self.check_chunks()?;
        let (store, header) = (&self.location.store, &self.header);
        let mut chunks = Vec::new();
        self.for_each_chunk(|position, key| {
            chunks.push((position.to_vec(), key.to_owned()));
            Ok(())
        })?;
        let (shape, chunk, element) = (&header.shape[1..], &header.chunk[1..], header.dtype.unit().1);
        let [strides, chunk_strides] = [shape, chunk].map(|sides| strided::c_order(sides, element));
        let zeroed = |sides: &[usize]| Buffer::zeroed(header.bytes(sides)).map_err(|cause| store.error("", cause));
        let damaged = |key: &str| store.error(key, header.compression.mismatch(header.bytes(&header.chunk)));
        let mut scratch = (chunk != shape).then(|| zeroed(chunk)).transpose()?;

        for band in chunks.chunk_by(|a, b| a.0[0] == b.0[0]) {
            let stored = band.iter().map(|(_, key)| store.read(key)).collect::<Result<Vec<_>>>()?;
            let decoders = stored.iter().map(|bytes| Decoder::with_buffer(&bytes[..]));
            let mut decoders = decoders.collect::<io::Result<Vec<_>>>().map_err(|_| damaged(&band[0].1))?;
            let slices = header.chunk[0].min(header.shape[0] - band[0].0[0] * header.chunk[0]);
            for _ in 0..slices {
                let mut slice = zeroed(shape)?;
                for (((position, key), decoder), bytes) in band.iter().zip(&mut decoders).zip(&stored) {
                    decoder.read_exact(scratch.as_mut().unwrap_or(&mut slice)).map_err(|_| damaged(key))?;
                    // Mapped pages count as memory.
                    bytes.slice(0..bytes.len() - decoder.get_ref().len()).iter().for_each(Bytes::release);
                    let Some(scratch) = &scratch else { continue };
                    let origin = Vec::from_iter(position[1..].iter().zip(chunk).map(|(index, size)| index * size));
                    let extent =
                        Vec::from_iter((0..chunk.len()).map(|axis| chunk[axis].min(shape[axis] - origin[axis])));
                    let target = &mut slice[strided::offset(&origin, &strides)..];
                    strided::copy(&extent, element, scratch, &chunk_strides, target, &strides);
                }
                take(Bytes::new(slice))?;
            }
            // A frame's checksum is at its end, after any padding.
            let padding = ((header.chunk[0] - slices) * header.bytes(chunk)) as u64;
            for ((_, key), decoder) in band.iter().zip(decoders) {
                if io::copy(&mut decoder.take(padding + 1), &mut io::sink()).ok() != Some(padding) {
                    return Err(damaged(key));
                }
            }
        }
        Ok(())
    }
}
