//! The library, on the small checkpoints of `tests/fixtures`.

mod chat;
mod constraints;
mod converting;
mod generation;
mod generation_config;
mod independence;
mod policy;
mod scheduling;
mod scoring;
mod sharing;
mod speculation;
mod support;
mod tools;
