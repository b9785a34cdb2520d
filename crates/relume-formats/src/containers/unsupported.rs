//! Containers that are recognised only to be refused by name.

use crate::files::folder::{FileHeader, Folder};

pub const TENSORFLOW: &str = "it is a TensorFlow checkpoint, which is not supported";

pub fn in_folder(folder: &Folder) -> Option<&'static str> {
    folder.files.iter().find_map(in_file)
}

pub fn in_file(file: &FileHeader) -> Option<&'static str> {
    let is_bundle = file.name.contains(".data-00000-of-")
        || (file.name.contains(".ckpt") && [".index", ".meta"].iter().any(|end| file.name.ends_with(end)));
    (is_tensorflow_pointer(file) || is_bundle || file.name == "tf_model.h5").then_some(TENSORFLOW)
}

/// TensorFlow too has a file called `checkpoint`.
pub fn is_tensorflow_pointer(file: &FileHeader) -> bool {
    file.start.starts_with(b"model_checkpoint_path")
}
