//! What OpenAI's requests ask for. A field that would change the result is implemented, or refused by its name.

use std::ops::RangeInclusive;

use relume::{GenerateOptions, Pooling};
use serde::Deserialize;
use serde_json::{Value, json};

use super::chat;
pub use super::schema::Prompt;
use super::schema::{self, EmbeddingBody, EncodingFormat, GenerationBody, Others, Prompts, Stops, Whole};
use crate::body;
use crate::failure::{Failure, Result};

/// Prompts times `n`.
const MOST_CHOICES: usize = 256;
const MOST_INPUTS: usize = 2048;
/// Every step applies each.
const MOST_BIASES: usize = 4096;
/// Each beam is a row of every step.
const MOST_BEAMS: usize = 16;
/// Every step compares so many tokens at each place of the prompt.
const LONGEST_NGRAM: usize = 256;
const MOST_ALTERNATIVES: usize = 20;
/// Every step searches for all stop strings.
const MOST_STOPS: usize = 64;
/// The bytes of a stop string, a cache key or a user's name.
const LONGEST_TEXT: usize = 1024;
/// Where no limit is given. A recurrent model's context would set none.
const CHAT_TOKENS: usize = 4096;

/// Fields for OpenAI's bookkeeping or speed, which change no result.
const WITHOUT_EFFECT: [&str; 9] = [
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
];

/// What is asked of `/v1/completions` or `/v1/chat/completions`.
pub struct Generation {
    /// What the client calls the model. It may be empty.
    pub model: String,
    /// Requests with the same key share the prefix cache.
    pub cache_key: Option<String>,
    /// What names the end user, if an application asks for one.
    pub user: Vec<String>,
    pub prompts: Vec<Prompt>,
    /// The answers to each prompt.
    pub n: usize,
    pub options: GenerateOptions,
    pub echo: bool,
    /// With `max_tokens` 0, only the echo is wanted.
    pub is_echo_only: bool,
    pub stream: bool,
    pub include_usage: bool,
}

/// What is asked of `/v1/embeddings`.
pub struct Embedding {
    pub model: String,
    pub inputs: Vec<Prompt>,
    pub pooling: Pooling,
    pub normalize: bool,
    pub base64: bool,
    pub dimensions: Option<usize>,
}

impl Generation {
    pub fn completion(bytes: &[u8]) -> Result<Self> {
        let mut body: GenerationBody = body::from_json(bytes)?;
        let mut asked = Self::common(prompts("prompt", body.prompt.take(), MOST_CHOICES)?, sampling(&body)?, &body)?;
        asked.echo = body.echo.unwrap_or(false);
        let max_tokens = count("max_tokens", body.max_tokens, usize::from(!asked.echo)..=usize::MAX)?;
        asked.is_echo_only = max_tokens == Some(0);
        asked.options.max_tokens = max_tokens.unwrap_or(asked.options.max_tokens).max(1);
        asked.options.max_tokens_is_default = max_tokens.is_none();
        let logprobs = body.logprobs.as_ref().map(|top| Whole::deserialize(top).unwrap_or(Whole(-1)));
        asked.options.logprobs = count("logprobs", logprobs, 0..=MOST_ALTERNATIVES)?;
        asked.options.prompt_logprobs = asked.echo && asked.options.logprobs.is_some();
        refuse(&[
            ("best_of", body.best_of.is_some_and(|Whole(best_of)| best_of != 1 && best_of != asked.n as i128)),
            ("suffix", body.suffix.is_some_and(|suffix| !suffix.is_empty())),
            ("messages", body.messages.is_some()),
            ("max_completion_tokens", body.max_completion_tokens.is_some()),
            ("top_logprobs", body.top_logprobs.is_some()),
            ("tools", body.tools.is_some_and(|tools| !tools.is_empty())),
            ("tool_choice", asks_for_a_call(&body.tool_choice)),
            ("chat_template_kwargs", body.chat_template_kwargs.is_some()),
            ("continue_final_message", body.continue_final_message.is_some()),
            ("add_generation_prompt", body.add_generation_prompt.is_some()),
        ])?;
        Ok(asked.options.check().map(|()| asked)?)
    }

