//! A model as generation sees it.

use relume_diagnostic::{Diagnostic, Result, command, config_field, message};
use relume_models::{Cancellation, Facts, Kind, LanguageModel};
use relume_text::Tokenizer;

use crate::GenerateOptions;
use crate::config::GenerationConfig;
use crate::constraint::LazyVocabulary;
use crate::rules::Rules;
use crate::speculation::Speculation;

/// The parts of a loaded model that generation uses.
#[derive(Clone, Copy)]
pub struct Generator<'m> {
    /// The weights.
    pub network: &'m dyn LanguageModel,
    /// The tokenizer, or why there is none.
    pub tokenizer: std::result::Result<&'m Tokenizer, &'m Diagnostic>,
    /// The checkpoint's rules, or why they cannot be obeyed.
    pub config: std::result::Result<&'m GenerationConfig, &'m Diagnostic>,
    /// The text that ends the assistant's turn in a chat, where no token does.
    pub chat_stop: Option<&'static str>,
    /// Its tokens as constraints need them.
    pub constraint_vocabulary: &'m LazyVocabulary,
    /// Where draft tokens come from, if decoding is speculative.
    pub speculation: Option<&'m Speculation>,
    /// Is asked before each pass whether to give up.
    pub cancellation: &'m Cancellation,
}

impl Generator<'_> {
    /// Whether the options suit the model. Their grammar is compiled now, and not again when they are used.
    pub fn check_options(self, options: &GenerateOptions) -> Result<()> {
        Rules::new(self, options).map(drop)
    }

    /// The id that the decoder is fed first, if prompts go to an encoder. Fails if there is no decoder.
    pub fn decoder_start(&self) -> Result<Option<u32>> {
        match self.network.facts().kind {
            Kind::Decoder => Ok(None),
            Kind::EncoderDecoder { start } => Ok(Some(start)),
            Kind::Encoder => Err(Diagnostic::input(message!(
                "this checkpoint has no decoder, so it can only embed: use {}",
                command("embed")
            ))),
        }
    }
}

/// The id, if the model's vocabulary has it. The error says that `what` holds it.
pub fn check_id(facts: &Facts, what: &str, id: i64) -> Result<u32> {
    let last = facts.vocabulary - 1;
    u32::try_from(id).ok().filter(|&id| id as usize <= last).ok_or_else(|| {
        Diagnostic::input(format!("{what} has the id {id}, which is outside the model's vocabulary of 0 to {last}"))
    })
}

/// Whether `ids`, which an error calls `what`, can be one sequence.
pub fn check_ids(facts: &Facts, what: &str, ids: &[u32]) -> Result<()> {
    ids.iter().try_for_each(|&id| check_id(facts, what, id.into()).map(drop))?;
    match ids.len() {
        0 => Err(Diagnostic::input(format!("{what} is empty; the model needs at least one token"))),
        length if length > facts.context => {
            let cause = format!("{what} has {length} tokens, and the model's context is {}", facts.context);
            let raise = message!("shorten it, or raise the limit with {}", config_field("context", "N"));
            let remedy = if facts.kind == Kind::Decoder { "shorten it".into() } else { raise };
            Err(Diagnostic::new(relume_diagnostic::Kind::ContextFull, cause).remedy(remedy))
        }
        _ => Ok(()),
    }
}
