//! The layout before torch 1.6: five pickles in a row, then each storage after its element count.

use std::collections::HashMap;

use super::view::StorageId;
use super::{BIG_ENDIAN, Storages};
use crate::encodings::cursor::Cursor;
use crate::encodings::pickle::{Object, Pickle};
use crate::error::Parsed;

/// The integer that the first pickle holds.
const MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
const DAMAGED: &str = "its list of storages is damaged";

pub fn has_signature(start: &[u8]) -> bool {
    // From protocol 4 on, the header of a frame comes first.
    let ([0x80, _, 0x95, _, _, _, _, _, _, _, _, rest @ ..] | [0x80, _, rest @ ..]) = start else { return false };
    rest.starts_with(MAGIC)
}

pub fn parse(bytes: &[u8]) -> Parsed<(Pickle<'_>, Storages<'_>)> {
    let mut cursor = Cursor(bytes);
    let mut next = || Pickle::parse(&mut cursor);
    let (_magic, _version, system, saved, keys) = (next()?, next()?, next()?, next()?, next()?);
    if system.get(system.root, "little_endian").is_some_and(|flag| matches!(system[flag], Object::Bool(false))) {
        return Err(BIG_ENDIAN.into());
    }
    let mut types = HashMap::new();
    for storage in saved.objects.iter().filter_map(|object| StorageId::parse(&saved, object)) {
        types.insert(storage.key, storage.dtype()?);
    }
    let mut storages = Storages::new();
    for &key in keys.sequence(keys.root).ok_or(DAMAGED)? {
        let (&key, dtype) = keys.text(key).and_then(|key| types.get_key_value(key)).ok_or(DAMAGED)?;
        let size = cursor.little(8)?.saturating_mul(dtype.unit().1 as u64);
        storages.insert(key.into(), cursor.take(size)?);
    }
    Ok((saved, storages))
}
