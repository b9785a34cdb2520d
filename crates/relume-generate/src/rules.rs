//! What follows from a model and a request's options.

use std::sync::{Arc, LazyLock};

use relume_diagnostic::{Diagnostic, Result, setting};

use crate::GenerateOptions;
use crate::config::GenerationConfig;
use crate::constraint::{Grammar, Guide};
use crate::detokenizer::{Detokenizer, Trim};
use crate::tools::CallParser;
use crate::{Generator, check_id};

/// Memory is set aside for an answer of up to this length, so that decoding does not allocate.
const USUAL_LENGTH: usize = 4096;

/// The tokens that tell whether a prompt ends with a tag of reasoning and blank lines, at a byte to a token.
const PROMPT_END: usize = 12;

static NO_RULES: LazyLock<GenerationConfig> = LazyLock::new(GenerationConfig::default);

#[derive(Clone)]
pub struct Rules<'m> {
    model: Generator<'m>,
    /// With the checkpoint's values where the caller gave none.
    pub options: Arc<GenerateOptions>,
    pub config: &'m GenerationConfig,
    /// The decoder's first input, if the prompt goes to an encoder.
    pub start: Option<u32>,
    /// The `start` id, and after it any words with which the answer was started.
    decoder_inputs: Vec<u32>,
    pub end_tokens: Vec<u32>,
    /// The most tokens of an answer that the scheduler has memory for.
    pub affordable: usize,
    grammar: Option<Arc<Grammar>>,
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
        if options.tools.is_some() && !options.chat {
            return Err(Diagnostic::of_setting(setting("tools"), "is for a chat; give the prompt as messages"));
        }
        let grammar = Grammar::of(&model, &options)?;
        let chat_stop = model.chat_stop.filter(|_| options.chat && options.constraint.is_none());
        options.stop.extend(chat_stop.map(str::to_owned));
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
        let (options, decoder_inputs) = (Arc::new(options), Vec::from_iter(start));
        Ok(Self { model, options, config, start, decoder_inputs, end_tokens, affordable: usize::MAX, grammar })
    }

    /// Takes off an encoder's prompt the start of the answer, which follows the decoder's first input there.
    pub fn take_started_answer<'p>(&mut self, prompt: &'p [u32]) -> &'p [u32] {
        let start = self.start.filter(|_| self.options.continue_final_message);
        let Some(end @ 1..) = start.and_then(|start| prompt.iter().rposition(|&id| id == start)) else { return prompt };
        self.decoder_inputs = prompt[end..].to_vec();
        &prompt[..end]
    }

    /// What an encoder reads: the prompt, or nothing if there is no encoder.
    pub fn source<'p>(&self, prompt: &'p [u32]) -> &'p [u32] {
        if self.start.is_some() { prompt } else { &[] }
    }

    /// What the decoder is fed before its first token.
    pub fn opening<'p>(&'p self, prompt: &'p [u32]) -> &'p [u32] {
        if self.start.is_some() { &self.decoder_inputs } else { prompt }
    }

    /// The most tokens of an answer. The last is never fed, and so needs no place in the context.
    pub fn limit(&self, prompt: &[u32]) -> usize {
        let (options, opening) = (&self.options, self.opening(prompt).len());
        // A prompt that is too long for `max_length` still gets an answer.
        let by_length = self.config.max_length.and_then(|length| length.checked_sub(opening)).filter(|&left| left > 0);
        let own = self.config.max_new_tokens.or(by_length).filter(|_| options.max_tokens_is_default);
        let own = own.map_or(usize::MAX, |own| own.max(options.min_tokens.unwrap_or(0)));
        options.max_tokens.min(own).min(self.affordable).min(self.model.network.facts().context + 1 - opening)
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
            || self.grammar.is_some()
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

    /// In a chat, the last of what the decoder has read.
    fn prompt_end(&self, prompt: &[u32]) -> Option<String> {
        let (tokenizer, opening) = (self.model.tokenizer.ok().filter(|_| self.options.chat)?, self.opening(prompt));
        Some(tokenizer.decode(&opening[opening.len().saturating_sub(PROMPT_END)..]))
    }

    /// What keeps an answer within its grammar, if it has one.
    pub fn guide(&self, prompt: &[u32]) -> Option<Guide> {
        self.grammar.as_ref().map(|grammar| Guide::new(grammar, self.prompt_end(prompt).as_deref()))
    }

    /// An answer's text. It goes on from what the decoder has read, unless it is a new turn or is constrained.
    pub fn text(&self, prompt: &[u32]) -> Option<Detokenizer<'m>> {
        let (options, tokenizer, opening) = (&self.options, self.model.tokenizer.ok()?, self.opening(prompt));
        let is_new_turn = options.chat && !options.continue_final_message;
        let (stream, trim) = match &self.grammar {
            Some(_) if options.constraint.is_some() || is_new_turn => (tokenizer.stream_within_text(), Trim::OneSpace),
            _ if is_new_turn && self.model.chat_stop.is_some() => (tokenizer.stream(&[]), Trim::Spaces),
            _ if is_new_turn => (tokenizer.stream(&[]), Trim::Nothing),
            _ => (tokenizer.stream(&opening[usize::from(self.start.is_some())..]), Trim::Nothing),
        };
        let mut text = Detokenizer::new(tokenizer, stream, options.stop.clone(), trim, self.room(prompt));
        let constrained = self.grammar.as_deref().filter(|_| options.constraint.is_some());
        let may_reason = |end: &String| constrained.is_none_or(|grammar| Guide::may_reason(grammar, end));
        self.prompt_end(prompt).filter(may_reason).into_iter().for_each(|end| text.split_reasoning(&end));
        if let Some(grammar) = &self.grammar {
            text.shown = grammar.shown_tokens().to_vec();
            text.calls = options.tools.as_ref().map(|tools| CallParser::new(grammar.tool_format(), tools));
        }
        Some(text)
    }
}
