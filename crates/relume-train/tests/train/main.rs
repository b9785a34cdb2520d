//! The crate through its public interface, on the small random-weight checkpoints of `tests/fixtures`.

mod corruption;
mod gradients;
mod kernels;
mod optimizer;
mod policy;
mod recipe;
mod steps;
mod support;
