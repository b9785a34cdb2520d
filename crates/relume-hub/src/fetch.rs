//! From a model's name to its files: the cache if that is complete, else the hub.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use relume_diagnostic::{Diagnostic, Result, message};

use crate::cache::{Cache, Sizes};
use crate::download::Progress;
use crate::error::{Failure, Outcome};
use crate::http::Client;
use crate::names::{self, is_commit, splits, stays_inside};
use crate::remote::{Listing, Remote};
use crate::select::{self, Names, Want, Weights};
use crate::settings::Settings;
use crate::snapshot::{Snapshot, Source};

/// Is told when the hub makes a request wait.
pub type Notes = Arc<dyn Fn(&Diagnostic) + Send + Sync>;

/// The Hugging Face hub, behind its local cache.
#[derive(Clone)]
pub struct Hub {
    settings: Settings,
    notes: Notes,
}

impl Hub {
    /// The hub that this process's `HF_*` variables describe.
    pub fn from_env() -> Hub {
        Self::new(Settings::from_variables(|name| std::env::var_os(name)))
    }

    /// The hub that `settings` describe.
    pub fn new(settings: Settings) -> Hub {
        Self { settings, notes: Arc::new(|_| {}) }
    }

    /// The same hub, which says when it waits.
    pub fn with_notes(self, notes: Notes) -> Hub {
        Self { notes, ..self }
    }

    /// The folder of the cache.
    pub fn cache(&self) -> &Path {
        &self.settings.cache
    }

    /// False if the user has turned progress bars off.
    pub fn shows_progress(&self) -> bool {
        self.settings.show_progress
    }

