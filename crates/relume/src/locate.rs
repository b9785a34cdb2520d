//! From a path or a hub name to files.

use std::path::{Path, PathBuf};

use relume_formats::{Checkpoint as Stored, OpenOptions as Which, step_folder};

pub use self::hub::tokenizer as hub_tokenizer;
use crate::{Error, OpenOptions, Result, message, setting};

/// What exists locally wins over a hub model of the same name.
pub fn tokenizer(name: &Path, options: &OpenOptions) -> Result<PathBuf> {
    if name.symlink_metadata().is_ok() {
        return Ok(name.to_owned());
    }
    name.to_str().and_then(|name| hub_tokenizer(name, options)).unwrap_or_else(|| Err(absent(name)))
}

/// A checkpoint with the adapter that is asked for. An adapter's own folder brings its base, and a step may be that of
/// an adapter's run.
pub fn with_adapter(name: &Path, which: &Which, options: &OpenOptions) -> Result<Stored> {
    // A format or a revision is the named checkpoint's alone.
    let other = |name: &Path, revision: Option<&str>| {
        let which = Which { side_files: which.side_files.clone(), ..Which::default() };
        let (observer, revision) = (options.observer.clone(), revision.map(String::from));
        open(name, &which, &OpenOptions { observer, revision, ..OpenOptions::default() })
    };
    let adapter_step = which.step.zip(options.adapter.as_ref()).and_then(|(step, run)| step_folder(run, step));
    let step = which.step.filter(|_| adapter_step.is_none());
    let mut stored = open(name, &Which { step, ..which.clone() }, &OpenOptions { step, ..options.clone() })?;
    if let Some(folder) = adapter_step.as_deref().filter(|_| stored.steps.len() > 1) {
        let cause = message!("it has steps, and so has the adapter, so {} could mean either", setting("step"));
        let remedy = message!("give each one's step by its folder, such as {}", folder);
        return Err(Error::input(Error::at(name, cause)).remedy(remedy));
    }
    if let Some(adapter) = stored.adapter.as_ref().filter(|_| stored.is_adapter()) {
        let base = adapter.base().ok_or_else(|| Error::file("it does not name one")).and_then(|base| {
            // A path in a stranger's repository is another machine's, and could lead anywhere on this one.
            let is_local = |name: &Path| name.symlink_metadata().is_ok();
            if is_local(base.as_ref()) && !is_local(name) {
                return Err(format!("it is from the hub, and names the local path {base:?}").into());
            }
            let mut whole = other(base.as_ref(), adapter.revision())?;
            if whole.is_adapter() {
                return Err(Error::at(base, "this is an adapter too"));
            }
            whole.notes.push(Error::note(message!("the adapter's base is {}", Path::new(base))));
            whole.attach(stored.clone()).map(|()| whole)
        });
        match base {
            Ok(whole) => stored = whole,
            Err(cause) => {
                let problem = Error::at(&stored.path, message!("this adapter needs its base model ({})", cause))
                    .remedy(message!("give the base as the model, and this with {}", setting("adapter")));
                stored.problems.push(problem.clone());
                stored.side_file_problems.push(problem);
            }
        }
    }
    if let Some(adapter) = adapter_step.as_ref().or(options.adapter.as_ref()) {
        if stored.graph.is_some() {
            return Err(
                Error::input(Error::at(name, "a graph takes no adapter")).remedy("use the model that it was made from")
            );
        }
        stored.attach(other(adapter, None)?)?;
    }
    Ok(stored)
}

/// What exists locally wins here too. A hub model's weights come when they are first read.
fn open(name: &Path, which: &Which, options: &OpenOptions) -> Result<Stored> {
    if name.symlink_metadata().is_ok() {
        return relume_formats::open(name, which);
    }
    name.to_str().and_then(|name| hub::open(name, which, options)).unwrap_or_else(|| Err(absent(name)))
}

fn absent(name: &Path) -> Error {
    Error::at(name, format!("there is no such file or folder{HUB_HINT}"))
}

const HUB_HINT: &str = if cfg!(feature = "hub") {
    ", and it is not a hub name like google/flan-t5-small"
} else {
    ", and this build cannot download from the hub"
};

/// Each gives `None` if `name` cannot be a hub model's.
#[cfg(feature = "hub")]
mod hub {
    use std::ops::Range;
    use std::sync::Arc;

    use relume_hub::{Hub, Progress, Snapshot, Want};

    use super::*;
    use crate::Event;

    pub fn tokenizer(name: &str, options: &OpenOptions) -> Option<Result<PathBuf>> {
        let hub = hub(name, options)?;
        Some(hub.fetch(name, None, &Want::Tokenizer, &mut reporter(&hub, options)))
    }

    pub fn open(name: &str, which: &Which, options: &OpenOptions) -> Option<Result<Stored>> {
        let (hub, OpenOptions { format, step, optimizer_state, revision, .. }) = (hub(name, options)?, options.clone());
        let side_files = which.side_files.clone();
        let want = Want::Model { format, step, optimizer_state, side_files };
        let snapshot = hub.open(name, revision.as_deref(), &want, &mut reporter(&hub, options));
        Some(snapshot.and_then(|snapshot| {
            let path = snapshot.path().to_owned();
            relume_formats::open_remote(&path, which, Box::new(Remote { snapshot, hub, options: options.clone() }))
        }))
    }

    fn hub(name: &str, options: &OpenOptions) -> Option<Hub> {
        let options = options.clone();
        let notes = Arc::new(move |note: &Error| options.tell(Event::Note(note)));
        relume_hub::is_repo_name(name).then(|| Hub::from_env().with_notes(notes))
    }

    fn reporter<'a>(hub: &Hub, options: &'a OpenOptions) -> impl FnMut(Progress<'_>) + use<'a> {
        let is_shown = hub.shows_progress();
        move |Progress { file, done, total }| {
            if is_shown {
                options.tell(Event::Download { file, done, total });
            }
        }
    }

    struct Remote {
        snapshot: Snapshot,
        hub: Hub,
        options: OpenOptions,
    }

    impl relume_formats::Remote for Remote {
        fn folder(&self) -> &Path {
            self.snapshot.folder()
        }

        fn files(&self) -> Vec<(String, bool)> {
            self.snapshot.files()
        }

        fn size(&self, file: &str) -> u64 {
            self.snapshot.size(file).expect("it lists the file")
        }

        fn read(&self, file: &str, range: Range<u64>) -> Result<Vec<u8>> {
            self.snapshot.read(file, range)
        }

        fn download(&self) -> Result<()> {
            self.snapshot.download(&mut reporter(&self.hub, &self.options))
        }
    }
}

#[cfg(not(feature = "hub"))]
mod hub {
    use super::*;

    pub fn tokenizer(_: &str, _: &OpenOptions) -> Option<Result<PathBuf>> {
        None
    }

    pub fn open(_: &str, _: &Which, _: &OpenOptions) -> Option<Result<Stored>> {
        None
    }
}
