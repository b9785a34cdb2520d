//! The library, on the small checkpoints of `tests/fixtures`.

mod chat;
mod converting;
mod generation;
mod policy;
mod scheduling;
mod scoring;
mod speculation;
mod support;
