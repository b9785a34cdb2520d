//! The stored layouts of quantised weights: GGUF's, and IPEX-LLM's, which borrow the names but not the bytes.

use std::array::from_fn;

use crate::group::{self, GROUP, Group, Levels};

/// A way to store a run of weights as small codes with a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum BlockType {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
    Iq4Nl,
    Iq4Xs,
    SymInt4,
    AsymInt4,
    SymInt5,
    AsymInt5,
    SymInt8,
    Nf4,
    Fp4,
    Fp8E4M3,
    Fp8E5M2,
    /// IPEX-LLM's `q4_k`, which is not GGUF's. Its `q5_k` and `q6_k` are.
    IpexQ4K,
}

/// QLoRA's quantiles of the normal distribution.
#[rustfmt::skip]
const NF4: [f32; 16] = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];
const FP4: [f32; 16] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];
#[rustfmt::skip]
const IQ4: [f32; 16] =
    [-127.0, -104.0, -83.0, -65.0, -49.0, -35.0, -22.0, -10.0, 1.0, 13.0, 25.0, 38.0, 53.0, 69.0, 89.0, 113.0];

impl BlockType {
    /// Every type.
    #[rustfmt::skip]
    pub const ALL: [Self; 22] = [
        Self::Q4_0, Self::Q4_1, Self::Q5_0, Self::Q5_1, Self::Q8_0, Self::Q4K, Self::Q5K, Self::Q6K, Self::SymInt4,
        Self::AsymInt4, Self::SymInt5, Self::AsymInt5, Self::SymInt8, Self::Nf4, Self::Fp4, Self::Fp8E4M3,
        Self::Fp8E5M2, Self::IpexQ4K, Self::Q2K, Self::Q3K, Self::Iq4Nl, Self::Iq4Xs,
    ];

    /// Name, weights and bytes of a block, and the meaning of its codes.
    const fn facts(self) -> (&'static str, usize, usize, Levels) {
        use Levels::{Affine, Symmetric, Table};
        match self {
            Self::Q4_0 => ("Q4_0", 32, 18, Symmetric { bits: 4 }),
            Self::Q4_1 => ("Q4_1", 32, 20, Affine { bits: 4 }),
            Self::Q5_0 => ("Q5_0", 32, 22, Symmetric { bits: 5 }),
            Self::Q5_1 => ("Q5_1", 32, 24, Affine { bits: 5 }),
            Self::Q8_0 => ("Q8_0", 32, 34, Symmetric { bits: 8 }),
            Self::Q2K => ("Q2_K", 256, 84, Affine { bits: 2 }),
            Self::Q3K => ("Q3_K", 256, 110, Symmetric { bits: 3 }),
            Self::Q4K => ("Q4_K", 256, 144, Affine { bits: 4 }),
            Self::Q5K => ("Q5_K", 256, 176, Affine { bits: 5 }),
            Self::Q6K => ("Q6_K", 256, 210, Symmetric { bits: 6 }),
            Self::Iq4Nl => ("IQ4_NL", 32, 18, Table(&IQ4)),
            Self::Iq4Xs => ("IQ4_XS", 256, 136, Table(&IQ4)),
            Self::SymInt4 => ("sym_int4", 64, 34, Symmetric { bits: 4 }),
            Self::AsymInt4 => ("asym_int4", 64, 36, Affine { bits: 4 }),
            Self::SymInt5 => ("sym_int5", 64, 42, Symmetric { bits: 5 }),
            Self::AsymInt5 => ("asym_int5", 64, 44, Affine { bits: 5 }),
            Self::SymInt8 => ("sym_int8", 64, 68, Symmetric { bits: 8 }),
            Self::Nf4 => ("nf4", 64, 34, Table(&NF4)),
            Self::Fp4 => ("fp4", 64, 34, Table(&FP4)),
            Self::Fp8E4M3 => ("fp8_e4m3", 64, 68, Levels::E4M3),
            Self::Fp8E5M2 => ("fp8_e5m2", 64, 68, Levels::E5M2),
            Self::IpexQ4K => ("q4_k", 256, 148, Affine { bits: 4 }),
        }
    }

