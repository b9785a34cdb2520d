//! A ZIP archive without compression, as PyTorch and NumPy write them.

use std::fs::File;
use std::io;
use std::path::Path;

use relume_diagnostic::{At, Result};
use zip::result::ZipError;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use super::{create, finish};

pub struct Archive<'a> {
    /// Dropped after a failure, it would try to finish, and print to standard error that it cannot.
    writer: std::mem::ManuallyDrop<ZipWriter<io::BufWriter<File>>>,
    path: &'a Path,
}

impl<'a> Archive<'a> {
    pub fn create(path: &'a Path) -> Result<Self> {
        Ok(Self { writer: std::mem::ManuallyDrop::new(ZipWriter::new(create(path)?)), path })
    }

    /// Begins a member of `size` bytes.
    pub fn start(&mut self, name: &str, size: u64) -> Result<&mut ZipWriter<io::BufWriter<File>>> {
        // Aligned as PyTorch does it, so that it can map the file.
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).with_alignment(64);
        self.writer.start_file(name, options.large_file(size >= u32::MAX.into())).map_err(cause).at(self.path)?;
        Ok(&mut *self.writer)
    }

    pub fn finish(self) -> Result<()> {
        finish(std::mem::ManuallyDrop::into_inner(self.writer).finish().map_err(cause).at(self.path)?, self.path)
    }
}

fn cause(error: ZipError) -> io::Error {
    if let ZipError::Io(cause) = error { cause } else { error.into() }
}
