//! The results of a job so far, from which it goes on after a kill.
//!
//! The first line says which job it is. Each other line is a row's cells, as a JSON array.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use relume_diagnostic::{At, Diagnostic, Result};
use serde_json::Value;
use serde_json::value::RawValue;

use super::Results;
use crate::rows::Cell;

const SIGNATURE: &str = "relume job 1 ";
/// A kill loses no row, and a power cut only those of this long.
const SYNC_INTERVAL: Duration = Duration::from_secs(10);

/// A locked file of results. If it has none when it is dropped, it is removed.
pub struct Journal {
    path: PathBuf,
    file: File,
    job: Value,
    rows: usize,
    /// Where the last whole row ends.
    end: u64,
    synced: Instant,
}

impl Journal {
    /// Opens or creates it. What follows a row that was cut short does not count.
    pub fn open(path: &Path) -> Result<Self> {
        let in_the_way = || Diagnostic::at(path, "a job keeps its progress under this name").remedy("move it away");
        if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
            return Err(in_the_way());
        }
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path).at(path)?;
        // Any other error is a file system without locks.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(Diagnostic::at(path, "another job is writing it").remedy("wait for that one, or stop it"));
        }
        let mut lines = whole_lines(&file);
        let first = lines.next().transpose().at(path)?.unwrap_or_default();
        let job = match first.strip_prefix(SIGNATURE.as_bytes()) {
            Some(job) => serde_json::from_slice(job).unwrap_or_default(),
            None if file.metadata().at(path)?.len() == 0 => Value::Null,
            None => return Err(in_the_way()),
        };
        let (mut rows, mut end) = (0, first.len() as u64);
        for line in lines {
            let Some(line) = Some(line.at(path)?).filter(|line| cells(line).is_some()) else { break };
            (rows, end) = (rows + 1, end + line.len() as u64);
        }
        file.set_len(end).at(path)?;
        Ok(Self { path: path.into(), file, job, rows, end, synced: Instant::now() })
    }

    /// What it was started with.
    pub fn job(&self) -> &Value {
        &self.job
    }

    /// How many rows it has.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Empties it, for this job.
    pub fn restart(&mut self, job: Value) -> Result<()> {
        self.file.set_len(0).at(&self.path)?;
        (self.rows, self.end, self.job) = (0, 0, job);
        self.add_line(&format!("{SIGNATURE}{}\n", self.job))?;
        self.file.sync_data().at(&self.path)
    }

    /// Adds the next row.
    pub fn append(&mut self, cells: &[Cell]) -> Result<()> {
        self.add_line(&format!("[{}]\n", Vec::from_iter(cells.iter().map(Cell::to_json)).join(",")))?;
        self.rows += 1;
        if self.synced.elapsed() > SYNC_INTERVAL {
            self.file.sync_data().at(&self.path)?;
            self.synced = Instant::now();
        }
        Ok(())
    }

    fn add_line(&mut self, line: &str) -> Result<()> {
        self.file.seek(SeekFrom::Start(self.end)).and_then(|_| self.file.write_all(line.as_bytes())).at(&self.path)?;
        self.end += line.len() as u64;
        Ok(())
    }

    /// Its rows. The readers share a position, so only the newest may be used.
    pub fn read(&self) -> Result<Results<'_>> {
        (&self.file).rewind().at(&self.path)?;
        let (mut lines, changed) =
            (whole_lines(&self.file).skip(1), || Diagnostic::at(&self.path, "it has been changed"));
        let row = move |_| cells(&lines.next().ok_or_else(changed)?.at(&self.path)?).ok_or_else(changed);
        Ok(Box::new((0..self.rows).map(row)))
    }

    /// Removes it, once the output is written.
    pub fn finish(mut self) {
        self.rows = 0;
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        if self.rows == 0 {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Each with its line feed.
fn whole_lines(file: impl Read) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    let mut reader = BufReader::new(file);
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        reader.read_until(b'\n', &mut line).map(|_| line.ends_with(b"\n").then_some(line)).transpose()
    })
}

fn cells(line: &[u8]) -> Option<Vec<Cell>> {
    let values: Vec<&RawValue> = serde_json::from_slice(line).ok()?;
    Some(values.into_iter().map(|value| Cell::from_json(value.get())).collect())
}
