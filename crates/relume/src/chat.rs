//! A conversation, whose cache is kept from turn to turn.

use std::ops::ControlFlow;

use relume_models::{Kind, Sequence, Session};
use relume_text::Message;

use crate::generate::answer::{Answer, Rules};
use crate::generate::stream;
use crate::{Completion, Delta, Error, ErrorKind, GenerateOptions, Model, Result};

/// Where a model without a template starts to speak for the user.
const NEXT_TURN: &str = "\nUser:";

/// A conversation with a model.
pub struct Chat<'m> {
    model: &'m Model,
    session: Box<dyn Session + 'm>,
    sequence: Option<Sequence>,
    /// The ids whose keys and values the sequence holds.
    cached: Vec<u32>,
    messages: Vec<Message>,
}

impl Model {
    /// Starts a conversation, after a system message if one is given.
    pub fn chat(&self, system: Option<&str>) -> Result<Chat<'_>> {
        if self.facts().kind != Kind::Decoder {
            return Err(Error::input("T5 answers single prompts and holds no conversation: use `relume run`"));
        }
        self.tokenizer()?;
        let messages = system.map(|content| message("system", content)).into_iter().collect();
        Ok(Chat { model: self, session: self.network.session(), sequence: None, cached: Vec::new(), messages })
    }

    /// The ids that ask for the assistant's next turn after these roles and contents, by the model's chat template.
    pub fn encode_chat(&self, turns: &[(&str, &str)]) -> Result<Vec<u32>> {
        if self.tokenizer()?.chat_template().is_none() {
            return Err(Error::input("the model has no chat template; give it the prompt as plain text"));
        }
        self.conversation(&Vec::from_iter(turns.iter().map(|(role, content)| message(role, content))))
    }

    fn conversation(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let tokenizer = self.tokenizer()?;
        let ids = match tokenizer.chat_template() {
            Some(template) => tokenizer.encode_bare(&template.render(messages, true).map_err(Error::input)?),
            None => tokenizer.encode(&transcript(messages)),
        };
        let (ids, context) = (ids.map_err(Error::input)?, self.context());
        if ids.len() > context {
            let message =
                format!("the context is full: this would make {} tokens, and the model holds {context}", ids.len());
            return Err(Error::new(ErrorKind::ContextFull, message));
        }
        self.check("the conversation", &ids).map(|()| ids)
    }
}

fn message(role: &str, content: &str) -> Message {
    Message { role: role.into(), content: content.into() }
}

impl Chat<'_> {
    /// Whether the model has a chat template. If not, turns are written as `User:` and `Assistant:` lines.
    pub fn has_template(&self) -> bool {
        self.model.tokenizer().is_ok_and(|tokenizer| tokenizer.chat_template().is_some())
    }

    /// Answers a message, streaming as [`Model::stream`] does. An answer that is broken off stays, as far as it got.
    /// After an error, the conversation is as it was.
    pub fn send(
        &mut self,
        text: &str,
        options: &GenerateOptions,
        on_delta: impl FnMut(Delta<'_>) -> ControlFlow<()>,
    ) -> Result<Completion> {
        if options.beams > 1 {
            return Err(Error::input("a conversation cannot use beam search"));
        }
        self.messages.push(message("user", text));
        let completion = self.answer(options, on_delta).inspect_err(|_| drop(self.messages.pop()))?;
        self.messages.push(message("assistant", completion.text.as_deref().unwrap_or_default()));
        Ok(completion)
    }

    /// Forgets all but the system message.
    pub fn clear(&mut self) {
        self.messages.retain(|message| message.role == "system");
    }

    fn answer(
        &mut self,
        options: &GenerateOptions,
        on_delta: impl FnMut(Delta<'_>) -> ControlFlow<()>,
    ) -> Result<Completion> {
        let mut options = options.clone();
        options.stop.extend((!self.has_template()).then(|| NEXT_TURN.to_owned()));
        let (rules, prompt) = (Rules::new(self.model, &options)?, self.model.conversation(&self.messages)?);
        let sequence = match self.sequence {
            Some(sequence) => sequence,
            None => *self.sequence.insert(self.session.begin(&[&prompt], usize::MAX).map_err(Error::compute)?[0]),
        };

        // A template may rewrite earlier turns, so the cache is kept only as far as the ids agree.
        let mut answer = Answer::new(&rules, &prompt, 0, sequence);
        let cached = std::mem::take(&mut self.cached);
        let agreeing = cached.iter().zip(&prompt[..prompt.len() - 1]).take_while(|(a, b)| a == b).count();
        answer.text = rules.text(&prompt, false);
        answer.fed = self.session.rewind(sequence, agreeing);
        stream(&mut *self.session, &mut answer, &rules, on_delta)?;
        self.cached = answer.seen[..answer.fed].to_vec();
        Ok(answer.into_completion(&prompt))
    }
}

fn transcript(messages: &[Message]) -> String {
    let line = |Message { role, content }: &Message| match role.as_str() {
        "system" => format!("{content}\n"),
        "user" => format!("User: {content}\n"),
        _ => format!("Assistant: {}\n", content.trim()),
    };
    messages.iter().map(line).chain(["Assistant:".to_owned()]).collect()
}
