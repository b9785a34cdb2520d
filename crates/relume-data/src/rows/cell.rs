//! One value of a row, as exactly as its file had it.

use std::borrow::Cow;

use serde::Serialize;

/// One value of a row.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Cell {
    /// No value.
    #[default]
    Null,
    /// Every cell of a CSV is one, so that `007` stays `007`.
    Text(String),
    /// A number, a boolean, a list or an object, in JSON on one line. A number keeps its spelling.
    Json(String),
}

impl Cell {
    /// A result. A number that is not finite is no value.
    pub fn of(value: &impl Serialize) -> Self {
        Self::from_json(&serde_json::to_string(value).expect("it is plain data"))
    }

    pub(crate) fn from_json(json: &str) -> Self {
        let text = json.starts_with('"').then(|| serde_json::from_str(json).ok()).flatten();
        match (json, text) {
            ("null", _) => Self::Null,
            (_, Some(text)) => Self::Text(text),
            // No string in JSON spans lines.
            _ => Self::Json(json.split(['\r', '\n']).map(str::trim_ascii).collect()),
        }
    }

    pub(crate) fn to_json(&self) -> Cow<'_, str> {
        match self {
            Self::Null => "null".into(),
            Self::Text(text) => serde_json::to_string(text).expect("any text is JSON").into(),
            Self::Json(json) => json.into(),
        }
    }

    /// As a table shows it.
    pub fn as_str(&self) -> &str {
        match self {
            Self::Null => "",
            Self::Text(text) | Self::Json(text) => text,
        }
    }
}
