//! Constraints, tools and conversations, from Python's values. Those cross as JSON.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use relume::{Constraint, Conversation, GenerateOptions, ToolChoice, Tools};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::failure::Failure;
use crate::keywords::Keywords;

pub fn from_json<T: DeserializeOwned>(name: &str, value: &Bound<'_, PyAny>) -> PyResult<T> {
    let text: String = value.py().import("relume._prompts")?.call_method1("as_json", (name, value))?.extract()?;
    serde_json::from_str(&text).map_err(|error| Failure::input(format!("{name} cannot be read: {error}")).into())
}

fn take<T: DeserializeOwned>(keywords: &mut Keywords<'_>, name: &'static str) -> PyResult<Option<T>> {
    keywords.take::<Bound<'_, PyAny>>(name)?.map(|value| from_json(name, &value)).transpose()
}

/// Takes the keywords of generation that constrain an answer, or that shape its conversation.
pub fn read(keywords: &mut Keywords<'_>, options: &mut GenerateOptions) -> PyResult<()> {
    let given = [
        take::<Value>(keywords, "json_schema")?.map(|schema| Constraint::json_schema(&schema)),
        keywords.take::<String>("regex")?.map(|pattern| Constraint::regex(&pattern)),
        take::<Vec<String>>(keywords, "choices")?.map(Constraint::choices),
    ];
    if given.iter().flatten().count() > 1 {
        return Err(Failure::input("give only one of json_schema, regex and choices").into());
    }
    options.constraint = given.into_iter().flatten().next().transpose().map_err(Failure::from)?;

    let tools = take::<Vec<Value>>(keywords, "tools")?.unwrap_or_default();
    let parallel = keywords.take("parallel_tool_calls")?.unwrap_or(true);
    let choice = match keywords.take::<String>("tool_choice")?.as_deref() {
        None | Some("auto") => (!tools.is_empty()).then_some(ToolChoice::Auto),
        Some("none") => None,
        Some("required") => Some(ToolChoice::Required),
        Some(name) => Some(ToolChoice::Function(name.into())),
    };
    options.tools = choice.map(|choice| Tools::new(&tools, choice, parallel)).transpose().map_err(Failure::from)?;
    // It has done its work when the messages became ids.
    keywords.take::<Bound<'_, PyAny>>("chat_template_kwargs")?;
    keywords.set("continue_final_message", &mut options.continue_final_message)
}

/// `options` are those of generation.
pub fn conversation(messages: &Bound<'_, PyAny>, options: &Bound<'_, PyDict>) -> PyResult<Conversation> {
    let option = |name| options.get_item(name).map(|value| value.filter(|value| !value.is_none()));
    let mut conversation = Conversation::default();
    conversation.messages = from_json("messages", messages)?;
    let is_disabled = option("tool_choice")?.map(|choice| choice.eq("none")).transpose()? == Some(true);
    if let Some(tools) = option("tools")?.filter(|_| !is_disabled) {
        conversation.tools = from_json("tools", &tools)?;
    }
    if let Some(variables) = option("chat_template_kwargs")? {
        conversation.chat_template_kwargs = from_json("chat_template_kwargs", &variables)?;
    }
    conversation.continue_final_message =
        option("continue_final_message")?.map_or(Ok(false), |flag| flag.is_truthy())?;
    Ok(conversation)
}