    /// Brings what is wanted of `repo` into the cache, and returns its [path](Snapshot::path).
    pub fn fetch(
        &self,
        repo: &str,
        revision: Option<&str>,
        want: &Want,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<PathBuf> {
        let snapshot = self.open(repo, revision, want, progress)?;
        snapshot.download(progress).map(|()| snapshot.path().to_owned())
    }

    /// Chooses the files, and brings those that are not weights into the cache.
    ///
    /// A complete cached copy is used without any request, unless `revision` names a branch or a tag: then the hub is
    /// asked where that points now, the weights come at once, and the cache stands in only if no answer comes.
    pub fn open(
        &self,
        repo: &str,
        revision: Option<&str>,
        want: &Want,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Snapshot> {
        self.try_open(repo, revision, want, progress).map_err(|failure| failure.of_model(repo))
    }

    fn try_open(
        &self,
        name: &str,
        revision: Option<&str>,
        want: &Want,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Outcome<Snapshot> {
        let (repo, file) = names::split(name)
            .ok_or_else(|| Failure::other("this is not a name on the hub; write it as owner/name"))?;
        let refresh = revision.is_some_and(|revision| !is_commit(revision));
        let revision = revision.unwrap_or("main");
        if !stays_inside(revision) {
            return Err(Failure::other(format!("{revision:?} is not a revision; give a branch, a tag or a commit")));
        }
        let request = Request { repo, file, revision, want, cache: Cache::new(&self.settings.cache, repo) };
        let cached = request.cached();
        if let Some(Cached { snapshot, is_certain: true }) = cached.clone().filter(|_| !refresh) {
            return Ok(snapshot);
        }
        let cached = cached.map(|cached| cached.snapshot);
        if self.settings.offline {
            return cached.ok_or_else(|| {
                Failure::other(message!(
                    "there is no such file or folder here, the cache in {} has no complete copy, and offline mode is \
                     on; unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to download it",
                    &self.settings.cache
                ))
            });
        }
        let remote = Remote::new(Client::new(&self.settings, self.notes.clone())?, repo);
        // A copy is completed at its own commit: the branch may have moved on to other weights.
        let begun = request.begun_commit().filter(|_| !refresh);
        let wanted = begun.as_deref().unwrap_or(revision);
        let opened = request.open(remote, wanted, progress).and_then(|snapshot| {
            // Only now is there an old copy to fall back on.
            if cached.is_some() { snapshot.try_download(progress).map(|()| snapshot) } else { Ok(snapshot) }
        });
        match opened {
            // The hub's listing may have shown that copy to be incomplete.
            Err(failure) if failure.is_transient() || !refresh => Ok(request.cached().ok_or(failure)?.snapshot),
            outcome => outcome,
        }
    }
}

struct Request<'a> {
    repo: &'a str,
    /// The GGUF file that the name picks.
    file: Option<&'a str>,
    revision: &'a str,
    want: &'a Want,
    cache: Cache,
}

/// A copy that is not known to lack anything.
#[derive(Clone)]
struct Cached {
    snapshot: Snapshot,
    /// Whether the repository's names and sizes are on record, which another client may not have kept.
    is_certain: bool,
}

impl Request<'_> {
    fn cached(&self) -> Option<Cached> {
        let commit = self.cache.commit(self.revision)?;
        let (sizes, listing) = (self.cache.sizes(&commit), self.cache.listing(&commit));
        let is_listed = listing.is_some() || self.file.is_some();
        let names = listing.unwrap_or_else(|| self.cache.present(&commit));
        let candidates = self.candidates(&names).ok()?;
        let (weights, files) = candidates.iter().find_map(|weights| {
            let side_files = weights.side_files(&names, self.want).into_iter().map(String::from);
            let files: Vec<_> = side_files.chain(weights.files(&self.cache.snapshot(&commit)).ok()?).collect();
            self.holds(&commit, &files, &sizes).then_some((weights, files))
        })?;
        let is_certain = is_listed && files.iter().all(|file| sizes.contains_key(file));
        Some(Cached { snapshot: Snapshot::new(self.cache.snapshot(&commit), weights, None), is_certain })
    }

    /// The cached commit, if some of its weights are here.
    fn begun_commit(&self) -> Option<String> {
        let commit = self.cache.commit(self.revision)?;
        let candidates = self.candidates(&self.cache.present(&commit)).ok()?;
        candidates.iter().any(|weights| weights.are_begun(&self.cache.snapshot(&commit))).then_some(commit)
    }

    fn holds(&self, commit: &str, files: &[String], sizes: &Sizes) -> bool {
        files.iter().all(|file| self.cache.has(commit, file, sizes.get(file).copied()))
    }

    fn candidates(&self, names: &Names) -> Outcome<Vec<Weights>> {
        match self.file {
            Some(file) => Ok(vec![Weights::Gguf(splits(file))]),
            None => select::candidates(self.repo, names, self.want),
        }
    }

    fn open(&self, remote: Remote, revision: &str, progress: &mut dyn FnMut(Progress<'_>)) -> Outcome<Snapshot> {
        let listing = self.list(&remote, revision)?;
        let (names, folder) = (listing.names(), self.cache.snapshot(&listing.commit));
        let mut candidates = self.candidates(&names)?;
        // Weights that are here, if only in part, are completed before others are begun.
        let weights =
            candidates.swap_remove(candidates.iter().position(|weights| weights.are_begun(&folder)).unwrap_or(0));
        let side_files: Vec<_> = weights.side_files(&names, self.want).into_iter().map(String::from).collect();
        let mut source = Source::new(remote, self.cache.clone(), listing, self.revision);
        source.add(side_files)?;
        source.download(progress)?;
        source.add(weights.files(&folder)?)?;
        Ok(Snapshot::new(folder, &weights, Some(source)))
    }

    fn list(&self, remote: &Remote, revision: &str) -> Outcome<Listing> {
        if let Some(file) = self.file {
            let (commit, blob) = remote.describe(revision, file)?.ok_or_else(|| Failure::lacks(file))?;
            return Ok(Listing { commit, files: [(file.to_owned(), Some(blob))].into() });
        }
        let listing = match remote.list(revision)? {
            Some(listing) => listing,
            None => remote.probe(revision, self.want, &self.cache)?,
        };
        // Before any file, so that an interrupted download is known for what it is.
        self.cache.extend_listing(&listing.commit, &listing.names())?;
        Ok(listing)
    }
}
