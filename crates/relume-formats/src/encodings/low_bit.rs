//! IPEX-LLM's low-bit types, and which of them a run of bytes is in.

use relume_tensor::{BlockType, Bytes, DType, xpu};

use crate::error::Parsed;

/// The names in a config, with the blocks that most matrices then have.
const TYPES: [(&str, Option<BlockType>); 18] = [
    ("sym_int4", Some(BlockType::SymInt4)),
    ("asym_int4", Some(BlockType::AsymInt4)),
    ("sym_int5", Some(BlockType::SymInt5)),
    ("asym_int5", Some(BlockType::AsymInt5)),
    ("sym_int8", Some(BlockType::SymInt8)),
    ("woq_int4", Some(BlockType::SymInt4)),
    ("nf4", Some(BlockType::Nf4)),
    ("fp4", Some(BlockType::Fp4)),
    ("fp8", Some(BlockType::Fp8E5M2)),
    ("fp8_e5m2", Some(BlockType::Fp8E5M2)),
    ("fp8_e4m3", Some(BlockType::Fp8E4M3)),
    ("q4_k", Some(BlockType::IpexQ4K)),
    ("q5_k", Some(BlockType::Q5K)),
    ("q6_k", Some(BlockType::Q6K)),
    ("gguf_q4k_s", Some(BlockType::IpexQ4K)),
    ("gguf_q4k_m", Some(BlockType::IpexQ4K)),
    ("fp16", None),
    ("bf16", None),
];

/// What the quantiser may use in place of the config's type. `Q5K` is as large as `AsymInt5`, and is used when it can be.
const SUBSTITUTES: [BlockType; 6] =
    [BlockType::IpexQ4K, BlockType::Q5K, BlockType::Q6K, BlockType::AsymInt4, BlockType::AsymInt5, BlockType::SymInt8];

/// The type that a checkpoint's config names.
#[derive(Clone, Copy, Debug)]
pub struct LowBit {
    pub name: &'static str,
    pub blocks: Option<BlockType>,
    /// Whether the tensor was on an Intel GPU as it was saved, and so has all its codes before all its scales.
    pub is_planar: bool,
    /// How often a GPU has shuffled the codes of its `sym_int4` blocks.
    pub saves: usize,
}

impl LowBit {
    pub fn named(wanted: &str) -> Parsed<Self> {
        if let Some(&(name, blocks)) = TYPES.iter().find(|(name, _)| *name == wanted) {
            return Ok(Self { name, blocks, is_planar: false, saves: 0 });
        }
        let why = if wanted.starts_with("mixed_") { " (the type of each matrix is not recorded)" } else { "" };
        let names = TYPES.map(|(name, _)| name).join(", ");
        Err(format!("the low-bit type {wanted:?} is not supported{why}; save the model as one of {names}"))
    }

    /// The bytes of a matrix of `blocks`, in the usual layout.
    pub fn restore(self, blocks: BlockType, bytes: &Bytes) -> Bytes {
        let saves = if blocks == BlockType::SymInt4 { self.saves } else { 0 };
        if saves == 0 && !self.is_planar {
            return bytes.clone();
        }
        let mut restored = if self.is_planar { xpu::interleave(blocks, bytes) } else { bytes.to_vec() };
        xpu::unshuffle(&mut restored, saves);
        bytes.release();
        Bytes::new(restored)
    }

    /// The blocks in which a matrix of `shape` takes `bytes`.
    pub fn block_type(self, tensor: &str, bytes: usize, shape: &[usize]) -> Parsed<BlockType> {
        let size = |blocks| DType::Blocks(blocks).byte_count(shape);
        // A layer of twice the expected size would pass for `sym_int8`, which beside such types only a head or an
        // embedding ever is.
        let is_layer = tensor.split('.').any(|part| part.parse::<u32>().is_ok()) && !tensor.ends_with("linear.weight");
        let is_doubled = is_layer && self.blocks.and_then(size).is_some_and(|own| own.checked_mul(2) == Some(bytes));
        // The GPU holds `sym_int5` as `asym_int5`.
        let is_widened = self.is_planar && self.blocks == Some(BlockType::SymInt5);
        let own = if is_widened { Some(BlockType::AsymInt5) } else { self.blocks };
        let mut candidates = own.into_iter().chain(SUBSTITUTES);
        candidates.find(|&blocks| size(blocks) == Some(bytes) && !is_doubled).ok_or_else(|| {
            let takes = self.blocks.and_then(size).map(|own| format!(" ({own} bytes)")).unwrap_or_default();
            format!(
                "tensor {tensor:?} has {bytes} bytes, which do not fit {} in the config's shape {shape:?}{takes}; \
                 check that config.json is this model's",
                self.name
            )
        })
    }
}
