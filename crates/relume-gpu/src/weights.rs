//! Packs matrices and tables as `weights.wgsl` reads them. Codes keep their values, in four bits or more.

use std::ops::Range;

use half::f16;
use relume_tensor::{BlockType, DType, GROUP, Group, Quantization, Tensor};

use crate::Gpu;
use crate::buffer::chunks;
use crate::kernel::GRID;
use crate::memory::Memory;

/// The rows whose words lie side by side: 128 bytes, the line that a GPU's memory moves.
pub const PANEL: usize = 8;
/// The 32-bit words in one of the 16 bytes that a thread loads.
const WORD: usize = 4;

/// What a code stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Levels {
    Float,
    Half,
    Brain,
    Symmetric,
    Affine,
    /// With a scale and a minimum for each half of a group.
    AffineHalves,
    Table,
    E5M2,
    E4M3,
}

/// How weights are held on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Encoding {
    pub levels: Levels,
    pub bits: usize,
    /// For each group: none, one f16, or two f16 or f32; four with [`Levels::AffineHalves`].
    pub factor_bytes: usize,
}

impl Encoding {
    /// Unless `exact`, the scales of K-quants, which are products of two stored numbers, are rounded to f16.
    fn of(dtype: DType, exact: bool) -> Self {
        use relume_tensor::Levels as Stored;
        let blocks = match dtype {
            DType::Blocks(blocks) => blocks,
            DType::F16 => return Self { levels: Levels::Half, bits: 16, factor_bytes: 0 },
            DType::BF16 => return Self { levels: Levels::Brain, bits: 16, factor_bytes: 0 },
            _ => return Self { levels: Levels::Float, bits: 32, factor_bytes: 0 },
        };
        let (levels, bits) = match blocks.levels() {
            Stored::Symmetric { bits } => (Levels::Symmetric, bits.max(4) as usize),
            Stored::Affine { bits: 2 } => (Levels::AffineHalves, 4),
            Stored::Affine { bits } => (Levels::Affine, bits as usize),
            Stored::Table(_) => (Levels::Table, 4),
            Stored::E5M2 => (Levels::E5M2, 8),
            Stored::E4M3 => (Levels::E4M3, 8),
        };
        let is_k_quant = blocks.weights() > 2 * GROUP;
        let factor_bytes = match blocks {
            BlockType::SymInt8 | BlockType::Fp8E4M3 | BlockType::Fp8E5M2 => 8,
            BlockType::Q2K if exact => 16,
            BlockType::Q2K => 8,
            _ if is_k_quant && exact => 8,
            _ if is_k_quant || levels == Levels::Affine => 4,
            _ => 2,
        };
        Self { levels, bits, factor_bytes }
    }

    /// The 16-byte words of a group's codes.
    pub fn words(self) -> usize {
        self.bits / 4
    }

    /// The bits of a code that do not fit its nibble. Each has a 32-bit word for each group.
    fn high_bits(self) -> usize {
        self.bits % 4
    }

    fn group_bytes(self) -> usize {
        GROUP * self.bits / 8 + self.factor_bytes
    }
}

/// `[rows, columns]` on the device, in pieces of whole panels.
pub struct Matrix {
    pub(crate) encoding: Encoding,
    pub(crate) shape: [usize; 2],
    pub(crate) pieces: Vec<Piece>,
}

pub struct Piece {
    pub memory: Memory,
    pub rows: Range<usize>,
    /// The groups in a row, and the words where the table of levels, the scales and the high bits start.
    pub layout: [u32; 4],
}

/// The words of the table of levels.
const TABLE: usize = 16;

impl Gpu {
    /// `tensor` is `[rows, columns]`.
    pub(crate) fn pack(&self, tensor: &Tensor, quantize: Option<Quantization>, exact: bool) -> Matrix {
        let &[rows, columns] = tensor.shape() else { panic!("weights are a matrix") };
        let dtype = quantize.map_or(tensor.dtype(), |to| DType::Blocks(to.blocks()));
        let (encoding, groups) = (Encoding::of(dtype, exact), columns.div_ceil(GROUP));
        let panel_bytes = (PANEL * groups * encoding.group_bytes()).max(1);
        let step = PANEL * (self.piece_bytes.saturating_sub(4 * TABLE) / panel_bytes).clamp(1, GRID);
        let piece = |rows: Range<usize>| {
            let mut packer = Packer::new(encoding, rows.len(), groups);
            packer.fill(&tensor.rows(rows.clone()), quantize);
            let layout = [groups, packer.table, packer.scales, packer.high].map(|number| number as u32);
            Piece { memory: self.store(&packer.words), rows, layout }
        };
        Matrix { encoding, shape: [rows, columns], pieces: chunks(0..rows, step).map(piece).collect() }
    }
}

