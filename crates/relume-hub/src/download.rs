//! One file from the hub to the cache: locked, resumed, verified, then renamed into place.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use crate::cache::{Cache, create_parent};
use crate::error::{Failure, Outcome};
use crate::http::ATTEMPTS;
use crate::remote::{Blob, Remote};

const BUFFER: usize = 256 << 10;
const LOCK_POLL: Duration = Duration::from_millis(100);

/// How far one file's download has come.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    /// Its path in the repository.
    pub file: &'a str,
    /// The bytes on disk, those of an earlier attempt included.
    pub done: u64,
    /// Its size in bytes.
    pub total: u64,
}

pub(crate) struct Download<'a> {
    pub remote: &'a Remote,
    pub cache: &'a Cache,
    pub commit: &'a str,
    pub file: &'a str,
    pub blob: &'a Blob,
    pub progress: &'a mut dyn FnMut(Progress<'_>),
}

/// The `.incomplete` file, with the length and the hash of what it holds.
struct Partial {
    file: File,
    len: u64,
    hash: Context,
    /// The hash before any content.
    start: Context,
}

impl Partial {
    fn open(path: &Path, blob: &Blob) -> io::Result<Self> {
        let mut start = Context::new(if blob.is_git_hash { &SHA1_FOR_LEGACY_USE_ONLY } else { &SHA256 });
        if blob.is_git_hash {
            start.update(format!("blob {}\0", blob.size).as_bytes());
        }
        create_parent(path)?;
        let file = File::options().create(true).truncate(false).read(true).write(true).open(path)?;
        let mut partial = Self { file, len: 0, hash: start.clone(), start };
        let mut buffer = vec![0; BUFFER];
        while let count @ 1.. = partial.file.read(&mut buffer)? {
            partial.count(&buffer[..count]);
        }
        Ok(partial)
    }

    fn count(&mut self, bytes: &[u8]) {
        self.hash.update(bytes);
        self.len += bytes.len() as u64;
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.count(bytes);
        self.file.write_all(bytes)
    }

    fn clear(&mut self) -> io::Result<()> {
        (self.len, self.hash) = (0, self.start.clone());
        self.file.set_len(0).and_then(|()| self.file.rewind())
    }

    fn is(&self, blob: &Blob) -> bool {
        let hex = || self.hash.clone().finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect::<String>();
        self.len == blob.size && (!blob.has_hash() || hex() == blob.etag)
    }
}

impl Download<'_> {
    pub(crate) fn run(mut self) -> Outcome<()> {
        let _lock = self.lock()?;
        // Another revision, or the process that held the lock, may have brought the same content.
        let whole = self.cache.blob(&self.blob.etag);
        let size = fs::metadata(&whole).ok().map(|blob| blob.len());
        if size != Some(self.blob.size) {
            // A blob that was cut is resumed, where a hash can show that its start was right.
            if size.is_some() && self.blob.has_hash() && !whole.is_symlink() {
                let _ = fs::rename(&whole, self.partial_path());
            }
            self.fetch_blob()?;
        }
        self.cache.link(self.commit, self.file, &self.blob.etag)
    }

    fn partial_path(&self) -> PathBuf {
        self.cache.blob(&format!("{}.incomplete", self.blob.etag))
    }

    fn report(&mut self, done: u64) {
        (self.progress)(Progress { file: self.file, done: done.min(self.blob.size), total: self.blob.size });
    }

    /// The system releases the lock when its holder ends, however that happens.
    fn lock(&mut self) -> Outcome<File> {
        let path = self.cache.lock_file(&self.blob.etag);
        let open = || File::options().create(true).truncate(false).write(true).open(&path);
        let lock = create_parent(&path).and_then(|()| open()).map_err(Failure::cache(&path))?;
        // Any other error is a file system without locks, where the checks on the result must do.
        while let Err(TryLockError::WouldBlock) = lock.try_lock() {
            self.report(fs::metadata(self.partial_path()).map_or(0, |partial| partial.len()));
            std::thread::sleep(LOCK_POLL);
        }
        Ok(lock)
    }

    fn fetch_blob(&mut self) -> Outcome<()> {
        let path = self.partial_path();
        let mut partial = Partial::open(&path, self.blob).map_err(Failure::cache(&path))?;
        self.fill(&mut partial)?;
        if !partial.is(self.blob) {
            // The fault may lie in what an earlier run left.
            partial.clear().map_err(Failure::cache(&path))?;
            self.fill(&mut partial)?;
        }
        if !partial.is(self.blob) {
            drop(partial);
            let _ = fs::remove_file(&path);
            return Err(Failure::other(format!(
                "{} came twice with another size or checksum than the hub states; check any proxy or mirror",
                self.file
            )));
        }
        partial.file.sync_all().map_err(Failure::cache(&path))?;
        drop(partial);
        fs::rename(&path, self.cache.blob(&self.blob.etag)).map_err(Failure::cache(&path))
    }

    /// Resumes for as long as that gets further.
    fn fill(&mut self, partial: &mut Partial) -> Outcome<()> {
        let (mut furthest, mut failures) = (partial.len, 0);
        self.report(partial.len);
        while partial.len < self.blob.size {
            let cut = self.receive(partial)?;
            if partial.len >= self.blob.size {
                break;
            }
            failures = if partial.len > furthest { 1 } else { failures + 1 };
            furthest = furthest.max(partial.len);
            if failures == ATTEMPTS {
                let cause = cut.map_or_else(|| "it ends early".to_owned(), |cause| cause.to_string());
                return Err(Failure::Unreachable(format!("{} stopped at byte {}: {cause}", self.file, partial.len)));
            }
            self.remote.client.pause(failures, None);
        }
        Ok(())
    }

    /// One request. Returns the error that cut its body short, if any.
    fn receive(&mut self, partial: &mut Partial) -> Outcome<Option<io::Error>> {
        let path = self.partial_path();
        let (response, start) = self.remote.content(self.commit, self.file, partial.len)?;
        if start < partial.len {
            partial.clear().map_err(Failure::cache(&path))?;
        }
        // One byte too many shows a body that is too long, without filling the disk.
        let mut body = response.into_body().into_reader().take((self.blob.size - start).saturating_add(1));
        let mut buffer = vec![0; BUFFER];
        loop {
            match body.read(&mut buffer) {
                Ok(0) => return Ok(None),
                Ok(count) => partial.append(&buffer[..count]).map_err(Failure::cache(&path))?,
                Err(cause) => return Ok(Some(cause)),
            }
            self.report(partial.len);
        }
    }
}
