//! From a model's name to its files: the cache if that is complete, else the hub.

use std::path::PathBuf;

use relume_diagnostic::Result;

use crate::cache::Cache;
use crate::download::{Download, Progress};
use crate::error::{Failure, Outcome};
use crate::http::Client;
use crate::names::{self, is_commit, stays_inside};
use crate::remote::{Listing, Remote};
use crate::select::{self, Names, Want, Weights};
use crate::settings::Settings;

/// The Hugging Face hub, behind its local cache.
#[derive(Clone, Debug)]
pub struct Hub {
    settings: Settings,
}

impl Hub {
    /// The hub that this process's `HF_*` variables describe.
    pub fn from_env() -> Hub {
        Self::new(Settings::from_variables(|name| std::env::var_os(name)))
    }

    /// The hub that `settings` describe.
    pub fn new(settings: Settings) -> Hub {
        Self { settings }
    }

    /// False if the user has turned progress bars off.
    pub fn shows_progress(&self) -> bool {
        self.settings.show_progress
    }

    /// Brings what is wanted of `repo` into the cache, and returns its snapshot folder, or the file if it is a GGUF.
    ///
    /// A complete cached copy is used without any request, unless `revision` names a branch or a tag: then the hub is
    /// asked where that points now, and the cache stands in only if no answer comes.
    pub fn fetch(
        &self,
        repo: &str,
        revision: Option<&str>,
        want: &Want,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<PathBuf> {
        self.try_fetch(repo, revision, want, progress).map_err(|failure| Failure::of_model(repo, &failure))
    }

    fn try_fetch(
        &self,
        name: &str,
        revision: Option<&str>,
        want: &Want,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Outcome<PathBuf> {
        let (repo, file) = names::split(name)
            .ok_or_else(|| Failure::Other("this is not a name on the hub; write it as owner/name".into()))?;
        let refresh = revision.is_some_and(|revision| !is_commit(revision));
        let revision = revision.unwrap_or("main");
        if !stays_inside(revision) {
            return Err(Failure::Other(format!("{revision:?} is not a revision; give a branch, a tag or a commit")));
        }
        let request = Request { repo, file, revision, want, cache: Cache::new(&self.settings.cache, repo) };
        if let Some(path) = request.surely_cached().filter(|_| !refresh) {
            return Ok(path);
        }
        if self.settings.offline {
            return request.probably_cached().ok_or_else(|| {
                Failure::Other(format!(
                    "there is no such file or folder here, the cache in {} has no complete copy, and offline mode is \
                     on; unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to download it",
                    self.settings.cache.display()
                ))
            });
        }
        match request.download(&Remote { client: Client::new(&self.settings)?, repo }, progress) {
            Err(failure) if failure.is_passing() || !refresh => request.probably_cached().ok_or(failure),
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

impl Request<'_> {
    /// A copy that is known to lack nothing.
    fn surely_cached(&self) -> Option<PathBuf> {
        let commit = &self.cache.commit(self.revision)?;
        if let Some(file) = self.file {
            return self.cache.has(commit, file).then(|| self.cache.snapshot(commit).join(file));
        }
        if let Some(names) = self.cache.listing(commit) {
            return self.whole(commit, &names, |_| true);
        }
        // Another client made this snapshot. Without a listing, only some layouts show that they are complete.
        let present = self.cache.present(commit);
        let settled = |file: &str| present.contains(file) || self.cache.is_absent(commit, file);
        let has_tokenizer = !select::vocabulary(&present).is_empty() && settled("tokenizer_config.json");
        let evident = |weights: &Weights| match weights {
            Weights::None => has_tokenizer,
            Weights::Single(_) | Weights::Sharded(_) => has_tokenizer && settled("config.json"),
            Weights::Run(_) | Weights::Gguf(_) => false,
        };
        self.whole(commit, &present, evident)
            .or_else(|| self.whole(commit, &self.cache.python_listing(commit)?, |_| true))
    }

    /// For when the hub is no help: also another client's copy that is not known to lack anything.
    fn probably_cached(&self) -> Option<PathBuf> {
        self.surely_cached().or_else(|| {
            let commit = &self.cache.commit(self.revision)?;
            let unlisted = self.file.is_none() && self.cache.listing(commit).is_none();
            self.whole(commit, &self.cache.present(commit), |_| unlisted)
        })
    }

    /// The first acceptable set of weights among `names` whose every file is cached.
    fn whole(&self, commit: &str, names: &Names, acceptable: impl Fn(&Weights) -> bool) -> Option<PathBuf> {
        let candidates = select::candidates(self.repo, names, self.want).ok()?;
        let has_side_files =
            |weights: &Weights| weights.side_files(names).iter().all(|file| self.cache.has(commit, file));
        let weights =
            candidates.iter().find(|set| acceptable(set) && has_side_files(set) && self.holds(commit, set))?;
        Some(self.path(commit, weights))
    }

    fn holds(&self, commit: &str, weights: &Weights) -> bool {
        let files = weights.files(&self.cache.snapshot(commit));
        files.is_ok_and(|files| files.iter().all(|file| self.cache.has(commit, file)))
    }

    fn path(&self, commit: &str, weights: &Weights) -> PathBuf {
        match weights {
            Weights::Gguf(file) => self.cache.snapshot(commit).join(file),
            _ => self.cache.snapshot(commit),
        }
    }

    fn download(&self, remote: &Remote, progress: &mut dyn FnMut(Progress<'_>)) -> Outcome<PathBuf> {
        let (listing, weights) = self.plan(remote)?;
        let (commit, names) = (&listing.commit, listing.names());
        let mut obtain = |file: &str| {
            if self.cache.has(commit, file) {
                return Ok(());
            }
            let blob = match listing.files.get(file) {
                Some(Some(blob)) => blob.clone(),
                _ => remote.describe(commit, file)?.ok_or_else(|| lacks(file))?.1,
            };
            Download { remote, cache: &self.cache, commit, file, blob: &blob, progress }.run()
        };
        weights.side_files(&names).into_iter().try_for_each(&mut obtain)?;
        weights.files(&self.cache.snapshot(commit))?.iter().try_for_each(|file| obtain(file))?;
        // Last, so that an interrupted update leaves the branch on the old, complete copy.
        self.cache.set_commit(self.revision, commit)?;
        Ok(self.path(commit, &weights))
    }

    fn plan(&self, remote: &Remote) -> Outcome<(Listing, Weights)> {
        if let Some(file) = self.file {
            let (commit, blob) = remote.describe(self.revision, file)?.ok_or_else(|| lacks(file))?;
            let listing = Listing { commit, files: [(file.to_owned(), Some(blob))].into() };
            return Ok((listing, Weights::Gguf(file.to_owned())));
        }
        let listing = match remote.list(self.revision)? {
            Some(listing) => listing,
            None => remote.probe(self.revision, self.want, &self.cache)?,
        };
        let names = listing.names();
        // Before any file, so that an interrupted download is known for what it is.
        self.cache.extend_listing(&listing.commit, &names)?;
        let mut candidates = select::candidates(self.repo, &names, self.want)?;
        let cached = candidates.iter().position(|weights| self.holds(&listing.commit, weights));
        Ok((listing, candidates.swap_remove(cached.unwrap_or(0))))
    }
}

fn lacks(file: &str) -> Failure {
    Failure::Other(format!("{file} is neither on this machine nor in that repository on the hub; check the name"))
}
