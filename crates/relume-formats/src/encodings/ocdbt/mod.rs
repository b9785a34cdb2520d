//! OCDBT, TensorStore's sorted map of byte strings: a b-tree inside append-only data files.

mod wire;

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use relume_diagnostic::{At, Diagnostic, Result};
use relume_tensor::Bytes;

use self::wire::{Budget, DAMAGED, Records};
use super::cursor::Cursor;
use crate::error::Parsed;
use crate::files::folder::{FileHeader, entries};
use crate::files::map::MappedFile;
use crate::files::{impostor, paths};

pub const MANIFEST: &str = "manifest.ocdbt";

/// Every key of the newest version.
pub struct Database {
    pub manifest: PathBuf,
    values: HashMap<Vec<u8>, Value>,
}

/// A range of a data file, or bytes that lay in a node of it.
pub struct Value {
    pub file: Arc<Path>,
    pub length: u64,
    place: Place,
}

enum Place {
    Inline(Bytes),
    Offset(u64),
}

impl Place {
    fn offset(&self) -> Option<u64> {
        if let Self::Offset(offset) = self { Some(*offset) } else { None }
    }
}

impl Value {
    /// Checks that its file is there, and long enough.
    pub fn check(&self) -> Result<()> {
        let Some(offset) = self.place.offset() else { return Ok(()) };
        if !paths::is_present(&self.file) {
            return Err(Diagnostic::at(&self.file, "this data file is missing; download or copy the whole checkpoint"));
        }
        let size = paths::open_file(&self.file)?.metadata().at(&self.file)?.len();
        if size < impostor::POINTER_BYTES && impostor::is_lfs_pointer(&FileHeader::of(&self.file).start) {
            return Err(Diagnostic::at(&self.file, impostor::LFS_POINTER));
        }
        match offset.checked_add(self.length) {
            Some(end) if end <= size => Ok(()),
            _ => Err(Diagnostic::at(&self.file, impostor::CUT_SHORT)),
        }
    }

    pub fn read(&self) -> Result<Bytes> {
        self.check()?;
        match self.place {
            Place::Inline(ref bytes) => Ok(bytes.clone()),
            Place::Offset(offset) => MappedFile::open(&self.file)?
                .range(offset as usize, self.length as usize)
                .ok_or_else(|| Diagnostic::at(&self.file, impostor::CUT_SHORT)),
        }
    }
}

/// A node that is yet to be read.
struct Node {
    bytes: Value,
    height: u8,
    /// Starts each of its keys.
    prefix: Vec<u8>,
    /// Starts each of its files' paths.
    base: Vec<u8>,
}

/// A data file, with the base that nodes in it inherit. The path is a sentence if it cannot be used.
type DataFile = (Parsed<Arc<Path>>, Vec<u8>);

struct Walk<'a> {
    folder: &'a Path,
    budget: Budget,
    pending: Vec<Node>,
    values: HashMap<Vec<u8>, Value>,
}

impl Database {
    pub fn open(folder: &Path) -> Result<Self> {
        let mut walk = Walk { folder, budget: Budget::new(), pending: Vec::new(), values: HashMap::new() };
        let mut manifest = folder.join(MANIFEST);
        if !paths::is_present(&manifest) {
            return Err(Diagnostic::at(
                manifest,
                "the index of the arrays is missing; download or copy the whole checkpoint",
            ));
        }
        let mut keys = MappedFile::open(&manifest)?.parse(|file| walk.manifest(&file.bytes))?;
        if keys.is_none() {
            manifest = numbered_manifest(folder)?.unwrap_or(manifest);
            keys = MappedFile::open(&manifest)?.parse(|file| walk.manifest(&file.bytes))?;
        }
        let keys =
            keys.ok_or_else(|| Diagnostic::at(&manifest, "the numbered manifest that it stands for is missing"))?;
        let mut seen = HashSet::new();
        while let Some(node) = walk.pending.pop() {
            if !seen.insert((node.bytes.file.clone(), node.bytes.place.offset())) {
                return Err(Diagnostic::at(
                    &node.bytes.file,
                    "its tree reaches one node twice; download or copy it again",
                ));
            }
            walk.node(&node.bytes.read()?, &node).at(&node.bytes.file)?;
        }
        if walk.values.len() as u64 != keys {
            let message = format!("it counts {keys} keys, and its tree has {}; copy it again", walk.values.len());
            return Err(Diagnostic::at(manifest, message));
        }
        Ok(Self { manifest, values: walk.values })
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.values.get(key.as_bytes())
    }
}