    /// The name that its own ecosystem uses.
    pub const fn name(self) -> &'static str {
        self.facts().0
    }

    /// The weights in a block, a multiple of [`GROUP`].
    pub const fn weights(self) -> usize {
        self.facts().1
    }

    /// The bytes of a block.
    pub const fn bytes(self) -> usize {
        self.facts().2
    }

    /// What its codes stand for.
    pub const fn levels(self) -> Levels {
        self.facts().3
    }

    /// Unpacks whole blocks into `out`, one [`Group`] for every 32 weights, without losing anything.
    #[inline(always)] // So that a caller compiled for a wider instruction set vectorises it.
    pub fn unpack(self, bytes: &[u8], out: &mut [Group]) {
        assert_eq!(bytes.len() * self.weights(), out.len() * GROUP * self.bytes());
        let per_block = self.weights() / GROUP;
        // One loop per type keeps the `match` out of it.
        macro_rules! each {
            (|$block:ident, $index:pat_param| $group:expr) => {
                for ($block, out) in bytes.chunks_exact(self.bytes()).zip(out.chunks_exact_mut(per_block)) {
                    for ($index, out) in out.iter_mut().enumerate() {
                        *out = $group;
                    }
                }
            };
        }
        match self {
            Self::Q4_0 | Self::Iq4Nl => each!(|b, _| Group::new(split_nibbles(&b[2..]), half(b, 0), 0.0)),
            Self::Q4_1 => each!(|b, _| Group::new(split_nibbles(&b[4..]), half(b, 0), half(b, 2))),
            Self::Q5_0 => each!(|b, _| Group::new(fifth_bits(split_nibbles(&b[6..]), &b[2..]), half(b, 0), 0.0)),
            Self::Q5_1 => each!(|b, _| Group::new(fifth_bits(split_nibbles(&b[8..]), &b[4..]), half(b, 0), half(b, 2))),
            Self::Q8_0 => each!(|b, _| Group::new(unsigned(&b[2..]), half(b, 0), 0.0)),
            Self::Q2K => each!(|b, g| q2_k_group(b, g)),
            Self::Q3K => each!(|b, g| q3_k_group(b, g)),
            Self::Q4K => each!(|b, g| k_group(b, g, nibbles(&b[16 + 32 * (g / 2)..], g % 2))),
            Self::Q5K => each!(|b, g| {
                let low = nibbles(&b[48 + 32 * (g / 2)..], g % 2);
                k_group(b, g, from_fn(|j| low[j] | (b[16 + j] >> g & 1) << 4))
            }),
            Self::Q6K => each!(|b, g| q6_k_group(b, g)),
            Self::Iq4Xs => each!(|b, g| {
                let scale = b[4 + g / 2] >> (4 * (g % 2)) & 15 | (b[2 + g / 4] >> (2 * (g % 4)) & 3) << 4;
                Group::new(split_nibbles(&b[8 + 16 * g..]), half(b, 0) * (f32::from(scale) - 32.0), 0.0)
            }),
            Self::SymInt4 | Self::Fp4 => each!(|b, g| Group::new(nibbles(&b[2..], g), half(b, 0), 0.0)),
            Self::Nf4 => each!(|b, g| Group::new(nibbles(&b[2..], 1 - g), half(b, 0), 0.0)),
            Self::AsymInt4 => each!(|b, g| Group::new(nibbles(&b[4..], g), half(b, 0), half(b, 2))),
            Self::SymInt5 => {
                each!(|b, g| Group::new(fifth_bits(nibbles(&b[10..], g), &b[2 + 4 * g..]), half(b, 0), 0.0))
            }
            Self::AsymInt5 => {
                each!(|b, g| Group::new(fifth_bits(nibbles(&b[12..], g), &b[4 + 4 * g..]), half(b, 0), half(b, 2)))
            }
            Self::SymInt8 => each!(|b, g| Group::new(unsigned(&b[4 + 32 * g..]), f32::from_le_bytes(first(b)), 0.0)),
            Self::Fp8E4M3 => each!(|b, g| Group::new(first(&b[4 + 32 * g..]), f32::from_le_bytes(first(b)), 0.0)),
            Self::Fp8E5M2 => each!(|b, g| Group::new(first(&b[4 + 32 * g..]), 1.0, 0.0)),
            Self::IpexQ4K => each!(|b, g| {
                let (scale, min) = (f32::from(b[4 + 2 * g]), f32::from(b[5 + 2 * g]));
                Group::new(split_nibbles(&b[20 + 16 * g..]), half(b, 0) * scale, -half(b, 2) * min)
            }),
        }
    }

    #[inline(always)]
    pub(crate) fn dequantize(self, bytes: &[u8], out: &mut [f32]) {
        const BATCH: usize = 256;
        let mut groups = [Group::default(); BATCH / GROUP];
        for (bytes, out) in bytes.chunks(BATCH / self.weights() * self.bytes()).zip(out.chunks_mut(BATCH)) {
            let groups = &mut groups[..out.len() / GROUP];
            self.unpack(bytes, groups);
            for (out, group) in out.as_chunks_mut().0.iter_mut().zip(groups) {
                *out = group.values(self.levels());
            }
        }
    }
}

