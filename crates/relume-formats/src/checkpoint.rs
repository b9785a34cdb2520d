//! What every container opens to.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use relume_diagnostic::{Diagnostic, Result, message};

use crate::files::links;
use crate::files::paths::parent;
use crate::ncnn::Graph;
use crate::{Adapter, Format, OwnFiles, Settings, StoredTensor};

/// Named tensors and their side files. Opening one reads metadata only.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// The file or folder that holds the tensors: for a training run, the step's folder.
    pub path: PathBuf,
    /// Its container.
    pub format: Format,
    /// A few words on the variant, such as "3 shards" or "version 3, gzip chunks". May be empty.
    pub variant: String,
    /// Parameters and optimizer state, in the container's order.
    pub tensors: Vec<StoredTensor>,
    /// The layers that use them, where the container is a graph.
    pub graph: Option<Graph>,
    /// What the side files and the header say about the model.
    pub settings: Settings,
    /// The LoRA adapter that changes it.
    pub adapter: Option<Adapter>,
    /// Where to look for side files such as a vocabulary, nearest first.
    pub folders: Vec<PathBuf>,
    /// The training step of these tensors.
    pub step: Option<u64>,
    /// Every finished step of the run, in ascending order.
    pub steps: Vec<u64>,
    /// Choices made while opening, such as a skipped unfinished step.
    pub notes: Vec<Diagnostic>,
    /// Why it cannot be read whole, such as a missing shard or being a manifest. Each names its file.
    pub problems: Vec<Diagnostic>,
    /// Those of the problems that lie in a side file, and not in the tensors.
    pub side_file_problems: Vec<Diagnostic>,
    /// The parameters that an old Orbax tree does not store whole. It left out chunks of zeros, so those look as lost
    /// ones do, and both read as zeros.
    pub absent_chunks: Vec<AbsentChunks>,
    /// The names in [`OpenOptions::side_files`](crate::OpenOptions::side_files).
    pub(crate) side_files: Vec<&'static str>,
    pub(crate) is_manifest: bool,
    /// Each tensor's index at the first lookup. Only a hint, as `tensors` may change.
    pub(crate) indices: OnceLock<HashMap<String, usize>>,
}

/// A parameter with chunks that are not stored.
#[derive(Clone, Debug)]
pub struct AbsentChunks {
    /// Its name.
    pub tensor: String,
    /// How many of its chunks are not stored.
    pub absent: usize,
    /// How many chunks it has in all.
    pub chunks: usize,
    /// False for a vector or a bias, which training may well leave at zero.
    pub is_matrix: bool,
}

impl Checkpoint {
    pub(crate) fn new(path: &Path, format: Format, folders: Vec<PathBuf>) -> Self {
        Self {
            path: path.to_owned(),
            format,
            variant: String::new(),
            tensors: Vec::new(),
            graph: None,
            adapter: None,
            settings: Settings::default(),
            folders,
            step: None,
            steps: Vec::new(),
            notes: Vec::new(),
            problems: Vec::new(),
            side_file_problems: Vec::new(),
            absent_chunks: Vec::new(),
            side_files: Vec::new(),
            is_manifest: false,
            indices: OnceLock::new(),
        }
    }

    /// The tensor of this name.
    pub fn get(&self, name: &str) -> Option<&StoredTensor> {
        let indices = self.indices.get_or_init(|| self.tensors.iter().map(|it| it.name.clone()).zip(0..).collect());
        let hinted = indices.get(name).and_then(|&index| self.tensors.get(index));
        hinted.into_iter().chain(&self.tensors).find(|tensor| tensor.name == name)
    }

    /// A copy in which some tensors have other names. `None` if two would have the same.
    pub fn renamed(&self, names: &HashMap<String, String>) -> Option<Self> {
        let mut copy = Self { indices: OnceLock::new(), ..self.clone() };
        for tensor in &mut copy.tensors {
            if let Some(name) = names.get(&tensor.name) {
                tensor.name.clone_from(name);
            }
        }
        let distinct = BTreeSet::from_iter(copy.tensors.iter().map(|tensor| &tensor.name)).len();
        (distinct == copy.tensors.len()).then_some(copy)
    }