    pub fn chat(bytes: &[u8]) -> Result<Self> {
        let mut body: GenerationBody = body::from_json(bytes)?;
        let mut options = sampling(&body)?;
        let conversation = chat::conversation(&mut body, &mut options)?;
        let mut asked = Self::common(vec![Prompt::Messages(conversation)], options, &body)?;
        let older = count("max_tokens", body.max_tokens, 1..=usize::MAX)?;
        let max_tokens = count("max_completion_tokens", body.max_completion_tokens, 1..=usize::MAX)?.or(older);
        asked.options.max_tokens = max_tokens.unwrap_or(CHAT_TOKENS);
        asked.options.max_tokens_is_default = max_tokens.is_none();
        asked.options.logprobs =
            match (&body.logprobs, count("top_logprobs", body.top_logprobs, 0..=MOST_ALTERNATIVES)?) {
                (Some(Value::Bool(true)), top) => top.or(Some(0)),
                (Some(other), _) if !other.is_boolean() => {
                    return Err(Failure::about("logprobs", "must be true or false"));
                }
                (_, Some(1..)) => return Err(Failure::about("top_logprobs", "needs logprobs to be true")),
                _ => None,
            };
        asked.options.chat = true;
        refuse(&[
            ("prompt", body.prompt.is_some()),
            ("echo", body.echo.is_some()),
            ("best_of", body.best_of.is_some()),
            ("suffix", body.suffix.is_some()),
        ])?;
        Ok(asked.options.check().map(|()| asked)?)
    }

    fn common(prompts: Vec<Prompt>, mut options: GenerateOptions, body: &GenerationBody) -> Result<Self> {
        refuse(&[
            ("functions", body.functions.as_ref().is_some_and(|functions| !functions.is_empty())),
            ("function_call", asks_for_a_call(&body.function_call)),
            ("modalities", body.modalities.iter().flatten().any(|kind| kind != "text")),
        ])?;
        refuse_others(&body.others)?;
        options.constraint = chat::constraint(body.response_format.as_ref())?;
        let n = count("n", body.n, 1..=MOST_CHOICES / prompts.len())?.unwrap_or(1);
        match options.beams {
            // Several greedy answers would all be the same.
            0 | 1 => options.temperature = options.temperature.or((n > 1).then_some(1.0)),
            beams if n > beams => return Err(Failure::about("n", "may be at most beams, whose best answers it gives")),
            _ => options.n_best = n,
        }
        let user = [short("user", &body.user)?, short("safety_identifier", &body.safety_identifier)?];
        Ok(Self {
            model: body.model.clone().unwrap_or_default(),
            cache_key: short("prompt_cache_key", &body.prompt_cache_key)?.filter(|key| !key.is_empty()),
            user: user.into_iter().flatten().collect(),
            prompts,
            n,
            options,
            echo: false,
            is_echo_only: false,
            stream: body.stream.unwrap_or(false),
            include_usage: body.stream_options.as_ref().and_then(|options| options.include_usage).unwrap_or(false),
        })
    }
}

fn asks_for_a_call(choice: &Option<Value>) -> bool {
    choice.as_ref().is_some_and(|choice| ![json!("none"), json!("auto")].contains(choice))
}

