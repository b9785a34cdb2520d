//! ggml's numbers for element types.

use relume_tensor::{BlockType, DType};

/// The type with this number, or else its name.
pub fn dtype(number: u64) -> Result<DType, String> {
    Ok(match number {
        0 => DType::F32,
        1 => DType::F16,
        2 => DType::Blocks(BlockType::Q4_0),
        3 => DType::Blocks(BlockType::Q4_1),
        6 => DType::Blocks(BlockType::Q5_0),
        7 => DType::Blocks(BlockType::Q5_1),
        8 => DType::Blocks(BlockType::Q8_0),
        10 => DType::Blocks(BlockType::Q2K),
        11 => DType::Blocks(BlockType::Q3K),
        12 => DType::Blocks(BlockType::Q4K),
        13 => DType::Blocks(BlockType::Q5K),
        14 => DType::Blocks(BlockType::Q6K),
        20 => DType::Blocks(BlockType::Iq4Nl),
        23 => DType::Blocks(BlockType::Iq4Xs),
        24 => DType::I8,
        25 => DType::I16,
        26 => DType::I32,
        27 => DType::I64,
        28 => DType::F64,
        30 => DType::BF16,
        _ => {
            let known = UNSUPPORTED.iter().find(|(known, _)| *known == number);
            return Err(known.map_or_else(|| format!("number {number}"), |(_, name)| (*name).into()));
        }
    })
}

#[rustfmt::skip]
const UNSUPPORTED: [(u64, &str); 22] = [
    (4, "Q4_2"), (5, "Q4_3"), (9, "Q8_1"), (15, "Q8_K"),
    (16, "IQ2_XXS"), (17, "IQ2_XS"), (18, "IQ3_XXS"), (19, "IQ1_S"), (21, "IQ3_S"),
    (22, "IQ2_S"), (29, "IQ1_M"), (31, "Q4_0_4_4"), (32, "Q4_0_4_8"), (33, "Q4_0_8_8"),
    (34, "TQ1_0"), (35, "TQ2_0"), (36, "IQ4_NL_4_4"), (37, "IQ4_NL_4_8"), (38, "IQ4_NL_8_8"), (39, "MXFP4"),
    (40, "NVFP4"), (41, "Q1_0"),
];
