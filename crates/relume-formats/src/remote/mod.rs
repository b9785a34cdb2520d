//! A checkpoint whose weights are still elsewhere. They are fetched when the first of them is read, so describing it
//! or refusing it costs only its headers.
//!
//! It is listed from a stand-in: a temporary folder of sparse files that have only those headers in them.

mod headers;

use std::fmt;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use relume_diagnostic::{At, Diagnostic, Result, Subject};
use relume_tensor::{Bytes, Tensor};

use crate::files::atomic::partial;
use crate::files::paths::{name, parent};
use crate::stored::Source;
use crate::{Checkpoint, OpenOptions, StoredTensor, extension};

/// A GGUF keeps some settings in tensors. Up to this size, one is fetched by itself.
const SMALL_BYTES: usize = 4096;

/// The place that a folder's missing files come from. Files are named by their paths in it, with `/`.
pub trait Remote: Send + Sync {
    /// The folder, which has the side files already.
    fn folder(&self) -> &Path;
    /// Each file of the checkpoint, and whether it is in the folder.
    fn files(&self) -> Vec<(String, bool)>;
    /// The size of a file that is not in the folder.
    fn size(&self, file: &str) -> u64;
    /// A range of such a file.
    fn read(&self, file: &str, range: Range<u64>) -> Result<Vec<u8>>;
    /// Brings every file into the folder.
    fn download(&self) -> Result<()>;
}

/// Opens `path`, which is the remote's folder or a file in it. A container that cannot be listed from a few parts of
/// its files is downloaded at once.
pub fn open_remote(path: &Path, options: &OpenOptions, remote: Box<dyn Remote>) -> Result<Checkpoint> {
    let files = remote.files();
    if files.iter().all(|(_, is_here)| *is_here) {
        return remote.download().and_then(|()| crate::open(path, options));
    }
    let pending = Arc::new(Pending { remote, path: path.into(), options: options.clone(), whole: Mutex::default() });
    match StandIn::new(&*pending.remote, &files) {
        Ok(stand_in) => stand_in.open(&pending),
        // If the cause is the network's, the download says so.
        Err(_) => pending.whole().map(Arc::unwrap_or_clone),
    }
}

/// What the tensors of one checkpoint wait for.
pub(crate) struct Pending {
    remote: Box<dyn Remote>,
    path: PathBuf,
    options: OpenOptions,
    whole: Mutex<Option<Arc<Checkpoint>>>,
}

impl Pending {
    /// Downloads once, however many threads ask. A failure may pass, so it is not kept.
    pub(crate) fn whole(&self) -> Result<Arc<Checkpoint>> {
        let mut whole = self.whole.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(whole) = &*whole {
            return Ok(whole.clone());
        }
        self.remote.download()?;
        Ok(whole.insert(Arc::new(crate::open(&self.path, &self.options)?)).clone())
    }

    pub(crate) fn read(&self, listed: &StoredTensor) -> Result<Tensor> {
        let is_waiting = self.whole.try_lock().is_ok_and(|whole| whole.is_none());
        if is_waiting
            && extension::of(&listed.path) == Some("gguf")
            && let Some(small) = self.read_small(listed)
        {
            return Ok(small);
        }
        let whole = self.whole()?;
        let lost = || Diagnostic::at(&listed.path, format!("tensor {:?} is not in the downloaded file", listed.name));
        let stored = whole.get(&listed.name).ok_or_else(|| whole.problems.first().cloned().unwrap_or_else(lost))?;
        listed.shape.as_deref().map_or_else(|| stored.read(), |shape| stored.with_shape(shape)?.read())
    }

    fn read_small(&self, listed: &StoredTensor) -> Option<Tensor> {
        let Source::Whole(bytes) = &listed.source else { return None };
        let file = listed.path.strip_prefix(self.remote.folder()).ok()?.to_str()?.replace('\\', "/");
        let start = Some(bytes.offset() as u64).filter(|_| bytes.len() <= SMALL_BYTES)?;
        let bytes = self.remote.read(&file, start..start + bytes.len() as u64).ok()?;
        Tensor::new(listed.dtype?, listed.shape.clone()?, Bytes::new(bytes)).ok()
    }
}

impl fmt::Debug for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.fmt(f)
    }
}

struct StandIn {
    /// Stands for the parent of the remote's folder.
    root: tempfile::TempDir,
    real_root: PathBuf,
}

impl StandIn {
    fn new(remote: &dyn Remote, files: &[(String, bool)]) -> Result<Self> {
        let (real, real_root) = (remote.folder(), parent(remote.folder()));
        // On the same disk, for the hard links, and not among the snapshots, where other clients would find it.
        let place = parent(&real_root);
        let root = partial().tempdir_in(&place).at(&place)?;
        for (file, is_here) in files {
            let path = root.path().join(&*name(real)).join(file);
            fs::create_dir_all(parent(&path)).at(&path)?;
            if *is_here {
                let own = real.join(file).canonicalize().at(&path)?;
                fs::hard_link(&own, &path).or_else(|_| fs::copy(&own, &path).map(drop)).at(&path)?;
            } else {
                headers::fetch(remote, file, &path)?;
            }
        }
        Ok(Self { root, real_root })
    }

    fn open(&self, pending: &Arc<Pending>) -> Result<Checkpoint> {
        let within = pending.path.strip_prefix(&self.real_root).expect("the path is in the remote's folder");
        let opened = crate::open(&self.root.path().join(within), &pending.options);
        let mut checkpoint = opened.map_err(|error| self.with_real_path(&error))?;
        let missing = checkpoint.missing_data();
        checkpoint.problems.extend(missing);
        let Checkpoint { path, folders, adapter, notes, problems, side_file_problems, .. } = &mut checkpoint;
        let adapter = adapter.as_mut().map(|adapter| &mut adapter.path);
        folders.iter_mut().chain([path]).chain(adapter).for_each(|path| *path = self.real(path));
        [notes, problems, side_file_problems].into_iter().flatten().for_each(|it| *it = self.with_real_path(it));
        for tensor in &mut checkpoint.tensors {
            tensor.path = self.real(&tensor.path).into();
            tensor.pending = tensor.has_data().then(|| pending.clone());
        }
        Ok(checkpoint)
    }

    fn real(&self, path: &Path) -> PathBuf {
        path.strip_prefix(self.root.path()).map_or_else(|_| path.to_owned(), |rest| self.real_root.join(rest))
    }

    fn with_real_path(&self, diagnostic: &Diagnostic) -> Diagnostic {
        let moved = diagnostic.path().map(|path| diagnostic.clone().about(Subject::File(self.real(path))));
        moved.unwrap_or_else(|| diagnostic.clone())
    }
}

impl Checkpoint {
    /// Fetches the weights now, if they are still elsewhere. Reading a tensor does the same.
    pub fn download(&self) -> Result<()> {
        let pending = self.tensors.iter().find_map(|tensor| tensor.pending.as_ref());
        pending.map_or(Ok(()), |pending| pending.whole().map(drop))
    }
}
