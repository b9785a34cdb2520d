//! From messages to ids: through the model's chat template, or as plain lines where it has none.

use relume_models::Kind;
use relume_text::{Message, Tokenizer};
use serde_json::Value;

use crate::model::as_input;
use crate::{Conversation, Error, ErrorKind, Model, Result, setting};

/// Where a model without a template starts to speak for the user.
const NEXT_TURN: &str = "\nUser:";
/// Is put after a message that is to be continued, to find where the template has put its end.
const END_MARK: &str = "ContinueFromHere7c1e";

impl Model {
    /// Whether the model says how a conversation is written.
    pub fn has_chat_template(&self) -> bool {
        self.tokenizer().is_ok_and(|tokenizer| tokenizer.chat_template().is_some())
    }

    /// The ids that ask for the assistant's next turn after these roles and contents. Answer them with
    /// [`GenerateOptions::chat`](crate::GenerateOptions::chat).
    ///
    /// The contents stay text: a special token that is written in one does not count as that token.
    ///
    /// Without a chat template, turns are written as `User:` and `Assistant:` lines. T5, which earlier turns only
    /// confuse, gets the system messages and what was said since its last answer.
    pub fn encode_chat(&self, turns: &[(&str, &str)]) -> Result<Vec<u32>> {
        let mut conversation = Conversation::default();
        turns.iter().for_each(|(role, content)| conversation.push(role, content));
        self.encode_conversation(&conversation)
    }

    /// The text that ends the assistant's turn, where no token does.
    pub(crate) fn chat_stop(&self) -> Option<&'static str> {
        match self.tokenizer().ok().and_then(Tokenizer::chat_template) {
            Some(template) => template.stop(),
            None => (!self.has_encoder()).then_some(NEXT_TURN),
        }
    }

    /// Like [`Self::encode_chat`], with tools, their calls and results, the template's own variables, or a started
    /// answer. Give the answer's options the same [`tools`](crate::GenerateOptions::tools) and
    /// [`continue_final_message`](crate::GenerateOptions::continue_final_message).
    ///
    /// A model whose template knows no tools is told of them in words.
    pub fn encode_conversation(&self, conversation: &Conversation) -> Result<Vec<u32>> {
        let (tokenizer, context, mut conversation) = (self.tokenizer()?, self.context(), conversation.normalized()?);
        if conversation.involves_tools() && !tokenizer.template_has_tools() {
            conversation = conversation.with_tools_as_text(self.has_encoder());
        }
        // An encoder reads the question, and its decoder the started answer.
        let mut started = Vec::new();
        if let (Kind::EncoderDecoder { start }, true) = (self.facts().kind, conversation.continue_final_message) {
            let last = Vec::from_iter(conversation.turns().pop());
            started.push(start);
            started.extend(tokenizer.encode_conversation(&last, context, |last| Ok(last[0].content.clone()))?);
            conversation.messages.pop();
            conversation.continue_final_message = false;
        }
        let mut ids = write(tokenizer, self.has_encoder(), context, &conversation, true).map_err(as_input)?;
        ids.extend(started);
        if self.has_encoder() && !self.has_chat_template() {
            return self.check("the prompt", &ids).map(|()| ids);
        }
        if ids.len() > context {
            let message =
                format!("the context is full: this would make {} tokens, and the model holds {context}", ids.len());
            return Err(Error::new(ErrorKind::ContextFull, message));
        }
        self.check("the conversation", &ids).map(|()| ids)
    }
}

/// The ids of a conversation, with the opening of the assistant's next turn if it `opens_answer`.
pub(crate) fn encode(
    tokenizer: &Tokenizer,
    has_encoder: bool,
    context: usize,
    messages: &[Message],
    opens_answer: bool,
) -> Result<Vec<u32>> {
    write(tokenizer, has_encoder, context, &Conversation::from(messages), opens_answer)
}

fn write(
    tokenizer: &Tokenizer,
    has_encoder: bool,
    context: usize,
    conversation: &Conversation,
    opens_answer: bool,
) -> Result<Vec<u32>> {
    let template = tokenizer.chat_template();
    let render = |conversation: &Conversation, opens_answer| match template {
        Some(template) => template.render_conversation(conversation, opens_answer),
        None if has_encoder => request(&conversation.turns()),
        None => transcript(&conversation.turns(), opens_answer),
    };
    let ids = tokenizer.encode_with_tools(conversation, context, |conversation| {
        if !conversation.continue_final_message {
            return render(conversation, opens_answer);
        }
        let mut marked = conversation.clone();
        if let Some(Value::String(content)) = marked.messages.last_mut().map(|last| &mut last["content"]) {
            content.push_str(END_MARK);
        }
        let lost =
            || Error::of_setting(setting("continue_final_message"), "needs a template that writes the last message");
        Ok(render(&marked, false)?.rsplit_once(END_MARK).ok_or_else(lost)?.0.to_owned())
    })?;
    Ok(if template.is_some() || ids.is_empty() { ids } else { tokenizer.with_special_tokens(&ids) })
}

fn unknown_role(role: &str) -> Error {
    Error::input(format!("a model without a chat template knows the roles system, user and assistant, not {role:?}"))
}

fn transcript(messages: &[Message], opens_answer: bool) -> Result<String> {
    let line = |Message { role, content }: &Message| match role.as_str() {
        "system" => Ok(content.clone()),
        "user" => Ok(format!("User: {content}")),
        "assistant" => Ok(format!("Assistant: {}", content.trim())),
        other => Err(unknown_role(other)),
    };
    let lines = messages.iter().map(line).chain(opens_answer.then(|| Ok("Assistant:".to_owned())));
    Ok(lines.collect::<Result<Vec<_>>>()?.join("\n"))
}

fn request(messages: &[Message]) -> Result<String> {
    let (mut standing, mut new) = (Vec::new(), Vec::new());
    for Message { role, content } in messages {
        match role.as_str() {
            "system" => standing.push(&**content),
            "user" => new.push(&**content),
            "assistant" => new.clear(),
            other => return Err(unknown_role(other)),
        }
    }
    if new.is_empty() {
        return Err(Error::input("T5 answers a user's message, and the conversation does not end with one"));
    }
    Ok([standing, new].concat().join("\n"))
}
