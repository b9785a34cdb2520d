//! What follows from a model and a request's options, whatever the prompt.

use super::GenerateOptions;
use super::text::Text;
use crate::chat::NEXT_TURN;
use crate::{Error, Model, Result};

/// Memory is set aside for an answer of up to this length, so that decoding does not allocate.
const USUAL_LENGTH: usize = 4096;

pub struct Rules<'m> {
    model: &'m Model,
    pub options: GenerateOptions,
    /// The decoder's first input, if the prompt goes to an encoder.
    pub start: Option<u32>,
    pub end_tokens: Vec<u32>,
    /// Whether the prompt is `User:` and `Assistant:` lines.
    is_transcript: bool,
}

impl<'m> Rules<'m> {
    pub fn new(model: &'m Model, options: &GenerateOptions) -> Result<Self> {
        options.check()?;
        let (mut options, start) = (options.clone(), model.decoder_start()?);
        if options.prompt_logprobs && start.is_some() {
            return Err(Error::input("T5 gives its prompt no probability; ask for the answer's logprobs alone"));
        }
        if let Some(&(id, _)) = options.logit_bias.iter().find(|(id, _)| *id as usize >= model.facts().vocabulary) {
            return Err(model.outside_vocabulary("logit_bias", id.into()));
        }
        let is_transcript = options.chat && start.is_none() && !model.has_chat_template();
        options.stop.extend(is_transcript.then(|| NEXT_TURN.to_owned()));
        let tokenizer = if options.stop.is_empty() { model.tokenizer().ok() } else { Some(model.tokenizer()?) };
        let mut end_tokens = [&model.facts().end_tokens[..], tokenizer.map_or(&[], |t| t.end_tokens())].concat();
        end_tokens.retain(|_| !options.ignore_eos);
        end_tokens.sort_unstable();
        end_tokens.dedup();
        Ok(Self { model, options, start, end_tokens, is_transcript })
    }

    /// What the decoder is fed before its first token.
    pub fn opening<'p>(&'p self, prompt: &'p [u32]) -> &'p [u32] {
        self.start.as_ref().map_or(prompt, std::slice::from_ref)
    }

    /// The most tokens of an answer. The last is never fed, and so needs no place in the context.
    pub fn limit(&self, prompt: &[u32]) -> usize {
        self.options.max_tokens.min(self.model.context() + 1 - self.opening(prompt).len())
    }

    /// The tokens to set memory aside for.
    pub fn room(&self, prompt: &[u32]) -> usize {
        self.limit(prompt).min(USUAL_LENGTH)
    }

    /// An answer's text, which goes on from the prompt's where the decoder has seen that, except in a chat.
    pub fn text(&self, prompt: &[u32]) -> Option<Text<'m>> {
        let context = if self.options.chat || self.start.is_some() { &[] } else { prompt };
        let stream = self.model.tokenizer().ok()?.stream(context);
        Some(Text::new(stream, self.options.stop.clone(), self.is_transcript, self.room(prompt)))
    }
}
