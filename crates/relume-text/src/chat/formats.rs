//! Chat templates for checkpoints that bring none.

/// How a family writes a conversation.
#[derive(Clone, Copy, Debug)]
pub struct ChatFormat {
    /// In Jinja.
    pub template: &'static str,
    /// The text that ends the assistant's turn, where no token does.
    pub stop: Option<&'static str>,
}
