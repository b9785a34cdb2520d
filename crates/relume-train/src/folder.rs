//! The folder of a run. Whenever the process dies, each step's folder in it is whole.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use relume_diagnostic::{At, Diagnostic, Message, Result, command, message, setting};
use relume_formats::{AtomicFile, Checkpoint};

use crate::position;

/// Marks the folder as a run's, and is locked while that goes on.
const LOCK: &str = ".relume-train.lock";

/// How the folders of steps begin: as T5X names them, and as transformers does. Octo's are a bare number.
pub const T5X_STEP: &str = "checkpoint_";
pub const STEP: &str = "checkpoint-";

/// Where one of Octo's steps has its parameters.
pub const TREE: &str = "default";

pub struct Folder {
    pub path: PathBuf,
    lock: Option<File>,
}

pub fn another_out() -> Message {
    message!("choose another {}", setting("out"))
}

fn step_of(name: &str) -> Option<u64> {
    [T5X_STEP, STEP, ""].iter().find_map(|start| name.strip_prefix(start))?.parse().ok()
}

impl Folder {
    /// For a worker that only reads. The one that writes does the checks, and holds the lock.
    pub fn unchecked(path: &Path) -> Self {
        Self { path: path.to_owned(), lock: None }
    }

    /// Writes nothing but the lock of an existing run. The folder must be new, empty or a run's, and apart from the model.
    pub fn look_at(path: &Path, model: &Checkpoint) -> Result<Self> {
        let mut folder = Self::unchecked(path);
        let nearest = folder.nearest();
        if !nearest.is_dir() {
            let fault =
                if path.exists() { "it is not a folder" } else { "the folder that it would be in does not exist" };
            return Err(Diagnostic::at(path, fault).remedy(another_out()));
        }
        let own = model.path.canonicalize().ok().filter(|own| own.is_dir());
        if model.lies_in(path) || own.is_some_and(|own| nearest.canonicalize().is_ok_and(|at| at.starts_with(own))) {
            return Err(
                Diagnostic::at(path, "it is the model's own folder, which is never changed").remedy(another_out())
            );
        }
        if !path.exists() {
            relume_formats::extension::check_folder(path)?;
        }
        model.check_links()?;
        if !path.exists() || folder.entries()?.is_empty() {
            return Ok(folder);
        }
        // A copy of a run may have lost its hidden file.
        if !path.join(LOCK).exists() && folder.steps()?.is_empty() {
            return Err(Diagnostic::at(path, message!("it holds files that are not a run of {}", command("train")))
                .remedy(another_out()));
        }
        let is_anothers = |name: &String| {
            let is_step =
                step_of(name).is_some() && (name.parse::<u64>().is_err() || path.join(name).join(TREE).exists());
            is_step && !path.join(name).join(position::FILE).exists()
        };
        folder.lock()?;
        if let Some(name) = folder.entries()?.into_iter().find(is_anothers) {
            let fault = message!("{name} was not saved by {}", command("train"));
            let remedy = message!("give this folder as the model, and a new {}", setting("out"));
            return Err(Diagnostic::at(path, fault).remedy(remedy));
        }
        Ok(folder)
    }

    /// This folder, or its parent if it does not exist yet.
    pub fn nearest(&self) -> &Path {
        match self.path.parent() {
            Some(parent) if !self.path.exists() => {
                if parent.as_os_str().is_empty() {
                    Path::new(".")
                } else {
                    parent
                }
            }
            _ => &self.path,
        }
    }

    fn lock(&mut self) -> Result<()> {
        let path = self.path.join(LOCK);
        let file = File::options().create(true).append(true).open(&path).at(&path)?;
        // Some network file systems cannot lock, which is no reason not to train.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(Diagnostic::at(&self.path, "another run is writing to it")
                .remedy(message!("stop that, or {}", another_out())));
        }
        self.lock = Some(file);
        Ok(())
    }

    fn entries(&self) -> Result<Vec<String>> {
        let names = self.path.read_dir().at(&self.path)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into()));
        names.collect::<std::io::Result<_>>().at(&self.path)
    }

    /// The steps that this run saved, in ascending order, with their folders.
    pub fn steps(&self) -> Result<Vec<(u64, PathBuf)>> {
        let names = if self.path.exists() { self.entries()? } else { Vec::new() };
        let steps = names.iter().filter_map(|name| Some((step_of(name)?, self.path.join(name))));
        let mut steps: Vec<_> = steps.filter(|(_, step)| step.join(position::FILE).exists()).collect();
        steps.sort_unstable();
        Ok(steps)
    }

    /// Makes the folder, clears away what a killed run left half done, and writes the side files.
    pub fn prepare(&mut self, side_files: &[(String, Vec<u8>)]) -> Result<()> {
        if self.lock.is_none() {
            fs::create_dir_all(&self.path).at(&self.path)?;
            self.lock()?;
        }
        for name in self.entries()?.iter().filter(|name| name.starts_with(".relume-") && name.ends_with(".partial")) {
            let path = self.path.join(name);
            if path.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) }.at(&path)?;
        }
        for (name, content) in side_files {
            let path = self.path.join(name);
            let mut file = AtomicFile::create(&path, true)?;
            file.write_all(content).at(&path)?;
            file.commit()?;
        }
        Ok(())
    }

    /// Makes the folder itself the model of a `step`, through links to all its files but the `others`. The weights
    /// are one file and come last, so the folder is always one step's model.
    pub fn publish(&self, step: &Path, others: &[&str]) -> Result<()> {
        let mut files = Self::unchecked(step).entries()?;
        files.retain(|name| !others.contains(&&**name));
        files.sort_by_key(|name| name.contains("model.") && !name.ends_with(".param"));
        let aside = self.path.join(".relume-link.partial");
        for name in files {
            let (from, to) = (step.join(&name), self.path.join(&name));
            // Some file systems have no links.
            let copy = |_| fs::copy(&from, &aside).and_then(|_| File::open(&aside)?.sync_all());
            fs::hard_link(&from, &aside).or_else(copy).and_then(|()| fs::rename(&aside, &to)).at(&to)?;
            // Renaming a link onto another of the same file leaves both.
            if aside.exists() {
                fs::remove_file(&aside).at(&aside)?;
            }
        }
        Ok(())
    }

    /// Removes all steps but the newest few and the `best`. Each first loses its name, so that none is ever seen half
    /// removed.
    pub fn keep_only(&self, count: usize, best: Option<u64>) -> Result<()> {
        for (step, path) in self.steps()?.into_iter().rev().skip(count).filter(|&(step, _)| Some(step) != best) {
            let aside = self.path.join(format!(".relume-{step}.partial"));
            fs::rename(&path, &aside).and_then(|()| fs::remove_dir_all(&aside)).at(&path)?;
        }
        Ok(())
    }
}
