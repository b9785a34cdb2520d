//! The models in the cache, whichever client fetched them.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use relume_diagnostic::{At, Diagnostic, Result, command, message};
use serde::{Serialize, Serializer};

use crate::Hub;

const PREFIX: &str = "models--";

/// A repository in the cache.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CachedModel {
    /// As the hub calls it.
    pub name: String,
    /// Its folder.
    #[serde(serialize_with = "lossily")]
    pub path: PathBuf,
    /// The size of all its revisions, and of downloads that were cut short.
    pub bytes: u64,
    /// When its newest file was written. JSON has the seconds since 1970.
    #[serde(serialize_with = "in_seconds")]
    pub modified: SystemTime,
    /// The commits that it has files of.
    pub revisions: Vec<String>,
}

fn lossily<S: Serializer>(path: &Path, serializer: S) -> std::result::Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

fn in_seconds<S: Serializer>(time: &SystemTime, serializer: S) -> std::result::Result<S::Ok, S::Error> {
    serializer.serialize_u64(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs())
}

impl Hub {
    /// The models in the cache, sorted by name. Nothing is asked of the hub.
    pub fn cached_models(&self) -> Result<Vec<CachedModel>> {
        let mut models = Vec::from_iter(self.repositories()?.into_iter().map(|(name, path)| describe(name, path)));
        models.sort_by_key(|model| model.name.to_lowercase());
        Ok(models)
    }

    /// Deletes every revision of these models, and returns what they were. If one cannot be named, none is deleted.
    pub fn remove(&self, names: &[&str]) -> Result<Vec<CachedModel>> {
        // A name is only looked up among the folders, and so cannot lead anywhere else.
        let (repositories, mut chosen) = (self.repositories()?, BTreeMap::new());
        for &name in names {
            let path = repositories.get(name).ok_or_else(|| {
                Diagnostic::input(Diagnostic::at(name, "the cache has no model of that name"))
                    .remedy(message!("{} shows those that it has", command("list")))
            })?;
            let locks = self.cache().join(".locks").join(path.file_name().unwrap_or_default());
            let is_held =
                |lock: PathBuf| File::open(lock).is_ok_and(|it| matches!(it.try_lock(), Err(TryLockError::WouldBlock)));
            if children(&locks).any(is_held) {
                return Err(Diagnostic::at(name, "it is being downloaded").remedy("stop that, or wait for its end"));
            }
            chosen.insert(name, describe(name.into(), path.clone()));
        }
        chosen.into_values().map(|model| fs::remove_dir_all(&model.path).at(&model.path).map(|()| model)).collect()
    }

    fn repositories(&self) -> Result<BTreeMap<String, PathBuf>> {
        let entries = match self.cache().read_dir() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(BTreeMap::new()),
            entries => entries.at(self.cache())?,
        };
        let named = |path: PathBuf| Some((path.file_name()?.to_str()?.strip_prefix(PREFIX)?.replace("--", "/"), path));
        Ok(entries.flatten().map(|entry| entry.path()).filter(|path| path.is_dir()).filter_map(named).collect())
    }
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

fn describe(name: String, path: PathBuf) -> CachedModel {
    let mut files = BTreeMap::new();
    gather(&path, &mut files);
    let commits = children(&path.join("snapshots")).filter_map(|it| Some(it.file_name()?.to_str()?.to_owned()));
    let mut revisions: Vec<_> = commits.collect();
    revisions.sort();
    let modified = files.values().flat_map(Metadata::modified).max().unwrap_or(SystemTime::UNIX_EPOCH);
    CachedModel { name, bytes: files.values().map(Metadata::len).sum(), modified, revisions, path }
}

/// Each file by where it really is, so that a blob and the links to it count once.
fn gather(folder: &Path, files: &mut BTreeMap<PathBuf, Metadata>) {
    for path in children(folder) {
        match (path.metadata(), path.canonicalize()) {
            (Ok(found), Ok(real)) if found.is_file() => drop(files.insert(real, found)),
            _ if !path.is_symlink() => gather(&path, files),
            _ => {}
        }
    }
}
