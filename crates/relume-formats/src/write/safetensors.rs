//! One safetensors file.

use std::io::Write;
use std::path::Path;

use relume_diagnostic::{At, Result};
use relume_tensor::Tensor;
use serde_json::{Map, json};

use super::{Entry, put};
use crate::AtomicFile;
use crate::containers::safetensors::TYPES;
use crate::error::Parsed;

/// Writes a safetensors file that holds the names, types and shapes of `layout`, through an [`AtomicFile`].
/// `next` is asked for each tensor in turn, by its index, and only one is held at a time.
pub fn write_safetensors(
    path: &Path,
    force: bool,
    layout: &[Entry],
    mut next: impl FnMut(usize) -> Result<Tensor>,
) -> Result<()> {
    let header = header(layout).at(path)?;
    let mut file = AtomicFile::create(path, force)?;
    file.write_all(&header).at(path)?;
    layout.iter().enumerate().try_for_each(|(index, entry)| put(&mut file, next(index)?, entry, path))?;
    file.commit()
}

/// Everything before the data, padded so that the data is aligned.
fn header(layout: &[Entry]) -> Parsed<Vec<u8>> {
    // transformers 4 refuses a file that does not name a framework.
    let mut entries = Map::from_iter([("__metadata__".into(), json!({"format": "pt"}))]);
    let mut start = 0usize;
    for (name, dtype, shape) in layout {
        let known = TYPES.iter().find(|(_, own)| own == dtype);
        let (stored, _) = known.ok_or_else(|| format!("tensor {name:?} is {dtype}, which safetensors cannot hold"))?;
        let end = dtype.byte_count(shape).and_then(|size| start.checked_add(size));
        let end = end.ok_or_else(|| format!("tensor {name:?} is too large"))?;
        if entries
            .insert(name.clone(), json!({"dtype": stored, "shape": shape, "data_offsets": [start, end]}))
            .is_some()
        {
            return Err(format!("the name {name:?} is used twice"));
        }
        start = end;
    }
    let mut text = serde_json::Value::Object(entries).to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    Ok([&(text.len() as u64).to_le_bytes()[..], &text].concat())
}
