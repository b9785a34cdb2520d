//! The chosen files of one commit, of which the weights may still be on the hub.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use relume_diagnostic::Result;

use crate::cache::Cache;
use crate::download::{Download, Progress};
use crate::error::{Failure, Outcome};
use crate::remote::{Blob, Listing, Remote};
use crate::select::Weights;

/// What [`Hub::open`](crate::Hub::open) gives.
#[derive(Clone)]
pub struct Snapshot {
    folder: PathBuf,
    path: PathBuf,
    /// `None` for a copy that was complete without a request.
    source: Option<Arc<Source>>,
}

impl Snapshot {
    pub(crate) fn new(folder: PathBuf, weights: &Weights, source: Option<Source>) -> Self {
        let path = if let Weights::Gguf(files) = weights { folder.join(&files[0]) } else { folder.clone() };
        Self { folder, path, source: source.map(Arc::new) }
    }

    /// Its folder in the cache.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The folder, or the first file of a GGUF.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its files, and whether each is in the cache. A copy that was complete without a request lists none.
    pub fn files(&self) -> Vec<(String, bool)> {
        let files = self.source.iter().flat_map(|source| source.files.iter().map(move |file| (source, file)));
        files.map(|(source, file)| (file.clone(), source.has(file))).collect()
    }

    /// The size of one of its [`files`](Self::files).
    pub fn size(&self, file: &str) -> Option<u64> {
        Some(self.source.as_ref()?.blobs.get(file)?.size)
    }

    /// A part of one of its [`files`](Self::files), from the hub.
    pub fn read(&self, file: &str, range: Range<u64>) -> Result<Vec<u8>> {
        let Source { remote, listing, .. } = &**self.source.as_ref().expect("it lists the file");
        remote.part(&listing.commit, file, range).map_err(|failure| failure.of_model(&remote.repo))
    }

    /// Brings the rest into the cache.
    pub fn download(&self, progress: &mut dyn FnMut(Progress<'_>)) -> Result<()> {
        let Some(source) = &self.source else { return Ok(()) };
        self.try_download(progress).map_err(|failure| failure.of_model(&source.remote.repo))
    }

    pub(crate) fn try_download(&self, progress: &mut dyn FnMut(Progress<'_>)) -> Outcome<()> {
        let Some(source) = &self.source else { return Ok(()) };
        source.download(progress)?;
        // Last, so that an interrupted update leaves the branch on the old, complete copy.
        source.cache.set_commit(&source.revision, &source.listing.commit)
    }
}

/// Where a snapshot's files come from.
pub(crate) struct Source {
    remote: Remote,
    cache: Cache,
    listing: Listing,
    revision: String,
    /// In the order of their download.
    files: Vec<String>,
    blobs: BTreeMap<String, Blob>,
}

impl Source {
    pub(crate) fn new(remote: Remote, cache: Cache, listing: Listing, revision: &str) -> Self {
        Self { remote, cache, listing, revision: revision.into(), files: Vec::new(), blobs: BTreeMap::new() }
    }

    /// Adds to the chosen files, and records their sizes.
    pub(crate) fn add(&mut self, files: Vec<String>) -> Outcome<()> {
        let commit = &self.listing.commit;
        for file in files {
            let blob = match self.listing.files.get(&file) {
                Some(Some(blob)) => blob.clone(),
                _ => self.remote.describe(commit, &file)?.ok_or_else(|| Failure::lacks(&file))?.1,
            };
            self.blobs.insert(file.clone(), blob);
            self.files.push(file);
        }
        self.cache.extend_sizes(commit, self.blobs.iter().map(|(file, blob)| (file.clone(), blob.size)))
    }

    fn has(&self, file: &str) -> bool {
        self.cache.has(&self.listing.commit, file, Some(self.blobs[file].size))
    }

    pub(crate) fn download(&self, progress: &mut dyn FnMut(Progress<'_>)) -> Outcome<()> {
        let (remote, cache, commit) = (&self.remote, &self.cache, &*self.listing.commit);
        let mut missing = self.files.iter().filter(|file| !self.has(file));
        missing.try_for_each(|file| Download { remote, cache, commit, file, blob: &self.blobs[file], progress }.run())
    }
}