    /// The tensors that are not training state.
    pub fn parameters(&self) -> impl Iterator<Item = &StoredTensor> {
        self.tensors.iter().filter(|tensor| !tensor.is_state)
    }

    /// How many elements the parameters have, if their shapes are known.
    pub fn parameter_count(&self) -> Option<u64> {
        self.parameters().try_fold(0u64, |sum, tensor| sum.checked_add(tensor.elements()?))
    }

    /// Whether it is only a list of tensors, without their data.
    pub fn is_manifest(&self) -> bool {
        self.is_manifest
    }

    /// Marks it as a manifest, with the sentence that says what running it needs.
    pub(crate) fn mark_manifest(&mut self, no_data: &str) {
        self.is_manifest = true;
        self.problems.push(Diagnostic::at(&self.path, no_data.to_owned()));
    }

    /// Refuses an output that would replace one of its files.
    pub fn check_output(&self, out: &Path) -> Result<()> {
        OwnFiles::of(self).check_output(out)
    }

    /// Whether replacing the folder `path` would take some of its files along.
    pub fn lies_in(&self, path: &Path) -> bool {
        let Ok(path) = path.canonicalize() else { return false };
        let mut own = self.tensors.iter().map(|tensor| &*tensor.path).chain([&*self.path]).collect::<Vec<_>>();
        own.dedup();
        // A link may lie in it and lead elsewhere, or the other way round.
        let places = own.into_iter().flat_map(|own| [own.to_owned(), parent(own)]);
        places.filter_map(|place| place.canonicalize().ok()).any(|place| place.starts_with(&path))
    }

    /// How much of an old Orbax tree's parameters, or of only its matrices, is not stored.
    pub fn describe_absent_chunks(&self, only_matrices: bool) -> Option<Diagnostic> {
        let tensors: Vec<_> = self.absent_chunks.iter().filter(|it| it.is_matrix || !only_matrices).collect();
        let AbsentChunks { tensor, absent, chunks, .. } = tensors.iter().max_by_key(|it| it.is_matrix)?;
        let others = match tensors.iter().map(|it| it.absent).sum::<usize>() - absent {
            0 => String::new(),
            more => format!(" (as are {more} in {} other tensors)", tensors.len() - 1),
        };
        let cause = format!(
            "{absent} of the {chunks} chunks of {tensor} are absent{others}, and read as zeros: this old Orbax tree \
             does not tell lost chunks from zeros"
        );
        Some(Diagnostic::at(&self.path, cause))
    }

    /// Refuses links out of it, where its data has no header, and so any file's bytes would pass for weights.
    pub fn check_links(&self) -> Result<()> {
        match self.format {
            Format::T5x | Format::Orbax if self.path.is_dir() => links::check_tree(&self.path),
            Format::Ncnn => self.tensors.first().map_or(Ok(()), |tensor| links::check_side_file(&tensor.path)),
            _ => Ok(()),
        }
    }

    /// The parameters' files that are missing, empty or Git LFS pointers, beyond those in
    /// [`problems`](Self::problems). Nothing is decoded, so damage within a chunk shows only when it is read.
    pub fn missing_data(&self) -> Vec<Diagnostic> {
        summarise(self.parameters().filter_map(|tensor| tensor.check_files().err()), "parameters")
    }
}

/// The first few faults, and a count of the rest: a clone without Git LFS has one for every file.
pub(crate) fn summarise(mut faults: impl Iterator<Item = Diagnostic>, things: &str) -> Vec<Diagnostic> {
    let mut first: Vec<_> = faults.by_ref().take(4).collect();
    first.extend(faults.next().map(|fault| match faults.count() {
        0 => fault,
        more => message!("{} (more {things} that cannot be read: {more})", fault).into(),
    }));
    first
}
