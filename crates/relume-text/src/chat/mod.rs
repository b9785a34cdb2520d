//! Chat templates, run with Jinja set up as transformers sets it up, and with bounds on their work.

mod date;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, ErrorKind, Value, context};

use crate::error::{Error, Result};

/// Both bounds grow with the conversation, so that only a template's own excess meets them.
const BASE_FUEL: u64 = 1_000_000;
const FUEL_PER_BYTE: u64 = 64;
const BASE_OUTPUT: usize = 1 << 20;
const OUTPUT_PER_BYTE: usize = 16;
/// What a message counts for, beyond its text.
const MESSAGE_BYTES: usize = 256;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: String,
    /// What was said.
    pub content: String,
}

/// A model's rule for writing a conversation as one prompt.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    source: String,
    path: PathBuf,
    /// `bos_token` and its kin.
    tokens: Vec<(&'static str, String)>,
}

impl ChatTemplate {
    pub(crate) fn new(source: String, path: &Path, tokens: Vec<(&'static str, String)>) -> Self {
        Self { source, path: path.to_owned(), tokens }
    }

    pub(crate) fn source(&self) -> &str {
        &self.source
    }

    /// The text of `bos_token` or one of its kin.
    pub(crate) fn token(&self, name: &str) -> Option<&str> {
        self.tokens.iter().find(|(own, _)| *own == name).map(|(_, text)| &**text)
    }

    /// The prompt for `messages`, ending with the opening of the assistant's turn if `add_generation_prompt`.
    /// It already holds any start token, so encode it with [`encode_bare`](crate::Tokenizer::encode_bare).
    pub fn render(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        let size = messages.iter().map(|message| MESSAGE_BYTES + message.role.len() + message.content.len()).sum();
        let mut output = Bounded { bytes: Vec::new(), limit: BASE_OUTPUT + OUTPUT_PER_BYTE * size };
        let source = without_generation_tags(&self.source);
        let messages: Value =
            messages.iter().map(|message| context! { role => &message.role, content => &message.content }).collect();
        let mut render = || {
            let environment = self.environment(size)?;
            let variables = context! { messages => &messages, add_generation_prompt, tools => (), documents => () };
            environment.template_from_str(&source)?.render_captured_to(variables, &mut output).map(drop)
        };
        render().map_err(|error| Error::new(&self.path, explain(&error)))?;
        Ok(String::from_utf8_lossy(&output.bytes).into_owned())
    }

    fn environment(&self, size: usize) -> std::result::Result<Environment<'_>, minijinja::Error> {
        let fuel = BASE_FUEL + FUEL_PER_BYTE * size as u64;
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(fuel));
        environment.set_recursion_limit(100);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", date::strftime_now);
        environment.add_filter("tojson", move |value: Value, options: Kwargs| to_json(value, &options, fuel));
        for (name, text) in &self.tokens {
            environment.add_global(*name, text);
        }
        Ok(environment)
    }
}

/// Marks an error as the template's own verdict on the messages.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refusal(String);

fn raise_exception(reason: String) -> std::result::Result<Value, minijinja::Error> {
    Err(minijinja::Error::from(ErrorKind::InvalidOperation).with_source(Refusal(reason)))
}

fn explain(error: &minijinja::Error) -> String {
    let mut causes = std::iter::successors(Some(error as &dyn std::error::Error), |cause| cause.source());
    let remedy = "give another with --tokenizer, or write the prompt out and use `run`";
    match (causes.find_map(|cause| cause.downcast_ref::<Refusal>()), error.kind()) {
        (Some(reason), _) => format!("the chat template refuses this conversation ({reason}); change the messages"),
        (_, ErrorKind::OutOfFuel | ErrorKind::WriteFailure) => format!("the chat template does not finish; {remedy}"),
        _ => format!("the chat template cannot be run ({error}); {remedy}"),
    }
}

/// Jinja's own filter escapes `<`, `>`, `&` and `'` for HTML, and that of transformers does not.
fn to_json(value: Value, options: &Kwargs, fuel: u64) -> std::result::Result<String, minijinja::Error> {
    let mut plain = Environment::new();
    plain.set_fuel(Some(fuel));
    let variables = BTreeMap::from([("value", value), ("indent", options.get::<Option<Value>>("indent")?.into())]);
    let source = "{{ value | tojson if indent is none else value | tojson(indent=indent) }}";
    let escaped = plain.render_str(source, variables)?;
    let restore = |part: &str| {
        part.replace(r"\u003c", "<").replace(r"\u003e", ">").replace(r"\u0026", "&").replace(r"\u0027", "'")
    };
    Ok(escaped.split(r"\\").map(restore).collect::<Vec<_>>().join(r"\\"))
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

struct Bounded {
    bytes: Vec<u8>,
    limit: usize,
}

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
