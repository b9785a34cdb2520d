//! What every reader of Parquet needs around the library.

use relume_diagnostic::{Diagnostic, Result, catch_panic};

/// The library's readers panic on some damaged pages.
pub fn guarded<T>(read: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_panic(read).unwrap_or_else(|| Err(damaged("its pages contradict its header")))
}

pub fn damaged(cause: impl std::fmt::Display) -> Diagnostic {
    Diagnostic::file(format!("it cannot be read as Parquet ({cause})"))
        .remedy("write it again, plain or with Snappy or Zstandard")
}
