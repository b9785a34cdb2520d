//! A whole file of prompts, with its bad rows and, for an output that keeps them, all its cells.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use relume_diagnostic::{At, Diagnostic, Result};

use super::{Cell, Columns, Entry, Record, Rows, extension, fault};
use crate::results::{Format, TableOutput};

/// As many as a spreadsheet has.
const MOST_COLUMNS: usize = 16_384;

/// Every row of a file. Only a fault that leaves the rows in doubt keeps it from being read.
pub struct InputTable {
    /// The file's path, or `standard input`.
    pub name: PathBuf,
    /// In the file's order.
    pub rows: Vec<InputRow>,
    /// What the user should be told.
    pub remarks: Vec<Diagnostic>,
    /// A table's header, or the keys of JSON in the order in which they first appear.
    pub(crate) names: Vec<String>,
    /// Parquet that goes to Parquet is copied as it is encoded, and its rows have no cells.
    #[cfg_attr(not(feature = "parquet"), allow(dead_code))]
    pub(crate) parquet: Option<File>,
    pub(crate) has_byte_order_mark: bool,
}

/// One row of a file.
pub struct InputRow {
    /// The line that it starts on, from 1. In Parquet, its row.
    pub line: usize,
    /// Its prompt, or why it has none.
    pub record: Result<Record>,
    /// Each with its place among the table's names.
    pub(crate) cells: Vec<(usize, Cell)>,
}

impl InputRow {
    /// The bytes of the longest cell in its prompt.
    pub fn longest_cell(&self) -> usize {
        self.record.as_ref().map_or(0, |record| record.longest.len())
    }

    /// Its prompt with at most so many bytes of that cell. The rest of a template stays.
    pub fn cut_to(&self, bytes: usize) -> String {
        let Ok(Record { prompt, longest, .. }) = &self.record else { return String::new() };
        let end = prompt.floor_char_boundary(longest.end.min(longest.start + bytes));
        [&prompt[..end], &prompt[longest.end..]].concat()
    }
}

impl InputTable {
    /// Reads what [`Rows::open`] does.
    pub fn read(path: &Path, columns: &Columns, reads_targets: bool, output: Option<&TableOutput>) -> Result<Self> {
        let is_copied = extension(path) == "parquet" && output.is_some_and(|it| it.format == Format::Parquet);
        let mut file = Rows::start(path, &Columns { keeps_cells: output.is_some() && !is_copied, ..columns.clone() })?;
        let parquet = is_copied.then(|| relume_formats::open_file(path)).transpose()?;
        let (mut keys, mut rows) = (IndexMap::new(), Vec::new());
        for entry in file.entries.take().into_iter().flatten() {
            let Entry { line, record, cells } = entry.map_err(|error| fault(&file.name, error))?;
            let place = |(at, (key, cell))| match key {
                Some(key) => (keys.insert_full(key, ()).0, cell),
                None => (at, cell),
            };
            let cells = cells.into_iter().enumerate().map(place).collect();
            rows.push(InputRow { line, record: record.map_err(|error| fault(&file.name, error)), cells });
        }
        if keys.len() > MOST_COLUMNS {
            return Err(Diagnostic::at(&file.name, format!("its rows have over {MOST_COLUMNS} different keys")));
        }
        let remarks = file.remarks(reads_targets);
        let names = file.layout.names.into_iter().chain(keys.into_keys()).collect();
        Ok(Self { name: file.name, rows, remarks, names, parquet, has_byte_order_mark: has_byte_order_mark(path)? })
    }
}

/// Excel writes one, and needs one to read UTF-8.
fn has_byte_order_mark(path: &Path) -> Result<bool> {
    let mut start = Vec::new();
    if path.is_file() {
        relume_formats::open_file(path)?.take(3).read_to_end(&mut start).at(path)?;
    }
    Ok(matches!(start[..], [0xef, 0xbb, 0xbf] | [0xff, 0xfe, _] | [0xfe, 0xff, _]))
}
