//! A file's lines as UTF-8, each ending in LF whatever it ended in.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use relume_diagnostic::{At, Diagnostic, Result};
use relume_formats::limits::TEXT_BYTES;
use relume_formats::{open_file, open_text, read_text_from, refuse_lfs_pointer};

/// Text that can be read more than once.
#[derive(Clone)]
pub(super) struct Source {
    name: PathBuf,
    /// All of it, if it is not to be read from the file.
    text: Option<Rc<[u8]>>,
}

fn is_pipe(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}

pub(super) fn read_whole(path: &Path, name: &Path) -> Result<String> {
    if path == Path::new("-") {
        return read_text_from(io::stdin(), name);
    }
    read_text_from(if is_pipe(path) { File::open(path).at(path)? } else { open_file(path)? }, name)
}

impl Source {
    pub(super) fn open(path: &Path, name: &Path) -> Result<Self> {
        Ok(if is_pipe(path) {
            Self::of_text(read_whole(path, name)?, name)
        } else {
            Self { name: path.into(), text: None }
        })
    }

    pub(super) fn of_text(text: String, name: &Path) -> Self {
        Self { name: name.into(), text: Some(text.into_bytes().into()) }
    }

    pub(super) fn lines(&self) -> Result<Lines> {
        let mut rest: Box<dyn Read> = match &self.text {
            Some(text) => Box::new(Cursor::new(text.clone())),
            None => Box::new(open_text(open_file(&self.name)?)),
        };
        let mut start = Vec::new();
        rest.by_ref().take(1 << 16).read_to_end(&mut start).at(&self.name)?;
        refuse_lfs_pointer(&start, &self.name)?;
        // Spreadsheets on old Macs end lines with a lone carriage return.
        let terminator = if start.contains(&b'\r') && !start.contains(&b'\n') { b'\r' } else { b'\n' };
        Ok(Lines { reader: Box::new(BufReader::new(Cursor::new(start).chain(rest))), terminator, count: 0 })
    }
}

/// Yields each line with its number.
pub(super) struct Lines {
    reader: Box<dyn BufRead>,
    terminator: u8,
    count: usize,
}

impl Lines {
    fn read(&mut self) -> Result<Option<(usize, String)>> {
        let mut bytes = Vec::new();
        let read = self.reader.by_ref().take(TEXT_BYTES + 1).read_until(self.terminator, &mut bytes);
        if read.map_err(|cause| format!("it cannot be read ({cause})"))? == 0 {
            return Ok(None);
        }
        self.count += 1;
        check_row_size(self.count, bytes.len())?;
        bytes.pop_if(|last| *last == self.terminator);
        bytes.pop_if(|last| *last == b'\r');
        bytes.push(b'\n');
        // UTF-16 without its mark, and UTF-32, would otherwise pass for UTF-8.
        if bytes.contains(&0) {
            let cause = format!("line {} has a zero byte", self.count);
            return Err(
                Diagnostic::file(cause).remedy("remove it or, if the file has another encoding, save it as UTF-8")
            );
        }
        let text = String::from_utf8(bytes).ok();
        let not_text = || Diagnostic::file(format!("line {} is not UTF-8 text", self.count)).remedy("save it as UTF-8");
        Ok(Some((self.count, text.ok_or_else(not_text)?)))
    }
}

impl Iterator for Lines {
    type Item = Result<(usize, String)>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}

pub(super) fn check_row_size(line: usize, bytes: usize) -> Result<()> {
    if bytes as u64 <= TEXT_BYTES {
        return Ok(());
    }
    let cause = format!("the row on line {line} is over the limit of {} MiB", TEXT_BYTES >> 20);
    Err(Diagnostic::file(cause).remedy("split it, or close the quote or bracket that it opens"))
}
