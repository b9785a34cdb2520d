//! Opens the binary files of a dataset.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;

use relume_diagnostic::{At, Result};
use relume_formats::{open_file, refuse_lfs_pointer};

/// An ordinary file, unless it is a Git LFS pointer.
pub fn open_data_file(path: &Path) -> Result<File> {
    let (mut file, mut start) = (open_file(path)?, Vec::new());
    (&file).take(64).read_to_end(&mut start).and_then(|_| file.rewind()).at(path)?;
    refuse_lfs_pointer(&start, path).map(|()| file)
}
