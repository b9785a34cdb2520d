//! Files as shared bytes.

use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;
use relume_diagnostic::{At, Result};
use relume_tensor::{Bytes, Storage};

use super::{impostor, paths};
use crate::error::Parsed;

/// A file of weights, mapped whole.
pub struct MappedFile {
    pub path: Arc<Path>,
    pub bytes: Bytes,
}

impl MappedFile {
    #[allow(unsafe_code)]
    pub fn open(path: &Path) -> Result<Self> {
        let file = paths::open_file(path)?;
        // SAFETY: the map is read-only. Like every reader that maps weights, this relies on no other process changing
        // the file meanwhile; relume's own outputs replace files by renaming, which leaves a map intact.
        let map = unsafe { Mmap::map(&file) }.at(path)?;
        Ok(Self { path: path.into(), bytes: Bytes::new(Map(map)) })
    }

    /// Runs a parser on it. If that fails on what is not weights at all, the error says so instead.
    pub fn parse<'a, T>(&'a self, parser: impl FnOnce(&'a Self) -> Parsed<T>) -> Result<T> {
        parser(self).map_err(|cause| impostor::describe(&self.bytes).map_or(cause, String::from)).at(&self.path)
    }

    /// The `size` bytes from `start` on, if the file is that long.
    pub fn range(&self, start: usize, size: usize) -> Option<Bytes> {
        self.bytes.slice(start..start.checked_add(size)?)
    }

    /// A view of `part`, which must be borrowed from this file.
    pub fn view(&self, part: &[u8]) -> Bytes {
        self.range(part.as_ptr().addr() - self.bytes.as_ptr().addr(), part.len()).expect("the part is of this file")
    }
}

struct Map(Mmap);

// Both hints may fail, as on kernels older than they are, and nothing depends on them.
impl Storage for Map {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn is_mapped(&self) -> bool {
        true
    }

    #[cfg(unix)]
    fn prefetch(&self, range: std::ops::Range<usize>) {
        #[cfg(target_os = "linux")]
        let advice = memmap2::Advice::PopulateRead;
        #[cfg(not(target_os = "linux"))]
        let advice = memmap2::Advice::WillNeed;
        if !range.is_empty() {
            let _ = self.0.advise_range(advice, range.start, range.len());
        }
    }

    #[cfg(unix)]
    #[allow(unsafe_code)]
    fn release(&self, range: std::ops::Range<usize>) {
        if !range.is_empty() && range.end <= self.0.len() {
            // SAFETY: the range lies in a read-only map of a file, so a dropped page comes back with the same content.
            let _ =
                unsafe { self.0.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, range.start, range.len()) };
        }
    }
}
