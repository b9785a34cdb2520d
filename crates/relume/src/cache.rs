//! The hub models on this machine, in the cache that Hugging Face's own clients use too.

use std::path::{Path, PathBuf};

pub use relume_hub::CachedModel;
use relume_hub::Hub;

use crate::{Checkpoint, Error, OpenOptions, Result};

/// Where the cache is, by the `HF_*` variables.
pub fn cache_folder() -> PathBuf {
    Hub::from_env().cache().into()
}

/// The models in the cache, by name.
pub fn cached_models() -> Result<Vec<CachedModel>> {
    Hub::from_env().cached_models()
}

/// Deletes every revision of these models from the cache. If one is not there, or is being downloaded, none is deleted.
pub fn remove_cached(names: &[impl AsRef<str>]) -> Result<Vec<CachedModel>> {
    Hub::from_env().remove(&Vec::from_iter(names.iter().map(AsRef::as_ref)))
}

/// Downloads all that a hub model needs to run offline, and returns its path in the cache.
///
/// That includes an adapter's base, and a tokenizer that the model only names.
pub fn pull(name: &str, options: &OpenOptions) -> Result<PathBuf> {
    if Path::new(name).symlink_metadata().is_ok() {
        let cause = "it is a local path, which is opened in place of any hub model of that name";
        return Err(Error::input(Error::at(name, cause)).remedy("give a hub name, from another folder"));
    }
    let checkpoint = Checkpoint::open(name, options)?;
    checkpoint.download()?;
    let reads_text = checkpoint.policy_interface().is_none_or(|policy| policy.instruction_tokens.is_some());
    let lack = checkpoint.problems().into_iter().next();
    lack.or_else(|| reads_text.then(|| checkpoint.find_tokenizer(true).err())?)
        .into_iter()
        .for_each(|it| options.warn(it));
    Ok(checkpoint.stored.path.clone())
}
