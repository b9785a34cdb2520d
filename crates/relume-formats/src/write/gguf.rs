//! GGUF, version 3.

use std::io::Write;
use std::path::Path;

use relume_diagnostic::{At, Result};
use relume_tensor::DType;
use serde_json::{Map, Value};

use super::shards::runs;
use super::{Entry, Next, byte_count, create, finish, put};
use crate::containers::gguf::types;
use crate::error::Parsed;

const ALIGNMENT: usize = 32;

/// The numbers of the header's types.
const U8: u32 = 0;
const U16: u32 = 2;
const U32: u32 = 4;
const I32: u32 = 5;
const F32: u32 = 6;
const BOOL: u32 = 7;
const TEXT: u32 = 8;
const ARRAY: u32 = 9;
const U64: u32 = 10;

/// Whether GGUF can hold tensors of this type.
pub fn is_gguf_type(dtype: DType) -> bool {
    type_number(dtype).is_some()
}

fn type_number(dtype: DType) -> Option<u32> {
    (0..=30).find(|&number| types::dtype(number.into()) == Ok(dtype))
}

/// Writes a new file. The header's values get the types that llama.cpp expects: u32 and f32, and i32 in arrays.
pub fn gguf(path: &Path, header: &Map<String, Value>, layout: &[Entry], next: &mut Next<'_>) -> Result<()> {
    let mut file = create(path)?;
    file.write_all(&metadata(header, layout).at(path)?).at(path)?;
    for (index, entry) in layout.iter().enumerate() {
        put(&mut file, next(index)?, entry, path)?;
        file.write_all(&[0; ALIGNMENT][..byte_count(entry).wrapping_neg() as usize % ALIGNMENT]).at(path)?;
    }
    finish(file, path)
}

/// Writes `model-00001-of-0000N.gguf` and the other splits into a folder that exists.
pub fn gguf_splits(
    folder: &Path,
    header: &Map<String, Value>,
    layout: &[Entry],
    split_bytes: u64,
    next: &mut Next<'_>,
) -> Result<()> {
    let runs = runs(layout, split_bytes);
    runs.iter().enumerate().try_for_each(|(number, run)| {
        let mut header = if number == 0 { header.clone() } else { Map::new() };
        let place = [("split.no", number), ("split.count", runs.len()), ("split.tensors.count", layout.len())];
        header.extend(place.map(|(key, value)| (key.into(), value.into())));
        let path = folder.join(format!("model-{:05}-of-{:05}.gguf", number + 1, runs.len()));
        gguf(&path, &header, &layout[run.clone()], &mut |index| next(run.start + index))
    })
}

/// Everything before the data.
fn metadata(header: &Map<String, Value>, layout: &[Entry]) -> Parsed<Vec<u8>> {
    let mut out = b"GGUF\x03\0\0\0".to_vec();
    out.extend([layout.len(), header.len()].into_iter().flat_map(|count| (count as u64).to_le_bytes()));
    for (key, value) in header {
        let items = (key == "tokenizer.ggml.precompiled_charsmap").then_some(U8);
        let kind = match &**key {
            "split.no" | "split.count" => U16,
            "split.tensors.count" => I32,
            _ => kind_of(value),
        };
        put_text(&mut out, key);
        out.extend(kind.to_le_bytes());
        put_value(&mut out, (kind, items), value).ok_or_else(|| format!("GGUF cannot hold the value of {key:?}"))?;
    }
    let mut offset = 0u64;
    for entry @ (name, dtype, shape) in layout {
        let number =
            type_number(*dtype).ok_or_else(|| format!("tensor {name:?} is {dtype}, which GGUF cannot hold"))?;
        put_text(&mut out, name);
        out.extend((shape.len() as u32).to_le_bytes());
        out.extend(shape.iter().rev().flat_map(|&size| (size as u64).to_le_bytes()));
        out.extend(number.to_le_bytes());
        out.extend(offset.to_le_bytes());
        let end = offset.checked_add(byte_count(entry)).and_then(|end| end.checked_next_multiple_of(ALIGNMENT as u64));
        offset = end.ok_or_else(|| format!("tensor {name:?} is too large"))?;
    }
    out.resize(out.len().next_multiple_of(ALIGNMENT), 0);
    Ok(out)
}

fn kind_of(value: &Value) -> u32 {
    match value {
        Value::Bool(_) => BOOL,
        Value::Array(_) => ARRAY,
        Value::Number(number) if number.is_f64() => F32,
        Value::Number(number) => number.as_u64().map_or(I32, |whole| if whole > u32::MAX.into() { U64 } else { U32 }),
        _ => TEXT,
    }
}

fn put_text(out: &mut Vec<u8>, text: &str) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text.as_bytes());
}

/// An array's items have the type `of_items`, or else that of the first.
fn put_value(out: &mut Vec<u8>, (kind, of_items): (u32, Option<u32>), value: &Value) -> Option<()> {
    match kind {
        // llama.cpp's older converters wrote these bytes as signed.
        U8 => out.push(value.as_i64()? as u8),
        U16 => out.extend(u16::try_from(value.as_u64()?).ok()?.to_le_bytes()),
        U32 => out.extend(u32::try_from(value.as_u64()?).ok()?.to_le_bytes()),
        I32 => out.extend(i32::try_from(value.as_i64()?).ok()?.to_le_bytes()),
        U64 => out.extend(value.as_u64()?.to_le_bytes()),
        F32 => out.extend((value.as_f64()? as f32).to_le_bytes()),
        BOOL => out.push(value.as_bool()?.into()),
        TEXT => put_text(out, value.as_str()?),
        _ => {
            let items = value.as_array()?;
            let first = items.first().map(kind_of).map_or(TEXT, |kind| if kind == U32 { I32 } else { kind });
            let kind = of_items.unwrap_or(first);
            out.extend(kind.to_le_bytes());
            out.extend((items.len() as u64).to_le_bytes());
            items.iter().try_for_each(|item| put_value(out, (kind, None), item))?;
        }
    }
    Some(())
}
