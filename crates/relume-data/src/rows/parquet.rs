//! Parquet, of which only the chosen columns are decoded. A record's line is its row, from 1.

use std::fs::File;
use std::path::Path;

use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::{Type, TypePtr};
use relume_diagnostic::{Diagnostic, Result};

use super::{Columns, Layout, Record, Records, chat};
use crate::parquet::{damaged, guarded};

pub(super) fn read(path: &Path, columns: &Columns) -> Result<(Layout, Records)> {
    let file = relume_formats::open_file(path)?;
    let (layout, rows) = guarded(|| open(file, columns))?;
    let (mut rows, record) = ((1..).zip(rows), if layout.has_chats { chat_record } else { record });
    let mut next = move || rows.next().map(|(line, row)| record(line, &row.map_err(damaged)?)).transpose();
    Ok((layout, Box::new(std::iter::from_fn(move || guarded(&mut next).transpose()))))
}

/// The rows have the prompt and then any target, or the messages and then any tools.
fn open(file: File, columns: &Columns) -> Result<(Layout, RowIter<'static>)> {
    let reader = SerializedFileReader::new(file).map_err(damaged)?;
    let schema = reader.metadata().file_metadata().schema();
    let (layout, chosen) = choose(schema.get_fields(), columns)?;
    let projection = Type::group_type_builder(schema.name()).with_fields(chosen).build().map_err(damaged)?;
    Ok((layout, RowIter::from_file_into(Box::new(reader)).project(Some(projection)).map_err(damaged)?))
}

fn choose(fields: &[TypePtr], columns: &Columns) -> Result<(Layout, Vec<TypePtr>)> {
    let named = |key: &str| fields.iter().find(|field| field.name().eq_ignore_ascii_case(key)).cloned();
    if let Some(messages) = chat::key(columns).and_then(named).filter(|field| field.is_group()) {
        let chosen = [messages].into_iter().chain(named("tools")).collect();
        return Ok((Layout { has_chats: true, ..Layout::default() }, chosen));
    }
    let names: Vec<_> = fields.iter().map(|field| field.name()).collect();
    let choice = columns.choose(&names)?;
    let chosen: Vec<_> = [choice.prompt].into_iter().chain(choice.target).map(|at| fields[at].clone()).collect();
    if let Some(nested) = chosen.iter().find(|field| !field.is_primitive()) {
        return Err(Diagnostic::file(format!("the column {:?} is not text", nested.name())).remedy("name another"));
    }
    Ok((choice.layout("column", &names), chosen))
}

fn chat_record(line: usize, row: &Row) -> Result<Record> {
    let cells: Vec<_> = row.get_column_iter().map(|(_, field)| field.to_json_value().to_string()).collect();
    chat::record(line, &cells[0], cells.get(1).map(String::as_str))
}

fn record(line: usize, row: &Row) -> Result<Record> {
    let cell = |(name, field): (&String, &Field)| match field {
        Field::Str(text) => Ok(text.clone()),
        Field::Null => Ok(String::new()),
        Field::Bool(_) | Field::Byte(_) | Field::Short(_) | Field::Int(_) | Field::Long(_) => Ok(field.to_string()),
        Field::Float(number) => Ok(format!("{number:?}")),
        Field::Double(number) => Ok(format!("{number:?}")),
        _ => Err(Diagnostic::file(format!("on line {line}, {name:?} is not text"))
            .remedy("make it a string, or name another column")),
    };
    let cells = row.get_column_iter().map(cell).collect::<Result<Vec<_>>>()?;
    Record::new(line, &cells[0], cells.get(1).map(String::as_str))
}
