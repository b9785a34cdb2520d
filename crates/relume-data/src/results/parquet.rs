//! Results as Parquet. The columns of a Parquet input are copied as they are encoded, and so keep their types.

use std::fs::File;
use std::io::Write;
use std::sync::Arc;

use parquet::basic::{Compression, LogicalType, Repetition, Type as Physical};
use parquet::column::writer::{ColumnCloseResult, ColumnWriter};
use parquet::errors::{ParquetError, Result as Outcome};
use parquet::file::properties::WriterProperties;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::file::writer::{SerializedFileWriter, SerializedRowGroupWriter};
use parquet::schema::types::{Type, TypePtr};
use relume_diagnostic::Result;

use super::{ColumnKind, ResultColumn, unwritable};
use crate::rows::{Cell, InputRow, InputTable};

const GROUP_ROWS: usize = 1 << 14;

type Added<'a> = &'a mut dyn Iterator<Item = Outcome<Vec<Cell>>>;

pub(super) fn write(
    out: &mut (impl Write + Send),
    table: &InputTable,
    names: &[String],
    columns: &[ResultColumn],
    results: &mut dyn Iterator<Item = Result<Vec<Cell>>>,
) -> Result<()> {
    let (kept, added) = names.split_at(table.names.len());
    let fields = added.iter().zip(columns).map(|(name, column)| field(name, column.kind));
    let results = &mut results.map(|cells| cells.map_err(|cause| ParquetError::External(cause.into())));
    let written = fields.collect::<Outcome<_>>().and_then(|fields| match &table.parquet {
        Some(file) => copy(out, file, fields, results),
        None => encode(out, table, kept, fields, results),
    });
    written.map_err(unwritable)
}

fn copy(out: impl Write + Send, input: &File, added: Vec<TypePtr>, results: Added<'_>) -> Outcome<()> {
    let reader = SerializedFileReader::new(input.try_clone()?)?;
    let described = reader.metadata().file_metadata();
    // Arrow's copy of the schema would lack the new columns.
    let pairs = described.key_value_metadata().into_iter().flatten().filter(|pair| pair.key != "ARROW:schema");
    let properties = WriterProperties::builder().set_key_value_metadata(Some(pairs.cloned().collect()));
    let fields = [described.schema().get_fields(), &added].concat();
    let mut writer = start(out, fields, properties.set_compression(Compression::SNAPPY).build())?;
    for stored in reader.metadata().row_groups().iter().filter(|group| group.num_rows() > 0) {
        let mut group = writer.next_row_group()?;
        for chunk in stored.columns() {
            let chunk = ColumnCloseResult {
                bytes_written: chunk.compressed_size() as u64,
                rows_written: stored.num_rows() as u64,
                metadata: chunk.clone(),
                bloom_filter: None,
                column_index: None,
                offset_index: None,
            };
            group.append_column(input, chunk)?;
        }
        add_results(&mut group, added.len(), &mut (&mut *results).take(stored.num_rows() as usize))?;
        group.close()?;
    }
    writer.close().map(drop)
}

fn encode(
    out: impl Write + Send,
    table: &InputTable,
    names: &[String],
    added: Vec<TypePtr>,
    results: Added<'_>,
) -> Outcome<()> {
    let kept = names.iter().enumerate().map(|(place, name)| field(name, kind_of(column(&table.rows, place))));
    let fields = kept.chain(added.iter().cloned().map(Ok)).collect::<Outcome<_>>()?;
    let mut writer = start(out, fields, WriterProperties::builder().set_compression(Compression::SNAPPY).build())?;
    for rows in table.rows.chunks(GROUP_ROWS) {
        let mut group = writer.next_row_group()?;
        (0..names.len()).try_for_each(|place| add_column(&mut group, column(rows, place).cloned().map(Ok)))?;
        add_results(&mut group, added.len(), &mut (&mut *results).take(rows.len()))?;
        group.close()?;
    }
    writer.close().map(drop)
}

fn column(rows: &[InputRow], place: usize) -> impl Iterator<Item = &Cell> + Clone {
    rows.iter().map(move |row| row.cells.iter().find(|(own, _)| *own == place).map_or(&Cell::Null, |(_, cell)| cell))
}

