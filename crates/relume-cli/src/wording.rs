//! How the command spells the library's settings.

use relume::{Diagnostic, Wording};

/// Settings as flags.
pub struct Flags;

impl Wording for Flags {
    fn setting(&self, name: &str, value: Option<&str>) -> String {
        let flag = match name {
            "overrides" => "set".into(),
            "cameras" => "camera".into(),
            "image_sizes" => "image-size".into(),
            "evaluation" => "eval".into(),
            "blobs" => "blob".into(),
            "shapes" => "shape".into(),
            "batch_size" => "batch".into(),
            "format" => "from".into(),
            "shard_bytes" => "shard-size".into(),
            other => other.replace('_', "-"),
        };
        value.map_or_else(|| format!("--{flag}"), |value| format!("--{flag} {value}"))
    }

    fn config_field(&self, field: &str, value: &str) -> String {
        format!("--set {field}={value}")
    }
}

/// An error and the contexts that were put around it, as one sentence.
pub fn sentence(error: &anyhow::Error) -> String {
    let word = |cause: &(dyn std::error::Error + 'static)| match cause.downcast_ref::<Diagnostic>() {
        Some(diagnostic) => diagnostic.worded(&Flags),
        None => cause.to_string(),
    };
    error.chain().map(word).collect::<Vec<_>>().join(": ")
}
