//! Containers that are recognised only to be refused by name.

use std::path::Path;

use crate::files::folder::{Folder, Glimpse, entries};
use crate::files::paths::{is_present, name};

pub const ORBAX: &str = "it is an Orbax checkpoint, which is not supported yet";
const TENSORFLOW: &str = "it is a TensorFlow checkpoint, which is not supported";

/// Whether this is an Orbax tree, or a step that holds one.
pub fn is_orbax(folder: &Path) -> bool {
    let marks = ["_METADATA", "_CHECKPOINT_METADATA", "manifest.ocdbt"];
    marks.iter().any(|mark| is_present(&folder.join(mark)))
        || ["default", "state"]
            .iter()
            .map(|item| folder.join(item))
            .any(|item| marks.iter().chain(&["checkpoint"]).any(|mark| item.join(mark).is_file()))
}

pub fn in_folder(folder: &Folder) -> Option<&'static str> {
    let holds_tree =
        |step: &Path| is_orbax(step) || entries(step).is_ok_and(|all| all.iter().any(|item| is_orbax(item)));
    let mut steps = folder.folders.iter().filter(|step| name(step).ends_with(|c: char| c.is_ascii_digit()));
    if is_orbax(&folder.path) || steps.any(|step| holds_tree(step)) {
        return Some(ORBAX);
    }
    folder.files.iter().find_map(in_file)
}

pub fn in_file(file: &Glimpse) -> Option<&'static str> {
    if file.name == "manifest.ocdbt" || file.name.ends_with("_METADATA") {
        Some(ORBAX)
    } else {
        (is_tensorflow_pointer(file) || file.name == "tf_model.h5").then_some(TENSORFLOW)
    }
}

pub fn in_text(text: &str) -> Option<&'static str> {
    text.contains("\"tree_metadata\"").then_some(ORBAX)
}

/// TensorFlow too has a file called `checkpoint`.
pub fn is_tensorflow_pointer(file: &Glimpse) -> bool {
    file.start.starts_with(b"model_checkpoint_path")
}
