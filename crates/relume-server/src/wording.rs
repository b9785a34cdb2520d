//! How a reply spells what a diagnostic mentions.

use std::path::Path;

use relume::Wording;

/// The library's settings that a request can give, under the same names. Only the operator can give the others.
const REQUEST_FIELDS: [&str; 22] = [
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
    "pooling",
    "dataset",
    "instruction",
];

pub fn is_request_field(setting: &str) -> bool {
    REQUEST_FIELDS.contains(&setting)
}

/// Settings as a request's fields or the server's flags, and no path of the server's machine.
pub struct ForClients;

impl Wording for ForClients {
    fn setting(&self, name: &str, value: Option<&str>) -> String {
        let (name, joint) = match name {
            field if is_request_field(field) => (field.into(), " = "),
            flag => (format!("the server's --{}", flag.replace('_', "-")), " "),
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
