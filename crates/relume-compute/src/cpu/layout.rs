//! The eight packed layouts that all stored block types are brought to.
//!
//! A panel is a run of blocks, each holding 32 inputs of its 16 outputs: some vectors of codes, in which a lane has
//! the codes of four consecutive inputs, then up to four vectors of f16. Codes are unsigned, as x86 multiplies
//! unsigned bytes by signed ones; what that adds to a sum is known from the activations alone. Where the processor
//! multiplies signed ones, codes that fill a byte are signed.

use bytemuck::cast;
use half::f16;
use relume_tensor::{BlockType, Group, Levels};

use super::simd::{LANES, Simd};

pub const CODE_VECTOR: usize = 4 * LANES;
pub const SCALE_VECTOR: usize = size_of::<[f16; LANES]>();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codes {
    /// A vector for each half of the block, with four codes to a byte.
    TwoBits,
    /// The same, then one vector with the third bit of every code.
    ThreeBits,
    /// Four vectors: inputs 0 to 15 in the low nibbles, 16 to 31 in the high.
    Nibbles,
    /// The same, as indices into a table of bytes.
    Indices,
    /// The same, then a vector for each half with the two upper bits of its codes.
    SixBits,
    /// Eight vectors.
    Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scales {
    /// `scale · (code - zero)`.
    Symmetric,
    /// The same, with a scale for each half of the block.
    Halves,
    /// `scale · code + min`.
    Affine,
    /// The same, with a scale and a minimum for each half of the block.
    AffineHalves,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub codes: Codes,
    pub scales: Scales,
}

/// The byte that stands for zero.
pub const fn byte_zero<S: Simd>() -> u8 {
    if S::SIGNED_WEIGHTS { 0 } else { 128 }
}

impl Layout {
    pub const ALL: [Self; 8] = [
        Self { codes: Codes::Nibbles, scales: Scales::Symmetric },
        Self { codes: Codes::Nibbles, scales: Scales::Affine },
        Self { codes: Codes::Indices, scales: Scales::Symmetric },
        Self { codes: Codes::SixBits, scales: Scales::Affine },
        Self { codes: Codes::SixBits, scales: Scales::Halves },
        Self { codes: Codes::Bytes, scales: Scales::Symmetric },
        Self { codes: Codes::TwoBits, scales: Scales::AffineHalves },
        Self { codes: Codes::ThreeBits, scales: Scales::Halves },
    ];

    /// `None` for the eight-bit floats, whose codes are not integers.
    pub fn of(blocks: BlockType) -> Option<Self> {
        let (codes, scales) = match blocks.levels() {
            Levels::Affine { bits: 2 } => (Codes::TwoBits, Scales::AffineHalves),
            Levels::Symmetric { bits: 3 } => (Codes::ThreeBits, Scales::Halves),
            Levels::Symmetric { bits: 4 } => (Codes::Nibbles, Scales::Symmetric),
            Levels::Symmetric { bits: 6 } => (Codes::SixBits, Scales::Halves),
            Levels::Symmetric { bits: 8 } => (Codes::Bytes, Scales::Symmetric),
            Levels::Affine { bits: 4 } => (Codes::Nibbles, Scales::Affine),
            Levels::Symmetric { .. } | Levels::Affine { .. } => (Codes::SixBits, Scales::Affine),
            Levels::Table(_) => (Codes::Indices, Scales::Symmetric),
            Levels::E5M2 | Levels::E4M3 => return None,
        };
        Some(Self { codes, scales })
    }

    pub fn index(self) -> usize {
        Self::ALL.iter().position(|&layout| layout == self).expect("`of` gives only listed layouts")
    }

    /// Of the layouts whose scales are of the same kind as this one's, that with the widest codes. Both are indices.
    pub const fn widest_like(index: usize) -> usize {
        let (mut widest, mut other) = (index, 0);
        while other < Self::ALL.len() {
            let (best, rival) = (Self::ALL[widest], Self::ALL[other]);
            if rival.scales as u8 == best.scales as u8 && rival.code_bytes() > best.code_bytes() {
                widest = other;
            }
            other += 1;
        }
        widest
    }

    /// The code that stands for zero, where the scales are not affine.
    pub const fn zero<S: Simd>(self) -> f32 {
        match self.codes {
            Codes::TwoBits => 2.0,
            Codes::ThreeBits => 4.0,
            Codes::Nibbles => 8.0,
            Codes::SixBits => 32.0,
            Codes::Indices | Codes::Bytes => byte_zero::<S>() as f32,
        }
    }

    pub const fn code_bytes(self) -> usize {
        match self.codes {
            Codes::TwoBits => 2 * CODE_VECTOR,
            Codes::ThreeBits => 3 * CODE_VECTOR,
            Codes::Nibbles | Codes::Indices => 4 * CODE_VECTOR,
            Codes::SixBits => 6 * CODE_VECTOR,
            Codes::Bytes => 8 * CODE_VECTOR,
        }
    }

    /// Whether its codes are below 16 as they are multiplied.
    pub const fn is_narrow(self) -> bool {
        matches!(self.codes, Codes::TwoBits | Codes::ThreeBits | Codes::Nibbles)
    }

    /// The equal parts of a block that have a scale of their own.
    pub const fn parts(self) -> usize {
        if matches!(self.scales, Scales::Halves | Scales::AffineHalves) { 2 } else { 1 }
    }

    pub const fn is_affine(self) -> bool {
        matches!(self.scales, Scales::Affine | Scales::AffineHalves)
    }

    /// The scale of each part, then its minimum if it has one.
    pub const fn scale_vectors(self) -> usize {
        if self.is_affine() { 2 * self.parts() } else { self.parts() }
    }

    pub const fn block_bytes(self) -> usize {
        self.code_bytes() + self.scale_vectors() * SCALE_VECTOR
    }

    /// One of a block's vectors of f16.
    #[inline(always)]
    pub fn scale_vector<S: Simd>(self, s: S, block: &[u8], which: usize) -> S::F {
        s.load_f16(&cast(block[self.code_bytes()..].as_chunks::<SCALE_VECTOR>().0[which]))
    }

    /// The codes of inputs `16 * half + 4 * step` to the next three, as bytes.
    #[inline(always)]
    pub fn code_vector<S: Simd>(self, s: S, block: &[u8], table: &[u8; 16], half: usize, step: usize) -> S::I {
        let vectors = block.as_chunks::<CODE_VECTOR>().0;
        if matches!(self.codes, Codes::Bytes) {
            return s.load_bytes(&vectors[4 * half + step]);
        }
        if matches!(self.codes, Codes::TwoBits | Codes::ThreeBits) {
            let low = s.and(s.shift_right(s.load_bytes(&vectors[half]), 2 * step as u32), s.splat_bits(0x0303_0303));
            if matches!(self.codes, Codes::TwoBits) {
                return low;
            }
            let (thirds, at) = (s.load_bytes(&vectors[2]), (4 * half + step) as u32);
            let moved = if at < 2 { s.shift_left(thirds, 2 - at) } else { s.shift_right(thirds, at - 2) };
            return s.or(low, s.and(moved, s.splat_bits(0x0404_0404)));
        }
        let nibbles = s.and(s.shift_right(s.load_bytes(&vectors[step]), 4 * half as u32), s.splat_bits(0x0f0f_0f0f));
        match self.codes {
            Codes::Indices => s.look_up(table, nibbles),
            Codes::SixBits => {
                let (upper, at) = (s.load_bytes(&vectors[4 + half]), 2 * step as u32);
                let moved = if at < 4 { s.shift_left(upper, 4 - at) } else { s.shift_right(upper, at - 4) };
                s.or(nibbles, s.and(moved, s.splat_bits(0x3030_3030)))
            }
            _ => nibbles,
        }
    }
}

/// Writes the groups of one stored type as blocks of its layout.
#[derive(Clone, Copy)]
pub struct Packer {
    pub layout: Layout,
    /// What [`Codes::Indices`] look up.
    pub table: [u8; 16],
    /// Multiplies the scales, to undo what the table was stretched by.
    gain: f32,
    /// The zero of a symmetric type that is packed as an affine one.
    zero: f32,
}

impl Packer {
    pub fn new<S: Simd>(blocks: BlockType) -> Option<Self> {
        let plain = Self { layout: Layout::of(blocks)?, table: [0; 16], gain: 1.0, zero: 0.0 };
        Some(match blocks.levels() {
            Levels::Symmetric { bits } => Self { zero: (1 << (bits - 1)) as f32, ..plain },
            Levels::Table(levels) => {
                let stretch = best_stretch(levels);
                let table = levels.map(|level| byte_zero::<S>().wrapping_add_signed((level * stretch).round() as i8));
                Self { table, gain: stretch.recip(), ..plain }
            }
            _ => plain,
        })
    }

    /// Packs one panel. `groups` is `[16, blocks]`.
    #[inline(always)]
    pub fn panel<S: Simd>(&self, s: S, groups: &[Group], out: &mut [u8]) {
        let (layout, blocks) = (self.layout, groups.len() / LANES);
        for (index, block) in out.chunks_exact_mut(layout.block_bytes()).enumerate() {
            let (codes, halves) = block.split_at_mut(layout.code_bytes());
            let codes: &mut [[u32; LANES]] = bytemuck::cast_slice_mut(codes);
            let mut scales = [[0.0; LANES]; 4];
            for lane in 0..LANES {
                let group = &groups[lane * blocks + index];
                for part in 0..layout.parts() {
                    scales[part][lane] = group.scales[part] * self.gain;
                    scales[layout.parts() + part][lane] = group.mins[part] - self.zero * group.scales[part];
                }
                let moves_zero = layout.codes == Codes::Bytes && S::SIGNED_WEIGHTS;
                let bytes = if moves_zero { group.codes.map(|code| code ^ 128) } else { group.codes };
                write_lane(layout.codes, cast(bytes), lane, codes);
            }
            for (scales, out) in scales.iter().zip(bytemuck::cast_slice_mut(halves)) {
                s.store_f16(s.load(scales), out);
            }
        }
    }
}

#[inline(always)]
fn write_lane(codes: Codes, words: [u32; 8], lane: usize, vectors: &mut [[u32; LANES]]) {
    if codes == Codes::Bytes {
        return vectors[..8].iter_mut().zip(words).for_each(|(vector, word)| vector[lane] = word);
    }
    if matches!(codes, Codes::TwoBits | Codes::ThreeBits) {
        for (half, vector) in vectors[..2].iter_mut().enumerate() {
            vector[lane] = (0..4).fold(0, |low, step| low | (words[4 * half + step] & 0x0303_0303) << (2 * step));
        }
        if let Some(thirds) = vectors.get_mut(2) {
            thirds[lane] = (0..8).fold(0, |thirds, word| thirds | (words[word] >> 2 & 0x0101_0101) << word);
        }
        return;
    }
    for (step, vector) in vectors[..4].iter_mut().enumerate() {
        vector[lane] = words[step] & 0x0f0f_0f0f | (words[4 + step] & 0x0f0f_0f0f) << 4;
    }
    for (half, vector) in vectors[4..].iter_mut().enumerate() {
        vector[lane] = (0..4).fold(0, |upper, step| upper | (words[4 * half + step] >> 4 & 0x0303_0303) << (2 * step));
    }
}

/// The factor that brings `levels` closest to whole numbers within a signed byte.
fn best_stretch(levels: &[f32; 16]) -> f32 {
    let largest = levels.iter().fold(0.0, |largest, level| level.abs().max(largest));
    let error = |stretch: f32| levels.iter().map(|l| ((l * stretch).round() / stretch - l).powi(2)).sum::<f32>();
    let candidates = (640..=1270).map(|tenths| tenths as f32 / 10.0 / largest);
    candidates.min_by(|&a, &b| error(a).total_cmp(&error(b))).expect("there are candidates")
}
