//! A Parquet file, read a column and a range of rows at a time.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use parquet::basic::ConvertedType;
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::{ByteArray, DataType};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::ColumnDescriptor;
use relume_diagnostic::{At, Diagnostic, Result};

use crate::datasets::MOST_NUMBERS;
use crate::file::open_data_file;
use crate::parquet::{damaged, guarded};

pub struct Table {
    pub path: PathBuf,
    reader: SerializedFileReader<File>,
}

/// Rows of one column. A row has any number of values: none if it is null, and several if it is a list.
pub struct Cells {
    /// Zero, then where each row ends.
    bounds: Vec<usize>,
    pub values: Values,
}

pub enum Values {
    Floats(Vec<f64>),
    Integers(Vec<i64>),
    Bytes(Vec<Bytes>),
}

impl Cells {
    pub fn rows(&self) -> usize {
        self.bounds.len() - 1
    }

    /// Which values are those of these rows.
    pub fn span(&self, rows: Range<usize>) -> Range<usize> {
        self.bounds[rows.start]..self.bounds[rows.end]
    }

    /// The one value of each row, which is empty for a null. `None` if they are not bytes.
    pub fn bytes(&self) -> Option<Vec<Bytes>> {
        let Values::Bytes(values) = &self.values else { return None };
        Some((0..self.rows()).map(|row| values[self.span(row..row + 1)].first().cloned().unwrap_or_default()).collect())
    }

    fn has_one_each(&self) -> bool {
        self.bounds.iter().enumerate().all(|(row, &bound)| bound == row)
    }
}

impl Table {
    pub fn open(path: &Path) -> Result<Self> {
        let file = open_data_file(path)?;
        let reader = guarded(|| SerializedFileReader::new(file).map_err(damaged)).at(path)?;
        Ok(Self { path: path.into(), reader })
    }

    /// The leaf under a top-level column: its one leaf, or that of the struct's `field`.
    fn leaf(&self, name: &str, field: Option<&str>) -> Option<usize> {
        self.reader.metadata().file_metadata().schema_descr().columns().iter().position(|column| {
            let parts = column.path().parts();
            parts.first().is_some_and(|first| first == name)
                && field.is_none_or(|field| parts.get(1).is_some_and(|second| second == field))
        })
    }

    pub fn has(&self, name: &str) -> bool {
        self.leaf(name, None).is_some()
    }

    /// All of a column of plain integers.
    pub fn integers(&self, name: &str) -> Result<Vec<i64>> {
        let cells = self.read(name, None, None)?;
        match (cells.has_one_each(), cells.values) {
            (true, Values::Integers(values)) => Ok(values),
            // Pandas makes floats of a column that it has had to fill.
            (true, Values::Floats(values)) if values.iter().all(|value| value.fract() == 0.0) => {
                Ok(values.into_iter().map(|value| value as i64).collect())
            }
            _ => Err(self.wrong_type(name, "an integer")),
        }
    }

    /// All of a column of plain numbers.
    pub fn floats(&self, name: &str) -> Result<Vec<f64>> {
        let cells = self.read(name, None, None)?;
        match (cells.has_one_each(), cells.values) {
            (true, Values::Floats(values)) => Ok(values),
            (true, Values::Integers(values)) => Ok(values.into_iter().map(|value| value as f64).collect()),
            _ => Err(self.wrong_type(name, "a number")),
        }
    }

    pub fn texts(&self, name: &str, field: Option<&str>, rows: Option<Range<usize>>) -> Result<Vec<String>> {
        let texts = self.read(name, field, rows)?.bytes().ok_or_else(|| self.wrong_type(name, "a text"))?;
        Ok(texts.iter().map(|text| String::from_utf8_lossy(text).into()).collect())
    }

    pub fn wrong_type(&self, name: &str, wanted: &str) -> Diagnostic {
        Diagnostic::at(&self.path, format!("its column {name} does not have {wanted} in every row"))
    }

    /// Exactly these rows, or else all that the file has.
    pub fn read(&self, name: &str, field: Option<&str>, rows: Option<Range<usize>>) -> Result<Cells> {
        let missing = || Diagnostic::at(&self.path, format!("it has no column {name}"));
        let leaf = self.leaf(name, field).ok_or_else(missing)?;
        guarded(|| self.read_leaf(name, leaf, rows.unwrap_or(0..usize::MAX))).at(&self.path)
    }

