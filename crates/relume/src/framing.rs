//! What makes a bare prompt a user's message.

use crate::{Model, Result};

/// The chat around a prompt.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Framing {
    /// A system message before it.
    pub system: Option<String>,
}

impl Model {
    /// The ids of a prompt: as it stands, or as the user's message of a chat.
    pub fn encode_framed(&self, prompt: &str, chat: Option<&Framing>) -> Result<Vec<u32>> {
        let Some(Framing { system }) = chat else { return self.encode(prompt) };
        self.encode_chat(&Vec::from_iter(system.iter().map(|text| ("system", &**text)).chain([("user", prompt)])))
    }
}
