//! The layout since torch 1.6: a ZIP archive without compression.

use zip::{CompressionMethod, ZipArchive};

use super::{BIG_ENDIAN, Storages};
use crate::encodings::cursor::Cursor;
use crate::encodings::pickle::Pickle;
use crate::error::Parsed;
use crate::files::impostor::CUT_SHORT;

/// The record that ends an archive, and the comment that may follow it, fit in this.
const TAIL_BYTES: usize = 22 + 65535;

pub fn parse(bytes: &[u8]) -> Parsed<(Pickle<'_>, Storages<'_>)> {
    // Without this check the ZIP reader would search all of a half-downloaded file.
    if !bytes[bytes.len().saturating_sub(TAIL_BYTES)..].windows(4).rev().any(|window| window == b"PK\x05\x06") {
        return Err(CUT_SHORT.into());
    }
    let damaged = |cause| format!("its ZIP archive is damaged ({cause}); download or copy it again");
    let mut archive = ZipArchive::new(std::io::Cursor::new(bytes)).map_err(damaged)?;
    let (mut pickle, mut storages) = (None, Storages::new());
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index).map_err(damaged)?;
        let name = String::from_utf8_lossy(entry.name_raw());
        let content = || {
            if entry.compression() != CompressionMethod::Stored || entry.encrypted() {
                return Err(format!("its entry {name:?} is compressed; load it and save it again with torch.save"));
            }
            let mut cursor = Cursor(bytes);
            cursor.take(entry.data_start().ok_or(CUT_SHORT)?)?;
            cursor.take(entry.compressed_size())
        };
        // The top folder has whatever name the file had when it was saved.
        match name.split_once('/').map_or("", |(_, inner)| inner) {
            "data.pkl" => pickle = Some(content()?),
            "byteorder" if content()?.trim_ascii() != b"little" => return Err(BIG_ENDIAN.into()),
            "constants.pkl" => return Err("it is a TorchScript program; save the model's state_dict() instead".into()),
            inner => {
                if let Some(key) = inner.strip_prefix("data/") {
                    storages.insert(key.into(), content()?);
                }
            }
        }
    }
    let pickle = pickle.ok_or("it is a ZIP archive without data.pkl, so torch.save did not write it")?;
    Ok((Pickle::parse(&mut Cursor(pickle))?, storages))
}
