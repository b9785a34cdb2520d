//! What follows from a model and a request's options, whatever the prompt.

use std::sync::LazyLock;

use relume_diagnostic::{Diagnostic, Result};

use crate::GenerateOptions;
use crate::config::GenerationConfig;
use crate::detokenizer::Detokenizer;
use crate::{Generator, check_id};

/// Memory is set aside for an answer of up to this length, so that decoding does not allocate.
const USUAL_LENGTH: usize = 4096;

static NO_RULES: LazyLock<GenerationConfig> = LazyLock::new(GenerationConfig::default);

pub struct Rules<'m> {
    model: Generator<'m>,
    /// With the checkpoint's values where the caller gave none.
    pub options: GenerateOptions,
    pub config: &'m GenerationConfig,
    /// The decoder's first input, if the prompt goes to an encoder.
    pub start: Option<u32>,
    pub end_tokens: Vec<u32>,
}

impl<'m> Rules<'m> {
    pub fn new(model: Generator<'m>, options: &GenerateOptions) -> Result<Self> {
        let config =
            if options.ignore_generation_config { &NO_RULES } else { model.config.map_err(Diagnostic::clone)? };
        let (mut options, start) = (options.resolve(config)?, model.decoder_start()?);
        if options.prompt_logprobs && start.is_some() {
            return Err(Diagnostic::input("a model with an encoder gives its prompt no probability")
                .remedy("ask for the answer's logprobs alone"));
        }
        for &(id, _) in &options.logit_bias {
            check_id(model.network.facts(), "logit_bias", id.into())?;
        }
        options.stop.extend(model.chat_stop.filter(|_| options.chat).map(str::to_owned));
        let tokenizer = if options.stop.is_empty() {
            model.tokenizer.ok()
        } else {
            Some(model.tokenizer.map_err(Diagnostic::clone)?)
        };
        let mut end_tokens =
            [&model.network.facts().end_tokens[..], tokenizer.map_or(&[], |t| t.end_tokens())].concat();
        end_tokens.retain(|_| !options.ignore_eos);
        end_tokens.sort_unstable();
        end_tokens.dedup();
        Ok(Self { model, options, config, start, end_tokens })
    }

    /// What the decoder is fed before its first token.
    pub fn opening<'p>(&'p self, prompt: &'p [u32]) -> &'p [u32] {
        self.start.as_ref().map_or(prompt, std::slice::from_ref)
    }

    /// The most tokens of an answer. The last is never fed, and so needs no place in the context.
    pub fn limit(&self, prompt: &[u32]) -> usize {
        let (options, opening) = (&self.options, self.opening(prompt).len());
        // A prompt that is too long for `max_length` still gets an answer.
        let by_length = self.config.max_length.and_then(|length| length.checked_sub(opening)).filter(|&left| left > 0);
        let own = self.config.max_new_tokens.or(by_length).filter(|_| options.max_tokens_is_default);
        let own = own.map_or(usize::MAX, |own| own.max(options.min_tokens.unwrap_or(0)));
        options.max_tokens.min(own).min(self.model.network.facts().context + 1 - opening)
    }

    /// The fewest inputs of the decoder, its opening included, after which an end token may come.
    pub fn min_length(&self, prompt: &[u32]) -> usize {
        self.options.min_tokens.map_or(self.config.min_length, |new| new.saturating_add(self.opening(prompt).len()))
    }

    /// Whether the next token can be other than the argmax, which the backend finds without handing over the logits.
    pub fn needs_logits(&self) -> bool {
        let options = &self.options;
        options.sampling_temperature().is_some()
            || options.beams > 1
            || options.logprobs.is_some()
            || options.repetition_penalty != 1.0
            || options.presence_penalty != 0.0
            || options.frequency_penalty != 0.0
            || !options.logit_bias.is_empty()
            || options.no_repeat_ngram_size > Some(0)
            || options.min_tokens.unwrap_or(self.config.min_length) > 0
            || self.config.changes_logits()
    }

    /// Whether an answer has an end token or a stop string.
    pub fn stops(&self, prompt: &[u32], answer: &[u32]) -> bool {
        let has_stop_string = |mut text: Detokenizer<'_>| {
            answer.iter().any(|&id| {
                text.release();
                text.push(id)
            })
        };
        answer.last().is_some_and(|id| self.end_tokens.contains(id))
            || (!self.options.stop.is_empty() && self.text(prompt).is_some_and(has_stop_string))
    }

    /// The tokens to set memory aside for.
    pub fn room(&self, prompt: &[u32]) -> usize {
        self.limit(prompt).min(USUAL_LENGTH)
    }

    /// An answer's text, which goes on from the prompt's where the decoder has seen that, except in a chat.
    pub fn text(&self, prompt: &[u32]) -> Option<Detokenizer<'m>> {
        let context = if self.options.chat || self.start.is_some() { &[] } else { prompt };
        let text = Detokenizer::new(
            self.model.tokenizer.ok()?,
            context,
            self.options.stop.clone(),
            self.options.chat && self.model.chat_stop.is_some(),
            self.room(prompt),
        );
        Some(if self.options.chat { text.splitting_reasoning(prompt) } else { text })
    }
}
