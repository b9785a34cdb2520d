//! Functions that a model may call. A grammar keeps each call well-formed, and its arguments valid.

mod parser;

use std::fmt;
use std::sync::Arc;

use relume_diagnostic::{Diagnostic, Result, message, setting};
use serde::Serialize;
use serde_json::{Value, json};

pub use self::parser::CallParser;
use crate::constraint::{Memo, Schema};

const MAX_TOOLS: usize = 128;
const MAX_NAME_BYTES: usize = 128;

/// Whether an answer must call a function.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model chooses between text and calls.
    #[default]
    Auto,
    /// It makes at least one call.
    Required,
    /// It calls this function, once.
    Function(String),
}

/// A call that the model made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ToolCall {
    /// The function.
    pub name: String,
    /// The text of a JSON object. It is unfinished if the answer was cut short within it.
    pub arguments: String,
}

/// What a step adds to a [`ToolCall`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ToolCallDelta {
    /// Which of the answer's calls it is.
    pub index: usize,
    /// In a call's first delta, its function.
    pub name: Option<String>,
    /// More of its arguments.
    pub arguments: String,
}

/// The functions that an answer may call. The prompt must describe the same ones.
#[derive(Clone)]
pub struct Tools {
    /// Each name, and the schema of its arguments.
    functions: Arc<[(String, Schema)]>,
    choice: ToolChoice,
    is_parallel: bool,
    memo: Arc<Memo>,
}

impl Tools {
    /// Takes definitions as OpenAI's API has them. Unless a function is `strict`, keywords of its schema that cannot be
    /// enforced are left to the model. With `parallel`, an answer may make several calls.
    pub fn new(definitions: &[Value], choice: ToolChoice, parallel: bool) -> Result<Self> {
        let fault = |cause: Diagnostic| Diagnostic::of_setting(setting("tools"), cause).sanitised();
        if !(1..=MAX_TOOLS).contains(&definitions.len()) {
            return Err(fault(format!("must be a list of 1 to {MAX_TOOLS} functions").into()));
        }
        let mut functions = Vec::<(String, Schema)>::new();
        for (index, definition) in definitions.iter().enumerate() {
            let (name, schema) =
                function(definition).map_err(|cause| fault(message!("has an entry {index} whose {}", cause).into()))?;
            if functions.iter().any(|(other, _)| *other == name) {
                return Err(fault(format!("has two functions named {name}").into()));
            }
            functions.push((name, schema));
        }
        if let ToolChoice::Function(chosen) = &choice
            && functions.iter().all(|(name, _)| name != chosen)
        {
            let cause = format!("names the function {chosen:?}, which is not among the tools");
            return Err(Diagnostic::of_setting(setting("tool_choice"), cause).sanitised());
        }
        let is_parallel = parallel && !matches!(choice, ToolChoice::Function(_));
        Ok(Self { functions: functions.into(), choice, is_parallel, memo: Arc::default() })
    }

    pub(crate) fn callable(&self) -> impl Iterator<Item = (&str, &Schema)> {
        let is_chosen = |name: &str| !matches!(&self.choice, ToolChoice::Function(chosen) if chosen != name);
        self.functions.iter().map(|(name, schema)| (&**name, schema)).filter(move |(name, _)| is_chosen(name))
    }

    pub(crate) fn is_required(&self) -> bool {
        self.choice != ToolChoice::Auto
    }

    pub(crate) fn is_parallel(&self) -> bool {
        self.is_parallel
    }

    pub(crate) fn memo(&self) -> &Memo {
        &self.memo
    }
}

impl fmt::Debug for Tools {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tools").field(&self.functions).field(&self.choice).field(&self.is_parallel).finish()
    }
}

/// The error starts with the name of a field.
fn function(definition: &Value) -> Result<(String, Schema)> {
    if definition["type"] != "function" || !definition["function"].is_object() {
        return Err(r#"form is not {"type": "function", "function": {"name": …, "parameters": …}}"#.into());
    }
    let function = &definition["function"];
    let is_name = |name: &&str| {
        (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(|c| c.is_alphanumeric() || "_-.:/".contains(c))
    };
    let name = function["name"].as_str().filter(is_name);
    let name = name.ok_or_else(|| format!("name is not 1 to {MAX_NAME_BYTES} letters, digits or signs of _-.:/"))?;
    let mut parameters = match &function["parameters"] {
        Value::Null => Default::default(),
        Value::Object(parameters) if parameters.get("type").is_none_or(|kind| kind == "object") => parameters.clone(),
        _ => return Err("parameters are not the schema of an object".into()),
    };
    if parameters.is_empty() || parameters.get("properties") == Some(&json!({})) {
        parameters.entry("additionalProperties").or_insert(false.into());
    }
    parameters.insert("type".into(), "object".into());
    let schema = Schema::new(&parameters.into(), function["strict"] == true);
    Ok((name.into(), schema.map_err(|cause| message!("parameters {}", cause))?))
}
