//! What the versions of RWKV share: all but the inside of a block.

pub mod export;
pub mod fresh;
pub mod graph;
pub mod model;
pub mod naming;
pub mod outline;
mod session;
pub mod stack;
