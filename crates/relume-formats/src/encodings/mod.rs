//! The encodings that containers are built from.

pub mod compression;
pub mod cursor;
pub mod json;
pub mod low_bit;
pub mod msgpack;
pub mod numpy;
pub mod ocdbt;
pub mod pickle;
pub mod strided;
pub mod tree;
pub mod zarr;
