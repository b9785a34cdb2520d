//! Text files, as editors and shells save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::str::Utf8Chunk;

use encoding_rs_io::DecodeReaderBytesBuilder;
use relume_diagnostic::{At, Diagnostic, Result};

use super::{impostor, paths};
use crate::limits::TEXT_BYTES;

/// Drops a byte order mark, and turns UTF-16 that has one into UTF-8. Other bytes pass unchecked.
pub fn open_text(source: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source)
}

/// Reads a text file in UTF-8, or in UTF-16 with a byte order mark. CRLF becomes LF.
pub fn read_text(path: &Path) -> Result<String> {
    read_text_from(open_bounded(path)?, path).map(with_unix_line_ends)
}

/// Reads a pipe or a file in the encodings of [`read_text`], and keeps its line ends. Errors call it `name`.
pub fn read_text_from(source: impl Read, name: &Path) -> Result<String> {
    String::from_utf8(read_bytes(source, name)?)
        .map_err(|error| not_utf8(name, &format!("at byte {}", error.utf8_error().valid_up_to())))
}

/// [`read_text`], except that a byte that is not UTF-8 is spelled as `%FF`.
pub fn read_any_text(path: &Path) -> Result<String> {
    let spell = |chunk: Utf8Chunk<'_>| {
        chunk.invalid().iter().fold(chunk.valid().to_owned(), |text, byte| text + &format!("%{byte:02X}"))
    };
    Ok(with_unix_line_ends(read_bytes(open_bounded(path)?, path)?.utf8_chunks().map(spell).collect()))
}

/// Fails if a file that starts with these bytes is the stub that a clone without Git LFS leaves.
pub fn refuse_lfs_pointer(start: &[u8], name: &Path) -> Result<()> {
    if impostor::is_lfs_pointer(start) { Err(Diagnostic::at(name, impostor::LFS_POINTER)) } else { Ok(()) }
}

/// A file of weights that is tried as text is refused without being read.
fn open_bounded(path: &Path) -> Result<File> {
    let file = paths::open_file(path)?;
    if file.metadata().at(path)?.len() > TEXT_BYTES { Err(too_large(path)) } else { Ok(file) }
}

fn read_bytes(source: impl Read, name: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if open_text(source).take(TEXT_BYTES + 1).read_to_end(&mut bytes).at(name)? as u64 > TEXT_BYTES {
        Err(too_large(name))
    } else if bytes.contains(&0) {
        // UTF-16 without its mark, and UTF-32, would otherwise pass for UTF-8.
        Err(not_utf8(name, "it has zero bytes"))
    } else {
        refuse_lfs_pointer(&bytes, name).map(|()| bytes)
    }
}

fn too_large(name: &Path) -> Diagnostic {
    Diagnostic::at(name, format!("it is over the {} MiB limit for a text file", TEXT_BYTES >> 20))
}

fn not_utf8(name: &Path, evidence: &str) -> Diagnostic {
    Diagnostic::at(name, format!("it is not UTF-8 text ({evidence})")).remedy("save it as UTF-8")
}

fn with_unix_line_ends(text: String) -> String {
    if text.contains('\r') { text.replace("\r\n", "\n") } else { text }
}
