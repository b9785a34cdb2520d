//! Constrained decoding: before each token is chosen, llguidance masks those that would break a grammar.

mod grammar;
mod guide;
mod lark;
mod schema;
mod vocabulary;

use std::fmt;
use std::sync::Arc;

use relume_diagnostic::{Diagnostic, Result, setting};
use serde_json::Value;

pub use self::grammar::{Grammar, Memo, check};
pub use self::guide::{Guide, Step};
pub use self::schema::Schema;
pub use self::vocabulary::LazyVocabulary;

/// The most bytes of a schema, a regular expression or a list of choices.
const MAX_BYTES: usize = 256 << 10;

/// A rule that an answer's whole text must satisfy. An answer that ends with [`FinishReason::Stop`](crate::FinishReason)
/// does; one that runs out of tokens is the start of one that would.
///
/// It is compiled for a model's vocabulary on first use, and its clones share that work.
#[derive(Clone)]
pub struct Constraint {
    rule: Arc<Rule>,
    memo: Arc<Memo>,
}

#[derive(Debug)]
enum Rule {
    JsonSchema(Schema),
    Regex(String),
    Choices(Vec<String>),
}

impl Constraint {
    /// JSON that is valid under a JSON Schema. A keyword that cannot be enforced is refused.
    pub fn json_schema(schema: &Value) -> Result<Self> {
        let schema = schema::check_purpose(schema).and_then(|()| Schema::new(schema, true));
        let schema = schema.map_err(|cause| Diagnostic::of_setting(setting("json_schema"), cause))?;
        Ok(Self::new(Rule::JsonSchema(schema)))
    }

    pub(crate) fn is_json(&self) -> bool {
        matches!(*self.rule, Rule::JsonSchema(_))
    }

    /// Text that a regular expression matches as a whole. The syntax is that of the `regex` crate.
    pub fn regex(pattern: &str) -> Result<Self> {
        let fault = |cause| Diagnostic::of_setting(setting("regex"), cause);
        if !(1..=MAX_BYTES).contains(&pattern.len()) {
            return Err(fault(format!("must have from 1 to {MAX_BYTES} bytes").into()));
        }
        grammar::check_regex(pattern).map_err(fault)?;
        Ok(Self::new(Rule::Regex(pattern.into())))
    }

    /// One of these texts.
    pub fn choices(choices: impl IntoIterator<Item = impl Into<String>>) -> Result<Self> {
        let choices = Vec::from_iter(choices.into_iter().map(Into::<String>::into));
        let cause = match choices.iter().map(String::len).sum::<usize>() {
            _ if choices.is_empty() || choices.contains(&String::new()) => {
                "must be one or more texts that are not empty".into()
            }
            bytes if bytes > MAX_BYTES => format!("may have {MAX_BYTES} bytes in all"),
            _ => return Ok(Self::new(Rule::Choices(choices))),
        };
        Err(Diagnostic::of_setting(setting("choices"), cause))
    }

    fn new(rule: Rule) -> Self {
        Self { rule: Arc::new(rule), memo: Arc::default() }
    }

    /// The name of the setting that gives this kind.
    pub(crate) fn setting(&self) -> &'static str {
        match *self.rule {
            Rule::JsonSchema(_) => "json_schema",
            Rule::Regex(_) => "regex",
            Rule::Choices(_) => "choices",
        }
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.rule.fmt(f)
    }
}
