//! The pieces that OCDBT's manifests and nodes are made of. Records are stored column by column.

use std::io::Read;

use crate::encodings::cursor::Cursor;
use crate::error::Parsed;
use crate::files::impostor::CUT_SHORT;
use crate::limits;

pub const MANIFEST: u64 = 0x0cdb_3a2a;
pub const NODE: u64 = 0x0cdb_20de;
pub const DAMAGED: &str = "its OCDBT records are damaged; download or copy it again";

/// The bytes that one database's index may still take. Shared prefixes and shared nodes let a small file claim more.
pub struct Budget(usize);

impl Budget {
    pub fn new() -> Self {
        Self(limits::INDEX_BYTES)
    }

    pub fn spend(&mut self, bytes: usize) -> Parsed<()> {
        let left = self.0.checked_sub(bytes);
        self.0 = left.ok_or_else(|| format!("its index is over the limit of {} MiB", limits::INDEX_BYTES >> 20))?;
        Ok(())
    }
}

/// Checks the envelope that is all of `bytes`, and returns its body.
pub fn unwrap(bytes: &[u8], magic: u64, budget: &mut Budget) -> Parsed<Vec<u8>> {
    let mut cursor = Cursor(bytes);
    if cursor.big(4)? != magic {
        return Err("it does not hold the OCDBT record that it should; download or copy it again".into());
    }
    match cursor.little(8)? {
        length if length > bytes.len() as u64 => return Err(CUT_SHORT.into()),
        length if length < bytes.len() as u64 => return Err(DAMAGED.into()),
        _ => budget.spend(bytes.len())?,
    }
    let (rest, &checksum) = cursor.0.split_last_chunk().ok_or(CUT_SHORT)?;
    if crc32c::crc32c(&bytes[..bytes.len() - 4]) != u32::from_le_bytes(checksum) {
        return Err("its checksum does not match its content; download or copy it again".into());
    }
    let mut records = Records { cursor: Cursor(rest) };
    let mut body = Vec::new();
    match (records.number()?, records.number()?) {
        (0, 0) => body.extend_from_slice(records.cursor.0),
        (0, 1) => {
            let frame = zstd::Decoder::with_buffer(records.cursor.0);
            frame.and_then(|frame| frame.take(limits::NODE_BYTES + 1).read_to_end(&mut body)).map_err(|_| DAMAGED)?;
            if body.len() as u64 > limits::NODE_BYTES {
                return Err(format!("a node of its index is over the limit of {} MiB", limits::NODE_BYTES >> 20));
            }
        }
        (version, compression) => {
            return Err(format!("it is OCDBT of version {version}, compression {compression}, which is not supported"));
        }
    }
    budget.spend(body.len()).map(|()| body)
}

/// A body that is being read.
pub struct Records<'a> {
    pub cursor: Cursor<'a>,
}

impl Records<'_> {
    /// An unsigned LEB128.
    pub fn number(&mut self) -> Parsed<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.cursor.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(DAMAGED.into())
    }

    /// The number of records that follow, each of which takes memory for its columns.
    pub fn count(&mut self, budget: &mut Budget) -> Parsed<usize> {
        let count =
            usize::try_from(self.number()?).ok().filter(|&count| count <= self.cursor.0.len()).ok_or(DAMAGED)?;
        budget.spend(count.saturating_mul(128)).map(|()| count)
    }

    pub fn column(&mut self, count: usize) -> Parsed<Vec<u64>> {
        (0..count).map(|_| self.number()).collect()
    }

    /// Strings that share their starts, each after `prefix`. With `marked`, each comes with the length of a start
    /// that its descendants inherit, `prefix` included.
    pub fn strings(
        &mut self,
        count: usize,
        prefix: &[u8],
        marked: bool,
        budget: &mut Budget,
    ) -> Parsed<Vec<(Vec<u8>, usize)>> {
        let shared = [vec![0], self.column(count.saturating_sub(1))?].concat();
        let rests = self.column(count)?;
        let marks = if marked { self.column(count)? } else { vec![0; count] };
        let past_prefix = |length: u64| prefix.len().saturating_add(length.try_into().unwrap_or(usize::MAX));
        let mut strings: Vec<(Vec<u8>, usize)> = Vec::with_capacity(count);
        for index in 0..count {
            let previous = strings.last().map_or(prefix, |(previous, _)| previous);
            let start = previous.get(..past_prefix(shared[index])).ok_or(DAMAGED)?;
            let string = [start, self.cursor.take(rests[index])?].concat();
            budget.spend(string.len())?;
            let mark = Some(past_prefix(marks[index])).filter(|&mark| mark <= string.len()).ok_or(DAMAGED)?;
            strings.push((string, mark));
        }
        Ok(strings)
    }
}
