//! What a chat's request says beyond sampling: its messages, its tools, and the format of its answer.

use relume::{Constraint, Conversation, GenerateOptions, ToolChoice, Tools};
use serde::Deserialize;
use serde_json::{Value, json};

use super::request::refuse;
use super::schema::{Content, GenerationBody, Message, Part, Role};
use crate::failure::{Failure, Result, quoted};

/// Takes the conversation out of a request, and tells the answer's options of it.
pub fn conversation(body: &mut GenerationBody, options: &mut GenerateOptions) -> Result<Conversation> {
    let messages = body.messages.take().filter(|messages| !messages.is_empty());
    let messages = messages.ok_or_else(|| Failure::about("messages", "must be a list of at least one message"))?;
    let is_prefix = messages.last().is_some_and(|last| last.prefix == Some(true));
    let continues = body.continue_final_message.unwrap_or(is_prefix);
    if body.add_generation_prompt == Some(continues) {
        return Err(Failure::about(
            "add_generation_prompt",
            "must be false with continue_final_message, and else true",
        ));
    }
    let mut conversation = Conversation::default();
    conversation.messages = messages.into_iter().enumerate().map(message).collect::<Result<_>>()?;
    conversation.chat_template_kwargs = body.chat_template_kwargs.take().unwrap_or_default();
    (conversation.continue_final_message, options.continue_final_message) = (continues, continues);

    let tools = body.tools.take().unwrap_or_default();
    if let Some(choice) = tool_choice(body.tool_choice.as_ref(), !tools.is_empty())? {
        options.tools = Some(Tools::new(&tools, choice, body.parallel_tool_calls.unwrap_or(true))?);
        conversation.tools = tools;
    }
    Ok(conversation)
}

/// `None` if no function may be called.
fn tool_choice(given: Option<&Value>, has_tools: bool) -> Result<Option<ToolChoice>> {
    let name =
        given.filter(|choice| choice["type"] == "function").and_then(|choice| choice["function"]["name"].as_str());
    let choice = match (given.map_or(Some("auto"), Value::as_str), name) {
        (Some("none"), _) => return Ok(None),
        (Some("auto"), _) => return Ok(has_tools.then_some(ToolChoice::Auto)),
        (Some("required"), _) => ToolChoice::Required,
        (_, Some(name)) => ToolChoice::Function(name.into()),
        _ => {
            let forms = r#"must be "none", "auto", "required" or {"type": "function", "function": {"name": …}}"#;
            return Err(Failure::about("tool_choice", forms));
        }
    };
    if has_tools { Ok(Some(choice)) } else { Err(Failure::about("tool_choice", "needs tools")) }
}

fn message((index, message): (usize, Message)) -> Result<Value> {
    let path = |field: &str| format!("messages[{index}].{field}");
    let calls = message.tool_calls.unwrap_or_default();
    refuse(&[
        (&path("tool_calls"), !calls.is_empty() && !matches!(message.role, Role::Assistant)),
        (&path("function_call"), message.function_call.is_some()),
        (&path("audio"), message.audio.is_some()),
    ])?;
    let text = |(index, part): (usize, Part)| {
        let fault = |field: &str, rest: String| Failure::about(&path(&format!("content[{index}].{field}")), rest);
        match &*part.r#type {
            "text" => part.text.ok_or_else(|| fault("text", "is missing".into())),
            other => Err(fault("type", format!("is {}, and the model reads only text", quoted(other)))),
        }
    };
    let content = match message.content {
        Some(Content::Text(text)) => text,
        Some(Content::Parts(parts)) => parts.into_iter().enumerate().map(text).collect::<Result<Vec<_>>>()?.join("\n"),
        None if !calls.is_empty() => String::new(),
        None => return Err(Failure::about(&path("content"), "must be a string, or a list of text parts")),
    };
    let role = match message.role {
        Role::System | Role::Developer => "system",
        Role::User => "user",
        Role::Assistant => "assistant",
        Role::Tool => "tool",
    };
    Ok(json!({ "role": role, "content": content, "tool_calls": calls, "tool_call_id": message.tool_call_id }))
}

/// OpenAI's three, and two of relume's.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with a type")]
enum ResponseFormat {
    Text,
    JsonObject {
        /// llama.cpp's clients put one here.
        schema: Option<Value>,
    },
    JsonSchema {
        json_schema: NamedSchema,
    },
    Regex {
        regex: String,
    },
    Choices {
        choices: Vec<String>,
    },
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a schema")]
struct NamedSchema {
    schema: Value,
}

pub fn constraint(response_format: Option<&Value>) -> Result<Option<Constraint>> {
    let Some(given) = response_format.filter(|given| **given != json!({})) else { return Ok(None) };
    let unreadable = |error: serde_json::Error| {
        let cause = relume::Error::input(format!("cannot be read: {error}")).sanitised();
        Failure::about("response_format", cause)
    };
    Ok(Some(match ResponseFormat::deserialize(given).map_err(unreadable)? {
        ResponseFormat::Text => return Ok(None),
        ResponseFormat::JsonObject { schema } => {
            Constraint::json_schema(&schema.unwrap_or(json!({ "type": "object" })))?
        }
        ResponseFormat::JsonSchema { json_schema } => Constraint::json_schema(&json_schema.schema)?,
        ResponseFormat::Regex { regex } => Constraint::regex(&regex)?,
        ResponseFormat::Choices { choices } => Constraint::choices(choices)?,
    }))
}
