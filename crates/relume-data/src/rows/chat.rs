//! A row's list of messages, as OpenAI's API and transformers' templates take it.

use relume_diagnostic::{Diagnostic, Result, message};
use serde_json::Value;

use super::{Columns, Record};

/// Keys that elsewhere change what is learned.
const UNREAD: [&str; 4] = ["tool_calls", "function_call", "reasoning_content", "weight"];

/// The key or column that holds a row's messages, if rows may be chats.
pub(super) fn key(columns: &Columns) -> Option<&str> {
    (columns.reads_chats && columns.target.is_none() && columns.template.is_none())
        .then(|| columns.prompt.as_deref().unwrap_or("messages"))
}

/// Both `list` and `tools` are JSON.
pub(super) fn record(line: usize, list: &str, tools: Option<&str>) -> Result<Record> {
    let has_tools = tools.is_some_and(|tools| !matches!(tools, "null" | "[]"));
    let messages = messages(list, has_tools).map_err(|error| message!("on line {line}, {}", error))?;
    Ok(Record { messages, ..Record::new(line, list, None)? })
}

/// The role and the content of each.
fn messages(list: &str, has_tools: bool) -> Result<Vec<(String, String)>> {
    let unread = |what: String| {
        Diagnostic::file(format!("{what}, which would be ignored")).remedy("remove it, or write it into a content")
    };
    let items: Vec<Value> =
        serde_json::from_str(list).map_err(|cause| format!("the messages cannot be read ({cause})"))?;
    if has_tools {
        return Err(unread("the row has \"tools\"".into()));
    } else if items.is_empty() {
        return Err(Diagnostic::file("there are no messages").remedy("add some, or remove the row"));
    }
    let message = |(item, number): (&Value, usize)| {
        let is_set = |key: &&str| !matches!(&item[*key], Value::Null) && item[*key] != Value::Array(Vec::new());
        if let Some(key) = UNREAD.into_iter().find(is_set) {
            return Err(unread(format!("message {number} has {key:?}")));
        }
        let [role, content] = ["role", "content"].map(|key| item[key].as_str().map(String::from));
        role.zip(content).ok_or_else(|| {
            Diagnostic::file(format!("message {number} lacks a role or a content that is text"))
                .remedy(r#"write each as {"role": "user", "content": "…"}"#)
        })
    };
    items.iter().zip(1..).map(message).collect()
}
