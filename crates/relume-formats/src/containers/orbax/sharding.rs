//! `_sharding`: how each array was spread over devices. Reading the arrays does not depend on it.

use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE;
use relume_diagnostic::Result;
use serde_json::{Map, Value};

use crate::encodings::json;
use crate::files::paths::is_present;

/// By storage name, which all but the first versions put in base64. Each value is JSON within a string.
#[derive(Default)]
pub struct Partitions(Map<String, Value>);

impl Partitions {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("_sharding");
        if is_present(&path) { json::read_object(&path).map(Self) } else { Ok(Self::default()) }
    }

    /// The mesh axis of each of an array's axes. One that is split over several has them joined by `+`.
    pub fn of(&self, stored_name: &str, rank: usize) -> Option<Vec<Option<String>>> {
        let entry = self.0.get(&URL_SAFE.encode(stored_name)).or_else(|| self.0.get(stored_name))?;
        let entry = entry.as_str().filter(|entry| json::check_size(entry.as_bytes()).is_ok())?;
        let entry: Value = serde_json::from_str(entry).ok()?;
        let axes = entry["partition_spec"].as_array()?;
        let mesh_axis = |axis: &Value| match axis {
            Value::Array(names) => Some(names.iter().filter_map(Value::as_str).collect::<Vec<_>>().join("+")),
            single => single.as_str().map(String::from),
        };
        Some((0..rank).map(|axis| axes.get(axis).and_then(mesh_axis)).collect())
    }
}
