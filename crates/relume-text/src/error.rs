use std::fmt::Display;
use std::path::Path;

use relume_diagnostic::{Diagnostic, message, setting};

/// A fault of a file. The cause may quote the file, which is untrusted.
pub(crate) fn file_error(path: &Path, cause: impl Into<Diagnostic>) -> Diagnostic {
    Diagnostic::at(path, cause).sanitised()
}

/// A file that contradicts itself.
pub(crate) fn damaged(cause: impl Display) -> Diagnostic {
    Diagnostic::file(format!("the vocabulary is damaged ({cause})")).remedy("download or copy it again")
}

/// A sound file that needs something we lack.
pub(crate) fn unsupported(what: impl Display) -> Diagnostic {
    let remedy = message!("give another file of this vocabulary with {}, or give token ids", setting("tokenizer"));
    Diagnostic::file(format!("{what} is not supported")).remedy(remedy)
}
