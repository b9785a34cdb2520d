//! TFRecord framing: each record is its length, a checksum of that, its data, and a checksum of the data.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use relume_diagnostic::{At, Diagnostic, Result};
use relume_formats::open_file;

use crate::file::open_data_file;

/// Protobuf's own limit for a message.
const RECORD_BYTES: u64 = 2 << 30;
const HEADER: u64 = 12;
const CHECKSUM: u64 = 4;

/// Frames `data` as one record.
pub fn tfrecord(data: &[u8]) -> Vec<u8> {
    let length = (data.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), data, &checksum(data)].concat()
}

/// Where the data of each record lies. Only the headers are read.
pub(crate) fn index(path: &Path) -> Result<Vec<Range<u64>>> {
    let mut file = open_data_file(path)?;
    let (size, mut records, mut start) = (file.metadata().at(path)?.len(), Vec::new(), 0);
    while start < size {
        let number = records.len();
        if size - start < HEADER + CHECKSUM {
            return Err(damaged(path, format!("record {number} is cut short")));
        }
        let header = read_at(&mut file, start..start + HEADER).at(path)?;
        let (length, check) = header.split_first_chunk().expect("the header was read whole");
        if checksum(length) != check {
            return Err(damaged(path, format!("the header of record {number} fails its checksum")));
        }
        let length = u64::from_le_bytes(*length);
        if length > size - start - HEADER - CHECKSUM {
            return Err(damaged(path, format!("record {number} is cut short")));
        }
        if length > RECORD_BYTES {
            return Err(Diagnostic::at(path, format!("record {number} is over the limit of 2 GiB")));
        }
        records.push(start + HEADER..start + HEADER + length);
        start += HEADER + length + CHECKSUM;
    }
    Ok(records)
}

/// The data of record `number`, which lies at `place`.
pub(crate) fn read(path: &Path, number: usize, place: &Range<u64>) -> Result<Vec<u8>> {
    let mut data = read_at(&mut open_file(path)?, place.start..place.end + CHECKSUM).at(path)?;
    let check = data.split_off(data.len() - CHECKSUM as usize);
    if checksum(&data) == *check { Ok(data) } else { Err(damaged(path, format!("record {number} fails its checksum"))) }
}

pub(crate) fn damaged(path: &Path, cause: String) -> Diagnostic {
    Diagnostic::at(path, cause).remedy("download or copy the file again")
}

fn read_at(file: &mut File, range: Range<u64>) -> std::io::Result<Vec<u8>> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    file.seek(SeekFrom::Start(range.start))?;
    file.read_exact(&mut bytes).map(|()| bytes)
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}
