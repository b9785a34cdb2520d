//! Outputs that appear whole or not at all.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use relume_diagnostic::{At, Diagnostic, Result, message, setting};
use tempfile::{Builder, TempPath};

use super::paths::{is_present, parent};

pub(super) fn exists(path: &Path) -> Diagnostic {
    Diagnostic::at(path, "it already exists").remedy(message!("pass {} to replace it", setting("force")))
}

/// Names a temporary file or folder, which detection overlooks as it is hidden.
pub(crate) fn partial() -> Builder<'static, 'static> {
    let mut builder = Builder::new();
    builder.prefix(".relume-").suffix(".partial");
    builder
}

/// Gives a synced file its name.
pub(crate) fn persist(aside: TempPath, path: &Path, force: bool) -> Result<()> {
    let renamed = if force { aside.persist(path) } else { aside.persist_noclobber(path) };
    renamed.map_err(|failure| match failure.error.kind() {
        io::ErrorKind::AlreadyExists => exists(path),
        _ => Diagnostic::io(path, failure.error),
    })?;
    sync_parent(path);
    Ok(())
}

/// Not every system can sync a folder, and the output is whole either way.
pub(super) fn sync_parent(path: &Path) {
    let _ = File::open(parent(path)).and_then(|folder| folder.sync_all());
}

/// A file that is written aside and takes its name on [`commit`](Self::commit). Dropped, it leaves nothing.
#[derive(Debug)]
pub struct AtomicFile {
    writer: BufWriter<File>,
    aside: TempPath,
    path: PathBuf,
    force: bool,
}

impl AtomicFile {
    /// Starts the file. Without `force`, `path` must not exist.
    pub fn create(path: &Path, force: bool) -> Result<Self> {
        // Renaming over a device such as /dev/null would destroy it.
        if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return Err(Diagnostic::at(path, "it exists and is not an ordinary file; choose another output"));
        }
        // `Path` overlooks a final slash, and renaming does not.
        if !path.file_name().is_some_and(|name| path.as_os_str().as_encoded_bytes().ends_with(name.as_encoded_bytes()))
        {
            return Err(Diagnostic::at(path, "it names a folder, and this output is one file; give a file's name"));
        }
        if !force && is_present(path) {
            return Err(exists(path));
        }
        let folder = parent(path);
        if !folder.is_dir() {
            return Err(Diagnostic::at(path, "its folder does not exist"));
        }
        // Opened here, because tempfile's own files are readable by their owner only.
        let create = |aside: &Path| File::create_new(aside);
        let (file, aside) = partial().make_in(folder, create).at(path)?.into_parts();
        Ok(Self { writer: BufWriter::new(file), aside, path: path.to_owned(), force })
    }

    /// Syncs what was written and gives it its name.
    pub fn commit(self) -> Result<()> {
        let Self { writer, aside, path, force } = self;
        writer.into_inner().map_err(io::Error::from).and_then(|file| file.sync_all()).at(&path)?;
        persist(aside, &path, force)
    }
}

impl Write for AtomicFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}
