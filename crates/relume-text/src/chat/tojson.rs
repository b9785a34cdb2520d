//! The `tojson` filter of transformers, which is Python's `json.dumps`. Jinja's own escapes HTML and has other options.

use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Error, ErrorKind, Value};

use super::bounds;
use super::content::GUARDS;

/// Of the indent, and of each separator.
const MAX_OPTION_BYTES: usize = 16;

struct Dumper {
    ensure_ascii: bool,
    indent: Option<String>,
    /// Between items, and after a key.
    separators: [String; 2],
    sort_keys: bool,
}

pub(super) fn tojson(value: Value, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let arguments: Vec<Value> = arguments.0.into_iter().map(ValueOrKwargs::into_value).collect();
    let (positional, named): (&[Value], Kwargs) = from_args(&arguments)?;
    let mut positional = positional.iter().cloned();
    let options = ["ensure_ascii", "indent", "separators", "sort_keys"].map(|name| {
        let given = named.get::<Option<Value>>(name).unwrap_or_default();
        positional.next().or(given).filter(|value| !value.is_none() && !value.is_undefined())
    });
    named.assert_all_used()?;
    let [ensure_ascii, indent, separators, sort_keys] = options;
    let indent = indent.map(|indent| match indent.as_usize() {
        Some(spaces) => " ".repeat(spaces.min(MAX_OPTION_BYTES + 1)),
        None => indent.as_str().unwrap_or_default().to_owned(),
    });
    let separators = match separators {
        Some(pair) => Vec::from_iter(pair.try_iter()?.take(3).map(|separator| separator.to_string()))
            .try_into()
            .map_err(|_| Error::new(ErrorKind::InvalidOperation, "tojson takes two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    if indent.iter().chain(&separators).any(|text| text.len() > MAX_OPTION_BYTES) {
        return Err(bounds::exceeded());
    }
    let is_on = |option: Option<Value>| option.is_some_and(|value| value.is_true());
    let mut json = String::new();
    Dumper { ensure_ascii: is_on(ensure_ascii), indent, separators, sort_keys: is_on(sort_keys) }
        .write(&value, 0, &mut json)?;
    Ok(json)
}

impl Dumper {
    fn write(&self, value: &Value, depth: usize, json: &mut String) -> Result<(), Error> {
        match value.kind() {
            ValueKind::None => json.push_str("null"),
            ValueKind::Bool => json.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number => json.push_str(&value.to_string()),
            ValueKind::String => self.write_string(value.as_str().unwrap_or_default(), json),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.write_items(value, depth, json)?,
            kind => return Err(Error::new(ErrorKind::InvalidOperation, format!("tojson cannot write {kind}"))),
        }
        Ok(())
    }

    fn write_items(&self, value: &Value, depth: usize, json: &mut String) -> Result<(), Error> {
        let (is_map, mut items) = (value.kind() == ValueKind::Map, value.try_iter()?.collect::<Vec<_>>());
        if is_map && self.sort_keys {
            items.sort();
        }
        let new_line = |depth| self.indent.as_ref().map(|indent| format!("\n{}", indent.repeat(depth)));
        json.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            json.push_str(if index > 0 { &self.separators[0] } else { "" });
            json.extend(new_line(depth + 1));
            if is_map {
                self.write_string(&item.to_string(), json);
                json.push_str(&self.separators[1]);
            }
            self.write(&if is_map { value.get_item(item)? } else { item.clone() }, depth + 1, json)?;
        }
        json.extend(new_line(depth).filter(|_| !items.is_empty()));
        json.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn write_string(&self, text: &str, json: &mut String) {
        for c in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && c > '~' && !GUARDS.contains(&c) {
                json.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                json.push(c);
            }
        }
    }
}
