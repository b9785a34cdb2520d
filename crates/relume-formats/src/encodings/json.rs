//! JSON as Python writes it.

use std::path::Path;

use relume_diagnostic::{At, Diagnostic, Result};
use serde_json::{Map, Value};

use crate::files::impostor;
use crate::{limits, read_text};

/// Reads a file that holds one object.
pub fn read_object(path: &Path) -> Result<Map<String, Value>> {
    let text = read_text(path)?;
    check_size(text.as_bytes()).at(path)?;
    serde_json::from_str(&text).or_else(|_| serde_json::from_str(&quote_non_finite(&text))).map_err(|cause| {
        let known = impostor::describe(text.as_bytes()).map(String::from);
        Diagnostic::at(path, known.unwrap_or_else(|| format!("it is not a valid JSON object ({cause})")))
    })
}

/// Refuses JSON with too many values, each of which takes two bytes to write and far more to hold.
pub fn check_size(json: &[u8]) -> std::result::Result<(), String> {
    let values = || json.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count();
    match json.len() > limits::VALUES && values() > limits::VALUES {
        true => Err(format!("it has over the limit of {} values", limits::VALUES)),
        false => Ok(()),
    }
}

/// A list of sizes.
pub fn sizes(value: &Value) -> Option<Vec<usize>> {
    value.as_array()?.iter().map(|size| size.as_u64()?.try_into().ok()).collect()
}

/// Makes strings of Python's bare `NaN` and `Infinity`. As null they would pass for "use the default".
fn quote_non_finite(mut text: &str) -> String {
    let mut quoted = String::with_capacity(text.len());
    let (mut in_string, mut escaped) = (false, false);
    while let Some(next) = text.chars().next() {
        if !in_string && let Some(word) = ["NaN", "Infinity", "-Infinity"].iter().find(|&word| text.starts_with(word)) {
            quoted.extend(["\"", word, "\""]);
            text = &text[word.len()..];
            continue;
        }
        in_string ^= next == '"' && !escaped;
        escaped = next == '\\' && !escaped;
        quoted.push(next);
        text = &text[next.len_utf8()..];
    }
    quoted
}
