//! Floats to blocks, by the formulas of llama.cpp's reference quantiser.

use half::f16;

use crate::{BlockType, GROUP};

/// A block type that floats can be turned into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantization {
    /// Eight bits and one scale for 32 weights.
    Q8,
    /// Four bits and one scale for 32 weights.
    Q4,
}

impl Quantization {
    /// The type that it writes.
    pub const fn blocks(self) -> BlockType {
        match self {
            Self::Q8 => BlockType::Q8_0,
            Self::Q4 => BlockType::Q4_0,
        }
    }

    /// Quantises whole groups of `values` into `out`, which must fit their blocks exactly.
    #[inline(always)] // So that a caller compiled for a wider instruction set vectorises it.
    pub fn encode(self, values: &[f32], out: &mut [u8]) {
        assert_eq!(values.len() * self.blocks().bytes(), out.len() * GROUP);
        for (values, block) in values.as_chunks().0.iter().zip(out.chunks_exact_mut(self.blocks().bytes())) {
            let scale = match self {
                Self::Q8 => eight_bits(values, &mut block[2..]),
                Self::Q4 => four_bits(values, &mut block[2..]),
            };
            block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
        }
    }
}

#[inline(always)]
fn eight_bits(values: &[f32; GROUP], out: &mut [u8]) -> f32 {
    let scale = largest_magnitude(values) / 127.0;
    let step = reciprocal(scale);
    let mut codes = [0; GROUP];
    for (code, value) in codes.iter_mut().zip(values) {
        *code = low_byte((value * step).round());
    }
    out.copy_from_slice(&codes);
    scale
}

#[inline(always)]
fn four_bits(values: &[f32; GROUP], out: &mut [u8]) -> f32 {
    let largest = largest_magnitude(values);
    let scale = values.iter().find(|value| value.abs() == largest).unwrap_or(&largest) / -8.0;
    let step = reciprocal(scale);
    let mut codes = [0; GROUP];
    for (code, value) in codes.iter_mut().zip(values) {
        *code = low_byte((value * step + 8.5).trunc()).min(15);
    }
    for (j, byte) in out[..GROUP / 2].iter_mut().enumerate() {
        *byte = codes[j] | codes[j + GROUP / 2] << 4;
    }
    scale
}

/// Compares bit patterns, which vectorises, and lets a NaN win so that it is not quantised away.
#[inline(always)]
fn largest_magnitude(values: &[f32; GROUP]) -> f32 {
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.abs().to_bits());
    }
    f32::from_bits(largest)
}

#[inline(always)]
fn reciprocal(scale: f32) -> f32 {
    if scale.is_normal() { scale.recip() } else { 0.0 }
}

/// A small whole number modulo 256. A cast would saturate, which keeps a loop from vectorising.
#[inline(always)]
fn low_byte(whole: f32) -> u8 {
    (whole + 12_582_912.0).to_bits() as u8
}
