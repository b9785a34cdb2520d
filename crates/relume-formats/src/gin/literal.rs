//! Gin's values: Python literals, references and macros.

use std::collections::HashMap;

use super::Value;
use crate::error::Parsed;
use crate::limits;

pub struct Evaluator<'a> {
    macros: &'a HashMap<&'a str, &'a str>,
    /// The macros being substituted, which must not be entered again.
    active: Vec<&'a str>,
    /// Bytes left to evaluate: a few macros that each use the last twice would otherwise fill the memory.
    fuel: usize,
}

impl<'a> Evaluator<'a> {
    pub fn new(macros: &'a HashMap<&'a str, &'a str>) -> Self {
        Self { macros, active: Vec::new(), fuel: limits::GIN_EXPANDED_BYTES }
    }

    pub fn evaluate(&mut self, text: &str) -> Parsed<Value> {
        self.value(text, 0)
    }

    fn value(&mut self, text: &str, depth: usize) -> Parsed<Value> {
        self.fuel = self.fuel.checked_sub(text.len() + 8).ok_or("its values are too large once macros are expanded")?;
        let text = text.trim();
        let other = || Value::Other(text.into());
        if depth > limits::DEPTH {
            return Ok(other());
        }
        if let Some(name) = text.strip_prefix('%') {
            let Some((&name, body)) = self.macros.get_key_value(name).filter(|_| !self.active.contains(&name)) else {
                return Ok(other());
            };
            self.active.push(name);
            let value = self.value(body, depth + 1);
            self.active.pop();
            return value;
        }
        let Some(mut items) = items(text) else { return Ok(scalar(text).unwrap_or_else(other)) };
        if let [only] = items[..]
            && text.starts_with('(')
            && !only.is_empty()
        {
            return self.value(only, depth + 1);
        }
        items.pop_if(|last| last.is_empty());
        items.into_iter().map(|item| self.value(item, depth + 1)).collect::<Parsed<_>>().map(Value::List)
    }
}

/// Whether this can name a macro or a configurable, with its scope.
pub fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || matches!(c, '_' | '.' | '/'))
}

/// The length, quotes included, of the string that `text` starts with.
pub fn quoted_length(text: &str) -> Option<usize> {
    let quote = opening_quote(text)?.as_bytes();
    let bytes = text.as_bytes();
    let mut at = quote.len();
    while !bytes.get(at..)?.starts_with(quote) {
        at += match bytes.get(at)? {
            b'\\' => 2,
            b'\n' if quote.len() == 1 => return None,
            _ => 1,
        };
    }
    Some(at + quote.len())
}

fn opening_quote(text: &str) -> Option<&'static str> {
    ["'''", "\"\"\"", "'", "\""].into_iter().find(|quote| text.starts_with(quote))
}

/// What stands between the commas, if `text` is one pair of round or square brackets.
fn items(text: &str) -> Option<Vec<&str>> {
    let within = |open, close| text.strip_prefix(open)?.strip_suffix(close);
    let inner = within('(', ')').or_else(|| within('[', ']'))?;
    let mut items = Vec::new();
    let (mut start, mut at, mut depth) = (0, 0, 0usize);
    while let Some(byte) = inner.as_bytes().get(at) {
        match byte {
            b'\'' | b'"' => at += quoted_length(&inner[at..])? - 1,
            b'(' | b'[' | b'{' => depth += 1,
            b')' | b']' | b'}' => depth = depth.checked_sub(1)?,
            b',' if depth == 0 => {
                items.push(inner[start..at].trim());
                start = at + 1;
            }
            _ => {}
        }
        at += 1;
    }
    items.push(inner[start..].trim());
    Some(items)
}

fn scalar(text: &str) -> Option<Value> {
    match text {
        "None" => Some(Value::None),
        "True" | "False" => Some(Value::Bool(text == "True")),
        _ if text.starts_with('@') => {
            is_name(text[1..].trim_end_matches("()")).then(|| Value::Reference(text[1..].into()))
        }
        _ if text.ends_with(['\'', '"']) => strings(text).map(Value::Text),
        _ => number(text),
    }
}

fn number(text: &str) -> Option<Value> {
    if !text.trim_start_matches(['-', '+', '.']).starts_with(|c: char| c.is_ascii_digit()) {
        return None;
    }
    let digits = text.replace('_', "");
    match digits.strip_prefix("0x") {
        Some(hex) => i64::from_str_radix(hex, 16).ok().map(Value::Int),
        None if digits.contains(['.', 'e', 'E']) => digits.parse().ok().map(Value::Float),
        None => digits.parse().ok().map(Value::Int),
    }
}

/// Adjacent strings joined, which is how gin writes a long one.
fn strings(mut text: &str) -> Option<String> {
    let mut joined = String::new();
    while !text.is_empty() {
        let is_raw = text.starts_with(['r', 'R']);
        text = text.strip_prefix(['r', 'R', 'u', 'b']).unwrap_or(text);
        let (quote, length) = (opening_quote(text)?.len(), quoted_length(text)?);
        let body = &text[quote..length - quote];
        joined += &if is_raw { body.into() } else { unescape(body)? };
        text = text[length..].trim_start();
    }
    Some(joined)
}

fn unescape(body: &str) -> Option<String> {
    let mut text = String::new();
    let mut chars = body.chars();
    while let Some(next) = chars.next() {
        if next != '\\' {
            text.push(next);
            continue;
        }
        let escape = chars.next()?;
        let mut hex =
            |digits| char::from_u32((0..digits).try_fold(0, |code, _| Some(code << 4 | chars.next()?.to_digit(16)?))?);
        match escape {
            '\n' => {}
            '\\' | '\'' | '"' => text.push(escape),
            'n' => text.push('\n'),
            'r' => text.push('\r'),
            't' => text.push('\t'),
            'x' => text.push(hex(2)?),
            'u' => text.push(hex(4)?),
            'U' => text.push(hex(8)?),
            _ => text.extend(['\\', escape]),
        }
    }
    Some(text)
}
