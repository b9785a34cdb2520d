//! The parts that families are built from. Nothing here names a family.

pub mod activation;
pub mod causal;
pub mod passes;
pub mod rope;
pub mod stack;
pub mod transformer;
