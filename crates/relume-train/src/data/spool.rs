//! A data file's ids, in a file without a name: any example can be had at once, and none takes memory.

use std::fs::File;
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use relume_diagnostic::{At, Result};

use crate::random::Fingerprint;

pub struct Spool {
    folder: PathBuf,
    file: BufWriter<File>,
    ids: u64,
    /// Zero, then the end of each run that is listed.
    bounds: Vec<u64>,
    fingerprint: Fingerprint,
}

impl Spool {
    pub fn new(folder: &Path) -> Result<Self> {
        let file = BufWriter::new(tempfile::tempfile_in(folder).at(folder)?);
        Ok(Self { folder: folder.to_owned(), file, ids: 0, bounds: vec![0], fingerprint: Fingerprint::new() })
    }

    /// If it `is_listed`, the run can later be had by its number.
    pub fn push(&mut self, ids: &[u32], is_listed: bool) -> Result<()> {
        self.fingerprint.add(ids);
        self.ids += ids.len() as u64;
        self.bounds.extend(is_listed.then_some(self.ids));
        self.file.write_all(bytemuck::cast_slice(ids)).at(&self.folder)
    }

    /// Ends the writing, and gives the fingerprint.
    pub fn finish(&mut self) -> Result<String> {
        self.file.flush().at(&self.folder).map(|()| self.fingerprint.text())
    }

    pub fn ids(&self) -> u64 {
        self.ids
    }

    pub fn runs(&self) -> usize {
        self.bounds.len() - 1
    }

    pub fn run(&self, index: usize) -> Result<Vec<u32>> {
        self.read(self.bounds[index]..self.bounds[index + 1])
    }

    pub fn read(&self, range: Range<u64>) -> Result<Vec<u32>> {
        let (mut file, mut ids) = (self.file.get_ref(), vec![0; (range.end - range.start) as usize]);
        file.seek(SeekFrom::Start(range.start * size_of::<u32>() as u64)).at(&self.folder)?;
        file.read_exact(bytemuck::cast_slice_mut(&mut ids)).at(&self.folder).map(|()| ids)
    }
}
