//! How the package spells the library's settings and commands.

use relume::Wording;

/// Settings as keyword arguments, and commands as functions.
pub struct AsKeywords;

impl Wording for AsKeywords {
    fn setting(&self, name: &str, value: Option<&str>) -> String {
        if let ("cameras", Some((camera, key))) = (name, value.and_then(|value| value.split_once('='))) {
            return format!("cameras={{{camera:?}: {key:?}}}");
        }
        let keyword = match name {
            "batch_size" => "batch",
            "evaluation" => "eval",
            "evaluate_every" => "eval_every",
            "shard_bytes" => "shard_size",
            "raw" => return "raw=True".into(),
            // Only the command has these.
            "stats" | "tensors" => return format!("--{name}"),
            other => other,
        };
        format!("{keyword}={}", value.map(literal).unwrap_or_default())
    }

    fn config_field(&self, field: &str, value: &str) -> String {
        format!("overrides={{\"{field}\": {}}}", literal(value))
    }

    fn command(&self, name: &str) -> String {
        match name {
            "run" => "Model.generate".into(),
            "list" => "relume.cached_models".into(),
            "chat" | "score" | "embed" | "act" | "forward" => format!("Model.{name}"),
            "convert" | "diff" | "init" | "train" | "devices" => format!("relume.{name}"),
            other => format!("`relume {other}`"),
        }
    }
}

/// A value as Python writes it. A placeholder such as `N` stays bare.
fn literal(value: &str) -> String {
    match value {
        "true" => "True".into(),
        "false" => "False".into(),
        _ if value.parse::<f64>().is_ok() || !value.contains(char::is_lowercase) => value.into(),
        _ => format!("{value:?}"),
    }
}
