//! A first look at files and folders, for detection.

use std::io::Read;
use std::path::{Path, PathBuf};

use relume_diagnostic::{At, Result};

use super::paths;

/// A file's name and first bytes.
pub struct FileHeader {
    pub path: PathBuf,
    pub name: String,
    pub start: Vec<u8>,
}

impl FileHeader {
    /// A file that cannot be read looks empty: whoever opens it reports why.
    pub fn of(path: &Path) -> Self {
        let mut start = Vec::with_capacity(512);
        if let Ok(file) = paths::open_file(path) {
            let _ = file.take(512).read_to_end(&mut start);
        }
        Self { path: path.to_owned(), name: paths::name(path).into(), start }
    }

    pub fn mentions(&self, text: &[u8]) -> bool {
        self.start.windows(text.len()).any(|window| window == text)
    }
}

/// What a folder holds, in the order of the names, without hidden entries.
pub struct Folder {
    pub path: PathBuf,
    pub files: Vec<FileHeader>,
    pub folders: Vec<PathBuf>,
}

impl Folder {
    pub fn list(path: &Path) -> Result<Self> {
        let (folders, files): (Vec<_>, Vec<_>) = entries(path)?.into_iter().partition(|entry| entry.is_dir());
        Ok(Self { path: path.to_owned(), files: files.iter().map(|file| FileHeader::of(file)).collect(), folders })
    }

    pub fn file(&self, name: &str) -> Option<&FileHeader> {
        self.files.iter().find(|file| file.name == name)
    }
}

/// The paths in a folder, sorted, without hidden ones.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().at(folder)?.map(|entry| Ok(entry.at(folder)?.path()));
    let mut entries = entries.collect::<Result<Vec<_>>>()?;
    entries.retain(|entry| !paths::name(entry).starts_with('.'));
    entries.sort();
    Ok(entries)
}
