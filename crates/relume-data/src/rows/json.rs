//! JSON Lines, or one JSON array, of strings or objects.

use std::collections::VecDeque;

use indexmap::IndexMap;
use relume_diagnostic::{Diagnostic, Result, message};
use serde_json::value::RawValue;
use serde_json::{Deserializer, Value};

use super::lines::{Lines, check_row_size};
use super::{Columns, Layout, Record, Records, chat};

/// Whether text of unknown format is JSON. Plain prompts may well open with a quote or a bracket.
pub(super) fn starts(text: &str) -> bool {
    let is_record = |value: &Value| value.is_object() || value.is_string();
    match Deserializer::from_str(text).into_iter().next() {
        Some(Ok(Value::Object(_))) => text.lines().find(|line| !line.trim().is_empty()).is_some_and(ends_json),
        Some(Ok(Value::Array(items))) => items.first().is_some_and(is_record) && text.trim_end().ends_with(']'),
        Some(Ok(Value::String(_))) => {
            text.lines().all(|line| line.trim().is_empty() || serde_json::from_str::<String>(line).is_ok())
        }
        _ => false,
    }
}

fn ends_json(line: &str) -> bool {
    line.trim_end().ends_with(['{', '}', ','])
}

pub(super) fn read(lines: Lines, columns: &Columns) -> Result<(Layout, Records)> {
    let mut values =
        Values { lines, text: String::new(), line: 1, parsed: VecDeque::new(), has_begun: false, is_array: false };
    let Some(first) = values.next().transpose()? else { return Ok((Layout::default(), Box::new(std::iter::empty()))) };
    let (columns, (layout, first)) = (columns.clone(), record(first, columns)?);
    let rest = values.map(move |value| record(value?, &columns).map(|(_, record)| record));
    Ok((layout, Box::new([Ok(first)].into_iter().chain(rest))))
}

/// Yields the text of each top-level value, or of each item of a top-level array, with its line.
struct Values {
    lines: Lines,
    /// Read and not yet parsed. It starts on `line`.
    text: String,
    line: usize,
    parsed: VecDeque<(usize, String)>,
    has_begun: bool,
    /// Whether the first value was an array, which must then be the only one.
    is_array: bool,
}

impl Values {
    /// Returns whether the file has more.
    fn parse_more(&mut self) -> Result<bool> {
        // An unfinished value is parsed again, so the text doubles each time.
        let wanted = 2 * self.text.len();
        let mut has_more = true;
        while has_more && self.text.len() <= wanted {
            check_row_size(self.line, self.text.len())?;
            let line = self.lines.next().transpose()?;
            has_more = line.is_some();
            self.text.extend(line.map(|(_, text)| text));
        }
        let (text, first_line, mut done) = (&self.text, self.line, 0);
        let mut advance_to = |offset: usize| {
            self.line += text[done..offset].matches('\n').count();
            done = offset;
            self.line
        };
        let offset_of = |part: &str| part.as_ptr().addr() - text.as_ptr().addr();
        let mut stream = Deserializer::from_str(text).into_iter::<&RawValue>();
        loop {
            let rest = text[stream.byte_offset()..].trim_start_matches([' ', '\t', '\r', '\n']);
            let (line, is_array) = (advance_to(offset_of(rest)), rest.starts_with('['));
            let items = match stream.next() {
                None => break,
                Some(Err(cause)) if cause.is_eof() && has_more => break,
                // A row that is never closed fails on a later line than its own.
                Some(Err(cause)) => {
                    return Err(invalid(if is_array { first_line + cause.line() - 1 } else { line }, &cause));
                }
                // A later array is a row, such as a prompt with its target, and must not pass for two prompts.
                Some(Ok(array)) if is_array && !self.has_begun => {
                    self.is_array = true;
                    serde_json::from_str(array.get()).map_err(|cause| invalid(line, &cause))?
                }
                Some(Ok(_)) if self.is_array => return Err(not_a_row(line)),
                Some(Ok(value)) => vec![value],
            };
            self.has_begun = true;
            self.parsed
                .extend(items.into_iter().map(|item| (advance_to(offset_of(item.get())), item.get().to_owned())));
        }
        self.text.drain(..done);
        Ok(has_more)
    }
}

impl Iterator for Values {
    type Item = Result<(usize, String)>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.parsed.is_empty() {
            match self.parse_more() {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) => return Some(Err(error)),
            }
        }
        self.parsed.pop_front().map(Ok)
    }
}

fn invalid(line: usize, cause: &serde_json::Error) -> Diagnostic {
    let cause = cause.to_string();
    let cause = cause.split(" at line ").next().unwrap_or_default();
    Diagnostic::file(format!("line {line} is not valid JSON ({cause})"))
        .remedy("correct it, or name the file .txt if it is plain text")
}

fn not_a_row(line: usize) -> Diagnostic {
    Diagnostic::file(format!("line {line} is neither a string nor an object, or follows the file's array"))
        .remedy(r#"write each row as {"prompt": "…"}"#)
}

fn record((line, json): (usize, String), columns: &Columns) -> Result<(Layout, Record)> {
    let string = |json: &str| serde_json::from_str::<String>(json).map_err(|cause| invalid(line, &cause));
    let object: IndexMap<String, &RawValue> = match json.as_bytes()[0] {
        b'"' => return Ok((Layout::default(), Record::new(line, &string(&json)?, None)?)),
        b'{' => serde_json::from_str(&json).map_err(|cause| invalid(line, &cause))?,
        _ => return Err(not_a_row(line)),
    };
    if object.is_empty() {
        return Ok((Layout::default(), Record::new(line, "", None)?));
    }
    let named =
        |key: &str| object.iter().find(|(name, value)| name.eq_ignore_ascii_case(key) && value.get().starts_with('['));
    if let Some((_, list)) = chat::key(columns).and_then(named) {
        let record = chat::record(line, list.get(), object.get("tools").map(|tools| tools.get()))?;
        return Ok((Layout { has_chats: true, ..Layout::default() }, record));
    }
    let names: Vec<_> = object.keys().map(String::as_str).collect();
    let choice = columns.choose(&names).map_err(|error| message!("on line {line}, {}", error))?;
    let cell = |at: usize| match object[at].get() {
        "null" => Ok(String::new()),
        json if json.starts_with('"') => string(json),
        json if json.starts_with(['[', '{']) => {
            let cause = format!("on line {line}, {:?} is not text", names[at]);
            Err(Diagnostic::file(cause).remedy("make it a string, or name another column"))
        }
        // A number keeps its spelling: 1.50 is not 1.5, and a long id is not a float.
        scalar => Ok(scalar.to_owned()),
    };
    let record = Record::new(line, &cell(choice.prompt)?, choice.target.map(cell).transpose()?.as_deref())?;
    Ok((choice.layout("key", &names), record))
}
