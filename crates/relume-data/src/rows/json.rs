//! JSON Lines, or one JSON array, of strings or objects.

use std::collections::VecDeque;

use indexmap::IndexMap;
use relume_diagnostic::{Diagnostic, Result, message};
use serde_json::value::RawValue;
use serde_json::{Deserializer, Value};

use super::lines::{Lines, check_row_size};
use super::{Cell, Columns, Entries, Entry, LONE_NAME, Layout, Record, chat};

/// How many bad rows may come before the one whose keys are named to the user.
const MOST_AWAITED: usize = 100;
/// The key under which an output keeps a row that is neither an object nor a string.
const UNPARSED: &str = "unparsed";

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

pub(super) fn read(lines: Lines, columns: &Columns) -> Result<(Layout, Entries)> {
    let values =
        Values { lines, text: String::new(), line: 1, parsed: VecDeque::new(), has_begun: false, is_array: false };
    let columns = columns.clone();
    let mut rows = values.map(move |row| row.map(|row| entry(row, &columns)));
    let (mut early, mut layout) = (Vec::new(), None);
    for row in rows.by_ref().take(MOST_AWAITED) {
        let (own, entry) = row?;
        early.push(Ok(entry));
        if own.is_some() {
            layout = own;
            break;
        }
    }
    // Each row has keys of its own.
    let layout = Layout { names: Vec::new(), ..layout.unwrap_or_default() };
    Ok((layout, Box::new(early.into_iter().chain(rows.map(|row| Ok(row?.1))))))
}

struct Row {
    line: usize,
    text: String,
    /// Why it is not JSON.
    fault: Option<Diagnostic>,
}

/// Yields each top-level value, or each item of a top-level array.
struct Values {
    lines: Lines,
    /// Read and not yet parsed. It starts on `line`.
    text: String,
    line: usize,
    parsed: VecDeque<Row>,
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
        let (text, mut done) = (&self.text, 0);
        let mut advance_to = |offset: usize| {
            self.line += text[done..offset].matches('\n').count();
            done = offset;
            self.line
        };
        let offset_of = |part: &str| part.as_ptr().addr() - text.as_ptr().addr();
        let mut rest = &**text;
        loop {
            rest = rest.trim_start_matches([' ', '\t', '\r', '\n']);
            let (line, opens_array) = (advance_to(offset_of(rest)), rest.starts_with('[') && !self.has_begun);
            let mut stream = Deserializer::from_str(rest).into_iter::<&RawValue>();
            let items = match stream.next() {
                None => break,
                Some(Err(cause)) if cause.is_eof() && has_more => break,
                Some(Err(cause)) if opens_array => return Err(invalid(line + cause.line() - 1, &cause)),
                Some(Err(cause)) if self.is_array => return Err(invalid(line, &cause)),
                // A row that is never closed fails on a later line than its own, which may be a good row's.
                Some(Err(cause)) => {
                    let Some(end) = next_row(rest).or((!has_more).then_some(rest.len())) else { break };
                    let (text, fault) = (rest[..end].trim_end().into(), Some(invalid(line, &cause)));
                    self.parsed.push_back(Row { line, text, fault });
                    (rest, self.has_begun) = (&rest[end..], true);
                    continue;
                }
                // A later array is a row, such as a prompt with its target, and must not pass for two prompts.
                Some(Ok(array)) if opens_array => {
                    self.is_array = true;
                    serde_json::from_str(array.get()).map_err(|cause| invalid(line, &cause))?
                }
                Some(Ok(_)) if self.is_array => return Err(not_a_row(line)),
                Some(Ok(value)) => vec![value],
            };
            (rest, self.has_begun) = (&rest[stream.byte_offset()..], true);
            let row =
                |item: &RawValue| Row { line: advance_to(offset_of(item.get())), text: item.get().into(), fault: None };
            self.parsed.extend(items.into_iter().map(row));
        }
        self.text.drain(..done);
        Ok(has_more)
    }
}

/// Where the row after a broken one starts: on the next line that is not indented and closes nothing.
fn next_row(text: &str) -> Option<usize> {
    let mut starts = text.match_indices('\n').map(|(at, _)| at + 1);
    starts.find(|&at| text[at..].starts_with(|c: char| !c.is_whitespace() && !"}]".contains(c)))
}

impl Iterator for Values {
    type Item = Result<Row>;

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

/// The layout is that of a good row.
fn entry(Row { line, text, fault }: Row, columns: &Columns) -> (Option<Layout>, Entry) {
    let lone = |key: &str, cell| Vec::from_iter(columns.keeps_cells.then(|| (Some(key.into()), cell)));
    let parsed = match (fault, text.bytes().next()) {
        (Some(fault), _) => Err(fault),
        (None, Some(b'"')) => string(line, &text).map(|text| {
            let record = columns.choose_lone().map_err(|error| on_line(line, error));
            let record = record.and_then(|choice| choice.record(line, |_| Ok(text.clone())));
            (record.map(|record| (Layout::default(), record)), lone(LONE_NAME, Cell::Text(text)))
        }),
        (None, Some(b'{')) => {
            serde_json::from_str(&text).map_err(|cause| invalid(line, &cause)).map(|object: Object<'_>| {
                let kept = object.iter().filter(|_| columns.keeps_cells);
                let cells = kept.map(|(key, value)| (Some(key.clone()), Cell::from_json(value.get()))).collect();
                (record(line, &object, columns), cells)
            })
        }
        _ => Err(not_a_row(line)),
    };
    let (read, cells) = parsed.unwrap_or_else(|fault| (Err(fault), lone(UNPARSED, Cell::Text(text))));
    match read {
        Ok((layout, record)) => (Some(layout), Entry { line, record: Ok(record), cells }),
        Err(fault) => (None, Entry { line, record: Err(fault), cells }),
    }
}

type Object<'a> = IndexMap<String, &'a RawValue>;

fn string(line: usize, json: &str) -> Result<String> {
    serde_json::from_str(json).map_err(|cause| invalid(line, &cause))
}

fn on_line(line: usize, error: Diagnostic) -> Diagnostic {
    message!("on line {line}, {}", error).into()
}

fn record(line: usize, object: &Object<'_>, columns: &Columns) -> Result<(Layout, Record)> {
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
    let choice = columns.choose(&names).map_err(|error| on_line(line, error))?;
    let cell = |at: usize| match object[at].get() {
        "null" => Ok(String::new()),
        json if json.starts_with('"') => string(line, json),
        json if json.starts_with(['[', '{']) => {
            let cause = format!("on line {line}, {:?} is not text", names[at]);
            Err(Diagnostic::file(cause).remedy("make it a string, or name another column"))
        }
        // A number keeps its spelling: 1.50 is not 1.5, and a long id is not a float.
        scalar => Ok(scalar.to_owned()),
    };
    Ok((choice.layout("key", &names), choice.record(line, cell)?))
}
