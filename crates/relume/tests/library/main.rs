//! The library, on the small checkpoints of `tests/fixtures`.

mod chat;
mod converting;
mod generation;
mod generation_config;
mod independence;
mod policy;
mod scheduling;
mod scoring;
mod speculation;
mod support;
