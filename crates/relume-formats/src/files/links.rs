//! Where a model's links may lead. An archive or a clone can hold a link to any file of the user's, whose content
//! would then reach an output, a prompt or an error.

use std::path::Path;

use relume_diagnostic::{At, Diagnostic, Result};

use super::paths::{name, parent};

/// Where git-annex and DVC keep a repository's content.
const STORES: [&str; 2] = [".git/annex/objects", ".dvc/cache"];

/// Refuses a side file that is a link out of its folder, unless it leads into that folder's cache.
pub fn check_side_file(path: &Path) -> Result<()> {
    if path.is_symlink() { check_within(&parent(path), path) } else { Ok(()) }
}

/// Refuses a file at any depth of `folder` whose path leads out of that and its cache. One that cannot be read is left
/// for its reader to report.
pub fn check_within(folder: &Path, path: &Path) -> Result<()> {
    let Some(target) = path.canonicalize().ok().filter(|target| target.is_file()) else { return Ok(()) };
    let folder = folder.canonicalize().at(folder)?;
    let is_in_store = || folder.ancestors().any(|root| STORES.iter().any(|store| target.starts_with(root.join(store))));
    if target.starts_with(&folder) || is_in_hub_cache(&folder, path, &target) || is_in_store() {
        return Ok(());
    }
    Err(Diagnostic::at(path, "it is a link that leads outside the model, so it is not read")
        .remedy("if you trust the file that it leads to, put a copy of that in its place"))
}

/// Refuses a folder with any link out of it.
pub fn check_tree(root: &Path) -> Result<()> {
    let (inside, mut folders) = (root.canonicalize().at(root)?, vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for entry in folder.read_dir().at(&folder)? {
            let path = entry.at(&folder)?.path();
            match (path.is_symlink(), path.is_dir()) {
                (false, true) => folders.push(path),
                (true, false) => check_within(root, &path)?,
                (true, true) if !path.canonicalize().at(&path)?.starts_with(&inside) => {
                    let cause = "it is a link that leads outside the model, so it is not copied";
                    return Err(Diagnostic::at(path, cause).remedy("if you trust it, put a copy in its place"));
                }
                _ => {}
            }
        }
    }
    Ok(())
}

fn is_in_hub_cache(folder: &Path, link: &Path, target: &Path) -> bool {
    let is_repository = |path: &&Path| name(path).starts_with("models--");
    let mut snapshots = folder.ancestors().filter(|ancestor| ancestor.ends_with("snapshots"));
    if let Some(repository) = snapshots.find_map(Path::parent) {
        // Newer clients keep one copy for all repositories.
        let shared = is_repository(&repository).then(|| repository.with_file_name("blobs"));
        return shared.into_iter().chain([repository.join("blobs")]).any(|blobs| target.starts_with(blobs));
    }
    // A link from elsewhere must name a blob, or a file of a snapshot, by its hash: its writer had the repository.
    let Ok(next) = link.read_link() else { return false };
    let is_hashed_in = |kind: &str, path: &Path| {
        let is_hash = name(path).len() >= 40 && name(path).bytes().all(|byte| byte.is_ascii_hexdigit());
        is_hash && parent(path).ends_with(kind) && is_repository(&&*parent(&parent(path)))
    };
    let snapshot = folder.join(parent(&next)).canonicalize().ok();
    let snapshot =
        snapshot.filter(|own| is_hashed_in("snapshots", own) && own.file_name() == parent(&next).file_name());
    (is_hashed_in("blobs", target) && next.file_name() == target.file_name())
        || snapshot.is_some_and(|own| target.starts_with(&own) || is_in_hub_cache(&own, link, target))
}
