//! A file or a folder that can be written and checked before it takes its name.

use std::path::{Path, PathBuf};

use relume_diagnostic::{At, Diagnostic, Result};
use tempfile::{TempDir, TempPath};

use crate::files::atomic::{partial, persist};
use crate::files::paths::{name, parent};
use crate::{AtomicFile, AtomicFolder};

/// An output in the making. Dropped, it leaves nothing.
#[derive(Debug)]
pub struct Output {
    path: PathBuf,
    aside: Temporary,
}

#[derive(Debug)]
enum Temporary {
    Folder(AtomicFolder),
    /// In a folder of its own, so that no neighbour is taken for one of its side files.
    File {
        folder: TempDir,
        force: bool,
    },
}

impl Output {
    /// Starts an empty folder. Without `force`, `path` must be new or empty.
    pub fn folder(path: &Path, force: bool) -> Result<Self> {
        crate::extension::check_folder(path)?;
        Ok(Self { path: path.to_owned(), aside: Temporary::Folder(AtomicFolder::create(path, force)?) })
    }

    /// Makes a place for one file. Without `force`, `path` must not exist.
    pub fn file(path: &Path, force: bool) -> Result<Self> {
        // For its refusals.
        drop(AtomicFile::create(path, force)?);
        let folder = partial().tempdir_in(parent(path)).at(path)?;
        Ok(Self { path: path.to_owned(), aside: Temporary::File { folder, force } })
    }

    /// Where to write meanwhile.
    pub fn temporary_path(&self) -> PathBuf {
        match &self.aside {
            Temporary::Folder(folder) => folder.path(),
            Temporary::File { folder, .. } => folder.path().join(&*name(&self.path)),
        }
    }

    /// Makes an error about the temporary path name the output instead, which is what the user knows.
    pub fn with_final_path(&self, error: Diagnostic) -> Diagnostic {
        match error.path().and_then(|path| path.strip_prefix(self.temporary_path()).ok()) {
            Some(inner) if inner.as_os_str().is_empty() => Diagnostic::at(&self.path, error.explanation()),
            Some(inner) => Diagnostic::at(self.path.join(inner), error.explanation()),
            None => error,
        }
    }

    /// Refuses to replace a folder with files that have no successor, among those written so far and those `coming`.
    pub fn check(&self, coming: &[&str]) -> Result<()> {
        if let Temporary::Folder(folder) = &self.aside { folder.check(coming) } else { Ok(()) }
    }

    /// Gives it its name.
    pub fn commit(self) -> Result<()> {
        let (aside, path) = (self.temporary_path(), &self.path);
        match self.aside {
            Temporary::Folder(folder) => folder.commit(),
            Temporary::File { folder: _held, force } => persist(TempPath::try_from_path(aside).at(path)?, path, force),
        }
    }
}
