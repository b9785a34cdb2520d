//! From a path to the checkpoint that it means.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use relume_diagnostic::{At, Diagnostic, Result, message, setting};

use crate::containers::{CONTAINERS, Container, Manifest, adapter, orbax, unsupported};
use crate::encodings::zarr;
use crate::files::folder::{FileHeader, Folder};
use crate::files::{impostor, paths};
use crate::stored::Source;
use crate::{Checkpoint, Format, read_text};

/// Choices among what a folder holds.
#[derive(Clone, Debug, Default)]
pub struct OpenOptions {
    /// The step of a training run, in place of the newest.
    pub step: Option<u64>,
    /// The container, in place of the framework's own.
    pub format: Option<Format>,
    /// The names of the files that families read beside the weights. None of them is taken for weights.
    pub side_files: Vec<&'static str>,
}

/// Opens the checkpoint that `path` is, holds, or is a file of. Only metadata is read.
pub fn open(path: &Path, options: &OpenOptions) -> Result<Checkpoint> {
    if let Some(own) = options.step.and_then(|step| step_folder(path, step)) {
        return open(&own, &OpenOptions { step: None, ..options.clone() });
    }
    let is_folder = path.metadata().at(path)?.is_dir();
    let folder = if is_folder { path.to_owned() } else { paths::parent(path) };
    let checkpoint = if let Some(tree) = orbax::layout::tree_around(&folder) {
        open_folder(&options.list(&tree)?, options)?
    } else if paths::is_present(&folder.join(zarr::HEADERS[0])) {
        open_folder(&options.list(&paths::parent(&folder))?, options)?
    } else if is_folder || options.side_files.contains(&&*paths::name(path)) {
        let listed = options.list(&folder)?;
        // A tree that is merely kept below a folder counts only if that folder was named, and has nothing of its own.
        let is_bare = candidates(&listed).is_empty();
        // Kauldron and other trainers keep their run here, beside a config of their own.
        let run = folder.join("checkpoints");
        if is_bare && listed.file("config.json").is_none() && orbax::layout::holds_tree(&folder) {
            (orbax::CONTAINER.open)(&folder, options)?
        } else if is_bare && orbax::layout::is_run(&run) {
            open_folder(&options.list(&run)?, options)?
        } else {
            open_folder(&listed, options)?
        }
    } else {
        open_file(path, &folder, options)?
    };
    check(&checkpoint, options).at(&checkpoint.path)?;
    Ok(Checkpoint { side_files: options.side_files.clone(), ..checkpoint })
}

/// A step of a run, if it is named as by transformers' trainer. relume's names it so too, unless the run is T5X's.
pub fn step_folder(run: &Path, step: u64) -> Option<PathBuf> {
    Some(run.join(format!("checkpoint-{step}"))).filter(|folder| folder.is_dir())
}

fn open_file(path: &Path, folder: &Path, options: &OpenOptions) -> Result<Checkpoint> {
    paths::open_file(path)?;
    let file = FileHeader::of(path);
    let mut containers = CONTAINERS.iter().filter(|container| (container.claims)(&file)).peekable();
    if let Some(first) = containers.peek().map(|container| container.format) {
        return match containers.find(|container| options.allows(container)) {
            Some(container) => (container.open)(path, options),
            None => Err(Diagnostic::at(
                path,
                message!("its format is {first}; leave out {}, or give its folder", setting("format")),
            )),
        };
    }
    if let Some((_, manifest)) = manifests().find(|(_, manifest)| manifest.name == file.name) {
        return match options.list(folder) {
            Ok(folder) if !candidates(&folder).is_empty() => open_folder(&folder, options),
            _ => (manifest.open)(path, &read_text(path)?),
        };
    }
    if let Ok(text) = read_text(path)
        && let Some((_, manifest)) = manifests().find(|(_, manifest)| (manifest.is_in)(&text))
    {
        return (manifest.open)(path, &text);
    }
    if is_side_file(&file.name) {
        let mut checkpoint = open_folder(&options.list(folder)?, options)?;
        checkpoint
            .notes
            .push(Diagnostic::note(Diagnostic::at(path, "it holds no weights, so those beside it are used")));
        return Ok(checkpoint);
    }
    let cause = impostor::describe(&file.start).or_else(|| unsupported::in_file(&file));
    Err(Diagnostic::at(
        path,
        cause.map_or_else(|| format!("it is not a checkpoint or a manifest{}", known()), String::from),
    ))
}

/// The files that stand for their folder. Any other might be the user's damaged weights, and a neighbour must not be
/// opened in their place.
fn is_side_file(name: &str) -> bool {
    const STARTS: [&str; 7] = ["tokenizer", "vocab", "merges.", "chat_template.", "train_ds-", "README", ".git"];
    const ENDS: [&str; 6] = ["config.json", "tokens.json", "tokens_map.json", "trainer_state.json", ".gin", ".model"];
    STARTS.iter().any(|start| name.starts_with(start)) || ENDS.iter().any(|end| name.ends_with(end))
}

