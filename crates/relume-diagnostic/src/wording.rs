use std::path::Path;

/// How a front spells what a diagnostic mentions. The defaults are the library's own spelling.
pub trait Wording {
    /// An option, by its field's name in the library, and perhaps a value for it.
    fn setting(&self, name: &str, value: Option<&str>) -> String {
        value.map_or_else(|| format!("`{name}`"), |value| format!("`{name}` = {value}"))
    }

    /// An override of one field of a model's config.
    fn config_field(&self, field: &str, value: &str) -> String {
        format!("the override {field}={value}")
    }

    /// Something that can be done with a model, by its subcommand's name.
    fn command(&self, name: &str) -> String {
        format!("`relume {name}`")
    }

    /// A file or folder of this machine.
    fn path(&self, path: &Path) -> String {
        path.display().to_string()
    }
}

/// The wording of `Display`.
pub struct Library;

impl Wording for Library {}