/// What the request leaves out stays as the checkpoint has it.
fn sampling(body: &GenerationBody) -> Result<GenerateOptions> {
    let mut options = GenerateOptions::default();
    options.temperature = body.temperature;
    // Clients send each filter's neutral value unasked, and that is no wish to sample.
    options.top_p = body.top_p.filter(|&p| p != 1.0).map(|p| if p == 0.0 { f32::MIN_POSITIVE } else { p });
    options.min_p = body.min_p.filter(|&p| p != 0.0);
    options.top_k = count("top_k", body.top_k.filter(|k| ![-1, 0].contains(&k.0)), 1..=usize::MAX)?;
    options.repetition_penalty = body.repetition_penalty.unwrap_or(options.repetition_penalty);
    options.presence_penalty = body.presence_penalty.unwrap_or(0.0);
    options.frequency_penalty = body.frequency_penalty.unwrap_or(0.0);
    options.ignore_eos = body.ignore_eos.unwrap_or(false);
    options.min_tokens = count("min_tokens", body.min_tokens, 0..=usize::MAX)?;
    options.no_repeat_ngram_size = count("no_repeat_ngram_size", body.no_repeat_ngram_size, 0..=LONGEST_NGRAM)?;
    options.beams = count("beams", body.beams, 1..=MOST_BEAMS)?.unwrap_or(options.beams);
    options.length_penalty = body.length_penalty.unwrap_or(options.length_penalty);
    options.ignore_generation_config = body.ignore_generation_config.unwrap_or(false);
    if let Some(when) = &body.early_stopping {
        let when = when.as_str().map_or(when.to_string(), String::from).parse();
        options.early_stopping =
            Some(when.map_err(|_| Failure::about("early_stopping", "must be true, false or \"never\""))?);
    }
    if let Some(Whole(seed)) = body.seed {
        let bits = u64::try_from(seed).or(i64::try_from(seed).map(i64::cast_unsigned));
        options.seed = Some(bits.map_err(|_| Failure::about("seed", "must be a whole number of 64 bits"))?);
    }

    let bias = |(id, &bias): (&String, &f32)| Some((id.parse().ok()?, bias)).filter(|_| bias.abs() <= 100.0);
    let biases = body.logit_bias.iter().flatten().map(bias).collect::<Option<Vec<_>>>();
    options.logit_bias = biases.filter(|biases| biases.len() <= MOST_BIASES).ok_or_else(|| {
        Failure::about("logit_bias", format!("may have {MOST_BIASES} entries: token ids with numbers from -100 to 100"))
    })?;
    options.stop = match &body.stop {
        Some(Stops::One(stop)) => vec![stop.clone()],
        Some(Stops::Several(stops)) => stops.clone(),
        None => Vec::new(),
    };
    if options.stop.len() > MOST_STOPS || options.stop.iter().any(|stop| stop.len() > LONGEST_TEXT) {
        let rest = format!("must be a string of up to {LONGEST_TEXT} bytes, or a list of up to {MOST_STOPS}");
        return Err(Failure::about("stop", rest));
    }
    Ok(options)
}

fn count(name: &str, given: Option<Whole>, range: RangeInclusive<usize>) -> Result<Option<usize>> {
    let fault = || match (range.start(), *range.end()) {
        (least, usize::MAX) => Failure::about(name, format!("must be a whole number, {least} or more")),
        (least, most) => Failure::about(name, format!("must be a whole number from {least} to {most}")),
    };
    given.map(|Whole(count)| count.try_into().ok().filter(|count| range.contains(count)).ok_or_else(fault)).transpose()
}

/// A text that outlives its request.
fn short(name: &str, text: &Option<String>) -> Result<Option<String>> {
    match text {
        Some(text) if text.len() > LONGEST_TEXT => Err(Failure::about(name, format!("may have {LONGEST_TEXT} bytes"))),
        _ => Ok(text.clone()),
    }
}

fn unsupported(name: &str) -> Failure {
    Failure::about(name, "is not supported; leave it out").coded("unsupported_parameter")
}

/// Takes fields that are not implemented, and whether each asks for anything.
pub fn refuse(fields: &[(&str, bool)]) -> Result<()> {
    fields.iter().find(|(_, is_asked)| *is_asked).map_or(Ok(()), |(name, _)| Err(unsupported(name)))
}

/// An unknown field may be meant to change the result.
fn refuse_others(others: &Others) -> Result<()> {
    others.iter().try_for_each(|(name, value)| refuse(&[(name, value.is_some() && !WITHOUT_EFFECT.contains(&&**name))]))
}

fn prompts(name: &str, given: Option<Prompts>, most: usize) -> Result<Vec<Prompt>> {
    match given {
        None => Err(Failure::about(name, "is missing, and must be a string, a list of token ids, or a list of those")),
        Some(Prompts::One(prompt)) => Ok(vec![prompt]),
        Some(Prompts::Several(prompts)) if prompts.len() <= most => Ok(prompts),
        Some(Prompts::Several(prompts)) => {
            Err(Failure::about(name, format!("has {} entries, and may have {most}", prompts.len())))
        }
    }
}

impl Embedding {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let body: EmbeddingBody = body::from_json(bytes)?;
        refuse_others(&body.others)?;
        Ok(Self {
            model: body.model.unwrap_or_default(),
            inputs: prompts("input", body.input, MOST_INPUTS)?,
            pooling: if matches!(body.pooling, Some(schema::Pooling::Last)) { Pooling::Last } else { Pooling::Mean },
            normalize: body.normalize.unwrap_or(true),
            base64: matches!(body.encoding_format, Some(EncodingFormat::Base64)),
            dimensions: count("dimensions", body.dimensions, 1..=usize::MAX)?,
        })
    }
}
