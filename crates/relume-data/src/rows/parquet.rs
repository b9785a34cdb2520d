//! Parquet, of which only the chosen columns are decoded, unless all are kept. A record's line is its row, from 1.

use std::fs::File;
use std::path::Path;

use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::{Type, TypePtr};
use relume_diagnostic::{Diagnostic, Result};

use super::columns::Choice;
use super::{Cell, Columns, Entries, Entry, Layout, Record, chat};
use crate::parquet::{damaged, guarded};

/// Which columns are decoded, and what they are.
struct Projection {
    /// Their positions in the file.
    columns: Vec<usize>,
    /// A chat has none: its columns are the messages, and then any tools.
    choice: Option<Choice>,
}

pub(super) fn read(path: &Path, columns: &Columns) -> Result<(Layout, Entries)> {
    let file = relume_formats::open_file(path)?;
    let (layout, projection, rows) = guarded(|| open(file, columns))?;
    let (mut rows, keeps_cells) = ((1..).zip(rows), columns.keeps_cells);
    let entry = move |line, row: Row| {
        let cells = row.get_column_iter().filter(|_| keeps_cells).map(|(_, field)| (None, cell(field))).collect();
        Entry { line, record: projection.record(line, &row), cells }
    };
    let mut next = move || rows.next().map(|(line, row)| Ok(entry(line, row.map_err(damaged)?))).transpose();
    Ok((layout, Box::new(std::iter::from_fn(move || guarded(&mut next).transpose()))))
}

fn open(file: File, columns: &Columns) -> Result<(Layout, Projection, RowIter<'static>)> {
    let reader = SerializedFileReader::new(file).map_err(damaged)?;
    let schema = reader.metadata().file_metadata().schema();
    let (layout, projection) = choose(schema.get_fields(), columns)?;
    let chosen = projection.columns.iter().map(|&at| schema.get_fields()[at].clone()).collect();
    let chosen = Type::group_type_builder(schema.name()).with_fields(chosen).build().map_err(damaged)?;
    Ok((layout, projection, RowIter::from_file_into(Box::new(reader)).project(Some(chosen)).map_err(damaged)?))
}

fn choose(fields: &[TypePtr], columns: &Columns) -> Result<(Layout, Projection)> {
    let named = |key: &str| fields.iter().position(|field| field.name().eq_ignore_ascii_case(key));
    if let Some(messages) = chat::key(columns).and_then(named).filter(|&at| fields[at].is_group()) {
        let columns = [messages].into_iter().chain(named("tools")).collect();
        return Ok((Layout { has_chats: true, ..Layout::default() }, Projection { columns, choice: None }));
    }
    let names: Vec<_> = fields.iter().map(|field| field.name()).collect();
    let choice = columns.choose(&names)?;
    if let Some(nested) = choice.positions().find(|&at| !fields[at].is_primitive()) {
        return Err(Diagnostic::file(format!("the column {:?} is not text", names[nested])).remedy("name another"));
    }
    let is_decoded = |at: &usize| columns.keeps_cells || choice.positions().any(|read| read == *at);
    let columns = (0..fields.len()).filter(is_decoded).collect();
    Ok((choice.layout("column", &names), Projection { columns, choice: Some(choice) }))
}

impl Projection {
    fn record(&self, line: usize, row: &Row) -> Result<Record> {
        let fields: Vec<_> = row.get_column_iter().collect();
        let Some(choice) = &self.choice else {
            let cells: Vec<_> = fields.iter().map(|(_, field)| field.to_json_value().to_string()).collect();
            return chat::record(line, &cells[0], cells.get(1).map(String::as_str));
        };
        choice.record(line, |at| match fields[self.columns.partition_point(|&column| column < at)] {
            (name, Field::Bytes(_) | Field::ListInternal(_)) => {
                Err(Diagnostic::file(format!("on line {line}, {name:?} is not text"))
                    .remedy("make it a string, or name another column"))
            }
            (_, field) => Ok(cell(field).as_str().into()),
        })
    }
}

/// pandas writes NaN for a missing number, and so it is no value. Bytes are in base64.
fn cell(field: &Field) -> Cell {
    match field {
        Field::Str(text) => Cell::Text(text.clone()),
        // As a double it would gain digits.
        Field::Float(number) => Cell::of(number),
        other => Cell::of(&other.to_json_value()),
    }
}