#[inline(always)]
fn first<const N: usize>(bytes: &[u8]) -> [u8; N] {
    *bytes.first_chunk().expect("the caller passes whole blocks")
}

#[inline(always)]
fn half(block: &[u8], offset: usize) -> f32 {
    group::half(u16::from_le_bytes(first(&block[offset..])))
}

/// 16 bytes: their low nibbles, then their high ones.
#[inline(always)]
fn split_nibbles(bytes: &[u8]) -> [u8; GROUP] {
    let bytes: [u8; 16] = first(bytes);
    bytemuck::cast([bytes.map(|byte| byte & 15), bytes.map(|byte| byte >> 4)])
}

/// The low (0) or high (1) nibbles of 32 bytes.
#[inline(always)]
fn nibbles(bytes: &[u8], which: usize) -> [u8; GROUP] {
    first(bytes).map(|byte| byte >> (4 * which) & 15)
}

#[inline(always)]
fn fifth_bits(low: [u8; GROUP], bits: &[u8]) -> [u8; GROUP] {
    let bits = u32::from_le_bytes(first(bits));
    from_fn(|i| low[i] | ((bits >> i & 1) as u8) << 4)
}

/// Signed bytes plus 128.
#[inline(always)]
fn unsigned(bytes: &[u8]) -> [u8; GROUP] {
    first(bytes).map(|byte| byte ^ 0x80)
}

/// Group `g` of a Q4_K or Q5_K block, whose six-bit scales and minimums share twelve bytes.
#[inline(always)]
fn k_group(block: &[u8], g: usize, codes: [u8; GROUP]) -> Group {
    let b = &block[4..16];
    let (scale, min) = match g {
        0..4 => (b[g] & 63, b[g + 4] & 63),
        _ => (b[g + 4] & 15 | (b[g - 4] >> 6) << 4, b[g + 4] >> 4 | (b[g] >> 6) << 4),
    };
    Group::new(codes, half(block, 0) * f32::from(scale), -half(block, 2) * f32::from(min))
}

/// The two low bits of the codes of group `g`, of the eight that share 64 bytes.
#[inline(always)]
fn bit_pairs(bytes: &[u8], g: usize) -> [u8; GROUP] {
    first(&bytes[32 * (g / 4)..]).map(|byte| byte >> (2 * (g % 4)) & 3)
}

#[inline(always)]
fn q2_k_group(block: &[u8], g: usize) -> Group {
    let factors: [u8; 2] = first(&block[2 * g..]);
    Group {
        codes: bit_pairs(&block[16..], g),
        scales: factors.map(|both| half(block, 80) * f32::from(both & 15)),
        mins: factors.map(|both| -half(block, 82) * f32::from(both >> 4)),
    }
}

#[inline(always)]
fn q3_k_group(block: &[u8], g: usize) -> Group {
    let (low, b) = (bit_pairs(&block[32..], g), &block[96..108]);
    let scale = |i: usize| b[i % 8] >> (4 * (i / 8)) & 15 | (b[8 + i % 4] >> (2 * (i / 4)) & 3) << 4;
    Group {
        codes: from_fn(|j| low[j] | (block[j] >> g & 1) << 2),
        scales: from_fn(|i| half(block, 108) * (f32::from(scale(2 * g + i)) - 32.0)),
        mins: [0.0; 2],
    }
}

#[inline(always)]
fn q6_k_group(block: &[u8], g: usize) -> Group {
    let (side, quarter) = (g / 4, g % 4);
    let low = nibbles(&block[64 * side + 32 * (quarter % 2)..], quarter / 2);
    let high: [u8; GROUP] = first(&block[128 + 32 * side..]);
    Group {
        codes: from_fn(|j| low[j] | (high[j] >> (2 * quarter) & 3) << 4),
        scales: from_fn(|i| half(block, 208) * f32::from(block[192 + 2 * g + i] as i8)),
        mins: [0.0; 2],
    }
}
