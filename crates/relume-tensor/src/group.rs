//! The one form that every block type unpacks to.

use half::f16;

/// The weights in a [`Group`].
pub const GROUP: usize = 32;

/// 32 consecutive quantised weights: `weight[i] = scales[i / 16] * level(codes[i]) + min`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Group {
    /// What each means is said by the type's [`Levels`].
    pub codes: [u8; GROUP],
    /// For the first and the second half. Only Q6_K has two that differ.
    pub scales: [f32; 2],
    /// Zero in the symmetric types.
    pub min: f32,
}

/// What a block type's codes stand for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Levels {
    /// `code - 2^(bits - 1)`.
    Symmetric {
        /// The width of a code.
        bits: u32,
    },
    /// The code itself, to which the group's minimum is added.
    Affine {
        /// The width of a code.
        bits: u32,
    },
    /// Four-bit indices into a table.
    Table(&'static [f32; 16]),
    /// An f16 cut to its upper byte.
    E5M2,
    /// An E4M3 float, over 256.
    E4M3,
}

impl Group {
    #[inline(always)]
    pub(crate) fn new(codes: [u8; GROUP], scale: f32, min: f32) -> Self {
        Self { codes, scales: [scale; 2], min }
    }

    /// The weights.
    #[inline(always)]
    pub fn values(&self, levels: Levels) -> [f32; GROUP] {
        let half = |bits: u16| f16::from_bits(bits).to_f32();
        let mut values = match levels {
            Levels::Symmetric { bits } => self.codes.map(|code| (i32::from(code) - (1 << (bits - 1))) as f32),
            Levels::Affine { .. } => self.codes.map(f32::from),
            Levels::Table(table) => self.codes.map(|code| table[usize::from(code & 15)]),
            Levels::E5M2 => self.codes.map(|code| half(u16::from(code) << 8)),
            // The exponent's bias is 8 short of f16's, which is the division by 256.
            Levels::E4M3 => self.codes.map(|code| half(u16::from(code & 0x80) << 8 | u16::from(code & 0x7f) << 7)),
        };
        for (values, scale) in values.chunks_exact_mut(GROUP / 2).zip(self.scales) {
            values.iter_mut().for_each(|value| *value = scale * *value + self.min);
        }
        values
    }

    /// Quantises to eight symmetric bits, as GGUF's Q8_0 does.
    #[inline(always)]
    pub fn q8(values: &[f32; GROUP]) -> Self {
        let scale = largest_magnitude(values) / 127.0;
        let step = reciprocal(scale);
        let mut codes = [0; GROUP];
        codes.iter_mut().zip(values).for_each(|(code, value)| *code = low_byte((value * step).round() + 128.0));
        Self::new(codes, f16::from_f32(scale).to_f32(), 0.0)
    }

    /// Quantises to four symmetric bits, as GGUF's Q4_0 does.
    #[inline(always)]
    pub fn q4(values: &[f32; GROUP]) -> Self {
        let largest = largest_magnitude(values);
        let scale = values.iter().find(|value| value.abs() == largest).unwrap_or(&largest) / -8.0;
        let step = reciprocal(scale);
        let mut codes = [0; GROUP];
        for (code, value) in codes.iter_mut().zip(values) {
            *code = low_byte((value * step + 8.5).trunc()).min(15);
        }
        Self::new(codes, f16::from_f32(scale).to_f32(), 0.0)
    }
}

/// Compares bit patterns, which vectorises, and lets a NaN win so that it is not quantised away.
#[inline(always)]
fn largest_magnitude(values: &[f32; GROUP]) -> f32 {
    f32::from_bits(values.iter().fold(0, |most, value| most.max(value.abs().to_bits())))
}

#[inline(always)]
fn reciprocal(scale: f32) -> f32 {
    if scale.is_normal() { scale.recip() } else { 0.0 }
}

/// A whole number in 0..256 as a byte. `as u8` saturates, which keeps a loop from vectorising.
#[inline(always)]
fn low_byte(whole: f32) -> u8 {
    (whole + 8_388_608.0).to_bits() as u8
}
