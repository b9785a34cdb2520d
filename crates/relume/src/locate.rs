//! From a path or a hub name to a path.

use std::path::{Path, PathBuf};

use crate::{Error, OpenOptions, Result};

/// Which of a hub repository's files to fetch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Files {
    Model,
    Tokenizer,
}

/// What exists locally wins over a hub model of the same name.
pub fn locate(name: &Path, files: Files, options: &OpenOptions) -> Result<PathBuf> {
    if name.symlink_metadata().is_ok() {
        return Ok(name.to_owned());
    }
    let absent = || Error::file(format!("{}: there is no such file or folder{HUB_HINT}", name.display()));
    download(name.to_str().ok_or_else(absent)?, files, options).unwrap_or_else(|| Err(absent()))
}

const HUB_HINT: &str = if cfg!(feature = "hub") {
    ", and it is not a hub name like google/flan-t5-small"
} else {
    ", and this build cannot download from the hub"
};

/// `None` if `name` cannot be a hub model's.
#[cfg(feature = "hub")]
pub fn download(name: &str, files: Files, options: &OpenOptions) -> Option<Result<PathBuf>> {
    use relume_hub::{Hub, Progress, Want};

    if !relume_hub::is_repo_name(name) {
        return None;
    }
    let OpenOptions { format, step, optimizer_state, .. } = options.clone();
    let (want, revision) = match files {
        Files::Model => (Want::Model { format, step, optimizer_state }, options.revision.as_deref()),
        Files::Tokenizer => (Want::Tokenizer, None),
    };
    let hub = Hub::from_env();
    let mut report = |Progress { file, done, total }: Progress<'_>| {
        if hub.shows_progress() {
            options.tell(crate::Event::Download { file, done, total });
        }
    };
    Some(hub.fetch(name, revision, &want, &mut report).map_err(|error| Error::new(crate::ErrorKind::Hub, error)))
}

#[cfg(not(feature = "hub"))]
pub fn download(_: &str, _: Files, _: &OpenOptions) -> Option<Result<PathBuf>> {
    None
}
