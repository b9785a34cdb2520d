use std::collections::TryReserveError;
use std::fmt;
use std::ops::{Deref, Range};
use std::sync::Arc;

/// Memory that [`Bytes`] can share: a vector, or a mapped file.
pub trait Storage: Send + Sync + 'static {
    /// All of it.
    fn bytes(&self) -> &[u8];

    /// Whether it changes or vanishes with a file.
    fn is_mapped(&self) -> bool {
        false
    }

    /// A hint that `range` is about to be read whole.
    fn prefetch(&self, _range: Range<usize>) {}

    /// A hint that `range` will not be read soon, so that a map can drop its pages. The content stays readable.
    fn release(&self, _range: Range<usize>) {}
}

impl<T: bytemuck::NoUninit + Send + Sync> Storage for Vec<T> {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

/// A shared, immutable range of a [`Storage`]. Cloning and slicing copy nothing.
#[derive(Clone)]
pub struct Bytes {
    storage: Arc<dyn Storage>,
    range: Range<usize>,
}

impl Bytes {
    /// The whole of `storage`.
    pub fn new(storage: impl Storage) -> Self {
        let range = 0..storage.bytes().len();
        Self { storage: Arc::new(storage), range }
    }

    /// A part of these bytes, or `None` if `range` is not within them.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        self.get(range.clone())?;
        let start = self.range.start;
        Some(Self { storage: self.storage.clone(), range: start + range.start..start + range.end })
    }

    /// Where they start in their storage.
    pub fn offset(&self) -> usize {
        self.range.start
    }

    /// The same bytes, copied if they are a file's.
    pub fn owned(&self) -> Result<Self, TryReserveError> {
        const RUN: usize = 4 << 20;
        if !self.storage.is_mapped() {
            return Ok(self.clone());
        }
        let mut copy = Vec::new();
        copy.try_reserve_exact(self.len())?;
        // Run by run, as mapped pages count as memory too.
        for start in (0..self.len()).step_by(RUN) {
            let run = self.slice(start..self.len().min(start + RUN)).expect("the run is within them");
            run.prefetch();
            copy.extend_from_slice(&run);
            run.release();
        }
        Ok(Self::new(copy))
    }

    /// See [`Storage::prefetch`].
    pub fn prefetch(&self) {
        self.storage.prefetch(self.range.clone());
    }

    /// See [`Storage::release`].
    pub fn release(&self) {
        self.storage.release(self.range.clone());
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.storage.bytes()[self.range.clone()]
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.range.len())
    }
}
