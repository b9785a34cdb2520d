//! The layout of a Hugging Face folder, whatever its weights are in: one file, or shards with an index.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use relume_diagnostic::{At, Diagnostic, Result};

use crate::checkpoint::summarise;
use crate::encodings::json;
use crate::error::Parsed;
use crate::files::folder::{FileHeader, Folder, entries};
use crate::files::map::MappedFile;
use crate::files::paths::{self, is_present};
use crate::stored::{Source, first_absence};
use crate::{Checkpoint, Format, StoredTensor, limits};

const INDEX: &str = ".index.json";

/// What training saves beside a model, in the same containers.
const TRAINER_FILES: [&str; 6] =
    ["training_args.", "optimizer.", "scheduler.", "scaler.", "rng_state", "adapter_model."];

/// A name such as `model-00002-of-00003.safetensors`.
pub struct ShardName<'a> {
    stem: &'a str,
    pub count: usize,
    extension: &'a str,
}

impl<'a> ShardName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let five_digits = |text: &str| text.parse::<usize>().ok().filter(|&number| text.len() == 5 && number > 0);
        let (rest, extension) = name.rsplit_once('.')?;
        let (rest, count) = rest.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let count = five_digits(count)?;
        (five_digits(number)? <= count).then_some(Self { stem, count, extension })
    }

    /// The names of the whole set.
    pub fn all(&self) -> impl Iterator<Item = String> {
        (1..=self.count).map(|number| format!("{}-{number:05}-of-{:05}.{}", self.stem, self.count, self.extension))
    }
}

/// The name of the weights that `name` is the index of, or `name` itself.
pub fn without_index(name: &str) -> &str {
    name.strip_suffix(INDEX).unwrap_or(name)
}

/// The file of the usual name or its index, else every index, else every file or set of shards.
pub fn find(folder: &Folder, usual: &str, claims: fn(&FileHeader) -> bool) -> Vec<PathBuf> {
    let is_of_trainer = |file: &FileHeader| TRAINER_FILES.iter().any(|start| file.name.starts_with(start));
    let files: Vec<_> = folder.files.iter().filter(|file| claims(file) && !is_of_trainer(file)).collect();
    if let Some(file) = files.iter().find(|file| without_index(&file.name) == usual) {
        return vec![file.path.clone()];
    }
    let has_index = files.iter().any(|file| file.name.ends_with(INDEX));
    one_per_set(files.into_iter().filter(|file| file.name.ends_with(INDEX) == has_index))
}

/// The paths of these files, but only the first of each set of numbered shards.
pub fn one_per_set<'a>(files: impl Iterator<Item = &'a FileHeader>) -> Vec<PathBuf> {
    let mut sets = HashSet::new();
    let is_new = |file: &&'a FileHeader| ShardName::parse(&file.name).is_none_or(|set| sets.insert(set.all().next()));
    files.filter(is_new).map(|file| file.path.clone()).collect()
}

/// Maps a shard, with a word on one that is missing.
pub fn map(path: &Path) -> Result<MappedFile> {
    if is_present(path) {
        MappedFile::open(path)
    } else {
        Err(Diagnostic::at(path, "this shard is missing; download or copy the whole checkpoint"))
    }
}

/// Lists the tensors of one file.
pub type List = fn(&MappedFile) -> Parsed<Vec<StoredTensor>>;

/// The names of the tensors in each shard, as far as an index tells.
type Contents = BTreeMap<PathBuf, Vec<String>>;

/// Opens a lone file, an index, or the set that a shard belongs to.
pub fn open(path: &Path, format: Format, list: List) -> Result<Checkpoint> {
    let folder = paths::parent(path);
    let mut checkpoint = Checkpoint::new(path, format, vec![folder.clone()]);
    if let Some(contents) = contents(path, &folder)? {
        checkpoint.path = folder;
        add_shards(&mut checkpoint, &contents, list);
    } else {
        checkpoint.tensors = MappedFile::open(path)?.parse(list)?;
        checkpoint.problems.extend(first_absence(&checkpoint.tensors));
    }
    checkpoint.load_json_settings();
    super::adapter::attach_beside(&mut checkpoint, path);
    Ok(checkpoint)
}

fn add_shards(checkpoint: &mut Checkpoint, contents: &Contents, list: List) {
    let indexed: HashSet<_> = contents.values().flatten().collect();
    let mut faults = Vec::new();
    for (shard, names) in contents {
        let (mut listed, fault) = list_shard(shard, names, list);
        // Where a tensor is in several shards, the index says which counts.
        let own: HashSet<_> = names.iter().collect();
        listed.retain(|tensor| own.contains(&tensor.name) || !indexed.contains(&tensor.name));
        checkpoint.tensors.extend(listed);
        faults.extend(fault);
    }
    checkpoint.variant = format!("{} shard{}", contents.len(), if contents.len() == 1 { "" } else { "s" });
    checkpoint.problems = summarise(faults.into_iter(), "shards");
}

/// A shard's tensors, with those it should have and does not as names without data, and what is wrong with it.
fn list_shard(shard: &Path, names: &[String], list: List) -> (Vec<StoredTensor>, Option<Diagnostic>) {
    let (mut fault, mut tensors) = match map(shard).and_then(|file| file.parse(list)) {
        Ok(tensors) => (first_absence(&tensors), tensors),
        Err(error) => (Some(error), Vec::new()),
    };
    let found: HashSet<_> = tensors.iter().map(|tensor| &tensor.name).collect();
    let absent: Vec<_> = names.iter().filter(|name| !found.contains(name)).collect();
    if let Some(first) = absent.first() {
        let lacks = || Diagnostic::at(shard, format!("it lacks tensor {first:?}, which the index places in it"));
        let (path, reason) = (Arc::from(shard), Source::Absent(fault.get_or_insert_with(lacks).explanation()));
        tensors.extend(absent.into_iter().map(|name| StoredTensor::named(name.clone(), &path, reason.clone())));
    }
    (tensors, fault)
}

fn contents(path: &Path, folder: &Path) -> Result<Option<Contents>> {
    let name = paths::name(path);
    if name.ends_with(INDEX) {
        return read_index(path, folder).map(Some);
    }
    let numbered = ShardName::parse(&name);
    let own_index = numbered.as_ref().map(|set| format!("{}.{}{INDEX}", set.stem, set.extension));
    for index in entries(folder).unwrap_or_default().iter().filter(|entry| paths::name(entry).ends_with(INDEX)) {
        match read_index(index, folder) {
            Ok(contents) if contents.contains_key(&folder.join(&*name)) => return Ok(Some(contents)),
            Err(error) if own_index.as_deref() == Some(&paths::name(index)) => return Err(error),
            _ => {}
        }
    }
    Ok(numbered.map(|set| set.all().map(|name| (folder.join(name), Vec::new())).collect()))
}

fn read_index(path: &Path, folder: &Path) -> Result<Contents> {
    let index = json::read_object(path)?;
    let map = index.get("weight_map").and_then(|map| map.as_object()).filter(|map| !map.is_empty());
    let map = map.ok_or_else(|| Diagnostic::at(path, "it has no weight_map, so it is not an index of shards"))?;
    if map.len() > limits::TENSORS {
        return Err(Diagnostic::at(path, format!("it has over {} tensors", limits::TENSORS)));
    }
    let mut contents = Contents::new();
    for (tensor, shard) in map {
        let shard =
            shard.as_str().ok_or_else(|| Diagnostic::at(path, format!("it names no file for tensor {tensor:?}")))?;
        contents.entry(paths::inside(folder, shard).at(path)?).or_default().push(tensor.clone());
    }
    Ok(contents)
}
