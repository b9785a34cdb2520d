//! Files of any size, a block of rows at a time.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use relume_diagnostic::{Diagnostic, Result};

use super::{Columns, Record, parse, read_records};
use crate::error::file_error;

/// A file is cut at the first end of a row after so many bytes.
const BLOCK: usize = 4 << 20;
/// The longest row.
const MAX_ROW: usize = 64 << 20;

/// Hands `take` the rows of a file in order, some thousands at a time.
///
/// Parquet is streamed, and so are UTF-8 files named `.jsonl`, `.ndjson`, `.csv`, `.tsv` or `.txt`. Anything else that
/// [`read_records`] reads is taken whole.
pub fn stream_records<E: From<Diagnostic>>(
    path: &Path,
    columns: &Columns,
    take: &mut dyn FnMut(Vec<Record>) -> std::result::Result<(), E>,
) -> std::result::Result<(), E> {
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let separators: &[u8] = match &*extension {
        "parquet" => return parquet(path, columns, take),
        "jsonl" | "ndjson" | "txt" => b"",
        "csv" => b",;",
        "tsv" | "tab" => b"\t",
        _ => return take(read_records(path, columns)?),
    };
    let Some(mut blocks) = Blocks::open(path, separators) else { return take(read_records(path, columns)?) };
    // The lines above the first row stand before every later block too.
    let (mut header, mut skipped, mut is_empty) = (String::new(), 0, true);
    while let Some(block) = blocks.next()? {
        let read = |blank_lines| parse(&[&*header, &"\n".repeat(blank_lines), &block].concat(), &extension, columns);
        // Only a block at fault is read again at its true lines, which its message names.
        let mut records = read(0).or_else(|_| read(skipped)).map_err(|message| file_error(path, message))?;
        records.iter_mut().for_each(|record| record.line += skipped);
        skipped += block.lines().count();
        if let Some(first) = records.first().filter(|_| is_empty && !separators.is_empty()) {
            header = block.split_inclusive('\n').take(first.line - 1).collect();
            skipped -= header.lines().count();
        }
        is_empty &= records.is_empty();
        take(records)?;
    }
    if is_empty { Err(file_error(path, "it has no rows; write one on each line").into()) } else { Ok(()) }
}

#[cfg(feature = "parquet")]
use super::parquet::stream as parquet;

#[cfg(not(feature = "parquet"))]
fn parquet<E: From<Diagnostic>, T: ?Sized>(path: &Path, _: &Columns, _: &mut T) -> std::result::Result<(), E> {
    let remedy = "install relume with `--features parquet`, or save the data as JSON Lines";
    Err(file_error(path, format!("this build cannot read Parquet; {remedy}")).into())
}

struct Blocks<'a> {
    path: &'a Path,
    file: BufReader<File>,
    /// Those after which a quote opens a cell, within which a line break does not end the row.
    separators: &'a [u8],
    lines: usize,
}

impl<'a> Blocks<'a> {
    /// `None` for what is better read whole: a small file, a pipe, UTF-16, or lines that end in a carriage return.
    fn open(path: &'a Path, separators: &'a [u8]) -> Option<Self> {
        path.metadata().ok().filter(|metadata| metadata.is_file() && metadata.len() > BLOCK as u64)?;
        let mut file = BufReader::with_capacity(1 << 16, File::open(path).ok()?);
        let start = file.fill_buf().ok()?;
        if matches!(start, [0xfe | 0xff, ..]) || (start.contains(&b'\r') && !start.contains(&b'\n')) {
            return None;
        }
        let mark = if start.starts_with("\u{FEFF}".as_bytes()) { 3 } else { 0 };
        file.consume(mark);
        Some(Self { path, file, separators, lines: 0 })
    }

    fn next(&mut self) -> Result<Option<String>> {
        let (mut block, mut line, mut is_quoted, mut row) = (String::new(), Vec::new(), false, (0, 0));
        while block.len() < BLOCK || is_quoted {
            line.clear();
            let read = (&mut self.file).take(MAX_ROW as u64 + 1).read_until(b'\n', &mut line);
            if read.map_err(|cause| file_error(self.path, format!("cannot be read ({cause})")))? == 0 {
                break;
            }
            self.lines += 1;
            row = if is_quoted { (row.0, row.1 + line.len()) } else { (self.lines, line.len()) };
            if row.1 > MAX_ROW {
                let fault =
                    format!("the row on line {} is over {} MiB; split it, or close its quote", row.0, MAX_ROW >> 20);
                return Err(file_error(self.path, fault));
            }
            let not_text = || file_error(self.path, format!("line {} is not UTF-8 text; save it as UTF-8", self.lines));
            block += str::from_utf8(&line).ok().filter(|line| !line.contains('\0')).ok_or_else(not_text)?;
            is_quoted = !self.separators.is_empty() && self.ends_quoted(&line, is_quoted);
        }
        Ok((!block.is_empty()).then(|| block.replace("\r\n", "\n")))
    }

    fn ends_quoted(&self, line: &[u8], mut is_quoted: bool) -> bool {
        // A doubled quote closes the cell and opens it again.
        let mut may_open = true;
        for byte in line {
            let toggles = *byte == b'"' && (is_quoted || may_open);
            is_quoted ^= toggles;
            may_open = toggles || self.separators.contains(byte);
        }
        is_quoted
    }
}
