//! What makes a bare prompt a user's message.

use serde_json::{Map, Value};

use crate::{Conversation, GenerateOptions, Model, Result};

/// The chat around a prompt.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Framing {
    /// A system message before it.
    pub system: Option<String>,
    /// The start of the assistant's answer, from which the model goes on.
    pub prefill: Option<String>,
    /// Further variables of the chat template, such as `enable_thinking`.
    pub chat_template_kwargs: Map<String, Value>,
}

impl Framing {
    /// Tells an answer's options that its prompt is framed so.
    pub fn apply(&self, options: &mut GenerateOptions) {
        (options.chat, options.continue_final_message) = (true, self.prefill.is_some());
    }
}

impl Model {
    /// The ids of a prompt: as it stands, or as the user's message of a chat.
    pub fn encode_framed(&self, prompt: &str, chat: Option<&Framing>) -> Result<Vec<u32>> {
        let Some(Framing { system, prefill, chat_template_kwargs }) = chat else { return self.encode(prompt) };
        let mut conversation = Conversation::default();
        system.iter().for_each(|text| conversation.push("system", text));
        conversation.push("user", prompt);
        prefill.iter().for_each(|text| conversation.push("assistant", text));
        conversation.continue_final_message = prefill.is_some();
        conversation.chat_template_kwargs.clone_from(chat_template_kwargs);
        self.encode_conversation(&conversation)
    }
}
