//! Lists a tree's leaves, each of which is in the aggregate file or is a zarr array.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use relume_diagnostic::{At, Diagnostic, Result, message};
use relume_tensor::element_count;

use super::layout::PROCESS_PREFIX;
use super::metadata::{self, Kind, Metadata};
use super::{AGGREGATE, sharding};
use crate::checkpoint::summarise;
use crate::encodings::msgpack::Value;
use crate::encodings::ocdbt::{self, Database};
use crate::encodings::tree;
use crate::encodings::zarr::{self, Location, Store};
use crate::error::Parsed;
use crate::files::folder::entries;
use crate::files::map::MappedFile;
use crate::files::paths::{self, is_present};
use crate::stored::Source;
use crate::{AbsentChunks, Checkpoint, StoredTensor, limits};

/// A leaf's name, and its tensor or why that cannot be read.
type Listed = (String, Result<StoredTensor>);

/// Gives `checkpoint` the tensors of the tree in `folder`.
pub fn list(checkpoint: &mut Checkpoint, folder: &Path) -> Result<()> {
    let metadata = Metadata::read(folder)?;
    let mut arrays = Arrays::new(folder, metadata.as_ref(), &mut checkpoint.notes);
    let listed = match &metadata {
        Some(metadata) => by_metadata(metadata, &mut arrays, &mut checkpoint.notes),
        None => by_aggregate(&mut arrays)?,
    };
    for (name, tensor) in listed {
        let absent = |error: Diagnostic| {
            StoredTensor::named(name, &error.path().unwrap_or(folder).into(), Source::Absent(error.explanation()))
        };
        tree::push(&mut checkpoint.tensors, tensor.unwrap_or_else(absent)).at(folder)?;
    }
    let is_aggregated = checkpoint.tensors.iter().any(|tensor| tensor.path.ends_with(AGGREGATE));
    let kinds = is_aggregated.then_some("aggregate file".to_owned()).into_iter().chain(arrays.kinds);
    checkpoint.variant = kinds.collect::<Vec<_>>().join(", ");
    Ok(())
}

/// The parameters that could not be listed. One damaged file is named once.
pub fn problems(checkpoint: &Checkpoint) -> Vec<Diagnostic> {
    let mut seen = BTreeSet::new();
    let faults = checkpoint.parameters().filter(|tensor| matches!(tensor.source, Source::Absent(_)));
    summarise(
        faults.filter_map(|tensor| tensor.read().err()).filter(|fault| seen.insert(fault.to_string())),
        "parameters",
    )
}

pub fn absent_chunks(tensor: &StoredTensor) -> Option<AbsentChunks> {
    let zarr::ChunkCount { absent, all: chunks } = tensor.absent_chunks()?;
    let axes = tensor.shape.iter().flatten().filter(|&&size| size > 1).count();
    let is_matrix = axes > 1 && !tensor.name.ends_with("bias");
    Some(AbsentChunks { tensor: tensor.name.clone(), absent, chunks, is_matrix })
}

/// Whether anything in `folder` is data of this tree. If not, its `_METADATA` is a manifest.
pub fn has_data(folder: &Path, metadata: &Metadata) -> bool {
    let has_array =
        |leaf: &metadata::Leaf| paths::inside(folder, &leaf.keys.join(".")).is_ok_and(|array| array.is_dir());
    is_present(&folder.join(AGGREGATE)) || has_database(folder) || metadata.leaves.iter().any(has_array)
}

/// True also where only the manifest is lost, so that it is reported.
fn has_database(folder: &Path) -> bool {
    let is_of_process = |entry: &std::path::PathBuf| paths::name(entry).starts_with(PROCESS_PREFIX);
    is_present(&folder.join(ocdbt::MANIFEST)) || entries(folder).is_ok_and(|all| all.iter().any(is_of_process))
}

fn by_metadata(metadata: &Metadata, arrays: &mut Arrays<'_>, notes: &mut Vec<Diagnostic>) -> Vec<Listed> {
    let path = arrays.folder.join(AGGREGATE);
    let aggregated = std::cell::LazyCell::new(|| -> Result<HashMap<_, _>> {
        Ok(aggregate(&path, &|_, _| Ok(None))?.into_iter().map(|tensor| (tensor.name.clone(), tensor)).collect())
    });
    let mut listed = Vec::new();
    for leaf in metadata.leaves.iter().filter(|leaf| leaf.kind != Kind::NotATensor) {
        let name = leaf.keys.join("/");
        let tensor = if leaf.is_aggregated {
            let lacks =
                || Diagnostic::at(&path, format!("it lacks the tensor {name:?}, which {} lists", metadata::NAME));
            aggregated.as_ref().map_err(Diagnostic::clone).and_then(|all| all.get(&name).cloned().ok_or_else(lacks))
        } else {
            arrays.open(&name, &leaf.keys.join("."))
        };
        match tensor {
            Err(error) if leaf.kind == Kind::Custom => {
                notes.push(Diagnostic::note(message!("Left out {name:?}, which a custom handler saved ({}).", error)));
            }
            _ => listed.push((name, tensor)),
        }
    }
    listed
}

