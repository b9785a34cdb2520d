//! How a reply spells what a diagnostic mentions.

use std::path::Path;

use relume::Wording;

/// The library's settings that a request can give. Only the operator can give the others.
const REQUEST_FIELDS: [&str; 29] = [
    "max_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "seed",
    "stop",
    "ignore_eos",
    "min_tokens",
    "no_repeat_ngram_size",
    "beams",
    "length_penalty",
    "early_stopping",
    "ignore_generation_config",
    "logprobs",
    "json_schema",
    "regex",
    "choices",
    "tools",
    "tool_choice",
    "chat_template_kwargs",
    "continue_final_message",
    "pooling",
    "dataset",
    "instruction",
];

/// The field of a request that gives a setting, if there is one.
pub fn request_field(setting: &str) -> Option<&str> {
    let field = if ["json_schema", "regex", "choices"].contains(&setting) { "response_format" } else { setting };
    REQUEST_FIELDS.contains(&setting).then_some(field)
}

/// Settings as a request's fields or the server's flags, and no path of the server's machine.
pub struct ForClients;

impl Wording for ForClients {
    fn setting(&self, name: &str, value: Option<&str>) -> String {
        let (name, joint) = match request_field(name) {
            Some(field) => (field.into(), " = "),
            None => (format!("the server's --{}", name.replace('_', "-")), " "),
        };
        value.map_or(name.clone(), |value| format!("{name}{joint}{value}"))
    }

    fn config_field(&self, field: &str, value: &str) -> String {
        self.setting("set", Some(&format!("{field}={value}")))
    }

    fn command(&self, name: &str) -> String {
        match name {
            "embed" => "/v1/embeddings".into(),
            "run" => "/v1/completions".into(),
            "chat" => "/v1/chat/completions".into(),
            other => format!("`relume {other}`"),
        }
    }

    fn path(&self, _: &Path) -> String {
        "the model".into()
    }
}
