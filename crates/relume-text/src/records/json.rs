//! JSON Lines, or one JSON array, of strings or objects.

use std::borrow::Cow;

use serde_json::value::RawValue;
use serde_json::{Deserializer, Value};

use super::{Columns, LineCounter, Record};
use crate::error::Checked;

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

pub(super) fn read(text: &str, columns: &Columns) -> Checked<Vec<Record>> {
    let invalid = |line: usize, cause: &serde_json::Error| {
        let cause = cause.to_string();
        let cause = cause.split(" at line ").next().unwrap_or_default();
        format!("line {line} is not valid JSON ({cause}); correct it, or name the file .txt if it is plain text")
    };
    let mut lines = LineCounter::new(text);
    let mut values: Vec<&RawValue> = Vec::new();
    if text.trim_start().starts_with('[') {
        values = serde_json::from_str(text).map_err(|cause| invalid(cause.line(), &cause))?;
    } else {
        let mut stream = Deserializer::from_str(text).into_iter();
        while let Some(value) = stream.next() {
            // A row that is never closed fails on a later line than its own.
            values.push(value.map_err(|cause| invalid(lines.line_at(stream.byte_offset()), &cause))?);
        }
    }
    let read_value = |raw: &RawValue| {
        let line = lines.line_at(raw.get().as_ptr().addr() - text.as_ptr().addr());
        record(line, &serde_json::from_str(raw.get()).map_err(|cause| invalid(line, &cause))?, columns)
    };
    values.into_iter().map(read_value).collect()
}

fn record(line: usize, value: &Value, columns: &Columns) -> Checked<Record> {
    let object = match value {
        Value::String(prompt) => return Record::new(line, prompt, None),
        Value::Object(object) if object.is_empty() => return Record::new(line, "", None),
        Value::Object(object) => object,
        _ => return Err(format!("line {line} is neither a string nor an object; write it as {{\"prompt\": \"…\"}}")),
    };
    let names: Vec<_> = object.keys().map(String::as_str).collect();
    let choice = columns.choose(&names).map_err(|message| format!("on line {line}, {message}"))?;
    let cell = |at: usize| match &object[names[at]] {
        Value::String(text) => Ok(Cow::from(text)),
        Value::Null => Ok(Cow::from("")),
        scalar @ (Value::Number(_) | Value::Bool(_)) => Ok(Cow::from(scalar.to_string())),
        _ => Err(format!("on line {line}, {:?} is not text; make it a string, or name another column", names[at])),
    };
    Record::new(line, &cell(choice.prompt)?, choice.target.map(cell).transpose()?.as_deref())
}
