//! Parquet, of which only the two chosen columns are decoded. A record's line is its row, from 1.

use std::fs::File;
use std::path::Path;

use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::Type;
use relume_diagnostic::{Diagnostic, catch_panic};

use super::{Columns, Record};
use crate::error::Checked;
use crate::error::file_error;

const BLOCK_ROWS: usize = 4096;

pub(super) fn stream<E: From<Diagnostic>>(
    path: &Path,
    columns: &Columns,
    take: &mut dyn FnMut(Vec<Record>) -> Result<(), E>,
) -> Result<(), E> {
    let fault = |message: String| file_error(path, message);
    let file = File::open(path).map_err(|cause| fault(format!("cannot be read ({cause}); check the path")))?;
    let mut rows = (1..).zip(guarded(|| open(file, columns)).map_err(fault)?);
    let mut next = || {
        let record = |(line, row): (usize, Result<Row, _>)| record(line, &row.map_err(damaged)?);
        guarded(|| rows.by_ref().take(BLOCK_ROWS).map(record).collect::<Checked<Vec<_>>>()).map_err(fault)
    };
    let mut records = next()?;
    if records.is_empty() {
        return Err(fault("it has no rows; add some".into()).into());
    }
    while !records.is_empty() {
        take(records)?;
        records = next()?;
    }
    Ok(())
}

/// The rows, with the prompt and then any target.
fn open(file: File, columns: &Columns) -> Checked<RowIter<'static>> {
    let reader = SerializedFileReader::new(file).map_err(damaged)?;
    let schema = reader.metadata().file_metadata().schema();
    let (fields, name) = (schema.get_fields(), schema.name());
    let choice = columns.choose(&fields.iter().map(|field| field.name()).collect::<Vec<_>>())?;
    let chosen: Vec<_> = [choice.prompt].into_iter().chain(choice.target).map(|at| fields[at].clone()).collect();
    if let Some(nested) = chosen.iter().find(|field| !field.is_primitive()) {
        return Err(format!("the column {:?} is not text; name another", nested.name()));
    }
    let projection = Type::group_type_builder(name).with_fields(chosen).build().map_err(damaged)?;
    RowIter::from_file_into(Box::new(reader)).project(Some(projection)).map_err(damaged)
}

fn record(line: usize, row: &Row) -> Checked<Record> {
    let cell = |(name, field): (&String, &Field)| match field {
        Field::Str(text) => Ok(text.clone()),
        Field::Null => Ok(String::new()),
        Field::Bool(_) | Field::Byte(_) | Field::Short(_) | Field::Int(_) | Field::Long(_) => Ok(field.to_string()),
        Field::Float(number) => Ok(format!("{number:?}")),
        Field::Double(number) => Ok(format!("{number:?}")),
        _ => Err(format!("on line {line}, {name:?} is not text; make it a string, or name another column")),
    };
    let cells = row.get_column_iter().map(cell).collect::<Checked<Vec<_>>>()?;
    Record::new(line, &cells[0], cells.get(1).map(String::as_str))
}

/// The library's row reader panics on some damaged pages.
fn guarded<T>(read: impl FnOnce() -> Checked<T>) -> Checked<T> {
    catch_panic(read).unwrap_or_else(|| Err(damaged("its pages contradict its header")))
}

fn damaged(cause: impl std::fmt::Display) -> String {
    format!("it cannot be read as Parquet ({cause}); write it again, plain or with Snappy or Zstandard")
}
