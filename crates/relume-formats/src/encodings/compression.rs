//! The compressors of zarr chunks.

use libdeflater::Decompressor;

use crate::error::Parsed;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Compression {
    None,
    Gzip,
    Zlib,
    Zstd,
}

impl Compression {
    pub fn named(id: &str) -> Option<Self> {
        [Self::Gzip, Self::Zlib, Self::Zstd].into_iter().find(|compression| compression.name() == id)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::None => "uncompressed",
            Self::Gzip => "gzip",
            Self::Zlib => "zlib",
            Self::Zstd => "zstd",
        }
    }

    /// The most that `stored` bytes can decode to.
    pub fn capacity(self, stored: u64) -> u64 {
        stored.saturating_mul(match self {
            Self::None => 1,
            // At best two bits stand for a match of 258 bytes.
            Self::Gzip | Self::Zlib => 1032,
            // At best four bytes stand for a run of 128 KiB.
            Self::Zstd => 32768,
        })
    }

    /// Decodes `stored`, which must fill `out` exactly.
    pub fn decode(self, stored: &[u8], out: &mut [u8]) -> Parsed<()> {
        let decoded = match self {
            Self::None => out.get_mut(..stored.len()).map(|out| {
                out.copy_from_slice(stored);
                stored.len()
            }),
            Self::Gzip => Decompressor::new().gzip_decompress(stored, out).ok(),
            Self::Zlib => Decompressor::new().zlib_decompress(stored, out).ok(),
            Self::Zstd => zstd::bulk::decompress_to_buffer(stored, out).ok(),
        };
        if decoded == Some(out.len()) { Ok(()) } else { Err(self.mismatch(out.len())) }
    }

    /// The sentence for a chunk that does not hold `size` bytes.
    pub fn mismatch(self, size: usize) -> String {
        let name = self.name();
        format!(
            "this {name} chunk is cut short or damaged, as it does not hold {size} bytes; download or copy it again"
        )
    }
}
