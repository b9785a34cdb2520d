//! A data file's ids, in an unnamed temporary file, for random access without memory.

use std::fs::File;
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use relume_diagnostic::{At, Result};

use crate::random::Fingerprint;

pub struct TokenFile {
    folder: PathBuf,
    file: BufWriter<File>,
    ids: u64,
    /// Zero, then the end of each indexed sequence.
    bounds: Vec<u64>,
    fingerprint: Fingerprint,
}

impl TokenFile {
    pub fn new(folder: &Path) -> Result<Self> {
        let file = BufWriter::new(tempfile::tempfile_in(folder).at(folder)?);
        Ok(Self { folder: folder.to_owned(), file, ids: 0, bounds: vec![0], fingerprint: Fingerprint::new() })
    }

    /// If they are `indexed`, the sequences can later be read by their numbers. An `identity` stands for them in the
    /// fingerprint.
    pub fn push(&mut self, sequences: &[Vec<u32>], indexed: bool, identity: Option<&[u32]>) -> Result<()> {
        match identity {
            Some(words) => self.fingerprint.add(words),
            None => sequences.iter().for_each(|ids| self.fingerprint.add(ids)),
        }
        for ids in sequences {
            self.ids += ids.len() as u64;
            self.bounds.extend(indexed.then_some(self.ids));
            self.file.write_all(bytemuck::cast_slice(ids)).at(&self.folder)?;
        }
        Ok(())
    }

    /// Ends the writing, and gives the fingerprint.
    pub fn finish(&mut self) -> Result<String> {
        self.file.flush().at(&self.folder).map(|()| self.fingerprint.text())
    }

    pub fn ids(&self) -> u64 {
        self.ids
    }

    pub fn sequences(&self) -> usize {
        self.bounds.len() - 1
    }

    pub fn sequence(&self, index: usize) -> Result<Vec<u32>> {
        self.read(self.bounds[index]..self.bounds[index + 1])
    }

    pub fn read(&self, range: Range<u64>) -> Result<Vec<u32>> {
        let (mut file, mut ids) = (self.file.get_ref(), vec![0; (range.end - range.start) as usize]);
        file.seek(SeekFrom::Start(range.start * size_of::<u32>() as u64)).at(&self.folder)?;
        file.read_exact(bytemuck::cast_slice_mut(&mut ids)).at(&self.folder).map(|()| ids)
    }
}
