//! The readers, on files that the tests write.

mod rows;
mod streaming;
mod support;
