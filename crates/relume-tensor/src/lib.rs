//! Shapes, element types, quantisation blocks and host tensors.
//!
//! Nothing here knows of files, models or SIMD. All data is little-endian and in C order, and need not be aligned.

#[cfg(target_endian = "big")]
compile_error!("relume reads checkpoints in place, which needs a little-endian machine");

mod arrange;
mod blocks;
mod bytes;
mod dtype;
mod group;
mod quantize;
mod recode;
mod tensor;
pub mod xpu;

pub use blocks::BlockType;
pub use bytes::{Bytes, Storage};
pub use dtype::DType;
pub use group::{GROUP, Group, Levels};
pub use quantize::Quantization;
pub use recode::RecodeError;
pub use tensor::{SizeError, Tensor, element_count};
