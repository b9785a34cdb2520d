//! A conversation, whose cache is kept from turn to turn.

mod encoding;

use std::ops::ControlFlow;

use relume_generate::{answer, offline};
use relume_models::Kind;
use serde_json::{Map, Value};

pub(crate) use self::encoding::encode;
use crate::{
    Completion, Conversation, Delta, Error, GenerateOptions, Model, Result, Scheduler, command, message, setting,
};

/// A conversation with a model.
pub struct Chat<'m> {
    model: &'m Model,
    scheduler: Scheduler<'m>,
    conversation: Conversation,
}

impl Model {
    /// Starts a conversation, after a system message if one is given.
    ///
    /// ```
    /// # use std::ops::ControlFlow;
    /// # let fixtures = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures");
    /// # let (mut open, mut options) = (relume::OpenOptions::default(), relume::GenerateOptions::default());
    /// # (open.tokenizer, options.max_tokens) = (Some(format!("{fixtures}/spiece.model")), 4);
    /// # let model = relume::Checkpoint::open(format!("{fixtures}/rwkv6-pth/model"), &open)?.load(&Default::default())?;
    /// let (mut chat, mut shown) = (model.chat(Some("Be brief."))?, String::new());
    /// let answer = chat.send("Hello", &options, |delta| ControlFlow::Continue(shown.push_str(delta.text)))?;
    /// assert_eq!(answer.text, Some(shown));
    /// # Ok::<(), relume::Error>(())
    /// ```
    pub fn chat(&self, system: Option<&str>) -> Result<Chat<'_>> {
        if self.facts().kind != Kind::Decoder {
            return Err(Error::input("T5 answers single prompts and holds no conversation")
                .remedy(message!("use {}", command("run"))));
        }
        self.tokenizer()?;
        let scheduler = self.scheduler(&offline(1, usize::MAX))?;
        let mut conversation = Conversation::default();
        system.into_iter().for_each(|content| conversation.push("system", content));
        Ok(Chat { model: self, scheduler, conversation })
    }
}

impl Chat<'_> {
    /// Whether the model has a chat template. If not, turns are written as `User:` and `Assistant:` lines.
    pub fn has_template(&self) -> bool {
        self.model.has_chat_template()
    }

    /// Gives the chat template further variables, such as `enable_thinking`.
    pub fn set_chat_template_kwargs(&mut self, variables: Map<String, Value>) {
        self.conversation.chat_template_kwargs = variables;
    }

    /// Answers a message, streaming as [`Model::stream`] does. An answer that is broken off stays, as far as it got.
    /// Its [reasoning](Completion::reasoning) does not, as models are trained without that of earlier turns.
    /// After an error, the conversation is as it was.
    pub fn send(
        &mut self,
        text: &str,
        options: &GenerateOptions,
        on_delta: impl FnMut(Delta<'_>) -> ControlFlow<()>,
    ) -> Result<Completion> {
        self.conversation.push("user", text);
        let completion = self.answer(options, on_delta).inspect_err(|_| drop(self.conversation.messages.pop()))?;
        self.conversation.push("assistant", completion.text.as_deref().unwrap_or_default());
        Ok(completion)
    }

    /// Forgets all but the system message.
    pub fn clear(&mut self) {
        self.conversation.messages.retain(|message| message["role"] == "system");
    }

    fn answer(
        &mut self,
        options: &GenerateOptions,
        on_delta: impl FnMut(Delta<'_>) -> ControlFlow<()>,
    ) -> Result<Completion> {
        if options.tools.is_some() || options.continue_final_message {
            let name = if options.tools.is_some() { "tools" } else { "continue_final_message" };
            return Err(Error::of_setting(setting(name), "is for a whole list of messages, and not for one turn"));
        }
        let prompt = self.model.encode_conversation(&self.conversation)?;
        let mut options = options.clone();
        options.chat = true;
        answer(&mut self.scheduler, &prompt, &options, on_delta)
    }
}
