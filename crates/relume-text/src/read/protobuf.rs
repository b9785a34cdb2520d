//! The fields of a protocol buffer, borrowed from its bytes.

use crate::error::{Checked, damaged};

pub(crate) enum Field<'a> {
    Integer(u64),
    Float(f32),
    Bytes(&'a [u8]),
    Other,
}

/// Calls `visit` with each field of `message` and its number.
pub(crate) fn each_field<'a>(
    mut message: &'a [u8],
    mut visit: impl FnMut(u64, Field<'a>) -> Checked<()>,
) -> Checked<()> {
    while !message.is_empty() {
        let (number, field) = next_field(&mut message).ok_or_else(|| damaged("it is cut short or garbled"))?;
        visit(number, field)?;
    }
    Ok(())
}

fn next_field<'a>(rest: &mut &'a [u8]) -> Option<(u64, Field<'a>)> {
    let key = varint(rest)?;
    let field = match key & 7 {
        0 => Field::Integer(varint(rest)?),
        1 => rest.split_off(..8).map(|_| Field::Other)?,
        2 => {
            let len = usize::try_from(varint(rest)?).ok()?;
            Field::Bytes(rest.split_off(..len)?)
        }
        5 => Field::Float(f32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?)),
        _ => return None,
    };
    Some((key >> 3, field))
}

fn varint(rest: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *rest.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}
