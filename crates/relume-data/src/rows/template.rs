//! A prompt that is built from columns, as in `Classify: {Message}`.

use std::ops::Range;

use relume_diagnostic::{Diagnostic, Result, setting};

#[derive(Debug)]
pub(super) struct Template {
    /// What stands before each field, and after the last.
    texts: Vec<String>,
    /// The names or numbers of columns.
    pub fields: Vec<String>,
}

impl Template {
    pub fn parse(mut rest: &str) -> Result<Self> {
        let fault = |cause: &str| {
            Diagnostic::of_setting(setting("template"), cause)
                .remedy("write a column as {Name}, and a brace that is text as {{ or }}")
        };
        let (mut texts, mut fields, mut text) = (Vec::new(), Vec::new(), String::new());
        while let Some(at) = rest.find(['{', '}']) {
            let (brace, after) = rest[at..].split_at(1);
            text.push_str(&rest[..at]);
            if let Some(after) = after.strip_prefix(brace) {
                text.push_str(brace);
                rest = after;
                continue;
            }
            let is_name = |(name, _): &(&str, &str)| brace == "{" && !name.contains('{') && !name.trim().is_empty();
            let (name, after) =
                after.split_once('}').filter(is_name).ok_or_else(|| fault("has a brace that encloses no name"))?;
            texts.push(std::mem::take(&mut text));
            fields.push(name.trim().to_owned());
            rest = after;
        }
        texts.push(text + rest);
        if fields.is_empty() { Err(fault("names no column")) } else { Ok(Self { texts, fields }) }
    }

    /// The prompt for a cell of each field, and where the longest cell lies in it.
    pub fn fill(&self, cells: &[String]) -> (String, Range<usize>) {
        let (mut prompt, mut longest) = (self.texts[0].clone(), 0..0);
        for (cell, text) in cells.iter().zip(&self.texts[1..]) {
            if cell.len() > longest.len() {
                longest = prompt.len()..prompt.len() + cell.len();
            }
            prompt.extend([&**cell, text]);
        }
        (prompt, longest)
    }
}