/// Before there was `_METADATA`, the aggregate file gave the tree, with placeholders for the zarr arrays.
fn by_aggregate(arrays: &mut Arrays<'_>) -> Result<Vec<Listed>> {
    let path = arrays.folder.join(AGGREGATE);
    if !is_present(&path) {
        let message = "the file that names the arrays is missing; download or copy the whole checkpoint";
        return Err(Diagnostic::at(arrays.folder.join(metadata::NAME), message));
    }
    let (file, placeholders) = (Arc::from(&*path), std::cell::RefCell::new(HashMap::new()));
    let tensors = aggregate(&path, &|name, node| {
        if !node.get("driver").is_nil() && !node.get("kvstore").is_nil() {
            return Err("it has no version, so it is from the first T5X or Orbax, which are not supported".into());
        }
        let Some(stored) = node.text().and_then(|text| text.strip_prefix("PLACEHOLDER://")) else { return Ok(None) };
        placeholders.borrow_mut().insert(name.to_owned(), stored.to_owned());
        Ok(Some(StoredTensor::named(name.into(), &file, Source::Absent("".into()))))
    })?;
    let placeholders = placeholders.into_inner();
    let resolve = |tensor: StoredTensor| match placeholders.get(&tensor.name) {
        Some(stored) => (tensor.name.clone(), arrays.open(&tensor.name, stored)),
        None => (tensor.name.clone(), Ok(tensor)),
    };
    Ok(tensors.into_iter().map(resolve).collect())
}

fn aggregate(path: &Path, reference: &tree::Reference) -> Result<Vec<StoredTensor>> {
    if !is_present(path) {
        return Err(Diagnostic::at(
            path,
            "the file that holds the tensors is missing; download or copy the whole checkpoint",
        ));
    }
    MappedFile::open(path)?.parse(|file| -> Parsed<_> {
        match Value::parse(&file.bytes)? {
            root @ (Value::Map(_) | Value::List(_)) => tree::tensors(file, &root, reference),
            _ => Err("it is not a tree of arrays; download or copy it again".into()),
        }
    })
}

/// The zarr arrays of one tree.
struct Arrays<'a> {
    folder: &'a Path,
    database: Option<Result<Arc<Database>>>,
    is_sparse: bool,
    /// The chunks of the arrays so far.
    chunks: usize,
    partitions: sharding::Partitions,
    /// The ways of storing that were met, in words.
    kinds: BTreeSet<String>,
}

impl<'a> Arrays<'a> {
    fn new(folder: &'a Path, metadata: Option<&Metadata>, notes: &mut Vec<Diagnostic>) -> Self {
        let partitions = sharding::Partitions::read(folder).unwrap_or_else(|error| {
            notes.push(Diagnostic::note(message!("The partitioning is unknown ({}).", error)));
            sharding::Partitions::default()
        });
        // Where the manifest is lost, the folder of data files still shows that there was one.
        let data = folder.join("d");
        let is_array = zarr::HEADERS.iter().any(|header| is_present(&data.join(header)));
        let uses_ocdbt = has_database(folder) || (data.is_dir() && !is_array);
        let database = uses_ocdbt.then(|| Database::open(folder).map(Arc::new));
        let is_sparse = metadata.is_none_or(|it| it.is_sparse);
        Self { folder, database, is_sparse, chunks: 0, partitions, kinds: BTreeSet::new() }
    }

    fn open(&mut self, name: &str, stored_name: &str) -> Result<StoredTensor> {
        let (store, path) = match &self.database {
            Some(database) => (Store::Database(database.clone()?, stored_name.into()), Arc::from(self.folder)),
            None => {
                let path = Arc::<Path>::from(paths::inside(self.folder, stored_name).at(self.folder)?);
                (Store::Folder(path.clone()), path)
            }
        };
        let location = Location { store, is_sparse: self.is_sparse };
        let header = zarr::Array::open(&location)?.header;
        self.chunks = self.chunks.saturating_add(element_count(&header.grid()).unwrap_or(usize::MAX));
        // Any other array ends at its first missing chunk.
        if self.is_sparse && header.fills_with_zeros && self.chunks > limits::CHUNKS {
            return Err(Diagnostic::at(self.folder, format!("its arrays have over {} chunks", limits::CHUNKS)));
        }
        let place = if self.database.is_some() { " in OCDBT" } else { "" };
        self.kinds.insert(format!("zarr v{}{place}", header.version));
        let partition = self.partitions.of(stored_name, header.shape.len());
        let tensor =
            StoredTensor::new(name.into(), header.dtype, header.shape, &path, Source::Zarr(location)).at(&path)?;
        Ok(StoredTensor { chunks: Some(header.chunk), partition, ..tensor })
    }
}
