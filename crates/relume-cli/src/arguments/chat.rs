//! The flags that make a prompt a message of a chat.

use anyhow::{Result, bail};
use clap::Args;
use relume::{Framing, GenerateOptions, Model};

pub type TemplateKwargs = serde_json::Map<String, serde_json::Value>;

#[derive(Args)]
pub struct ChatFlags {
    /// Put each prompt into the model's chat template, as a user's message
    #[arg(long)]
    chat: bool,
    /// A system message before each prompt; implies --chat
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Start the assistant's answer with this text, and print how the model goes on; implies --chat
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prefill: Option<String>,
    /// Variables of the chat template, such as '{"enable_thinking": false}'; implies --chat
    #[arg(long, value_name = "JSON", value_parser = template_kwargs)]
    chat_template_kwargs: Option<TemplateKwargs>,
}

pub fn template_kwargs(text: &str) -> Result<TemplateKwargs, String> {
    serde_json::from_str(text).map_err(|error| format!("it must be a JSON object ({error})"))
}

impl ChatFlags {
    pub fn framing(&self) -> Option<Framing> {
        let mut framing = Framing::default();
        (framing.system, framing.prefill) = (self.system.clone(), self.prefill.clone());
        framing.chat_template_kwargs = self.chat_template_kwargs.clone().unwrap_or_default();
        (self.chat || self.chat_template_kwargs.is_some() || framing != Framing::default()).then_some(framing)
    }

    pub fn apply(&self, options: &mut GenerateOptions) {
        self.framing().iter().for_each(|framing| framing.apply(options));
    }

    /// A system message and a started answer can also be written without a template, as the server writes them.
    pub fn check(&self, model: &Model) -> Result<()> {
        if (self.chat || self.chat_template_kwargs.is_some()) && !model.has_chat_template() {
            bail!("the model has no chat template; give it the prompt as plain text");
        }
        Ok(())
    }
}
