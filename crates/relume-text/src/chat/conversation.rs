//! A conversation as transformers' templates take it: messages, tools and variables, all in JSON.

use relume_diagnostic::{Diagnostic, Result, setting};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::Message;

/// The variables that a template gets from the conversation itself.
const OWN_VARIABLES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

/// What a chat template is given.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Conversation {
    /// As OpenAI's API has them. Each has a `role` and a `content`. The assistant's may have `tool_calls`, and a
    /// result has the role `tool`.
    pub messages: Vec<Value>,
    /// The functions that the model may call: `{"type": "function", "function": {"name", "description", "parameters"}}`.
    pub tools: Vec<Value>,
    /// Further variables of the template, such as `enable_thinking`.
    pub chat_template_kwargs: Map<String, Value>,
    /// The last message is the assistant's and is not finished, so the answer goes on from its end.
    pub continue_final_message: bool,
}

impl From<&[Message]> for Conversation {
    fn from(messages: &[Message]) -> Self {
        let mut conversation = Self::default();
        messages.iter().for_each(|message| conversation.push(&message.role, &message.content));
        conversation
    }
}

impl Conversation {
    /// Adds a message.
    pub fn push(&mut self, role: &str, content: &str) {
        self.messages.push(json!({ "role": role, "content": content }));
    }

    /// Whether it has tools or calls.
    pub fn involves_tools(&self) -> bool {
        !self.tools.is_empty() || self.messages.iter().any(|it| it["tool_calls"].is_array())
    }

    /// The role and the content of each message.
    pub fn turns(&self) -> Vec<Message> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        self.messages.iter().map(|it| Message { role: text(&it["role"]), content: text(&it["content"]) }).collect()
    }

    /// Checks it, and gives it the form that templates expect: a call's arguments are an object and not the text of
    /// one, a result names its function, and every message has a content.
    pub fn normalized(&self) -> Result<Self> {
        if let Some(name) = OWN_VARIABLES.into_iter().find(|name| self.chat_template_kwargs.contains_key(*name)) {
            return Err(Diagnostic::of_setting(setting("chat_template_kwargs"), format!("may not set {name}")));
        }
        let (mut messages, mut calls) = (Vec::new(), Vec::new());
        for (index, message) in self.messages.iter().enumerate() {
            let fault = |cause| Diagnostic::input(format!("messages[{index}] {cause}"));
            messages.push(normalized(message, &mut calls).map_err(fault)?);
        }
        let is_started = |last: &Value| last["role"] == "assistant" && last["tool_calls"].is_null();
        if self.continue_final_message && !messages.last().is_some_and(is_started) {
            let cause = "needs the last message to be the assistant's, without tool calls";
            return Err(Diagnostic::of_setting(setting("continue_final_message"), cause));
        }
        Ok(Self { messages, ..self.clone() })
    }

    /// With every text changed, keys too.
    pub(super) fn map_texts(&self, change: &dyn Fn(&str) -> String) -> Self {
        let list = |items: &[Value]| items.iter().map(|item| map_texts(item, change)).collect();
        let variables = self.chat_template_kwargs.iter().map(|(name, value)| (name.clone(), map_texts(value, change)));
        Self {
            messages: list(&self.messages),
            tools: list(&self.tools),
            chat_template_kwargs: variables.collect(),
            ..*self
        }
    }
}

/// `calls` gathers the id and the function's name of each call so far.
fn normalized(message: &Value, calls: &mut Vec<(Value, Value)>) -> std::result::Result<Value, &'static str> {
    let mut fields = message.as_object().filter(|_| message["role"].is_string()).ok_or("lacks a role")?.clone();
    fields.retain(|_, value| !value.is_null() && value.as_array().is_none_or(|items| !items.is_empty()));
    if let Some(own) = fields.get_mut("tool_calls") {
        for call in own.as_array_mut().ok_or("has tool_calls that are no list")? {
            let function = call.get("function").unwrap_or(call);
            let name = Some(function["name"].clone()).filter(Value::is_string).ok_or("has a call without a name")?;
            let arguments = match &function["arguments"] {
                Value::Null => json!({}),
                Value::String(text) if text.trim().is_empty() => json!({}),
                // What is no JSON stays text, as a model may have written that.
                Value::String(text) => serde_json::from_str(text).unwrap_or_else(|_| json!(text)),
                other => other.clone(),
            };
            // Mistral's templates insist on nine characters.
            let id = call
                .get("id")
                .filter(|id| id.is_string())
                .cloned()
                .unwrap_or_else(|| json!(format!("call{:05}", calls.len())));
            *call = json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } });
            calls.push((id, name));
        }
        fields.entry("content").or_insert(json!(""));
    }
    if message["role"] == "tool"
        && let Some((_, name)) = calls.iter().rfind(|(id, _)| *id == message["tool_call_id"])
    {
        fields.entry("name").or_insert(name.clone());
    }
    if fields.get("content").is_some_and(Value::is_string) {
        Ok(fields.into())
    } else {
        Err("lacks a content that is text")
    }
}

fn map_texts(value: &Value, change: &dyn Fn(&str) -> String) -> Value {
    match value {
        Value::String(text) => change(text).into(),
        Value::Array(items) => items.iter().map(|item| map_texts(item, change)).collect(),
        Value::Object(fields) => fields.iter().map(|(key, value)| (change(key), map_texts(value, change))).collect(),
        other => other.clone(),
    }
}
