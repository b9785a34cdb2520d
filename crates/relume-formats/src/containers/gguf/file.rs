//! The bytes of one GGUF file.

use relume_tensor::DType;
use serde_json::{Map, Value};

use super::types;
use crate::encodings::cursor::{Cursor, signed};
use crate::error::Parsed;
use crate::files::map::MappedFile;
use crate::stored::Source;
use crate::{StoredTensor, limits};

pub const MAGIC: &[u8] = b"GGUF";

pub struct Contents {
    pub version: u64,
    pub header: Map<String, Value>,
    pub tensors: Vec<StoredTensor>,
}

impl Contents {
    pub fn parse(file: &MappedFile) -> Parsed<Self> {
        let mut reader = Reader { cursor: Cursor(&file.bytes), values: 0 };
        let version = reader.version()?;
        let (tensor_count, key_count) = (reader.cursor.little(8)?, reader.cursor.little(8)?);
        if tensor_count > limits::TENSORS as u64 {
            return Err(format!("its header is damaged: it announces {tensor_count} tensors"));
        }
        let header = reader.header(key_count)?;
        let entries = (0..tensor_count).map(|_| reader.entry()).collect::<Parsed<Vec<_>>>()?;
        let alignment = match header.get("general.alignment") {
            Some(value) => {
                value.as_u64().and_then(|value| u32::try_from(value).ok()).filter(|value| value.is_power_of_two())
            }
            None => Some(32),
        };
        let alignment = alignment.ok_or("its general.alignment is not a power of two")? as usize;
        let data = (file.bytes.len() - reader.cursor.0.len()).next_multiple_of(alignment);
        check_apart(&entries, alignment)?;
        let tensors = entries.into_iter().map(|Entry { name, dtype, shape, offset, size }| {
            let start = data.checked_add(offset);
            match dtype {
                Ok(dtype) => {
                    let source = Source::unless_cut(&name, start.and_then(|start| file.range(start, size)));
                    StoredTensor::new(name, dtype, shape, &file.path, source)
                }
                Err(kind) => {
                    let refusal = format!(
                        "tensor {name:?} has the type {kind}, which is not supported; use a Q4_0, Q4_K_M, Q8_0 or F16 file"
                    );
                    let named = StoredTensor::named(name, &file.path, Source::Absent(refusal.into()));
                    Ok(StoredTensor { shape: Some(shape), unsupported_type: Some(kind), ..named })
                }
            }
        });
        Ok(Self { version, header, tensors: tensors.collect::<Parsed<_>>()? })
    }

    pub fn number(&self, key: &str) -> Option<u64> {
        self.header.get(key)?.as_u64()
    }
}

struct Entry {
    name: String,
    /// The error is the name of a type that is not supported.
    dtype: Result<DType, String>,
    shape: Vec<usize>,
    offset: usize,
    size: usize,
}

/// There is no checksum, so this is the one sign of a damaged offset or type.
fn check_apart(entries: &[Entry], alignment: usize) -> Parsed<()> {
    let mut ordered: Vec<_> = entries.iter().collect();
    ordered.sort_by_key(|entry| (entry.offset, entry.size));
    let mut end = 0;
    for entry in ordered {
        if entry.offset < end || !entry.offset.is_multiple_of(alignment) {
            return Err(format!("its header is damaged: tensor {:?} is misaligned or overlaps another", entry.name));
        }
        end = entry.offset.saturating_add(entry.size);
    }
    Ok(())
}

struct Reader<'a> {
    cursor: Cursor<'a>,
    values: usize,
}

impl Reader<'_> {
    fn version(&mut self) -> Parsed<u64> {
        if self.cursor.take(4)? != MAGIC {
            return Err("it does not start as a GGUF file does; download or copy it again".into());
        }
        match self.cursor.little(4)? {
            version @ (2 | 3) => Ok(version),
            0x0200_0000 | 0x0300_0000 => Err("it is a big-endian GGUF file, which is not supported".into()),
            version => Err(format!("it is a GGUF file of version {version}; only 2 and 3 are supported")),
        }
    }

    fn header(&mut self, count: u64) -> Parsed<Map<String, Value>> {
        let mut header = Map::new();
        for _ in 0..count {
            let (key, kind) = (self.text()?, self.cursor.little(4)?);
            if header.contains_key(&key) {
                return Err(format!("its header has the key {key:?} twice"));
            }
            header.insert(key, self.value(kind, 0)?);
        }
        Ok(header)
    }

    fn value(&mut self, kind: u64, depth: usize) -> Parsed<Value> {
        self.values += 1;
        if depth > limits::DEPTH || self.values > limits::VALUES {
            return Err("its header is too deep or too large".into());
        }
        let cursor = &mut self.cursor;
        Ok(match kind {
            0 => cursor.little(1)?.into(),
            1 => signed(cursor.little(1)?, 1).into(),
            2 => cursor.little(2)?.into(),
            3 => signed(cursor.little(2)?, 2).into(),
            4 => cursor.little(4)?.into(),
            5 => signed(cursor.little(4)?, 4).into(),
            6 if depth == 0 => shortest_decimal(f32::from_le_bytes(cursor.array()?)).into(),
            6 => f64::from(f32::from_le_bytes(cursor.array()?)).into(),
            7 => (cursor.byte()? != 0).into(),
            8 => self.text()?.into(),
            9 => {
                let (kind, count) = (cursor.little(4)?, cursor.little(8)?);
                Value::Array((0..count).map(|_| self.value(kind, depth + 1)).collect::<Parsed<_>>()?)
            }
            10 => cursor.little(8)?.into(),
            11 => signed(cursor.little(8)?, 8).into(),
            12 => f64::from_le_bytes(cursor.array()?).into(),
            _ => return Err(format!("its header is damaged: a value has the unknown type {kind}")),
        })
    }

    fn text(&mut self) -> Parsed<String> {
        let bytes = self.cursor.counted(8)?;
        if bytes.len() as u64 > limits::TEXT_BYTES {
            return Err(format!("its header is damaged: a string is {} bytes long", bytes.len()));
        }
        Ok(String::from_utf8_lossy(bytes).into())
    }

    fn size(&mut self) -> Parsed<usize> {
        Ok(self.cursor.little(8)?.try_into().unwrap_or(usize::MAX))
    }

    fn entry(&mut self) -> Parsed<Entry> {
        let (name, rank) = (self.text()?, self.cursor.little(4)?);
        if rank > limits::RANK as u64 || name.len() > limits::NAME_BYTES {
            return Err("its list of tensors is damaged".into());
        }
        let mut shape = (0..rank).map(|_| self.size()).collect::<Parsed<Vec<_>>>()?;
        shape.reverse();
        let dtype = types::dtype(self.cursor.little(4)?);
        let size = dtype.as_ref().map_or(Ok(0), |dtype| {
            let size = dtype.byte_count(&shape);
            size.ok_or_else(|| format!("tensor {name:?} has the shape {shape:?}, which is not possible in {dtype}"))
        })?;
        Ok(Entry { name, dtype, shape, offset: self.size()?, size })
    }
}

/// Widens a setting so that it reads 1e-5, as it did in the config that it came from.
fn shortest_decimal(value: f32) -> f64 {
    value.to_string().parse().ok().filter(|&decimal| decimal as f32 == value).unwrap_or(value.into())
}
