//! Text files, as editors and shells save them.

use std::io::Read;
use std::path::Path;

use super::{impostor, paths};
use crate::error::{At, Parsed};
use crate::{Error, Result, limits};

/// Reads a text file in UTF-8, or in UTF-16 with a byte order mark. The mark is dropped and CRLF becomes LF.
pub fn read_text(path: &Path) -> Result<String> {
    let file = paths::open_file(path)?;
    if file.metadata().at(path)?.len() > limits::TEXT_BYTES {
        return Err(Error::new(path, format!("it is over the {} MiB limit for a text file", limits::TEXT_BYTES >> 20)));
    }
    let mut bytes = Vec::new();
    (&file).take(limits::TEXT_BYTES).read_to_end(&mut bytes).at(path)?;
    if impostor::is_lfs_pointer(&bytes) {
        return Err(Error::new(path, impostor::LFS_POINTER));
    }
    let text = decode(&bytes).at(path)?;
    Ok(if text.contains('\r') { text.replace("\r\n", "\n") } else { text })
}

fn decode(bytes: &[u8]) -> Parsed<String> {
    match bytes {
        [0xff, 0xfe, rest @ ..] => decode_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => decode_utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => match str::from_utf8(rest) {
            Ok(text) if text.contains('\0') => Err("it is not UTF-8 text (it has zero bytes); save it as UTF-8".into()),
            Ok(text) => Ok(text.into()),
            Err(error) => Err(format!("it is not UTF-8 text (at byte {}); save it as UTF-8", error.valid_up_to())),
        },
    }
}

fn decode_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Parsed<String> {
    let (pairs, odd) = bytes.as_chunks();
    match char::decode_utf16(pairs.iter().copied().map(unit)).collect() {
        Ok(text) if odd.is_empty() => Ok(text),
        _ => Err("it is marked as UTF-16 but is not; save it as UTF-8".into()),
    }
}
