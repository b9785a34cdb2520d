//! Folders of outputs that appear whole or not at all.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use relume_diagnostic::{At, Diagnostic, Result, message};
use tempfile::TempDir;

use super::atomic::{exists, partial, sync_parent};
use super::paths::{is_present, name, parent};
use crate::AtomicFile;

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
            return Err(Diagnostic::at(path, "it exists and cannot be replaced by a folder; choose another output"));
        }
        if !force && path.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
            return Err(exists(path));
        }
        if !parent(path).is_dir() {
            return Err(Diagnostic::at(path, "its folder does not exist"));
        }
        let aside = partial().tempdir_in(parent(path)).at(path)?;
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

    /// Refuses now what [`commit`](Self::commit) would, given that files or folders named `coming` are still to come.
    pub fn check(&self, coming: &[&str]) -> Result<()> {
        let path = &self.path;
        let lost = match (is_present(path), self.force) {
            (false, _) => None,
            (true, true) => first_without_successor(path, &self.path(), coming)?,
            (true, false) => path.read_dir().at(path)?.next().transpose().at(path)?.map(|entry| entry.path()),
        };
        let Some(lost) = lost else { return Ok(()) };
        Err(Diagnostic::at(path, message!("replacing it would delete {}; remove that, or choose another output", lost)))
    }

    /// Gives it its name. Even with `force`, a folder is replaced only if each of its files has a successor.
    pub fn commit(self) -> Result<()> {
        let (path, old) = (&self.path, self.aside.path().join("old"));
        if is_present(path) {
            self.check(&[])?;
            fs::rename(path, &old).at(path)?;
        }
        fs::rename(self.path(), path).inspect_err(|_| drop(fs::rename(&old, path))).at(path)?;
        sync_parent(path);
        Ok(())
    }
}

fn first_without_successor(old: &Path, new: &Path, coming: &[&str]) -> Result<Option<PathBuf>> {
    let written = new.read_dir().into_iter().flatten().flatten().map(|entry| name(&entry.path()).into_owned());
    let weights: Vec<_> =
        written.chain(coming.iter().map(|&name| name.into())).filter_map(|n| weights_of(&n)).collect();
    for entry in old.read_dir().at(old)? {
        let entry = entry.at(old)?;
        let (path, successor) = (entry.path(), new.join(entry.file_name()));
        let is_replaced = !path.is_dir() && weights_of(&name(&path)).is_some_and(|own| weights.contains(&own));
        if is_replaced || coming.contains(&&*name(&path)) {
            continue;
        } else if !is_present(&successor) {
            return Ok(Some(path));
        } else if path.is_dir()
            && let Some(lost) = first_without_successor(&path, &successor, &[])?
        {
            return Ok(Some(lost));
        }
    }
    Ok(None)
}

/// The weights that a file holds, is a shard of, or is the index of. New ones replace all, however either is cut.
fn weights_of(name: &str) -> Option<&'static str> {
    let (stem, extension) = name.strip_suffix(".index.json").unwrap_or(name).split_once('.')?;
    let stem = match stem.split('-').collect::<Vec<_>>()[..] {
        [stem, number, "of", count] if number.parse::<u32>().is_ok() && count.parse::<u32>().is_ok() => stem,
        _ => stem,
    };
    let known = ["model.safetensors", "pytorch_model.bin", "model.gguf"];
    known.into_iter().find(|whole| whole.split_once('.') == Some((stem, extension)))
}
