//! `features.json`: the shapes and types that the records lack.

use std::collections::HashMap;
use std::path::Path;

use relume_diagnostic::{At, Diagnostic, Result};
use relume_formats::limits::NAME_BYTES;
use relume_formats::read_json;
use serde_json::Value;

use super::integer;
use crate::datasets::{Feature, FeatureKind};

/// How a key's values lie in a record.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    /// One flat list of numbers or texts.
    Plain,
    /// An entry of raw numbers for each step.
    Bytes,
    /// The same, compressed.
    Zlib,
    /// A picture's file for each step.
    File,
}

pub fn read(path: &Path) -> Result<(Vec<Feature>, HashMap<String, Encoding>)> {
    let (root, mut leaves) = (Value::Object(read_json(path)?), Vec::new());
    if root["featuresDict"].is_null() {
        return Err(Diagnostic::at(path, "it is not in the form that current releases of TensorFlow Datasets write")
            .remedy("build the dataset again with tensorflow-datasets 4.9 or later"));
    }
    flatten(&root, "", 0, &mut leaves).at(path)?;
    leaves.sort_by(|(a, _), (b, _)| (!a.is_per_step, &a.key).cmp(&(!b.is_per_step, &b.key)));
    let encodings: HashMap<_, _> = leaves.iter().map(|(feature, encoding)| (feature.key.clone(), *encoding)).collect();
    if encodings.len() < leaves.len() {
        return Err(Diagnostic::at(path, "two of its features have the same key"));
    }
    Ok((leaves.into_iter().map(|(feature, _)| feature).collect(), encodings))
}

/// `sequences` counts those that the node is inside. The JSON reader bounds the depth.
fn flatten(node: &Value, key: &str, sequences: usize, leaves: &mut Vec<(Feature, Encoding)>) -> Result<()> {
    if key.len() > NAME_BYTES {
        return Err(format!("a key is longer than {NAME_BYTES} bytes").into());
    }
    if let Some(dict) = node.get("featuresDict") {
        return dict["features"].as_object().into_iter().flatten().try_for_each(|(name, child)| {
            flatten(child, &if key.is_empty() { name.clone() } else { format!("{key}/{name}") }, sequences, leaves)
        });
    }
    if let Some(sequence) = node.get("sequence") {
        return flatten(&sequence["feature"], key, sequences + 1, leaves);
    }
    let (mut feature, encoding) = leaf(node, key)?;
    feature.is_per_step = sequences > 0 && key.starts_with("steps/");
    let ragged = sequences - usize::from(feature.is_per_step);
    if ragged > 0 {
        feature.shape.splice(..0, std::iter::repeat_n(-1, ragged));
        feature.kind = FeatureKind::Unsupported;
    }
    leaves.push((feature, encoding));
    Ok(())
}

fn leaf(node: &Value, key: &str) -> Result<(Feature, Encoding)> {
    let described = node.get("tensor").or(node.get("image")).unwrap_or(&Value::Null);
    let sizes = described["shape"]["dimensions"].as_array().into_iter().flatten().map(integer);
    let shape: Vec<_> = sizes.collect::<Option<_>>().ok_or_else(|| format!("the shape of {key} is not of integers"))?;
    let dtype = described["dtype"].as_str().unwrap_or("unknown");
    let encoding = match &*described["encoding"].as_str().unwrap_or("none").to_lowercase() {
        _ if node.get("image").is_some() => Some(Encoding::File),
        "none" => Some(Encoding::Plain),
        "bytes" => Some(Encoding::Bytes),
        "zlib" => Some(Encoding::Zlib),
        _ => None,
    };
    let (dtype, kind) = match (encoding, dtype, &shape[..]) {
        _ if node.get("text").is_some() => ("string", FeatureKind::Text),
        _ if node.get("classLabel").is_some() => ("int64", FeatureKind::Numbers),
        (Some(Encoding::File), ..) => (dtype, FeatureKind::Picture),
        (Some(Encoding::Plain), "string" | "object" | "str", []) => ("string", FeatureKind::Text),
        (Some(_), "uint8", [1..=8192, 1..=8192, 3]) => (dtype, FeatureKind::Picture),
        (Some(_), ..) if super::example::bytes_of(dtype).is_some() => (dtype, FeatureKind::Numbers),
        _ => (dtype, FeatureKind::Unsupported),
    };
    Ok((Feature::new(key, dtype, shape, kind), encoding.unwrap_or(Encoding::Plain)))
}
