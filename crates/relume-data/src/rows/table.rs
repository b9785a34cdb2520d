//! CSV and TSV, as programs and spreadsheets write them.

use std::io::{self, Read};
use std::iter;

use csv::{ReaderBuilder, StringRecord, Terminator};
use relume_diagnostic::{Diagnostic, Result};

use super::header::{self, Table};
use super::lines::{Lines, Source, check_row_size};
use super::{Cell, Columns, Entries, Entry, Layout, Record, quotes};

#[derive(Clone, Copy)]
pub(super) struct Dialect {
    pub separator: u8,
    /// Many TSV files know no quoting, and their quotes are text.
    pub quoting: bool,
}

#[derive(Clone)]
pub(super) struct Row {
    pub line: usize,
    pub cells: StringRecord,
    /// Its lines as the file has them.
    pub raw: String,
}

impl Row {
    /// The count of cells up to the last that is not blank.
    pub(super) fn width(&self) -> usize {
        self.cells.len() - self.cells.iter().rev().take_while(|cell| cell.trim().is_empty()).count()
    }

    pub(super) fn last_line(&self) -> usize {
        self.line + self.raw.lines().count() - 1
    }
}

/// `separators` are in order of likelihood.
pub(super) fn read(source: &Source, separators: [u8; 3], columns: &Columns) -> Result<(Layout, Entries)> {
    let Some((table, mut layout)) = header::find(source, separators, columns)? else {
        return Ok((Layout::default(), Box::new(iter::empty())));
    };
    let (quoting, remark) = quotes::decide(source, &table)?;
    layout.remarks.extend(remark);
    let header_line = table.header_line();
    let rows = rows(source, Dialect { separator: table.separator, quoting })?;
    let below = rows.filter(move |row| row.as_ref().map_or(true, |row| row.line > header_line));
    let keeps_cells = columns.keeps_cells;
    let entry = move |row: Row| {
        let cells = if keeps_cells { cells(&table, &row) } else { Vec::new() };
        Entry { line: row.line, record: record(&table, quoting, &row), cells }
    };
    Ok((layout, Box::new(below.map(move |row| row.map(&entry)))))
}

/// One for each column. The last also holds any that a bad row has too many.
fn cells(table: &Table, row: &Row) -> Vec<(Option<String>, Cell)> {
    let mut cells: Vec<_> = (0..table.width).map(|at| cell(table, row, at).to_owned()).collect();
    for extra in row.cells.iter().take(row.width()).skip(table.width) {
        cells[table.width - 1].push(table.separator.into());
        cells[table.width - 1].push_str(extra);
    }
    cells.into_iter().map(|text| (None, Cell::Text(text))).collect()
}

fn cell<'a>(table: &Table, row: &'a Row, at: usize) -> &'a str {
    // A space that the header also has belongs to the separator.
    let is_padded = table.header.as_ref().and_then(|header| header.cells.get(at)).is_some_and(|it| it.starts_with(' '));
    let cell = row.cells.get(at).unwrap_or_default();
    if is_padded { cell.trim_start_matches(' ') } else { cell }
}

fn record(table: &Table, quoting: bool, row: &Row) -> Result<Record> {
    let (line, width, separator) = (row.line, table.width, char::from(table.separator));
    if !quoting && (row.width() > width || row.cells.len() < table.least_width()) {
        let cause = format!("line {line} has {} cells where {width} are expected", row.cells.len());
        return Err(Diagnostic::file(format!("{cause}, in a file whose quotes are text"))
            .remedy("put each row on one line, with a tab between its cells and none inside them"));
    } else if row.width() > width {
        let remedy = match row.raw.contains(&format!("{separator} \"")) {
            true => "remove the space before the opening quote".into(),
            false => format!("put quotes around text that holds a {separator:?}"),
        };
        return Err(Diagnostic::file(format!("line {line} has {} cells where {width} are expected", row.width()))
            .remedy(remedy));
    }
    let names = table.header.as_ref().map(|header| &header.cells);
    if width > 1 && names == Some(&row.cells) {
        return Err(Diagnostic::file(format!("line {line} repeats the header")).remedy("remove it"));
    }
    table.choice.record(line, |at| Ok(cell(table, row, at).into()))
}

/// The rows that are not blank.
pub(super) fn rows(source: &Source, dialect: Dialect) -> Result<impl Iterator<Item = Result<Row>> + use<>> {
    let feed = Feed { lines: source.lines()?, line: 0, raw: String::new(), sent: 0, failure: None };
    let mut builder = ReaderBuilder::new();
    builder.has_headers(false).flexible(true).terminator(Terminator::Any(b'\n'));
    let mut reader = builder.delimiter(dialect.separator).quoting(dialect.quoting).from_reader(feed);
    let rows = iter::from_fn(move || {
        let mut cells = StringRecord::new();
        let has_row = reader.read_record(&mut cells).expect("flexible rows of checked UTF-8 always parse");
        let feed = reader.get_mut();
        feed.sent = 0;
        let row = Row { line: feed.line, cells, raw: std::mem::take(&mut feed.raw) };
        feed.failure.take().map(Err).or(has_row.then_some(Ok(row)))
    });
    Ok(rows.filter(|row| row.as_ref().map_or(true, |row| row.width() > 0)))
}

/// Gives `csv` one line at a time, so that what it has been given when it ends a row is exactly that row.
struct Feed {
    lines: Lines,
    /// Where `raw` starts.
    line: usize,
    raw: String,
    sent: usize,
    /// Why the input ended early.
    failure: Option<Diagnostic>,
}

impl Feed {
    fn fill(&mut self) -> Result<()> {
        while self.sent == self.raw.len()
            && let Some((number, text)) = self.lines.next().transpose()?
        {
            if !self.raw.is_empty() {
                self.raw.push_str(&text);
                check_row_size(self.line, self.raw.len())?;
            } else if text != "\n" {
                (self.line, self.raw) = (number, text);
            }
        }
        Ok(())
    }
}

impl Read for Feed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.failure = self.failure.take().or_else(|| self.fill().err());
        let unsent = if self.failure.is_some() { &[] } else { &self.raw.as_bytes()[self.sent..] };
        (&*unsent).read(buffer).inspect(|count| self.sent += count)
    }
}
