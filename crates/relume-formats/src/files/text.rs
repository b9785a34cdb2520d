//! Text files, as editors and shells save them.

use std::io::Read;
use std::path::Path;
use std::str::Utf8Chunk;

use relume_diagnostic::{At, Diagnostic, Result};

use super::{impostor, paths};
use crate::error::Parsed;
use crate::limits;

/// Reads a text file in UTF-8, or in UTF-16 with a byte order mark. The mark is dropped and CRLF becomes LF.
pub fn read_text(path: &Path) -> Result<String> {
    decode_text(&read_bytes(path)?).at(path)
}

/// The same, where bytes that are not UTF-8 are spelled as `%FF` and are no fault.
pub fn read_any_text(path: &Path) -> Result<String> {
    let bytes = read_bytes(path)?;
    let spell = |chunk: Utf8Chunk<'_>| {
        chunk.invalid().iter().fold(chunk.valid().to_owned(), |text, byte| text + &format!("%{byte:02X}"))
    };
    let spelled = |cause| decode_text(bytes.utf8_chunks().map(spell).collect::<String>().as_bytes()).or(Err(cause));
    decode_text(&bytes).or_else(spelled).at(path)
}

fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let file = paths::open_file(path)?;
    if file.metadata().at(path)?.len() > limits::TEXT_BYTES {
        return Err(Diagnostic::at(
            path,
            format!("it is over the {} MiB limit for a text file", limits::TEXT_BYTES >> 20),
        ));
    }
    let mut bytes = Vec::new();
    (&file).take(limits::TEXT_BYTES).read_to_end(&mut bytes).at(path)?;
    if impostor::is_lfs_pointer(&bytes) { Err(Diagnostic::at(path, impostor::LFS_POINTER)) } else { Ok(bytes) }
}

/// What [`read_text`] makes of a file's bytes. The error is a sentence.
pub fn decode_text(bytes: &[u8]) -> std::result::Result<String, String> {
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => decode_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => decode_utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => match str::from_utf8(rest) {
            Ok(text) => Ok(text.into()),
            Err(error) => Err(format!("it is not UTF-8 text (at byte {}); save it as UTF-8", error.valid_up_to())),
        },
    }?;
    // Such are UTF-16 without its mark, and UTF-32, whose mark starts like UTF-16's.
    if text.contains('\0') {
        return Err("it is not UTF-8 text (it has zero bytes); save it as UTF-8".into());
    }
    Ok(if text.contains('\r') { text.replace("\r\n", "\n") } else { text })
}

fn decode_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Parsed<String> {
    let (pairs, odd) = bytes.as_chunks();
    match char::decode_utf16(pairs.iter().copied().map(unit)).collect() {
        Ok(text) if odd.is_empty() => Ok(text),
        _ => Err("it is marked as UTF-16 but is not; save it as UTF-8".into()),
    }
}
