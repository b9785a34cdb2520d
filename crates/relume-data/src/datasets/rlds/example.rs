//! One record: a `tf.train.Example`, of which only the keys that are asked for are decoded.

use std::collections::HashMap;
use std::path::Path;

use bytes::Bytes;
use libdeflater::Decompressor;
use prost::{Message, Oneof};
use relume_diagnostic::{Diagnostic, Result};

use super::features::Encoding;
use crate::datasets::pictures::Stored;
use crate::datasets::{Column, Feature, FeatureKind, MOST_NUMBERS, Pictures, mismatch};

pub struct Example<'a> {
    lists: HashMap<String, Bytes>,
    path: &'a Path,
    episode: usize,
}

impl<'a> Example<'a> {
    pub fn parse(record: Vec<u8>, path: &'a Path, episode: usize) -> Result<Self> {
        let example = ExampleProto::decode(Bytes::from(record)).map_err(|cause| malformed(path, episode, &cause))?;
        Ok(Self { lists: example.features.unwrap_or_default().feature, path, episode })
    }

    /// How many steps a key has, and their values.
    pub fn column(&self, feature: &Feature, encoding: Encoding) -> Result<(usize, Column)> {
        let mismatch = |found: &str| mismatch(self.path, self.episode, feature, found);
        let list = self.lists.get(&feature.key).ok_or_else(|| mismatch("is missing"))?.clone();
        let list = FeatureProto::decode(list).map_err(|cause| malformed(self.path, self.episode, &cause))?.list;
        let pictures = |stored| {
            let (path, episode, key) = (self.path.into(), self.episode, feature.key.clone());
            Column::Pictures(Pictures { stored, path, episode, key })
        };
        let (is_float, size) = (feature.dtype.starts_with("float"), feature.size());
        let is_bytes = feature.kind == FeatureKind::Text || encoding != Encoding::Plain;
        let (count, numbers) = match list.unwrap_or_else(|| List::empty(is_bytes, is_float)) {
            List::Bytes(BytesList { value }) if feature.kind == FeatureKind::Text => {
                let texts = value.iter().map(|text| String::from_utf8_lossy(text).into());
                return Ok((value.len(), Column::Texts(texts.collect())));
            }
            List::Bytes(BytesList { value }) if encoding == Encoding::File => {
                return Ok((value.len(), pictures(Stored::Files(value))));
            }
            List::Bytes(BytesList { value }) if is_bytes => {
                let raw = unpack(&value, feature, encoding).map_err(mismatch)?;
                if feature.kind == FeatureKind::Picture {
                    return Ok((value.len(), pictures(raw_pictures(raw, feature))));
                }
                (value.len() * size, numbers(&raw, &feature.dtype))
            }
            List::Floats(FloatList { value }) if !is_bytes && is_float => {
                (value.len(), Column::Floats(value.into_iter().map(f64::from).collect()))
            }
            List::Integers(Int64List { value }) if !is_bytes && feature.kind == FeatureKind::Picture => {
                (value.len(), pictures(raw_pictures(value.into_iter().map(|byte| byte as u8).collect(), feature)))
            }
            List::Integers(Int64List { value }) if !is_bytes && !is_float => (value.len(), Column::Integers(value)),
            _ => return Err(mismatch("is of another type")),
        };
        if count % size == 0 {
            Ok((count / size, numbers))
        } else {
            Err(mismatch(&format!("has {count} numbers in all")))
        }
    }
}

fn malformed(path: &Path, episode: usize, cause: &prost::DecodeError) -> Diagnostic {
    Diagnostic::at(path, format!("the record of episode {episode} is not a tf.train.Example ({cause})"))
}

fn raw_pictures(rgb: Vec<u8>, feature: &Feature) -> Stored {
    Stored::Raw { rgb, size: [feature.shape[0] as usize, feature.shape[1] as usize] }
}

/// The size of one number, for the types that are read.
pub fn bytes_of(dtype: &str) -> Option<usize> {
    match dtype {
        "bool" | "int8" | "uint8" => Some(1),
        "int16" | "uint16" | "float16" => Some(2),
        "int32" | "uint32" | "float32" => Some(4),
        "int64" | "uint64" | "float64" => Some(8),
        _ => None,
    }
}

