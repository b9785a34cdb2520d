//! Keeps reading within what the user named. An archive or a clone can hold a link to any file on the machine.

use std::cell::RefCell;
use std::path::{self, Path, PathBuf};
use std::{cmp, env};

use super::paths::name;
use crate::{Error, Result};

const FOLLOW: &str = "RELUME_FOLLOW_LINKS";

thread_local! {
    static GIVEN: RefCell<Option<PathBuf>> = const { RefCell::new(None) };
}

/// While `read` runs, each file and folder that this thread opens is held against `given` by [`check_links`].
pub fn confined<T>(given: &Path, read: impl FnOnce() -> T) -> T {
    struct Restore(Option<PathBuf>);

    impl Drop for Restore {
        fn drop(&mut self) {
            GIVEN.set(self.0.take());
        }
    }

    let _restore = Restore(GIVEN.replace(Some(given.to_owned())));
    read()
}

/// Passes anything outside [`confined`], where paths are the user's own.
pub fn check_confined(path: &Path) -> Result<()> {
    GIVEN.with_borrow(|given| given.as_ref().map_or(Ok(()), |given| check_links(given, path)))
}

/// Fails if `path` resolves to somewhere outside the folder that it shares with `given`, which may itself be a link.
pub fn check_links(given: &Path, path: &Path) -> Result<()> {
    let Ok(written) = path::absolute(path) else { return Ok(()) };
    let mut shared = shared_start(&path::absolute(given).unwrap_or_default(), &written);
    let is_direct = !written.ancestors().take_while(|part| *part != shared).any(Path::is_symlink);
    // What does not resolve cannot be read either.
    let Some(Ok(real)) = (!is_direct).then(|| path.canonicalize()) else { return Ok(()) };
    if let Ok(given) = given.canonicalize() {
        shared = cmp::max_by_key(shared, shared_start(&given, &written), |shared| shared.components().count());
    }
    // The caches of Hugging Face and Ollama keep every model's files there, and hand out links.
    let is_cached = real.ancestors().skip(1).take(2).any(|folder| name(folder) == "blobs");
    if shared.canonicalize().is_ok_and(|shared| real.starts_with(shared))
        || is_cached
        || env::var_os(FOLLOW).is_some_and(|value| value == "1")
    {
        return Ok(());
    }
    let remedy = format!("if you made the link, set {FOLLOW}=1");
    Err(Error::new(path, format!("a link leads it outside the checkpoint, to {}; {remedy}", real.display())))
}

/// The parts that both start with, and any steps up that `path` then takes.
fn shared_start(given: &Path, path: &Path) -> PathBuf {
    let mut given = given.components().fuse();
    let mut is_apart = false;
    let is_shared = |part: &path::Component<'_>| {
        is_apart |= given.next() != Some(*part);
        !is_apart || *part == path::Component::ParentDir
    };
    path.components().take_while(is_shared).collect()
}
