//! From the lines of a gin file to its statements, with values left as text.

use super::literal::{is_name, quoted_length};
use super::{Value, literal};
use crate::error::Parsed;
use crate::limits;

pub enum Statement {
    Import(String),
    Include(String),
    Macro(String, String),
    Binding(String, String),
}

pub fn parse(mut text: &str) -> Parsed<Vec<Statement>> {
    if text.len() > limits::GIN_BYTES {
        return Err(format!("it is over the {} MiB limit for a gin file", limits::GIN_BYTES >> 20));
    }
    let mut statements = Vec::new();
    let mut block = None;
    let mut number = 1;
    while !text.is_empty() {
        let at_line = |cause: String| format!("line {number}: {cause}");
        let (line, rest) = logical_line(text).map_err(at_line)?;
        if !line.trim().is_empty() {
            block = block.filter(|_| line.starts_with([' ', '\t']));
            match line.trim().strip_suffix(':').map(str::trim_end).filter(|name| is_name(name)) {
                Some(name) if name.len() < limits::NAME_BYTES => block = Some(name.to_owned()),
                _ => statements.push(statement(line.trim(), block.as_deref()).map_err(at_line)?),
            }
        }
        number += text[..text.len() - rest.len()].matches('\n').count();
        text = rest;
    }
    Ok(statements)
}

/// The first line without its comments, joined with those that continue it, and the text after them.
fn logical_line(mut text: &str) -> Parsed<(String, &str)> {
    let mut line = String::new();
    let mut closers = Vec::new();
    while let Some(next) = text.chars().next() {
        let mut length = next.len_utf8();
        match next {
            '#' => length = text.find('\n').unwrap_or(text.len()),
            '\n' if closers.is_empty() => return Ok((line, &text[1..])),
            '\n' | '\\' if next == '\n' || text[1..].trim_start_matches([' ', '\r']).starts_with('\n') => {
                let continued = text.split_once('\n').map_or("", |(_, continued)| continued);
                length = text.len() - continued.trim_start_matches([' ', '\t']).len();
                line.push(' ');
            }
            '\'' | '"' => {
                length = quoted_length(text).ok_or("a string is not closed")?;
                line.push_str(&text[..length]);
            }
            _ => {
                match next {
                    '(' => closers.push(')'),
                    '[' => closers.push(']'),
                    '{' => closers.push('}'),
                    ')' | ']' | '}' if closers.pop() != Some(next) => return Err(format!("{next:?} closes nothing")),
                    _ => {}
                }
                line.push(next);
            }
        }
        text = &text[length..];
    }
    match closers.pop() {
        Some(closer) => Err(format!("the file ends before the closing {closer:?}")),
        None => Ok((line, text)),
    }
}

fn statement(line: &str, block: Option<&str>) -> Parsed<Statement> {
    if let Some((name, value)) = line.split_once('=').map(|(name, value)| (name.trim(), value.trim().to_owned()))
        && is_name(name)
    {
        if value.is_empty() {
            return Err(format!("{name} has no value"));
        }
        let name = block.map_or_else(|| name.to_owned(), |block| format!("{block}.{name}"));
        return Ok(match name.rsplit_once('/').unwrap_or(("", &name)) {
            (scope, "macro.value" | "gin.macro.value") => Statement::Macro(scope.into(), value),
            (_, selector) if selector.contains('.') => Statement::Binding(name, value),
            _ => Statement::Macro(name, value),
        });
    }
    if let Some(file) = line.strip_prefix("include")
        && let Value::Text(file) = literal(file)?
    {
        return Ok(Statement::Include(file));
    }
    match line.split_whitespace().take(7).collect::<Vec<_>>()[..] {
        ["import", module] | ["import", module, "as", _] => Ok(Statement::Import(module.into())),
        ["from", package, "import", module] | ["from", package, "import", module, "as", _] => {
            Ok(Statement::Import(format!("{package}.{module}")))
        }
        _ => Err(format!("{:?} is not a binding, an import or an include", line.chars().take(60).collect::<String>())),
    }
}