/// The raw numbers of all the steps.
fn unpack(entries: &[Bytes], feature: &Feature, encoding: Encoding) -> std::result::Result<Vec<u8>, &'static str> {
    // A picture's bytes are not widened, so there may be more of them.
    let most = if feature.kind == FeatureKind::Picture { 8 * MOST_NUMBERS } else { MOST_NUMBERS };
    if entries.len().saturating_mul(feature.size()) > most {
        return Err("is over the limit for an episode");
    }
    let size = feature.size() * bytes_of(&feature.dtype).expect("only these types are numbers");
    let (mut raw, mut decompressor) = (Vec::new(), Decompressor::new());
    for entry in entries {
        let start = raw.len();
        if encoding == Encoding::Bytes {
            raw.extend_from_slice(entry);
        // Deflate expands by at most 1032 times.
        } else if size / 1032 <= entry.len() {
            raw.resize(start + size, 0);
            let written = decompressor.zlib_decompress(entry, &mut raw[start..]).unwrap_or(0);
            raw.truncate(start + written);
        }
        if raw.len() != start + size {
            return Err("has a step of another size");
        }
    }
    Ok(raw)
}

fn numbers(raw: &[u8], dtype: &str) -> Column {
    fn each<const N: usize, T>(raw: &[u8], read: impl Fn([u8; N]) -> T) -> Vec<T> {
        raw.as_chunks().0.iter().copied().map(read).collect()
    }
    match dtype {
        "float16" => Column::Floats(each(raw, |bytes| half::f16::from_le_bytes(bytes).into())),
        "float32" => Column::Floats(each(raw, |bytes| f32::from_le_bytes(bytes).into())),
        "float64" => Column::Floats(each(raw, f64::from_le_bytes)),
        "int8" => Column::Integers(each(raw, |bytes| i8::from_le_bytes(bytes).into())),
        "int16" => Column::Integers(each(raw, |bytes| i16::from_le_bytes(bytes).into())),
        "uint16" => Column::Integers(each(raw, |bytes| u16::from_le_bytes(bytes).into())),
        "int32" => Column::Integers(each(raw, |bytes| i32::from_le_bytes(bytes).into())),
        "uint32" => Column::Integers(each(raw, |bytes| u32::from_le_bytes(bytes).into())),
        "int64" | "uint64" => Column::Integers(each(raw, i64::from_le_bytes)),
        _ => Column::Integers(each(raw, |[byte]| byte.into())),
    }
}

#[derive(Message)]
struct ExampleProto {
    #[prost(message, optional, tag = 1)]
    features: Option<FeaturesProto>,
}

#[derive(Message)]
struct FeaturesProto {
    /// Each a [`FeatureProto`], still encoded.
    #[prost(map = "string, bytes", tag = 1)]
    feature: HashMap<String, Bytes>,
}

#[derive(Message)]
struct FeatureProto {
    #[prost(oneof = "List", tags = "1, 2, 3")]
    list: Option<List>,
}

#[derive(Oneof)]
enum List {
    #[prost(message, tag = 1)]
    Bytes(BytesList),
    #[prost(message, tag = 2)]
    Floats(FloatList),
    #[prost(message, tag = 3)]
    Integers(Int64List),
}

impl List {
    /// A list with no values may not say its type.
    fn empty(is_bytes: bool, is_float: bool) -> Self {
        match (is_bytes, is_float) {
            (true, _) => Self::Bytes(BytesList::default()),
            (false, true) => Self::Floats(FloatList::default()),
            (false, false) => Self::Integers(Int64List::default()),
        }
    }
}

#[derive(Message)]
struct BytesList {
    #[prost(bytes = "bytes", repeated, tag = 1)]
    value: Vec<Bytes>,
}

#[derive(Message)]
struct FloatList {
    #[prost(float, repeated, tag = 1)]
    value: Vec<f32>,
}

#[derive(Message)]
struct Int64List {
    #[prost(int64, repeated, tag = 1)]
    value: Vec<i64>,
}
