//! Bounds on what a file may ask for, each well above what real checkpoints need. docs/security.md states them.

/// The bytes of a text file.
pub const TEXT_BYTES: u64 = 128 << 20;
/// The levels of a tree or of a nested value.
pub const DEPTH: usize = 48;
/// The values in one JSON file, MessagePack tree, pickle or GGUF header.
pub const VALUES: usize = 4_000_000;
/// The tensors in one tree, pickle or GGUF file.
pub const TENSORS: usize = 500_000;
/// The bytes of a path in a tree.
pub const NAME_BYTES: usize = 1024;
/// The axes of a tensor.
pub const RANK: usize = 32;
/// The bytes that a view may grow to by repeating stored elements.
pub const EXPANDED_BYTES: usize = 256 << 20;
/// The bytes of a zarr array that no stored chunk accounts for, as they hold only the fill value.
pub const FILLED_BYTES: u64 = 16 << 30;
/// The chunks of all the zarr arrays in a tree that may lack some, and the inner chunks of a shard.
pub const CHUNKS: usize = 1 << 20;
/// The bytes of an OCDBT database's nodes and keys, once decoded.
pub const INDEX_BYTES: usize = 1 << 30;
/// The bytes of one OCDBT node. Orbax allows itself 100 MB.
pub const NODE_BYTES: u64 = 128 << 20;
/// The bytes of an ncnn graph.
pub const GRAPH_BYTES: usize = 16 << 20;
/// The bytes of a gin file.
pub const GIN_BYTES: usize = 1 << 20;
/// The bytes of a gin file's values once their macros are substituted.
pub const GIN_EXPANDED_BYTES: usize = 8 << 20;
