//! A conversation's examples. Each answer is learned after the very ids that will ask for it.

use relume_diagnostic::{Diagnostic, Result};
use relume_text::{ChatTemplate, Message, Tokenizer};

use super::GIVEN;

/// Gives the ids of a conversation: up to the opening of the assistant's next turn, if the flag is set.
pub type EncodeChat<'a> = dyn Fn(&[Message], bool) -> Result<Vec<u32>> + Sync + 'a;

/// How many of a prompt's last tokens may be spelled otherwise once the answer follows them.
const SEAM_TOKENS: usize = 2;
/// Far beyond any context that is trained on. Encoding takes a hundred times a text's size.
const MOST_BYTES: usize = 4 << 20;

pub fn is_answer(message: &Message) -> bool {
    message.role == "assistant"
}

pub struct Chats<'a> {
    pub tokenizer: &'a Tokenizer,
    pub encode: &'a EncodeChat<'a>,
    pub end_tokens: &'a [u32],
    pub has_encoder: bool,
}

impl Chats<'_> {
    /// Inputs and targets. Answers share an example unless the template rewrites earlier turns, as it does where it
    /// leaves out their reasoning.
    pub fn examples(&self, messages: &[Message]) -> Result<Vec<[Vec<u32>; 2]>> {
        if messages.iter().map(|message| message.content.len()).sum::<usize>() > MOST_BYTES {
            return Err(Diagnostic::file("its messages have over 4 MiB").remedy("split them among rows"));
        }
        let mut examples = Vec::<[Vec<u32>; 2]>::new();
        for last in (1..messages.len()).filter(|&at| is_answer(&messages[at])) {
            if messages[last].content.trim().is_empty() {
                return Err(
                    Diagnostic::file(format!("its message {} is an empty answer", last + 1)).remedy("fill it in")
                );
            }
            let [prompt, answer] = self.turn(&messages[..=last])?;
            let is_start = |[inputs, targets]: &&mut [Vec<u32>; 2]| {
                let known = inputs.iter().chain(targets).map(|id| id & !GIVEN);
                !self.has_encoder && known.eq(prompt.iter().copied().take(inputs.len() + targets.len()))
            };
            match examples.last_mut().filter(is_start) {
                Some([inputs, targets]) => {
                    let between = prompt[inputs.len() + targets.len()..].iter().map(|id| id | GIVEN);
                    targets.extend(between.chain(answer));
                }
                None => examples.push([prompt, answer]),
            }
        }
        if examples.is_empty() {
            return Err(Diagnostic::file("none of its messages is an answer to learn")
                .remedy("add one with the role \"assistant\" after the user's"));
        }
        Ok(examples)
    }

    /// The ids before the last message, and those of it up to the token that ends the turn.
    fn turn(&self, messages: &[Message]) -> Result<[Vec<u32>; 2]> {
        let (before, last) = messages.split_at(messages.len() - 1);
        let mut prompt = (self.encode)(before, true)?;
        let whole = if self.has_encoder { Vec::new() } else { (self.encode)(messages, false)? };
        let shared = prompt.iter().zip(&whole).take_while(|(own, other)| own == other).count();
        let mut answer = if shared > 0 && shared + SEAM_TOKENS >= prompt.len() {
            prompt.truncate(shared);
            whole[shared..].to_vec()
        } else {
            // The template writes the earlier turns otherwise once an answer follows, so the answer is taken alone.
            self.tokenizer.encode_conversation(last, usize::MAX, |own| Ok(own[0].content.clone()))?
        };
        let ends_with_text = self.tokenizer.chat_template().and_then(ChatTemplate::stop).is_some();
        match answer.iter().position(|id| self.end_tokens.contains(id)) {
            Some(end) => answer.truncate(end + 1),
            None => answer.extend((!ends_with_text).then_some(self.end_tokens[0])),
        }
        Ok([prompt, answer])
    }
}
