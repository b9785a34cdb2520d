//! A file or a folder that can be written and checked before it takes its name.

use std::fs::File;
use std::path::{Path, PathBuf};

use relume_diagnostic::{At, Diagnostic, Result};
use tempfile::{TempDir, TempPath};

use crate::files::paths::{name, parent};
use crate::{AtomicFile, AtomicFolder, Checkpoint};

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
        let folder = tempfile::Builder::new().prefix(".relume-").suffix(".partial").tempdir_in(parent(path));
        Ok(Self { path: path.to_owned(), aside: Temporary::File { folder: folder.at(path)?, force } })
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
            Temporary::File { folder: _held, force } => {
                let file = TempPath::try_from_path(aside).at(path)?;
                let renamed = if force { file.persist(path) } else { file.persist_noclobber(path) };
                renamed.map_err(|failure| failure.error).at(path)?;
                // Not every system can sync a folder, and the file is whole either way.
                let _ = File::open(parent(path)).and_then(|folder| folder.sync_all());
                Ok(())
            }
        }
    }
}

impl Checkpoint {
    /// Whether replacing the folder `path` would take some of its files along.
    pub fn lies_in(&self, path: &Path) -> bool {
        let Ok(path) = path.canonicalize() else { return false };
        let mut own = self.tensors.iter().map(|tensor| &*tensor.path).chain([&*self.path]).collect::<Vec<_>>();
        own.dedup();
        // A link may lie in it and lead elsewhere, or the other way round.
        let places = own.into_iter().flat_map(|own| [own.to_owned(), parent(own)]);
        places.filter_map(|place| place.canonicalize().ok()).any(|place| place.starts_with(&path))
    }
}
