//! One repository in the cache that Hugging Face's clients share.
//!
//! ```text
//! .locks/models--owner--name/ETAG.lock
//! models--owner--name/blobs/ETAG              the content, once whole
//!                     snapshots/COMMIT/FILE   a link to its blob
//!                     refs/BRANCH             a commit
//!                     .no_exist/COMMIT/FILE   empty: the repository has no such file
//!                     trees/COMMIT.json       the listing, if Python fetched one
//!                     listings/COMMIT.json    the listing, if we did
//!                     sizes/COMMIT.json       the sizes of the files that we chose
//! ```

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::{Map, Value, json};

use crate::error::{Failure, Outcome};
use crate::names::{is_commit, stays_inside};
use crate::select::Names;

/// A T5X array's chunks are the deepest files that we read.
const MAX_DEPTH: usize = 3;

pub(crate) type Sizes = BTreeMap<String, u64>;

#[derive(Clone)]
pub(crate) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub(crate) fn new(root: &Path, repo: &str) -> Self {
        let name = format!("models--{}", repo.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub(crate) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub(crate) fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    pub(crate) fn lock_file(&self, etag: &str) -> PathBuf {
        self.locks.join(format!("{etag}.lock"))
    }

    /// Whether the snapshot has the file, and not cut short of its `size`.
    pub(crate) fn has(&self, commit: &str, file: &str, size: Option<u64>) -> bool {
        let found = self.snapshot(commit).join(file).metadata();
        found.is_ok_and(|found| found.is_file() && found.len() >= size.unwrap_or(0))
    }

    pub(crate) fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        let commit = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    pub(crate) fn set_commit(&self, revision: &str, commit: &str) -> Outcome<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        self.write(&self.folder.join("refs").join(revision), commit.as_bytes())
    }

    /// The names that we or Python's client saw in the repository at `commit`.
    pub(crate) fn listing(&self, commit: &str) -> Option<Names> {
        let python = self.python_files(commit).map(|files| safe_names(files.keys().map(String::as_str)));
        python.into_iter().chain(self.own_listing(commit)).reduce(|a, b| &a | &b)
    }

    fn own_listing(&self, commit: &str) -> Option<Names> {
        let names = self.json("listings", commit)?;
        Some(safe_names(names.as_array()?.iter().filter_map(Value::as_str)))
    }

    fn python_files(&self, commit: &str) -> Option<Map<String, Value>> {
        let tree = self.json("trees", commit).filter(|tree| tree["format_version"] == 1)?;
        tree["files"].as_object().cloned()
    }

    /// The sizes that either client has on record.
    pub(crate) fn sizes(&self, commit: &str) -> Sizes {
        let python = self.python_files(commit).into_iter().flatten();
        let python = python.filter_map(|(name, file)| Some((name, file["size"].as_u64()?)));
        let own = self.json("sizes", commit).and_then(|sizes| serde_json::from_value::<Sizes>(sizes).ok());
        python.chain(own.into_iter().flatten()).collect()
    }

    pub(crate) fn extend_sizes(&self, commit: &str, more: impl Iterator<Item = (String, u64)>) -> Outcome<()> {
        let known = self.sizes(commit);
        let all: Sizes = known.clone().into_iter().chain(more).collect();
        if all == known {
            Ok(())
        } else {
            self.write(&self.json_path("sizes", commit), json!(all).to_string().as_bytes())
        }
    }

    /// Adds to the names known of `commit`. A mirror that cannot list shows only some at a time.
    pub(crate) fn extend_listing(&self, commit: &str, names: &Names) -> Outcome<()> {
        let known = self.own_listing(commit).unwrap_or_default();
        if known.is_superset(names) {
            return Ok(());
        }
        let all: Value = known.union(names).cloned().collect();
        self.write(&self.json_path("listings", commit), all.to_string().as_bytes())
    }

    /// The files that the snapshot holds.
    pub(crate) fn present(&self, commit: &str) -> Names {
        let mut names = Names::new();
        collect_files(&self.snapshot(commit), "", &mut names);
        names
    }

    /// Spares Python's clients a request, so failing to write it is harmless.
    pub(crate) fn note_absent(&self, commit: &str, file: &str) {
        let _ = self.write(&self.folder.join(".no_exist").join(commit).join(file), b"");
    }

    /// Puts a whole blob in the snapshot as `file`.
    pub(crate) fn link(&self, commit: &str, file: &str, etag: &str) -> Outcome<()> {
        let levels_up = file.split('/').count() + 1;
        let target: PathBuf = std::iter::repeat_n("..", levels_up).chain(["blobs", etag]).collect();
        self.replace(&self.snapshot(commit).join(file), |aside| {
            symlink(&target, aside)
                .or_else(|_| fs::hard_link(self.blob(etag), aside))
                .or_else(|_| fs::copy(self.blob(etag), aside).map(drop))
        })
    }

    fn json_path(&self, folder: &str, commit: &str) -> PathBuf {
        self.folder.join(folder).join(format!("{commit}.json"))
    }

    fn json(&self, folder: &str, commit: &str) -> Option<Value> {
        serde_json::from_slice(&fs::read(self.json_path(folder, commit)).ok()?).ok()
    }

    fn write(&self, path: &Path, bytes: &[u8]) -> Outcome<()> {
        self.replace(path, |aside| File::create(aside)?.write_all(bytes))
    }

    /// Makes `path` appear whole or not at all. What a crash leaves aside is not among the snapshots or refs.
    fn replace(&self, path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> Outcome<()> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let aside = self.folder.join(format!("{}-{}.tmp", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed)));
        let _ = fs::remove_file(&aside);
        let outcome = create_parent(path).and_then(|()| make(&aside)).and_then(|()| fs::rename(&aside, path));
        let _ = fs::remove_file(&aside);
        outcome.map_err(Failure::cache(path))
    }
}

pub(crate) fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn safe_names<'a>(names: impl Iterator<Item = &'a str>) -> Names {
    names.filter(|name| stays_inside(name)).map(str::to_owned).collect()
}

fn collect_files(folder: &Path, prefix: &str, names: &mut Names) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
        if entry.path().is_file() {
            names.insert(name);
        } else if name.split('/').count() < MAX_DEPTH {
            collect_files(&entry.path(), &format!("{name}/"), names);
        }
    }
}

fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, link);
    #[cfg(windows)]
    return std::os::windows::fs::symlink_file(target, link);
}