impl fmt::Debug for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} keys", self.values.len())
    }
}

fn numbered_manifest(folder: &Path) -> Result<Option<PathBuf>> {
    let is_number = |digits: &str| digits.len() == 16 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    Ok(entries(folder)?.into_iter().rfind(|path| paths::name(path).strip_prefix("manifest.").is_some_and(is_number)))
}

impl Walk<'_> {
    /// Queues the newest root and returns its count of keys, unless the versions are in a numbered manifest.
    fn manifest(&mut self, bytes: &[u8]) -> Parsed<Option<u64>> {
        let body = wire::unwrap(bytes, wire::MANIFEST, &mut self.budget)?;
        let mut records = Records { cursor: Cursor(&body) };
        let (_uuid, _kind, _size_limits) = (records.cursor.take(16)?, records.number()?, records.column(2)?);
        let (_arity, compression) = (records.cursor.byte()?, records.number()?);
        let _level = records.cursor.take(if compression == 0 { 0 } else { 4 })?;
        if records.cursor.0.is_empty() {
            return Ok(None);
        }
        let files = self.files(&mut records, &[])?;
        let count = records.count(&mut self.budget)?;
        let (_generations, heights) = (records.column(count)?, records.cursor.take(count)?);
        let (indices, offsets, lengths) = (records.column(count)?, records.column(count)?, records.column(count)?);
        let (keys, last) = (records.column(count)?, count.checked_sub(1).ok_or(DAMAGED)?);
        if keys[last] > 0 {
            let (bytes, base) = range(&files, indices[last], offsets[last], lengths[last])?;
            self.pending.push(Node { bytes, height: heights[last], prefix: Vec::new(), base: base.to_vec() });
        }
        Ok(Some(keys[last]))
    }

    fn node(&mut self, bytes: &[u8], node: &Node) -> Parsed<()> {
        let body = Bytes::new(wire::unwrap(bytes, wire::NODE, &mut self.budget)?);
        let mut records = Records { cursor: Cursor(&body) };
        if records.cursor.byte()? != node.height {
            return Err(DAMAGED.into());
        }
        let files = self.files(&mut records, &node.base)?;
        let count = records.count(&mut self.budget)?;
        let keys = records.strings(count, &node.prefix, node.height > 0, &mut self.budget)?;

        if let Some(height) = node.height.checked_sub(1) {
            let (indices, offsets, lengths) = (records.column(count)?, records.column(count)?, records.column(count)?);
            for (child, (key, inherited)) in keys.iter().enumerate() {
                let (bytes, base) = range(&files, indices[child], offsets[child], lengths[child])?;
                self.budget.spend(base.len())?;
                self.pending.push(Node { bytes, height, prefix: key[..*inherited].to_vec(), base: base.to_vec() });
            }
            return Ok(());
        }
        let (lengths, kinds) = (records.column(count)?, records.column(count)?);
        let indirect = kinds.iter().filter(|&&kind| kind != 0).count();
        let mut places = records.column(indirect)?.into_iter().zip(records.column(indirect)?);
        for (((key, _), length), kind) in keys.into_iter().zip(lengths).zip(kinds) {
            let value = if let Some((index, offset)) = (kind != 0).then(|| places.next()).flatten() {
                range(&files, index, offset, length)?.0
            } else {
                let start = body.len() - records.cursor.0.len();
                let bytes = body.slice(start..start + records.cursor.take(length)?.len()).ok_or(DAMAGED)?;
                Value { file: node.bytes.file.clone(), length, place: Place::Inline(bytes) }
            };
            self.values.insert(key, value);
        }
        Ok(())
    }

    fn files(&mut self, records: &mut Records<'_>, base: &[u8]) -> Parsed<Vec<DataFile>> {
        let count = records.count(&mut self.budget)?;
        let file = |(name, inherited): (Vec<u8>, usize)| {
            let path =
                str::from_utf8(&name).map_err(|_| DAMAGED.into()).and_then(|name| paths::inside(self.folder, name));
            (path.map(Arc::from), name[..inherited].to_vec())
        };
        Ok(records.strings(count, base, true, &mut self.budget)?.into_iter().map(file).collect())
    }
}

/// A range of the file at `index` of a table, and the base for a node that lies there.
fn range(files: &[DataFile], index: u64, offset: u64, length: u64) -> Parsed<(Value, &[u8])> {
    let (file, base) = usize::try_from(index).ok().and_then(|index| files.get(index)).ok_or(DAMAGED)?;
    Ok((Value { file: file.clone()?, length, place: Place::Offset(offset) }, base))
}
