//! `_METADATA`: the path and the kind of each leaf. It has no shapes and no element types.

use std::path::Path;

use relume_diagnostic::{At, Result};
use serde_json::Value;

use crate::encodings::json;
use crate::error::Parsed;
use crate::files::impostor;
use crate::files::paths::is_present;
use crate::{limits, read_text};

pub const NAME: &str = "_METADATA";
pub const TREE_KEY: &str = "\"tree_metadata\"";

pub struct Metadata {
    pub leaves: Vec<Leaf>,
    /// Whether chunks that hold only the fill value were left out.
    pub is_sparse: bool,
}

pub struct Leaf {
    pub keys: Vec<String>,
    pub kind: Kind,
    /// Whether it is in the file `checkpoint`, and not a zarr array.
    pub is_aggregated: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Tensor,
    /// A string or an empty node.
    NotATensor,
    /// Saved by a handler that the user registered, which may or may not have written an array.
    Custom,
}

impl Metadata {
    /// That of the tree in `folder`, unless it is from before there was one.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(NAME);
        is_present(&path).then(|| Self::parse(&read_text(&path)?).at(&path)).transpose()
    }

    /// The text may have a web page's lines around it.
    pub fn parse(text: &str) -> Parsed<Self> {
        json::check_size(text.as_bytes())?;
        let start = text.find(TREE_KEY).and_then(|key| text[..key].rfind('{')).unwrap_or(0);
        let first_value = |text| serde_json::Deserializer::from_str(text).into_iter::<Value>().next()?.ok();
        let mut objects = [text, &text[start..]].into_iter().filter_map(first_value);
        let Some(root) = objects.find(|root| root["tree_metadata"].is_object()) else {
            let cause = "its list of leaves is missing, cut short or damaged; download or copy it again";
            return Err(impostor::describe(text.as_bytes()).unwrap_or(cause).into());
        };
        let entries = root["tree_metadata"].as_object().into_iter().flatten();
        let leaves = entries.map(|(name, entry)| leaf(entry).ok_or_else(|| format!("its entry {name:?} is damaged")));
        Ok(Self {
            leaves: leaves.collect::<Parsed<_>>()?,
            is_sparse: root["store_array_data_equal_to_fill_value"] != true,
        })
    }
}

fn leaf(entry: &Value) -> Option<Leaf> {
    let key = |key: &Value| key["key"].as_str().map(String::from).or_else(|| Some(key["key"].as_i64()?.to_string()));
    let keys: Vec<String> = entry["key_metadata"].as_array()?.iter().map(key).collect::<Option<_>>()?;
    let value = &entry["value_metadata"];
    let kind = match value["value_type"].as_str()? {
        "jax.Array" | "np.ndarray" | "scalar" => Kind::Tensor,
        "string" | "None" | "Dict" | "List" | "Tuple" | "NamedTuple" => Kind::NotATensor,
        _ => Kind::Custom,
    };
    let is_short = keys.iter().map(|key| key.len() + 1).sum::<usize>() <= limits::NAME_BYTES;
    is_short.then_some(Leaf { keys, kind, is_aggregated: value["skip_deserialize"] == true })
}
