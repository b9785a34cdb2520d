use std::fmt;

use crate::group::half;
use crate::{BlockType, element_count};

/// How a tensor's elements are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum DType {
    F64,
    F32,
    F16,
    BF16,
    /// Without infinities: `float8_e4m3fn`.
    F8E4M3,
    F8E5M2,
    /// Two f32: the real part, then the imaginary.
    C64,
    I64,
    I32,
    I16,
    I8,
    U64,
    U32,
    U16,
    U8,
    Bool,
    /// Quantised in blocks along the last axis.
    Blocks(BlockType),
}

impl DType {
    /// The elements and the bytes of the smallest unit that can be decoded alone.
    pub const fn unit(self) -> (usize, usize) {
        match self {
            Self::F64 | Self::C64 | Self::I64 | Self::U64 => (1, 8),
            Self::F32 | Self::I32 | Self::U32 => (1, 4),
            Self::F16 | Self::BF16 | Self::I16 | Self::U16 => (1, 2),
            Self::F8E4M3 | Self::F8E5M2 | Self::I8 | Self::U8 | Self::Bool => (1, 1),
            Self::Blocks(blocks) => (blocks.weights(), blocks.bytes()),
        }
    }

    /// The bytes that a tensor of `shape` takes, or `None` if that overflows or its rows are not whole blocks.
    pub fn byte_count(self, shape: &[usize]) -> Option<usize> {
        let (elements, bytes) = self.unit();
        if !shape.last().unwrap_or(&1).is_multiple_of(elements) {
            return None;
        }
        (element_count(shape)? / elements).checked_mul(bytes)
    }

    /// Whether the elements stand for real numbers, as weights do. Eight-bit floats need scales to.
    pub const fn is_real(self) -> bool {
        matches!(self, Self::F64 | Self::F32 | Self::F16 | Self::BF16 | Self::Blocks(_))
    }

    /// Decodes `bytes` into `out`, which must have one place for each element. A complex one gives its modulus.
    #[inline(always)] // So that a caller compiled for a wider instruction set vectorises it.
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        #[inline(always)]
        fn each<const N: usize>(bytes: &[u8], out: &mut [f32], value: impl Fn([u8; N]) -> f32) {
            out.iter_mut().zip(bytes.as_chunks().0).for_each(|(out, &element)| *out = value(element));
        }
        assert_eq!(self.byte_count(&[out.len()]), Some(bytes.len()));
        match self {
            Self::F64 => each(bytes, out, |b| f64::from_le_bytes(b) as f32),
            Self::F32 => bytemuck::cast_slice_mut(out).copy_from_slice(bytes),
            Self::F16 => each(bytes, out, |b| half(u16::from_le_bytes(b))),
            Self::BF16 => each(bytes, out, |[low, high]| f32::from_le_bytes([0, 0, low, high])),
            Self::F8E4M3 => each(bytes, out, |[b]| match u16::from(b) {
                0x7f | 0xff => f32::NAN,
                // The exponent's bias is 8 short of f16's.
                bits => 256.0 * half((bits & 0x80) << 8 | (bits & 0x7f) << 7),
            }),
            Self::F8E5M2 => each(bytes, out, |[b]| half(u16::from(b) << 8)),
            Self::C64 => each(bytes, out, |b: [u8; 8]| {
                let [real, imaginary]: [f32; 2] = bytemuck::cast(b);
                real.hypot(imaginary)
            }),
            Self::I64 => each(bytes, out, |b| i64::from_le_bytes(b) as f32),
            Self::I32 => each(bytes, out, |b| i32::from_le_bytes(b) as f32),
            Self::I16 => each(bytes, out, |b| i16::from_le_bytes(b).into()),
            Self::I8 => each(bytes, out, |b| i8::from_le_bytes(b).into()),
            Self::U64 => each(bytes, out, |b| u64::from_le_bytes(b) as f32),
            Self::U32 => each(bytes, out, |b| u32::from_le_bytes(b) as f32),
            Self::U16 => each(bytes, out, |b| u16::from_le_bytes(b).into()),
            Self::U8 => each(bytes, out, |[b]| b.into()),
            Self::Bool => each(bytes, out, |[b]| (b != 0).into()),
            Self::Blocks(blocks) => blocks.dequantize(bytes, out),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Blocks(blocks) => f.pad(blocks.name()),
            plain => f.pad(&format!("{plain:?}").to_lowercase()),
        }
    }
}
