//! Containers that are recognised only to be refused by name.

use crate::files::folder::{FileHeader, Folder};

const TENSORFLOW: &str = "it is a TensorFlow checkpoint, which is not supported";

pub fn in_folder(folder: &Folder) -> Option<&'static str> {
    folder.files.iter().find_map(in_file)
}

pub fn in_file(file: &FileHeader) -> Option<&'static str> {
    (is_tensorflow_pointer(file) || file.name == "tf_model.h5").then_some(TENSORFLOW)
}

/// TensorFlow too has a file called `checkpoint`.
pub fn is_tensorflow_pointer(file: &FileHeader) -> bool {
    file.start.starts_with(b"model_checkpoint_path")
}
