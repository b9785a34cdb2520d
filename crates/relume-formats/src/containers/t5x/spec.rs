//! The TensorStore specs that stand in a T5X tree for its zarr arrays.

use std::path::Path;
use std::sync::Arc;

use crate::StoredTensor;
use crate::encodings::msgpack::Value;
use crate::encodings::numpy;
use crate::encodings::zarr::{Location, Store};
use crate::error::Parsed;
use crate::files::paths;
use crate::stored::Source;

/// The tensor that `node` describes, if it is a spec. Whatever store it names, the data is in the step's `folder`.
pub fn parse(name: &str, node: &Value, folder: &Path) -> Parsed<Option<StoredTensor>> {
    let (driver, store, metadata) = (node.get("driver"), node.get("kvstore"), node.get("metadata"));
    if driver.is_nil() || store.is_nil() || metadata.is_nil() {
        return Ok(None);
    }
    let lacks = |what| format!("the spec of tensor {name:?} has no valid {what}");
    match driver.text().ok_or_else(|| lacks("driver"))? {
        "zarr" => {}
        other => return Err(format!("tensor {name:?} is stored by the driver {other:?}, which is not supported")),
    }
    // Older specs have the path beside the store, and the type among the metadata.
    let parts: Vec<_> =
        [store, node].iter().filter_map(|part| part.get("path").text()).filter(|part| !part.is_empty()).collect();
    let array = Arc::<Path>::from(paths::inside(folder, &parts.join("/"))?);
    let dtype = metadata.get("dtype").text().or(node.get("dtype").text()).ok_or_else(|| lacks("element type"))?;
    let dtype = numpy::dtype(dtype).ok_or_else(|| numpy::unsupported(name, dtype))?;
    let shape = metadata.get("shape").sizes().ok_or_else(|| lacks("shape"))?;
    let chunks = metadata.get("chunks").sizes().filter(|chunks| chunks.len() == shape.len());
    let source = Source::Zarr(Location { store: Store::Folder(array.clone()), is_sparse: false });
    Ok(Some(StoredTensor { chunks, ..StoredTensor::new(name.into(), dtype, shape, &array, source)? }))
}
