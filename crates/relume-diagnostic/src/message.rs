use std::cell::RefCell;
use std::fmt::{self, Display, Write};
use std::path::{Path, PathBuf};

use crate::Wording;

/// Prose, with the paths, settings and commands that it mentions kept as data. [`message!`](crate::message) makes one.
///
/// It has no `Display`, which would lose that data inside a `format!`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message(Vec<Part>);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Part {
    Text(String),
    Path(PathBuf),
    Setting(Setting),
    ConfigField { field: String, value: String },
    Command(&'static str),
}

/// An option, by its field's name in the library, and perhaps a value for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    name: &'static str,
    value: Option<String>,
}

/// Mentions an option, such as `max_tokens`.
pub fn setting(name: &'static str) -> Setting {
    Setting { name, value: None }
}

/// Mentions an override of a field of the model's config.
pub fn config_field(field: impl Display, value: impl Display) -> Message {
    Message(vec![Part::ConfigField { field: field.to_string(), value: value.to_string() }])
}

/// Mentions a subcommand, such as `embed`.
pub fn command(name: &'static str) -> Message {
    Message(vec![Part::Command(name)])
}

impl Setting {
    /// The option with a value.
    pub fn to(self, value: impl Display) -> Self {
        Self { value: Some(value.to_string()), ..self }
    }

    /// Its field's name in the library.
    pub fn name(&self) -> &'static str {
        self.name
    }
}

impl Message {
    /// The text, as one front spells it.
    pub fn worded(&self, wording: &dyn Wording) -> String {
        let word = |part: &Part| match part {
            Part::Text(text) => text.clone(),
            Part::Path(path) => wording.path(path),
            Part::Setting(Setting { name, value }) => wording.setting(name, value.as_deref()),
            Part::ConfigField { field, value } => wording.config_field(field, value),
            Part::Command(name) => wording.command(name),
        };
        self.0.iter().map(word).collect()
    }

    /// Several messages, with a separator between them.
    pub fn join(messages: impl IntoIterator<Item = impl Into<Self>>, separator: &str) -> Self {
        let parts: Vec<_> = messages.into_iter().map(|message| message.into().0).collect();
        Self(parts.join(&Part::Text(separator.into())))
    }

    pub(crate) fn map_text(&mut self, change: impl Fn(&str) -> String) {
        for part in &mut self.0 {
            if let Part::Text(text) = part {
                *text = change(text);
            }
        }
    }
}

macro_rules! message_from {
    ($($from:ty => $part:ident),*) => {$(
        impl From<$from> for Message {
            fn from(value: $from) -> Self {
                Self(vec![Part::$part(value.into())])
            }
        }
    )*};
}

message_from!(String => Text, &String => Text, &str => Text, PathBuf => Path, &PathBuf => Path, &Path => Path);
message_from!(Setting => Setting);

/// Makes a [`Message`] as `format!` makes a string.
///
/// A captured `{name}` is plain text. Each `{}` takes a path, a setting, a command, a message or a diagnostic, and
/// keeps it as data.
#[macro_export]
macro_rules! message {
    ($format:literal $(, $part:expr)* $(,)?) => {{
        let builder = $crate::Builder::default();
        builder.write(format_args!($format $(, builder.part($part))*))
    }};
}

/// Collects the parts of a `message!` in the order in which the formatter reaches them.
#[derive(Default)]
pub struct Builder(RefCell<Vec<Part>>);

#[allow(missing_docs)]
impl Builder {
    pub fn part(&self, part: impl Into<Message>) -> impl Display {
        let Message(parts) = part.into();
        fmt::from_fn(move |_| {
            self.0.borrow_mut().extend_from_slice(&parts);
            Ok(())
        })
    }

    pub fn write(&self, arguments: fmt::Arguments<'_>) -> Message {
        let mut sink = self;
        sink.write_fmt(arguments).expect("the sink does not fail");
        Message(self.0.take())
    }
}

impl Write for &Builder {
    fn write_str(&mut self, more: &str) -> fmt::Result {
        let mut parts = self.0.borrow_mut();
        match parts.last_mut() {
            Some(Part::Text(text)) => text.push_str(more),
            _ => parts.push(Part::Text(more.into())),
        }
        Ok(())
    }
}
