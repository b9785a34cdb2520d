//! Chat templates for checkpoints that bring none.

/// How a family writes a conversation.
#[derive(Clone, Copy, Debug)]
pub struct ChatFormat {
    /// In Jinja.
    pub template: &'static str,
    /// The text that ends the assistant's turn, where no token does.
    pub stop: Option<&'static str>,
}

impl ChatFormat {
    /// Gemma has no system role, so a system message goes before the user's first.
    pub const GEMMA: Self = Self { template: include_str!("gemma.jinja"), stop: None };
    /// A blank line ends a turn, so those within a message are closed up.
    pub const RWKV_WORLD: Self = Self { template: include_str!("rwkv_world.jinja"), stop: Some("\n\n") };
}