/// The containers that have checkpoints in a folder, best first, with those checkpoints.
fn candidates(folder: &Folder) -> Vec<(&'static Container, Vec<PathBuf>)> {
    let candidates = CONTAINERS.iter().map(|container| (container, (container.find)(folder)));
    candidates.filter(|(_, found)| !found.is_empty()).collect()
}

fn open_folder(folder: &Folder, options: &OpenOptions) -> Result<Checkpoint> {
    let candidates = candidates(folder);
    let Some((container, found)) = candidates.iter().find(|(container, _)| options.allows(container)) else {
        return open_without_weights(
            folder,
            options,
            candidates.iter().map(|(container, _)| container.format).collect(),
        );
    };
    let format = container.format;
    let [path] = &found[..] else {
        let names: Vec<_> = found.iter().map(|path| format!("{:?}", paths::name(path))).collect();
        let message = format!("it holds several {format} checkpoints ({}); give the path of one", names.join(", "));
        return Err(Diagnostic::at(&folder.path, message));
    };
    // The files of a low-bit folder are found twice, and are still one checkpoint.
    let others = candidates.iter().filter(|(_, other)| other != found && options.format.is_none());
    let others = others.map(|(other, _)| other.format.name()).collect::<Vec<_>>().join(", ");
    let opened = (container.open)(path, options);
    if others.is_empty() {
        return opened;
    }
    let choice = message!("the folder also holds {others}, which {} can choose", setting("format"));
    let mut checkpoint = opened.map_err(|error| Diagnostic::file(message!("{} ({})", error, choice.clone())))?;
    checkpoint.notes.push(Diagnostic::note(message!("Using the {format} checkpoint; {}.", choice)));
    Ok(checkpoint)
}

/// Opens the manifest in a folder that has no weights of a wanted format, or says what it has instead.
fn open_without_weights(folder: &Folder, options: &OpenOptions, unwanted: Vec<Format>) -> Result<Checkpoint> {
    for (_, manifest) in manifests().filter(|(container, _)| options.allows(container)) {
        if let Some(file) = folder.file(manifest.name) {
            return (manifest.open)(&file.path, &read_text(&file.path)?);
        }
    }
    let message = if let Some(wanted) = options.format.filter(|_| !unwanted.is_empty()) {
        let names: Vec<_> = unwanted.into_iter().map(Format::name).collect();
        format!("it holds no {wanted} checkpoint, only {}", names.join(", "))
    } else if let Some(adapter) = adapter::in_folder(&folder.path) {
        return adapter;
    } else if let Some(refusal) = unsupported::in_folder(folder) {
        refusal.into()
    } else if folder.file("config.json").is_some() {
        "it has a config.json but no weights; download model.safetensors or pytorch_model.bin into it".into()
    } else {
        format!("it holds no checkpoint{}", known())
    };
    Err(Diagnostic::at(&folder.path, message))
}

/// What holds for every container.
fn check(checkpoint: &Checkpoint, options: &OpenOptions) -> Result<()> {
    let format = checkpoint.format;
    if let Some(wanted) = options.format.filter(|&wanted| wanted != format) {
        return Err(message!("its format is {format} and not {wanted}; leave out {}", setting("format")).into());
    }
    match (options.step, checkpoint.step) {
        (Some(_), None) => {
            return Err(message!("it has no training steps to choose from; leave out {}", setting("step")).into());
        }
        (Some(wanted), Some(step)) if wanted != step => {
            let steps = checkpoint.steps.iter().map(u64::to_string).collect::<Vec<_>>().join(", ");
            return Err(
                format!("it is step {step} and not {wanted}; give the run's folder to choose among {steps}").into()
            );
        }
        _ => {}
    }
    let mut names = HashSet::new();
    if let Some(repeated) = checkpoint.tensors.iter().find(|tensor| !names.insert(&tensor.name)) {
        return Err(format!("it has two tensors named {:?}", repeated.name).into());
    }
    // Each would be checked and decoded anew, so a small file could ask for any amount of work.
    let mut arrays = HashSet::new();
    for tensor in &checkpoint.tensors {
        if let Source::Zarr(location) = &tensor.source
            && !arrays.insert(location.store.name())
        {
            return Err(format!("tensor {:?} names the array of another tensor", tensor.name).into());
        }
    }
    let is_empty = names.is_empty() && checkpoint.graph.is_none();
    if is_empty && checkpoint.problems.is_empty() { Err("it holds no tensors".into()) } else { Ok(()) }
}

fn manifests() -> impl Iterator<Item = (&'static Container, &'static Manifest)> {
    CONTAINERS.iter().filter_map(|container| Some((container, container.manifest.as_ref()?)))
}

fn known() -> String {
    let names: Vec<_> = CONTAINERS.iter().map(|container| container.format.name()).collect();
    format!(" in a known format ({})", names.join(", "))
}

impl OpenOptions {
    fn list(&self, folder: &Path) -> Result<Folder> {
        let mut folder = Folder::list(folder)?;
        folder.files.retain(|file| !self.side_files.contains(&&*file.name));
        Ok(folder)
    }

    fn allows(&self, container: &Container) -> bool {
        self.format.is_none_or(|format| format == container.format)
    }
}
