//! Bytes on disk ⇄ [`Checkpoint`], with one module per container. Nothing here knows of architectures or kernels.

mod api;
mod checkpoint;
#[allow(dead_code)]
mod error;
pub mod gin;

pub use api::*;
pub use checkpoint::{Checkpoint, Format, Settings, StoredTensor};
pub use error::{Error, Result};
