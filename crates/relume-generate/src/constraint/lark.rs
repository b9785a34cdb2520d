//! Writes an answer's grammar in llguidance's Lark.

use llguidance::regex_to_lark;
use relume_diagnostic::{Diagnostic, Result, setting};
use relume_text::ToolFormat;
use serde_json::Value;

use super::vocabulary::{Alphabet, Vocabulary};
use super::{Constraint, Rule};
use crate::Tools;

/// Every grammar starts with a space, which is no part of the answer: see [`Guide`](super::Guide).
pub fn source(vocabulary: &Vocabulary, constraint: Option<&Constraint>, tools: Option<&Tools>) -> Result<String> {
    let Vocabulary { alphabet, tool_format, .. } = vocabulary;
    let mut rules = Vec::new();
    if let Some(constraint) = constraint {
        let fault = |cause| Diagnostic::of_setting(setting(constraint.setting()), cause);
        rules.push(answer(&constraint.rule, alphabet).map_err(fault)?);
    }
    let Some(tools) = tools else { return Ok(format!("start: \" \" answer\n{}", rules.concat())) };
    rules.push(calls(tools, tool_format, alphabet).map_err(|cause| Diagnostic::of_setting(setting("tools"), cause))?);

    // The lexer never goes back, so what a call and an answer may both start with is a lexeme of its own.
    let first = tool_format.opening.chars().next().expect("a format has an opening");
    let (start, rest) = tool_format.opening.split_at(tool_format.tag().map_or(first.len_utf8(), str::len));
    let (start, rest) = (literal(start), literal(rest));
    let reply = match tool_format.tag() {
        _ if tools.is_required() => format!("{start} {rest} calls"),
        _ if constraint.is_some() => format!("answer | {start} {rest} calls"),
        Some(_) => format!("TEXT | lead {rest} calls\nlead[lazy]: TEXT {start}\nTEXT: /(?s:.*)/"),
        None => format!("TEXT | {start} {rest} calls\nTEXT: /\\s*([^\\s\\x{{{:x}}}](?s:.*))?/", u32::from(first)),
    };
    Ok(format!("start: \" \" reply\nreply: {reply}\n{}", rules.concat()))
}

/// A terminal. `\d` is an ASCII digit, as whoever reads the answer will expect.
pub fn regex(pattern: &str) -> String {
    format!("/{}/", regex_to_lark(pattern, "d"))
}

/// A terminal, or nothing for an empty text.
fn literal(text: &str) -> String {
    if text.is_empty() { String::new() } else { Value::from(text).to_string().replace('\x7f', "\\u007f") }
}

fn answer(rule: &Rule, alphabet: &Alphabet) -> Result<String> {
    let terminal = match rule {
        Rule::JsonSchema(schema) => return Ok(format!("answer: {}\n", schema.lark(alphabet)?)),
        // Within the alphabet, no token leads to where only a missing character could follow.
        Rule::Regex(pattern) => {
            regex(pattern) + &alphabet.pattern(|_| true).map_or(String::new(), |all| format!(" & /{all}/"))
        }
        Rule::Choices(choices) => {
            alphabet.require(&choices.concat())?;
            Vec::from_iter(choices.iter().map(|choice| literal(choice))).join(" | ")
        }
    };
    Ok(format!("answer: ANSWER\nANSWER: {terminal}\n"))
}

/// All that follows the format's opening.
fn calls(tools: &Tools, format: &ToolFormat, alphabet: &Alphabet) -> Result<String> {
    let ToolFormat { opening, middle, joint, closing } = format;
    let joint = joint.as_deref().filter(|_| tools.is_parallel());
    alphabet.require(&[opening, middle, closing, joint.unwrap_or_default()].concat())?;
    let (mut alternatives, mut rules) = (Vec::new(), String::new());
    for (index, (name, parameters)) in tools.callable().enumerate() {
        alphabet.require(name)?;
        alternatives.push(format!("{} arguments{index}", literal(&format!("{name}{middle}"))));
        rules += &format!("arguments{index}: {}\n", parameters.lark(alphabet)?);
    }
    let more = joint.map_or(String::new(), |joint| format!("({} call)*", literal(joint)));
    Ok(format!("calls: call {more} {}\ncall: {}\n{rules}", literal(closing), alternatives.join(" | ")))
}
