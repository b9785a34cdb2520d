use std::path::{Path, PathBuf};
use std::{fmt, io};

use crate::{Library, Message, Setting, Wording, message};

/// An error, a warning or a note. It reads as one sentence: the subject, the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    kind: Kind,
    subject: Option<Subject>,
    cause: Message,
    remedy: Option<Message>,
}

/// A result whose error is a [`Diagnostic`].
pub type Result<T> = std::result::Result<T, Diagnostic>;

/// Where the fault lies, if there is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A file is missing, damaged, of a kind that is not supported, or cannot be written.
    File,
    /// A prompt or an option does not suit the model.
    Input,
    /// A prompt or a conversation is longer than the model's context.
    ContextFull,
    /// A download failed.
    Hub,
    /// The machine lacks memory or threads, or the numbers overflowed.
    Compute,
    /// The caller gave up.
    Interrupted,
    /// The work goes on, but its result may not be what the user wants.
    Warning,
    /// The work goes on, with a choice that was made for the user.
    Note,
}

/// What a diagnostic is about.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Subject {
    /// A file or a folder, or a hub model's name.
    File(PathBuf),
    /// A file, and the line on which one of its rows starts, counted from 1.
    Row(PathBuf, u64),
    /// An option. The cause continues its name, as in "must be positive".
    Setting(Setting),
}

impl Diagnostic {
    /// Gives a cause its kind. A cause that is a diagnostic keeps its subject and its remedy.
    pub fn new(kind: Kind, cause: impl Into<Self>) -> Self {
        Self { kind, ..cause.into() }
    }

    /// A fault of a file that the cause names, or that a caller will name with [`At::at`].
    pub fn file(cause: impl Into<Self>) -> Self {
        Self::new(Kind::File, cause)
    }

    /// A prompt or an option that does not suit.
    pub fn input(cause: impl Into<Self>) -> Self {
        Self::new(Kind::Input, cause)
    }

    /// A warning.
    pub fn warning(cause: impl Into<Self>) -> Self {
        Self::new(Kind::Warning, cause)
    }

    /// A note.
    pub fn note(cause: impl Into<Self>) -> Self {
        Self::new(Kind::Note, cause)
    }

    /// Says which file a cause is about, unless it names its own already. Plain text is of [`Kind::File`].
    pub fn at(path: impl AsRef<Path>, cause: impl Into<Self>) -> Self {
        match cause.into() {
            about_a_file @ Self { subject: Some(Subject::File(_) | Subject::Row(..)), .. } => about_a_file,
            other => other.about(Subject::File(path.as_ref().into())),
        }
    }

    /// A fault of the row that starts on `line`.
    pub fn at_row(path: impl AsRef<Path>, line: u64, cause: impl Into<Self>) -> Self {
        cause.into().about(Subject::Row(path.as_ref().into(), line))
    }

    /// A fault of an option. The cause continues its name, as in "must be positive".
    pub fn of_setting(setting: Setting, cause: impl Into<Self>) -> Self {
        Self::input(cause).about(Subject::Setting(setting))
    }

    /// A failure of the operating system on `path`.
    pub fn io(path: impl AsRef<Path>, error: io::Error) -> Self {
        let cause = match error.kind() {
            io::ErrorKind::NotFound if path.as_ref().is_symlink() => "it is a link to a file that is missing".into(),
            io::ErrorKind::NotFound => "no such file or folder".into(),
            _ => error.to_string(),
        };
        Self::at(path, cause)
    }

    /// Replaces the subject. A setting that was the subject becomes the start of the cause.
    pub fn about(mut self, subject: Subject) -> Self {
        if let Some(Subject::Setting(setting)) = self.subject.replace(subject) {
            self.cause = message!("{} {}", setting, self.cause);
        }
        self
    }

    /// Says what the user can do about it.
    pub fn remedy(self, remedy: impl Into<Message>) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }

    /// For prose that quotes a stranger: cuts it short, and blanks what could drive a terminal.
    pub fn sanitised(mut self) -> Self {
        const LONGEST: usize = 1000;
        let blank = |c: char| if c.is_control() { ' ' } else { c };
        self.cause.map_text(|text| text.chars().take(LONGEST).map(blank).collect());
        self
    }

    /// Where the fault lies.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// What it is about.
    pub fn subject(&self) -> Option<&Subject> {
        self.subject.as_ref()
    }

    /// The file that it is about.
    pub fn path(&self) -> Option<&Path> {
        match &self.subject {
            Some(Subject::File(path) | Subject::Row(path, _)) => Some(path),
            _ => None,
        }
    }

    /// The cause and the remedy, without the subject.
    pub fn explanation(&self) -> Message {
        Message::join([Some(&self.cause), self.remedy.as_ref()].into_iter().flatten().cloned(), "; ")
    }

    /// The sentence, as one front spells it.
    pub fn worded(&self, wording: &dyn Wording) -> String {
        Message::from(self).worded(wording)
    }
}

impl From<&Diagnostic> for Message {
    fn from(diagnostic: &Diagnostic) -> Self {
        let explanation = diagnostic.explanation();
        match &diagnostic.subject {
            None => explanation,
            Some(Subject::File(path)) => message!("{}: {}", path, explanation),
            Some(Subject::Row(path, line)) => message!("{}: line {line}: {}", path, explanation),
            Some(Subject::Setting(setting)) => message!("{} {}", setting.clone(), explanation),
        }
    }
}

impl From<Diagnostic> for Message {
    fn from(diagnostic: Diagnostic) -> Self {
        Self::from(&diagnostic)
    }
}

macro_rules! diagnostic_from {
    ($($from:ty),*) => {$(
        impl From<$from> for Diagnostic {
            fn from(cause: $from) -> Self {
                Self { kind: Kind::File, subject: None, cause: cause.into(), remedy: None }
            }
        }
    )*};
}

diagnostic_from!(Message, String, &String, &str);

impl From<&Diagnostic> for Diagnostic {
    fn from(diagnostic: &Self) -> Self {
        diagnostic.clone()
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.worded(&Library))
    }
}

impl std::error::Error for Diagnostic {}

/// Names the file that a failure is about, for code that parses bare bytes and does not know it.
pub trait At<T> {
    /// See [`Diagnostic::at`].
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> At<T> for Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Diagnostic::at(path, cause))
    }
}

impl<T> At<T> for std::result::Result<T, String> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Diagnostic::at(path, cause))
    }
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| Diagnostic::io(path, error))
    }
}
