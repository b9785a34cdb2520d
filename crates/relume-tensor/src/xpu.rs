//! Undoes what an Intel GPU (PyTorch's device `xpu`) does to IPEX-LLM's blocks.

use std::array::from_fn;
use std::ops::Range;

use crate::BlockType::{self, *};

/// After this many saves, the codes of `woq_int4` are in order again.
pub const SHUFFLE_PERIOD: usize = 6;

/// Blocks from a tensor that the GPU keeps field by field: the codes of every block, and then their scales.
pub fn interleave(blocks: BlockType, planar: &[u8]) -> Vec<u8> {
    let fields: &[Range<usize>] = match blocks {
        SymInt4 | Nf4 | Fp4 => &[2..34, 0..2],
        AsymInt4 => &[4..36, 0..4],
        SymInt8 | Fp8E4M3 | Fp8E5M2 => &[4..68, 0..4],
        IpexQ4K => &[20..148, 4..20, 0..4],
        Q6K => &[0..64, 64..192, 192..208, 208..210],
        _ => return planar.to_vec(),
    };
    let (mut out, mut rest) = (vec![0; planar.len()], planar);
    for field in fields {
        for block in out.chunks_exact_mut(blocks.bytes()) {
            block[field.clone()].copy_from_slice(rest.split_off(..field.len()).expect("the blocks are whole"));
        }
    }
    if blocks == Q6K {
        out.as_chunks_mut().0.iter_mut().for_each(repack_q6_k);
    }
    out
}

/// The GPU has all the high bits and then all the low bits, in words of four bytes that fill from their top bits down.
fn repack_q6_k(block: &mut [u8; 210]) {
    let mut codes = [0; 192];
    for group in 0..8 {
        let (half, quarter) = (group / 4, group % 4);
        for j in 0..32 {
            let high = block[8 * group + 4 * (j / 16) + j % 4] >> (6 - 2 * (j / 4 % 4)) & 3;
            let low = block[64 + 16 * group + 4 * (j / 8) + j % 4] >> (4 - 4 * (j / 4 % 2)) & 15;
            codes[64 * half + 32 * (quarter % 2) + j] |= low << (4 * (quarter / 2));
            codes[128 + 32 * half + j] |= high << (2 * quarter);
        }
    }
    block[..192].copy_from_slice(&codes);
}

/// Takes `sym_int4` blocks back by some `saves`, each of which put weights 2j and 2j + 1 where j and j + 32 belong.
pub fn unshuffle(blocks: &mut [u8], saves: usize) {
    for [_, _, codes @ ..] in blocks.as_chunks_mut::<34>().0 {
        for _ in 0..saves {
            let nibble = |weight: usize| codes[weight / 2] >> (4 * (weight % 2)) & 15;
            *codes = from_fn(|j| nibble(j) | nibble(j + 32) << 4);
        }
    }
}

/// Where weight `index` of a block seems to be after some `saves`.
pub fn shuffled_position(index: usize, saves: usize) -> usize {
    (0..saves).fold(index, |index, _| index / 2 + 32 * (index % 2))
}
