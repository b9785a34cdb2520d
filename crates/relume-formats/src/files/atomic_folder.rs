//! Folders of outputs that appear whole or not at all.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::paths::{is_present, parent};
use crate::error::At;
use crate::{AtomicFile, Error, Result};

/// A folder that is filled aside and takes its name on [`commit`](Self::commit). Dropped, it leaves nothing.
#[derive(Debug)]
pub struct AtomicFolder {
    /// Holds the new folder and, for a moment, the one it replaces. It is itself readable by its owner only.
    aside: TempDir,
    path: PathBuf,
    force: bool,
}

impl AtomicFolder {
    /// Starts the folder. Without `force`, `path` must be new or empty.
    pub fn create(path: &Path, force: bool) -> Result<Self> {
        if path.file_name().is_none() || (is_present(path) && (path.is_symlink() || !path.is_dir())) {
            return Err(Error::new(path, "it exists and cannot be replaced by a folder; choose another output"));
        }
        if !force && path.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
            return Err(Error::new(path, "it already exists; pass --force to replace it"));
        }
        if !parent(path).is_dir() {
            return Err(Error::new(path, "its folder does not exist"));
        }
        let aside = tempfile::Builder::new().prefix(".relume-").suffix(".partial").tempdir_in(parent(path)).at(path)?;
        let folder = Self { aside, path: path.to_owned(), force };
        fs::create_dir(folder.path()).at(path)?;
        Ok(folder)
    }

    /// Where to write meanwhile.
    pub fn path(&self) -> PathBuf {
        self.aside.path().join("new")
    }

    /// Adds a small file.
    pub fn write(&self, name: &str, content: &[u8]) -> Result<()> {
        let mut file = AtomicFile::create(&self.path().join(name), false)?;
        file.write_all(content).at(&self.path)?;
        file.commit()
    }

    /// Gives it its name. Even with `force`, a folder is replaced only if each of its files has a successor.
    pub fn commit(self) -> Result<()> {
        let (path, old) = (&self.path, self.aside.path().join("old"));
        if is_present(path) {
            if let Some(kept) = first_without_successor(path, self.force.then(|| self.path()).as_deref())? {
                let message =
                    format!("replacing it would delete {}; remove that, or choose another output", kept.display());
                return Err(Error::new(path, message));
            }
            fs::rename(path, &old).at(path)?;
        }
        fs::rename(self.path(), path).inspect_err(|_| drop(fs::rename(&old, path))).at(path)?;
        // Not every system can sync a folder, and the output is whole either way.
        let _ = File::open(parent(path)).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

fn first_without_successor(old: &Path, new: Option<&Path>) -> Result<Option<PathBuf>> {
    for entry in old.read_dir().at(old)? {
        let entry = entry.at(old)?;
        let lost = match new.map(|new| new.join(entry.file_name())).filter(|successor| is_present(successor)) {
            Some(successor) if entry.path().is_dir() => first_without_successor(&entry.path(), Some(&successor))?,
            Some(_) => None,
            None => Some(entry.path()),
        };
        if lost.is_some() {
            return Ok(lost);
        }
    }
    Ok(None)
}
