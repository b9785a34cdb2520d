//! A file's rows with their results beside them: CSV, TSV, JSON Lines, a JSON array or Parquet.

mod journal;
#[cfg(feature = "parquet")]
mod parquet;
mod text;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use relume_diagnostic::{At, Diagnostic, Result};
use relume_formats::AtomicFile;

pub use self::journal::Journal;
use crate::rows::{Cell, InputTable, extension};

/// The cells that each row gains, in the order of the rows.
pub type Results<'a> = Box<dyn Iterator<Item = Result<Vec<Cell>>> + 'a>;

/// A column that the rows gain.
#[derive(Clone, Debug)]
pub struct ResultColumn {
    /// It gets a number if the input has this name too.
    pub name: String,
    /// Its type in Parquet.
    pub kind: ColumnKind,
}

/// What a column holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum ColumnKind {
    Text,
    /// Text, in a column that is left out unless some row has any.
    RareText,
    Boolean,
    Integer,
    Float,
    /// A list of f32.
    Vector,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    Separated(u8),
    JsonLines,
    JsonArray,
    Parquet,
}

/// A file that can be written.
pub struct TableOutput {
    path: PathBuf,
    force: bool,
    pub(crate) format: Format,
}

impl TableOutput {
    /// Finds now whatever would keep it from being written after the work.
    pub fn new(path: &Path, force: bool) -> Result<Self> {
        let refuse = |cause, remedy| Err(Diagnostic::input(Diagnostic::at(path, cause)).remedy(remedy));
        let format = match &*extension(path) {
            "csv" => Format::Separated(b','),
            "tsv" | "tab" => Format::Separated(b'\t'),
            "jsonl" | "ndjson" => Format::JsonLines,
            "json" => Format::JsonArray,
            "parquet" if cfg!(feature = "parquet") => Format::Parquet,
            "parquet" => {
                let remedy = "install relume with the cargo feature `parquet`, or write .jsonl";
                return refuse("this build cannot write Parquet", remedy);
            }
            _ => {
                return refuse("rows cannot be written to it", "end its name in .csv, .tsv, .jsonl, .json or .parquet");
            }
        };
        AtomicFile::create(path, force).map(|_| Self { path: path.into(), force, format })
    }

    /// As it was given.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Writes the file whole or not at all, and returns the names of the new columns. `results` may be called twice.
    pub fn write<'a>(
        &self,
        table: &InputTable,
        columns: &[ResultColumn],
        results: &dyn Fn() -> Result<Results<'a>>,
        note: &dyn Fn(&Diagnostic),
    ) -> Result<Vec<String>> {
        let mut is_used: Vec<_> = columns.iter().map(|column| column.kind != ColumnKind::RareText).collect();
        let spans_lines = |cell: &Cell| cell.as_str().contains(['\n', '\r']);
        let mut has_line_ends = table.rows.iter().flat_map(|row| &row.cells).any(|(_, cell)| spans_lines(cell));
        if columns.iter().any(|column| matches!(column.kind, ColumnKind::Text | ColumnKind::RareText)) {
            for cells in results()? {
                for (cell, is_used) in cells?.iter().zip(&mut is_used) {
                    *is_used |= *cell != Cell::Null;
                    has_line_ends |= spans_lines(cell);
                }
            }
        }
        let (kept, added) = (table.names.len(), used(columns.to_vec(), &is_used));
        let mut names = distinct(table.names.iter().chain(added.iter().map(|column| &column.name)));
        let rows = &mut results()?.map(|cells| Ok(used(cells?, &is_used)));

        let mut file = AtomicFile::create(&self.path, self.force)?;
        match self.format {
            Format::Separated(separator) => {
                // A table's header may repeat a name, or lack one.
                names[..kept].clone_from_slice(&table.names);
                let escaped = text::write_table(&mut file, separator, has_line_ends, table, &names, rows);
                if let count @ 1.. = escaped.at(&self.path)? {
                    let cause =
                        format!("a spreadsheet would take {count} of its cells for formulas, so they start with '");
                    note(&Diagnostic::note(Diagnostic::at(&self.path, cause)).remedy(".jsonl has the exact text"));
                }
            }
            #[cfg(feature = "parquet")]
            Format::Parquet => parquet::write(&mut file, table, &names, &added, rows).at(&self.path)?,
            format => text::write_json(&mut file, format == Format::JsonArray, table, &names, rows).at(&self.path)?,
        }
        file.commit().map(|()| names.split_off(kept))
    }
}

fn used<T>(items: Vec<T>, is_used: &[bool]) -> Vec<T> {
    items.into_iter().zip(is_used).filter_map(|(item, is_used)| is_used.then_some(item)).collect()
}

/// A name that is blank becomes `column_N`, and one that is taken gets `_2`, `_3` and so on.
fn distinct<'a>(names: impl Iterator<Item = &'a String> + Clone) -> Vec<String> {
    let (given, mut taken): (HashSet<_>, _) = (names.clone().collect(), HashSet::new());
    let choose = |(name, place): (&String, usize)| {
        let stem = if name.trim().is_empty() { format!("column_{place}") } else { name.clone() };
        let mut choices = [stem.clone()].into_iter().chain((2..).map(|number| format!("{stem}_{number}")));
        let is_free = |choice: &String| (choice == name || !given.contains(choice)) && taken.insert(choice.clone());
        choices.find(is_free).expect("the numbers have no end")
    };
    names.zip(1..).map(choose).collect()
}

fn unwritable(cause: impl std::fmt::Display) -> Diagnostic {
    Diagnostic::file(format!("it cannot be written ({cause})"))
}
