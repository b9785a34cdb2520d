use std::path::Path;

use relume_diagnostic::Diagnostic;

/// A result from code that does not know which file it is reading.
pub(crate) type Checked<T> = Result<T, String>;

/// A fault of a file. The cause may quote the file, which is untrusted.
pub(crate) fn file_error(path: &Path, cause: impl Into<Diagnostic>) -> Diagnostic {
    Diagnostic::at(path, cause).sanitised()
}

/// The message for a file that contradicts itself.
pub(crate) fn damaged(cause: impl std::fmt::Display) -> String {
    format!("the vocabulary is damaged ({cause}); download or copy it again")
}

/// The message for a sound file that needs something we lack.
pub(crate) fn unsupported(what: impl std::fmt::Display) -> String {
    format!("{what} is not supported; give another file of this vocabulary with --tokenizer, or ids with --tokens")
}