/// The type that changes none of the values. A list, an object, or a column of mixed kinds is text.
fn kind_of<'a>(cells: impl Iterator<Item = &'a Cell> + Clone) -> ColumnKind {
    let values = cells.filter(|cell| !matches!(cell, Cell::Null));
    let all = |fits: fn(&str) -> bool| values.clone().all(|cell| matches!(cell, Cell::Json(json) if fits(json)));
    // A double holds any integer of 15 digits.
    let is_double =
        |json: &str| json.parse().is_ok_and(f64::is_finite) && (json.contains(['.', 'e', 'E']) || json.len() <= 15);
    if values.clone().next().is_none() {
        ColumnKind::Text
    } else if all(|json| json.parse::<bool>().is_ok()) {
        ColumnKind::Boolean
    } else if all(|json| json.parse::<i64>().is_ok()) {
        ColumnKind::Integer
    } else if all(is_double) {
        ColumnKind::Float
    } else {
        ColumnKind::Text
    }
}

fn start<W: Write + Send>(
    out: W,
    fields: Vec<TypePtr>,
    properties: WriterProperties,
) -> Outcome<SerializedFileWriter<W>> {
    SerializedFileWriter::new(
        out,
        Arc::new(Type::group_type_builder("schema").with_fields(fields).build()?),
        properties.into(),
    )
}

fn field(name: &str, kind: ColumnKind) -> Outcome<TypePtr> {
    let optional = |physical| Type::primitive_type_builder(name, physical).with_repetition(Repetition::OPTIONAL);
    let field = match kind {
        ColumnKind::Text | ColumnKind::RareText => {
            optional(Physical::BYTE_ARRAY).with_logical_type(Some(LogicalType::String)).build()
        }
        ColumnKind::Boolean => optional(Physical::BOOLEAN).build(),
        ColumnKind::Integer => optional(Physical::INT64).build(),
        ColumnKind::Float => optional(Physical::DOUBLE).build(),
        ColumnKind::Vector => {
            let element =
                Type::primitive_type_builder("element", Physical::FLOAT).with_repetition(Repetition::OPTIONAL);
            let list = Type::group_type_builder("list").with_repetition(Repetition::REPEATED);
            let list = list.with_fields(vec![element.build()?.into()]).build()?;
            let outer = Type::group_type_builder(name).with_repetition(Repetition::OPTIONAL);
            outer.with_logical_type(Some(LogicalType::List)).with_fields(vec![list.into()]).build()
        }
    };
    field.map(Arc::new)
}

/// The first column, which may be of vectors, is written as it comes. The others wait in memory for their turn.
fn add_results(
    group: &mut SerializedRowGroupWriter<'_, impl Write + Send>,
    count: usize,
    rows: Added<'_>,
) -> Outcome<()> {
    let mut others = vec![Vec::new(); count - 1];
    let first = rows.map(|cells| {
        let mut cells = cells?.into_iter();
        let first = cells.next().unwrap_or_default();
        others.iter_mut().zip(cells).for_each(|(column, cell)| column.push(cell));
        Ok(first)
    });
    add_column(group, first)?;
    others.into_iter().try_for_each(|column| add_column(group, column.into_iter().map(Ok)))
}

fn add_column(
    group: &mut SerializedRowGroupWriter<'_, impl Write + Send>,
    cells: impl Iterator<Item = Outcome<Cell>>,
) -> Outcome<()> {
    let mut column = group.next_column()?.expect("the schema has this column");
    for cell in cells {
        let cell = cell?;
        let text = (cell != Cell::Null).then(|| cell.as_str());
        let level = Some(&[i16::from(text.is_some())][..]);
        match column.untyped() {
            ColumnWriter::ByteArrayColumnWriter(out) => out.write_batch(text.map(Into::into).as_slice(), level, None),
            ColumnWriter::BoolColumnWriter(out) => out.write_batch(parsed(text).as_slice(), level, None),
            ColumnWriter::Int64ColumnWriter(out) => out.write_batch(parsed(text).as_slice(), level, None),
            ColumnWriter::DoubleColumnWriter(out) => out.write_batch(parsed(text).as_slice(), level, None),
            ColumnWriter::FloatColumnWriter(out) => match text {
                Some(list) => {
                    let numbers = list.trim_matches(['[', ']']).split(',');
                    let numbers: Vec<_> = numbers.map(|number| number.parse().unwrap_or(f32::NAN)).collect();
                    // An element is three levels deep, and all but the first continue their list.
                    let repetitions: Vec<_> = (0..numbers.len()).map(|at| i16::from(at > 0)).collect();
                    out.write_batch(&numbers, Some(&vec![3; numbers.len()]), Some(&repetitions))
                }
                None => out.write_batch(&[], level, Some(&[0])),
            },
            _ => unreachable!("`field` makes no other type"),
        }?;
    }
    column.close()
}

fn parsed<T: std::str::FromStr>(text: Option<&str>) -> Option<T> {
    text?.parse().ok()
}
