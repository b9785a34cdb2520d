//! Files of prompts, with or without targets.

mod columns;
mod json;
#[cfg(feature = "parquet")]
mod parquet;
mod stream;
mod table;

use std::fs::File;
use std::io;
use std::path::Path;

pub use columns::Columns;
use relume_diagnostic::{At, Result};
pub use stream::stream_records;

use crate::error::Checked;
use crate::error::file_error;

/// One prompt of a file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// The line that it starts on, from 1.
    pub line: usize,
    /// Never blank.
    pub prompt: String,
    /// The wanted answer, if the row has one.
    pub target: Option<String>,
}

impl Record {
    fn new(line: usize, prompt: &str, target: Option<&str>) -> Checked<Self> {
        if prompt.trim().is_empty() {
            return Err(format!("line {line} has an empty prompt; fill it in or remove the row"));
        }
        let target = target.filter(|target| !target.trim().is_empty()).map(str::to_owned);
        Ok(Self { line, prompt: prompt.to_owned(), target })
    }
}

/// Reads plain text (a prompt a line), JSON Lines, a JSON array, CSV or TSV. The path `-` is standard input.
///
/// The extension tells the format; without a known one, the content does.
pub fn read_records(path: &Path, columns: &Columns) -> Result<Vec<Record>> {
    let (name, text) = if path == Path::new("-") {
        let name = Path::new("standard input");
        (name, relume_formats::read_text_from(io::stdin(), name)?.replace("\r\n", "\n"))
    } else if path.metadata().is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir()) {
        (path, relume_formats::read_text_from(File::open(path).at(path)?, path)?.replace("\r\n", "\n"))
    } else {
        (path, relume_formats::read_text(path)?)
    };
    // Spreadsheets on old Macs end lines with a lone carriage return.
    let text = if text.contains('\n') { text } else { text.replace('\r', "\n") };
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    match parse(&text, &extension, columns) {
        Ok(records) if records.is_empty() => Err(file_error(name, "there are no prompts; write one on each line")),
        outcome => outcome.map_err(|message| file_error(name, message)),
    }
}

fn parse(text: &str, extension: &str, columns: &Columns) -> Checked<Vec<Record>> {
    let names_a_column = columns.prompt.is_some() || columns.target.is_some();
    match extension {
        "json" | "jsonl" | "ndjson" => json::read(text, columns),
        "csv" => table::read(text, *b",;\t", columns),
        "tsv" | "tab" => table::read(text, *b"\t,;", columns),
        "txt" if !names_a_column => lines(text),
        _ if json::starts(text) => json::read(text, columns),
        _ if names_a_column || table::starts(text) => table::read(text, *b"\t,;", columns),
        _ => lines(text),
    }
}

fn lines(text: &str) -> Checked<Vec<Record>> {
    let filled = (1..).zip(text.lines()).filter(|(_, prompt)| !prompt.trim().is_empty());
    filled.map(|(line, prompt)| Record::new(line, prompt, None)).collect()
}

/// Turns rising byte offsets into line numbers.
struct LineCounter<'a> {
    text: &'a [u8],
    offset: usize,
    line: usize,
}

impl<'a> LineCounter<'a> {
    fn new(text: &'a str) -> Self {
        Self { text: text.as_bytes(), offset: 0, line: 1 }
    }

    /// The line of the first byte from `offset` on that is not a line break.
    fn line_at(&mut self, offset: usize) -> usize {
        while let Some(&byte) = self.text.get(self.offset).filter(|&&byte| self.offset < offset || byte == b'\n') {
            self.line += usize::from(byte == b'\n');
            self.offset += 1;
        }
        self.line
    }
}