    fn read_leaf(&self, name: &str, leaf: usize, rows: Range<usize>) -> Result<Cells> {
        let column = self.reader.metadata().file_metadata().schema_descr().column(leaf);
        let (mut bounds, mut floats, mut integers, mut bytes) = (vec![0], Vec::new(), Vec::new(), Vec::new());
        let mut first = 0usize;
        for (index, group) in self.reader.metadata().row_groups().iter().enumerate() {
            let end = first.saturating_add(usize::try_from(group.num_rows()).map_err(damaged)?);
            let wanted = rows.start.clamp(first, end) - first..rows.end.clamp(first, end) - first;
            first = end;
            if wanted.is_empty() {
                continue;
            }
            let reader = self.reader.get_row_group(index).and_then(|group| group.get_column_reader(leaf));
            let mut rows = GroupReader { column: &column, wanted, bounds: &mut bounds };
            let is_unsigned = column.converted_type() == ConvertedType::UINT_32;
            let widen = |value: i32| if is_unsigned { value.cast_unsigned().into() } else { value.into() };
            match reader.map_err(damaged)? {
                ColumnReader::FloatColumnReader(reader) => rows.read(reader, &mut floats, f64::from),
                ColumnReader::DoubleColumnReader(reader) => rows.read(reader, &mut floats, f64::from),
                ColumnReader::BoolColumnReader(reader) => rows.read(reader, &mut integers, i64::from),
                ColumnReader::Int32ColumnReader(reader) => rows.read(reader, &mut integers, widen),
                ColumnReader::Int64ColumnReader(reader) => rows.read(reader, &mut integers, i64::from),
                ColumnReader::ByteArrayColumnReader(reader) => rows.read(reader, &mut bytes, shared),
                _ => Err(format!("its column {name} is of a type that is not read").into()),
            }?;
        }
        let values = match column.physical_type() {
            parquet::basic::Type::FLOAT | parquet::basic::Type::DOUBLE => Values::Floats(floats),
            parquet::basic::Type::BYTE_ARRAY => Values::Bytes(bytes),
            _ => Values::Integers(integers),
        };
        Ok(Cells { bounds, values })
    }
}

/// A value's bytes without a copy, as a page may repeat one large value many times.
fn shared(value: ByteArray) -> Bytes {
    struct Owner(ByteArray);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            self.0.data()
        }
    }
    Bytes::from_owner(Owner(value))
}

/// The part of a row group that is being read.
struct GroupReader<'a> {
    column: &'a ColumnDescriptor,
    wanted: Range<usize>,
    bounds: &'a mut Vec<usize>,
}

impl GroupReader<'_> {
    fn read<T: DataType, V>(
        &mut self,
        mut reader: ColumnReaderImpl<T>,
        out: &mut Vec<V>,
        convert: impl Fn(T::T) -> V,
    ) -> Result<()> {
        let contradicts = || damaged("its pages contradict its header");
        if reader.skip_records(self.wanted.start).map_err(damaged)? != self.wanted.start {
            return Err(contradicts());
        }
        let (mut left, present) = (self.wanted.len(), self.column.max_def_level());
        while left > 0 {
            let (mut definitions, mut repetitions, mut values) = (Vec::new(), Vec::new(), Vec::new());
            let read = reader.read_records(left.min(1024), Some(&mut definitions), Some(&mut repetitions), &mut values);
            let ((rows, _, levels), before, mut end) = (read.map_err(damaged)?, self.bounds.len(), out.len());
            for level in 0..levels {
                end += usize::from(definitions.get(level).is_none_or(|&definition| definition == present));
                // A level of 0 starts a row, and a column without lists has no levels.
                if repetitions.get(level + 1).is_none_or(|&repetition| repetition == 0) {
                    self.bounds.push(end);
                }
            }
            out.extend(values.into_iter().map(&convert));
            if rows == 0 || self.bounds.len() != before + rows || end != out.len() {
                return Err(contradicts());
            }
            if out.len().max(self.bounds.len()) > MOST_NUMBERS {
                return Err(format!("a column has over the limit of {MOST_NUMBERS} values").into());
            }
            left -= rows;
        }
        Ok(())
    }
}
