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
    let (mut cursor, mut storages) = (Cursor(bytes), Storages::new());
    let (saved, order) = pickles(&mut cursor)?;
    for (key, element_bytes) in order {
        let size = cursor.little(8)?.saturating_mul(element_bytes);
        storages.insert(key.into(), cursor.take(size)?);
    }
    Ok((saved, storages))
}

/// The saved object, and the key and the size of an element of each storage that follows.
pub fn pickles<'a>(cursor: &mut Cursor<'a>) -> Parsed<(Pickle<'a>, Vec<(&'a str, u64)>)> {
    let mut next = || Pickle::parse(cursor);
    let (_magic, _version, system, saved, keys) = (next()?, next()?, next()?, next()?, next()?);
    if system.get(system.root, "little_endian").is_some_and(|flag| matches!(system[flag], Object::Bool(false))) {
        return Err(BIG_ENDIAN.into());
    }
    let mut sizes = HashMap::new();
    for storage in saved.objects.iter().filter_map(|object| StorageId::parse(&saved, object)) {
        sizes.insert(storage.key, storage.dtype()?.unit().1 as u64);
    }
    let storage = |&key| keys.text(key).and_then(|key| Some((key, *sizes.get(key)?)));
    let order = keys.sequence(keys.root).and_then(|keys| keys.iter().map(storage).collect());
    Ok((saved, order.ok_or(DAMAGED)?))
}
