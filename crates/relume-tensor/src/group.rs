//! The one form that every block type unpacks to.

/// The weights in a [`Group`].
pub const GROUP: usize = 32;

/// 32 consecutive quantised weights: `weight[i] = scales[i / 16] * level(codes[i]) + mins[i / 16]`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Group {
    /// What each means is said by the type's [`Levels`].
    pub codes: [u8; GROUP],
    /// For the first and the second half. They differ only in Q2_K, Q3_K and Q6_K.
    pub scales: [f32; 2],
    /// Zero in the symmetric types. They differ only in Q2_K.
    pub mins: [f32; 2],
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
        Self { codes, scales: [scale; 2], mins: [min; 2] }
    }

    /// The weights.
    #[inline(always)]
    pub fn values(&self, levels: Levels) -> [f32; GROUP] {
        let mut values = match levels {
            Levels::Symmetric { bits } => self.codes.map(|code| (i32::from(code) - (1 << (bits - 1))) as f32),
            Levels::Affine { .. } => self.codes.map(f32::from),
            Levels::Table(table) => self.codes.map(|code| table[usize::from(code & 15)]),
            Levels::E5M2 => self.codes.map(|code| half(u16::from(code) << 8)),
            // The exponent's bias is 8 short of f16's, which is the division by 256.
            Levels::E4M3 => self.codes.map(|code| half(u16::from(code & 0x80) << 8 | u16::from(code & 0x7f) << 7)),
        };
        for ((values, scale), min) in values.chunks_exact_mut(GROUP / 2).zip(self.scales).zip(self.mins) {
            values.iter_mut().for_each(|value| *value = scale * *value + min);
        }
        values
    }
}

/// An f16 widened by arithmetic that vectorises, which `half`'s run-time dispatch does not.
#[inline(always)]
pub(crate) fn half(bits: u16) -> f32 {
    const REBIAS: f32 = f32::from_bits((127 + 112) << 23);
    let magnitude = u32::from(bits & 0x7fff) << 13;
    let finite = (f32::from_bits(magnitude) * REBIAS).to_bits();
    let special = if bits & 0x7c00 == 0x7c00 { 0x7f80_0000 } else { 0 };
    f32::from_bits(finite | special | u32::from(bits & 0x8000) << 16)
}
