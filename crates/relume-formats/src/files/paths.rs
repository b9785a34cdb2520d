//! Paths, handled without resolving links: the files of a hub cache are links into a folder of blobs.

use std::borrow::Cow;
use std::fs::File;
use std::path::{Component, Path, PathBuf};

use relume_diagnostic::{At, Diagnostic, Result};

use crate::error::Parsed;

/// The last part of `path`, or nothing for the likes of `.`.
pub fn name(path: &Path) -> Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}

/// The folder that holds `path`.
pub fn parent(path: &Path) -> PathBuf {
    match (path.file_name(), path.parent()) {
        (Some(_), Some(parent)) if parent.as_os_str().is_empty() => ".".into(),
        (Some(_), Some(parent)) => parent.into(),
        _ => path.join(".."),
    }
}

/// Whether anything has this name. A dangling link counts, so that it is reported and not overlooked.
pub fn is_present(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Joins a name that came from a checkpoint to its folder, unless it would lead out of it.
pub fn inside(folder: &Path, name: &str) -> Parsed<PathBuf> {
    let mut path = folder.to_owned();
    for component in Path::new(name).components() {
        match component {
            Component::Normal(part) if !name.contains(char::is_control) => path.push(part),
            Component::CurDir => {}
            _ => return Err(format!("the path {name:?} leads outside the checkpoint")),
        }
    }
    if path == folder { Err(format!("the path {name:?} names no file")) } else { Ok(path) }
}

/// Opens an ordinary file. Opening a pipe would wait for ever.
pub fn open_file(path: &Path) -> Result<File> {
    if path.metadata().at(path)?.is_file() {
        File::open(path).at(path)
    } else {
        Err(Diagnostic::at(path, "it is not an ordinary file"))
    }
}
