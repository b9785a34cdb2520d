//! CSV and TSV, as programs and spreadsheets write them.

use std::cmp::Reverse;

use csv::{ReaderBuilder, StringRecord};

use super::columns::Choice;
use super::{Columns, LineCounter, Record};
use crate::error::Checked;

/// How many rows may stand above the header.
const MAX_TITLE_ROWS: usize = 10;

struct Row {
    line: usize,
    cells: StringRecord,
}

impl Row {
    /// The count of cells up to the last that is not blank.
    fn width(&self) -> usize {
        self.cells.len() - self.cells.iter().rev().take_while(|cell| cell.trim().is_empty()).count()
    }

    fn record(&self, choice: &Choice, header: Option<&Row>) -> Checked<Record> {
        // A space that the header also has belongs to the separator.
        let padded = |at| header.and_then(|header| header.cells.get(at)).is_some_and(|name| name.starts_with(' '));
        let cell = |at| self.cells.get(at).map(|cell| if padded(at) { cell.trim_start_matches(' ') } else { cell });
        Record::new(self.line, cell(choice.prompt).unwrap_or_default(), choice.target.and_then(cell))
    }
}

/// The text, read with one separator.
#[derive(Clone, Copy)]
struct Table<'a> {
    text: &'a str,
    separator: u8,
    /// The line of the first quoted cell that does not end with its closing quote.
    bad_quote: Option<usize>,
}

/// Whether text of unknown format opens with a header of several short names, one of them usual for prompts.
pub(super) fn starts(text: &str) -> bool {
    let first = text.lines().find(|line| !line.trim().is_empty()).unwrap_or_default();
    ['\t', ',', ';'].into_iter().any(|separator| {
        let names: Vec<_> = first.split(separator).map(|name| name.trim_matches('"')).collect();
        // In a sentence, a space follows the comma.
        let header_like = names.len() > 1 && names.iter().all(|name| !name.starts_with(' ') && name.len() <= 40);
        header_like && names.iter().any(|name| Columns::default().names_prompt(name))
    })
}

/// `separators` are in order of likelihood.
pub(super) fn read(text: &str, separators: [u8; 3], columns: &Columns) -> Checked<Vec<Record>> {
    let tables = separators.map(|separator| Table { text, separator, bad_quote: bad_quote(text, separator) });
    if let Some(choice) = columns.by_number() {
        let splits = |table: &&Table| table.rows().next().is_some_and(|row| row.width() > 1);
        let table = tables.iter().find(splits).unwrap_or(&tables[0]);
        let width = table.rows().next().map_or(0, |row| row.cells.len());
        if let Some(at) = choice.target.into_iter().chain([choice.prompt]).find(|&at| width > 0 && at >= width) {
            return Err(format!("there is no column {}, as the first row has {width}; give a lower number", at + 1));
        }
        return table.records(None, width, &choice);
    }
    let headed = tables.iter().filter_map(|table| Some((table, table.header(columns)?)));
    // A lone column shows no separator, so one that leaves its rows whole is taken.
    let best = headed.min_by_key(|(table, header)| {
        let overflows = || table.rows().any(|row| row.line > header.line && row.width() > 1);
        (header.line, Reverse(header.width()), header.width() == 1 && (table.bad_quote.is_some() || overflows()))
    });
    // Without a header, the widest early row gives the names to list in the error.
    let widest = || {
        let rows = tables.iter().flat_map(|table| table.rows().take(2).map(move |row| (table, row)));
        rows.min_by_key(|(_, row)| (row.width() == 1, row.line, Reverse(row.width())))
    };
    let Some((table, header)) = best.or_else(widest) else { return Ok(Vec::new()) };
    let choice = columns.choose(&header.cells.iter().collect::<Vec<_>>())?;
    table.records(Some(&header), header.cells.len(), &choice)
}

impl Table<'_> {
    /// The rows that are not blank.
    fn rows(&self) -> impl Iterator<Item = Row> {
        // Many TSV files know no quoting, and their quotes are text.
        let quoting = self.separator != b'\t' || self.bad_quote.is_none();
        let mut builder = ReaderBuilder::new();
        builder.has_headers(false).flexible(true).delimiter(self.separator).quoting(quoting);
        let mut lines = LineCounter::new(self.text);
        // With flexible rows over valid UTF-8 in memory, the reader has no way to fail.
        let rows = builder.from_reader(self.text.as_bytes()).into_records().flatten().map(move |cells| Row {
            line: lines.line_at(cells.position().map_or(0, |position| position.byte() as usize)),
            cells,
        });
        rows.filter(|row| row.width() > 0)
    }

    /// The first row that names the prompts, unless it looks like data that happens to hold such a word.
    fn header(&self, columns: &Columns) -> Option<Row> {
        let (mut title_width, mut title_line) = (0, 0);
        for row in self.rows().take(MAX_TITLE_ROWS + 1) {
            if row.cells.iter().any(|name| columns.names_prompt(name)) {
                let stands_out = title_width < row.width().max(2)
                    || row.line > title_line + 1
                    || row.cells.iter().any(|name| columns.names_target(name));
                return stands_out.then_some(row);
            }
            (title_width, title_line) = (title_width.max(row.width()), row.line);
        }
        None
    }

    fn records(&self, header: Option<&Row>, width: usize, choice: &Choice) -> Checked<Vec<Record>> {
        if let Some(line) = self.bad_quote.filter(|_| self.separator != b'\t' || width == 1) {
            return Err(format!(
                "line {line} has a quoted cell that does not end at its closing quote; close it, and double any quote \
                 inside it"
            ));
        }
        let record = |row: Row| match row.width() {
            cells if cells > width => Err(format!(
                "line {} has {cells} cells where {width} are expected; put quotes around text that holds a {:?}",
                row.line,
                char::from(self.separator)
            )),
            _ => row.record(choice, header),
        };
        self.rows().filter(|row| header.is_none_or(|header| row.line > header.line)).map(record).collect()
    }
}

/// The `csv` crate forgives a stray quote by dropping it, or by swallowing the rows that follow.
fn bad_quote(text: &str, separator: u8) -> Option<usize> {
    let ends_cell = |byte: u8| byte == separator || byte == b'\n';
    let mut bytes = text.bytes().enumerate().peekable();
    let mut starts_cell = true;
    while let Some((offset, byte)) = bytes.next() {
        if starts_cell && byte == b'"' {
            let mut closed = false;
            while !closed && bytes.any(|(_, byte)| byte == b'"') {
                closed = bytes.next_if(|&(_, byte)| byte == b'"').is_none();
            }
            if !closed || bytes.peek().is_some_and(|&(_, byte)| !ends_cell(byte)) {
                return Some(LineCounter::new(text).line_at(offset));
            }
        }
        starts_cell = ends_cell(byte);
    }
    None
}
