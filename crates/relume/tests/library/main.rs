//! The library, on the small checkpoints of `tests/fixtures`.

mod chat;
mod generation;
mod scoring;
mod support;