/// The words of one piece, and where its sections start.
struct Packer {
    encoding: Encoding,
    groups: usize,
    words: Vec<u32>,
    table: usize,
    scales: usize,
    high: usize,
}

impl Packer {
    fn new(encoding: Encoding, rows: usize, groups: usize) -> Self {
        let places = rows.next_multiple_of(PANEL) * groups;
        let table = places * encoding.words() * WORD;
        let scales = table + if encoding.levels == Levels::Table { TABLE } else { 0 };
        let high = scales + places * encoding.factor_bytes / 4;
        Self { encoding, groups, words: vec![0; high + places * encoding.high_bits()], table, scales, high }
    }

    fn fill(&mut self, rows: &Tensor, quantize: Option<Quantization>) {
        let (stored, [count, columns]) = (rows.dtype(), [rows.shape()[0], rows.shape()[1]]);
        let (mut values, mut groups) = (vec![0.0; columns], vec![Group::default(); self.groups]);
        let mut quantised = vec![0; quantize.map_or(0, |to| self.groups * to.blocks().bytes())];
        for row in 0..count {
            match (quantize, stored) {
                (Some(to), _) => {
                    stored.decode(rows.row(row), &mut values);
                    to.encode(&values, &mut quantised);
                    self.put_blocks(row, to.blocks(), &quantised, &mut groups);
                }
                (None, DType::Blocks(blocks)) => self.put_blocks(row, blocks, rows.row(row), &mut groups),
                (None, DType::F32 | DType::F16 | DType::BF16) => self.put_codes(row, 0, rows.row(row)),
                (None, _) => {
                    stored.decode(rows.row(row), &mut values);
                    self.put_codes(row, 0, bytemuck::cast_slice(&values));
                }
            }
        }
    }

    /// From the start of a group onwards.
    fn put_codes(&mut self, row: usize, group: usize, codes: &[u8]) {
        let first = (row / PANEL * self.groups + group) * self.encoding.words() * PANEL + row % PANEL;
        let words = bytemuck::cast_slice_mut::<_, [u8; 4 * WORD]>(&mut self.words[..self.table]);
        let (whole, rest) = codes.as_chunks();
        words[first..].iter_mut().step_by(PANEL).zip(whole).for_each(|(word, codes)| *word = *codes);
        if !rest.is_empty() {
            words[first + PANEL * whole.len()][..rest.len()].copy_from_slice(rest);
        }
    }

    fn put_blocks(&mut self, row: usize, blocks: BlockType, bytes: &[u8], groups: &mut [Group]) {
        if let relume_tensor::Levels::Table(levels) = blocks.levels() {
            self.words[self.table..self.scales].copy_from_slice(bytemuck::cast_slice(levels));
        }
        blocks.unpack(bytes, groups);
        if blocks == BlockType::Q3K {
            // The zero of three bits is 4, and that of the nibbles that hold them is 8.
            groups.iter_mut().flat_map(|group| &mut group.codes).for_each(|code| *code += 4);
        }
        for (index, group) in groups.iter().enumerate() {
            let place = (row / PANEL * self.groups + index) * PANEL + row % PANEL;
            self.put_factors(place, group);
            if self.encoding.bits == 8 {
                self.put_codes(row, index, &group.codes);
                continue;
            }
            // A quad is a nibble of each byte of a word, and a bit of each byte of the high words.
            let quads: [u32; 8] = bytemuck::cast(group.codes);
            let pair = |word: usize| quads[2 * word] & 0x0f0f_0f0f | (quads[2 * word + 1] & 0x0f0f_0f0f) << 4;
            self.put_codes(row, index, bytemuck::bytes_of(&[0, 1, 2, 3].map(pair)));
            for bit in 0..self.encoding.high_bits() {
                let word = quads.iter().rfold(0, |word, quad| word << 1 | quad >> (4 + bit) & 0x0101_0101);
                self.words[self.high + place * self.encoding.high_bits() + bit] = word;
            }
        }
    }

    fn put_factors(&mut self, place: usize, group: &Group) {
        let factors =
            [group.scales[0], if self.encoding.levels == Levels::Affine { group.mins[0] } else { group.scales[1] }];
        let (size, section) = (self.encoding.factor_bytes, &mut self.words[self.scales..self.high]);
        let four = [group.scales[0], group.scales[1], group.mins[0], group.mins[1]];
        match size {
            8 if self.encoding.levels == Levels::AffineHalves => {
                bytemuck::cast_slice_mut(section)[place] = four.map(f16::from_f32);
            }
            16 => bytemuck::cast_slice_mut(section)[place] = four,
            2 => bytemuck::cast_slice_mut(section)[place] = f16::from_f32(factors[0]),
            4 => bytemuck::cast_slice_mut(section)[place] = factors.map(f16::from_f32),
            _ => bytemuck::cast_slice_mut(section)[place] = factors,
        }
    }
}
