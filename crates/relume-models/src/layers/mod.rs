//! The parts that families are built from. Nothing here names a family.

pub mod activation;
pub mod causal;
pub mod passes;
pub mod rope;
mod session;
pub mod stack;
pub mod transformer;
