//! A row's list of messages, as OpenAI's API and transformers' templates take it.

use relume_diagnostic::{Diagnostic, Result};
use serde_json::Value;

/// Keys that elsewhere change what is learned.
const UNREAD: [&str; 4] = ["tool_calls", "function_call", "reasoning_content", "weight"];

/// The role and the content of each.
pub(super) fn messages(list: &str, has_tools: bool) -> Result<Vec<(String, String)>> {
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
