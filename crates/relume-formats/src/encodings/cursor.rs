//! Reading bytes in order, within bounds.

use crate::error::Parsed;
use crate::files::impostor::CUT_SHORT;

/// The bytes that have not been read yet.
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    pub fn take(&mut self, count: impl TryInto<usize>) -> Parsed<&'a [u8]> {
        count.try_into().ok().and_then(|count| self.0.split_off(..count)).ok_or_else(|| CUT_SHORT.into())
    }

    pub fn array<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        Ok(self.take(N)?.try_into().expect("N bytes were taken"))
    }

    pub fn byte(&mut self) -> Parsed<u8> {
        Ok(self.take(1)?[0])
    }

    /// An unsigned little-endian integer of up to 8 bytes.
    pub fn little(&mut self, width: usize) -> Parsed<u64> {
        Ok(self.take(width)?.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    /// An unsigned big-endian integer of up to 8 bytes.
    pub fn big(&mut self, width: usize) -> Parsed<u64> {
        Ok(self.take(width)?.iter().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    /// As many bytes as the little-endian integer before them says.
    pub fn counted(&mut self, width: usize) -> Parsed<&'a [u8]> {
        let count = self.little(width)?;
        self.take(count)
    }

    /// The bytes before the next newline, which is consumed.
    pub fn line(&mut self) -> Parsed<&'a [u8]> {
        let length = self.0.iter().position(|&byte| byte == b'\n').ok_or(CUT_SHORT)?;
        Ok(&self.take(length + 1)?[..length])
    }
}

/// Reads the low `width` bytes of `bits`, 1 to 8 of them, as two's complement.
pub fn signed(bits: u64, width: usize) -> i64 {
    let unused = 64 - 8 * width;
    (bits << unused).cast_signed() >> unused
}
