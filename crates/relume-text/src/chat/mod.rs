//! Chat templates, run with Jinja set up as transformers sets it up, and with bounds on their work.

mod bounds;
mod content;
mod conversation;
mod reasoning;
mod tojson;
mod tools;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::thread;

use minijinja::{Environment, ErrorKind, Value};
use minijinja_contrib::pycompat;
use relume_diagnostic::{Diagnostic, Result, catch_panic, message, setting};
use serde_json::Value as Json;

use self::bounds::Bounds;
pub(crate) use self::content::free_guard;
pub use self::conversation::Conversation;
pub use self::reasoning::{ReasoningSplitter, TAGS as REASONING_TAGS};
pub use self::tools::ToolFormat;
use crate::error::file_error;

/// Several times what the deepest template within the bounds needs, whatever the caller's thread has.
const STACK_BYTES: usize = 128 << 20;
const MAX_TIME_FORMAT: usize = 256;
/// What a value counts for, beyond its text.
const VALUE_BYTES: usize = 64;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: String,
    /// What was said.
    pub content: String,
}

/// How a family writes a conversation, for checkpoints that bring no template.
#[derive(Clone, Copy, Debug)]
pub struct ChatFormat {
    /// In Jinja.
    pub template: &'static str,
    /// The text that ends the assistant's turn, where no token does.
    pub stop: Option<&'static str>,
}

/// A model's rule for writing a conversation as one prompt.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    source: String,
    path: PathBuf,
    /// `bos_token` and its kin.
    tokens: Vec<(String, String)>,
    /// Set if it is a family's default, and not the checkpoint's own.
    pub(crate) format: Option<ChatFormat>,
    /// How it writes tool calls, if it does.
    tool_format: OnceLock<Option<ToolFormat>>,
}

impl ChatTemplate {
    pub(crate) fn new(source: String, path: &Path, tokens: Vec<(String, String)>) -> Self {
        Self { source, path: path.to_owned(), tokens, format: None, tool_format: OnceLock::new() }
    }

    pub(crate) fn source(&self) -> &str {
        &self.source
    }

    /// The text that ends the assistant's turn, where no token does.
    pub fn stop(&self) -> Option<&'static str> {
        self.format?.stop
    }

    /// The text of `bos_token` or one of its kin.
    pub(crate) fn token(&self, name: &str) -> Option<&str> {
        self.tokens.iter().find(|(own, _)| own == name).map(|(_, text)| &**text)
    }

    /// The prompt for `messages`, ending with the opening of the assistant's turn if `add_generation_prompt`.
    /// It already holds any start token. [`encode_conversation`](crate::Tokenizer::encode_conversation) gives its ids.
    pub fn render(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        self.render_conversation(&Conversation::from(messages), add_generation_prompt)
    }

    /// As [`render`](Self::render), with tools and the template's own variables.
    pub fn render_conversation(&self, conversation: &Conversation, add_generation_prompt: bool) -> Result<String> {
        let Conversation { messages, tools, chat_template_kwargs, .. } = conversation;
        let mut size = 0;
        let mut list = |items: &[Json]| Value::from_iter(items.iter().map(|item| template_value(item, &mut size)));
        let own = [
            ("messages", list(messages)),
            ("tools", if tools.is_empty() { Value::from(()) } else { list(tools) }),
            ("documents", Value::from(())),
            ("add_generation_prompt", Value::from(add_generation_prompt)),
        ];
        let given = chat_template_kwargs.iter().map(|(name, value)| (&**name, template_value(value, &mut size)));
        let variables = Value::from_pairs(own.into_iter().chain(given));
        let (bounds, source) = (Bounds::new(size), without_generation_tags(&self.source));
        let render = || catch_panic(|| bounds.render(self.environment(bounds), &source, variables));
        let rendered = thread::scope(|scope| {
            let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, render);
            thread.ok()?.join().ok()?
        });
        let rendered = rendered.unwrap_or_else(|| Err(ErrorKind::InvalidOperation.into()));
        rendered.map_err(|error| file_error(&self.path, explain(&error)))
    }

    fn environment(&self, bounds: Bounds) -> Environment<'_> {
        let mut environment = Environment::new();
        environment.set_unknown_method_callback(move |state, value, method, arguments| {
            if let (Some(pattern), "format") = (value.as_str(), method) {
                bounds.check_format(pattern, arguments)?;
            }
            pycompat::unknown_method_callback(state, value, method, arguments)
        });
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        environment.add_filter("tojson", tojson::tojson);
        // Templates ask this of `tools`, which is none. The engine would say yes, and Python says no.
        environment.add_test("iterable", |value: Value| !value.is_none() && value.try_iter().is_ok());
        for (name, text) in &self.tokens {
            environment.add_global(name.as_str(), text);
        }
        environment
    }
}

/// Also adds to `size` the bytes that the value counts for.
fn template_value(json: &Json, size: &mut usize) -> Value {
    *size += VALUE_BYTES + json.as_str().map_or(0, str::len);
    match json {
        Json::Null => Value::from(()),
        Json::Bool(flag) => Value::from(*flag),
        Json::Number(number) => {
            number.as_i128().map_or_else(|| number.as_f64().map_or(Value::from(()), Value::from), Value::from)
        }
        Json::String(text) => Value::from(&**text),
        Json::Array(items) => items.iter().map(|item| template_value(item, size)).collect(),
        Json::Object(fields) => Value::from_pairs(fields.iter().map(|(key, value)| {
            *size += key.len();
            (&**key, template_value(value, size))
        })),
    }
}

/// Marks an error as the template's own verdict on the messages.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refusal(String);

fn raise_exception(reason: String) -> std::result::Result<Value, minijinja::Error> {
    Err(minijinja::Error::from(ErrorKind::InvalidOperation).with_source(Refusal(reason)))
}

/// The local time, which some templates put in the system prompt.
fn strftime_now(format: &str) -> std::result::Result<String, minijinja::Error> {
    let text = (format.len() <= MAX_TIME_FORMAT).then(|| jiff::fmt::strtime::format(format, &jiff::Zoned::now()).ok());
    let unknown = || minijinja::Error::new(ErrorKind::InvalidOperation, "strftime_now does not know this format");
    text.flatten().ok_or_else(unknown)
}

fn explain(error: &minijinja::Error) -> Diagnostic {
    let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |cause| cause.source());
    let remedy = message!("give another with {}, or write the conversation out as a prompt", setting("tokenizer"));
    match (causes.find_map(|cause| cause.downcast_ref::<Refusal>()), error.kind()) {
        (Some(reason), _) => Diagnostic::input(format!("the chat template refuses this conversation ({reason})"))
            .remedy("change the messages"),
        (_, ErrorKind::OutOfFuel) => Diagnostic::file("the chat template does not finish").remedy(remedy),
        _ => Diagnostic::file(format!("the chat template cannot be run ({error})")).remedy(remedy),
    }
}

/// `{% generation %}` only marks the assistant's words for training, so a block that always runs can stand in.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |chunk: &str| {
        let tag = chunk.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+', ' ']));
        match tag {
            Some("generation") => chunk.replacen("generation", "if true", 1),
            Some("endgeneration") => chunk.replacen("endgeneration", "endif", 1),
            _ => chunk.to_owned(),
        }
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}
