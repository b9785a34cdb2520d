//! The data that users bring: files of prompts and of examples. Nothing here knows of tokens or models.

mod rows;

pub use rows::{Columns, Record, Rows};
