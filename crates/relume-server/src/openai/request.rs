//! The bodies of OpenAI's requests. A field that would change the result is implemented, or refused by its name.

use relume::{GenerateOptions, Pooling};

use crate::failure::{Failure, Result, quoted};
use crate::value::{Fields, Value};

/// Prompts times `n`.
const MOST_CHOICES: usize = 256;
const MOST_INPUTS: usize = 2048;
/// Each choice has a copy.
const MOST_BIASES: usize = 4096;
/// Each has a cache of its own.
const MOST_BEAMS: usize = 16;
/// Every step compares so many tokens at each place of the prompt.
const LONGEST_NGRAM: usize = 256;
const MOST_ALTERNATIVES: usize = 20;
/// How many stop strings, and the bytes of each. Every step searches for all of them.
const MOST_STOPS: (usize, usize) = (64, 1024);
/// Of a cache key or a user, which outlive their request.
const LONGEST_NAME: usize = 1024;
/// Where no limit is given. A recurrent model's context would set none.
const CHAT_TOKENS: usize = 4096;

/// They are for OpenAI's bookkeeping or speed.
const WITHOUT_EFFECT: [&str; 7] = [
    "metadata",
    "store",
    "service_tier",
    "prediction",
    "prompt_cache_options",
    "prompt_cache_retention",
    "parallel_tool_calls",
];

pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    /// Roles and contents.
    Messages(Vec<(&'static str, String)>),
}

/// What is asked of `/v1/completions` or `/v1/chat/completions`.
pub struct Generation {
    /// What the client calls the model. It may be empty.
    pub model: String,
    /// Requests with the same key share the prefix cache.
    pub cache_key: Option<String>,
    /// What names the end user, if an application asks for one.
    pub user: Vec<String>,
    pub prompts: Vec<Prompt>,
    /// The answers to each.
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

fn open(body: &[u8]) -> Result<Fields> {
    let mut fields = Fields::of(Value::from_json(body)?, "")?;
    fields.ignore(&WITHOUT_EFFECT);
    Ok(fields)
}

fn is_word(value: &Value, words: &[&str]) -> bool {
    matches!(value, Value::Text(word) if words.contains(&word.as_str()))
}

impl Generation {
    pub fn completion(body: &[u8]) -> Result<Self> {
        let mut fields = open(body)?;
        let mut asked = Self::common(prompts(&mut fields, "prompt", MOST_CHOICES)?, &mut fields)?;
        asked.echo = fields.flag("echo")?.unwrap_or(false);
        let max_tokens = fields.count("max_tokens", usize::from(!asked.echo)..=usize::MAX)?;
        asked.options.max_tokens_is_default = max_tokens.is_none();
        asked.is_echo_only = max_tokens == Some(0);
        asked.options.max_tokens = max_tokens.unwrap_or(asked.options.max_tokens).max(1);
        asked.options.logprobs = fields.count("logprobs", 0..=MOST_ALTERNATIVES)?;
        asked.options.prompt_logprobs = asked.echo && asked.options.logprobs.is_some();
        fields.refuse("best_of", |value| value.integer().is_some_and(|best_of| [1, asked.n].contains(&best_of)))?;
        fields.refuse("suffix", |_| false)?;
        asked.finish(fields)
    }

    pub fn chat(body: &[u8]) -> Result<Self> {
        let mut fields = open(body)?;
        let messages = fields.require("messages", "a list of at least one message", |value| {
            value.into_list().filter(|messages| !messages.is_empty())
        })?;
        let messages = messages.into_iter().enumerate().map(message).collect::<Result<_>>()?;
        let mut asked = Self::common(vec![Prompt::Messages(messages)], &mut fields)?;
        let [newer, older] = ["max_completion_tokens", "max_tokens"].map(|name| fields.count(name, 1..=usize::MAX));
        let max_tokens = newer?.or(older?);
        asked.options.max_tokens = max_tokens.unwrap_or(CHAT_TOKENS);
        asked.options.max_tokens_is_default = max_tokens.is_none();
        asked.options.logprobs = match (fields.flag("logprobs")?, fields.count("top_logprobs", 0..=MOST_ALTERNATIVES)?)
        {
            (Some(true), top) => top.or(Some(0)),
            (_, Some(1..)) => return Err(fields.fault("top_logprobs", "needs logprobs to be true")),
            _ => None,
        };
        asked.options.chat = true;
        for (tools, choice) in [("tools", "tool_choice"), ("functions", "function_call")] {
            fields.refuse(tools, |_| false)?;
            fields.refuse(choice, |choice| is_word(choice, &["none", "auto"]))?;
        }
        fields.refuse("modalities", |kinds| *kinds == Value::List(vec![Value::Text("text".into())]))?;
        fields.refuse("response_format", |format| {
            matches!(format, Value::Map(format) if format.get("type").is_some_and(|kind| is_word(kind, &["text"])))
        })?;
        asked.finish(fields)
    }

    fn common(prompts: Vec<Prompt>, fields: &mut Fields) -> Result<Self> {
        let n = fields.count("n", 1..=MOST_CHOICES / prompts.len())?.unwrap_or(1);
        let stream = fields.flag("stream")?.unwrap_or(false);
        let mut include_usage = false;
        if let Some(value) = fields.take("stream_options") {
            include_usage = Fields::of(value, "stream_options")?.flag("include_usage")?.unwrap_or(false);
        }
        let mut options = sampling(fields)?;
        if n > 1 && options.beams > 1 {
            return Err(fields.fault("n", "must be 1 with beams, which give their best answer"));
        }
        // Several greedy answers would all be the same.
        options.temperature = options.temperature.or((n > 1).then_some(1.0));
        let model = fields.text("model")?.unwrap_or_default();
        let mut name = |field| {
            let short = |name: Value| name.into_text().filter(|name| name.len() <= LONGEST_NAME);
            fields.read(field, &format!("a string of up to {LONGEST_NAME} bytes"), short)
        };
        let cache_key = name("prompt_cache_key")?.filter(|key| !key.is_empty());
        let user = name("user")?.into_iter().chain(name("safety_identifier")?).collect();
        Ok(Self {
            model,
            cache_key,
            user,
            prompts,
            n,
            options,
            echo: false,
            is_echo_only: false,
            stream,
            include_usage,
        })
    }

    fn finish(self, fields: Fields) -> Result<Self> {
        fields.finish()?;
        self.options.check()?;
        Ok(self)
    }
}

fn sampling(fields: &mut Fields) -> Result<GenerateOptions> {
    let mut options = GenerateOptions::default();
    options.temperature = fields.number("temperature")?;
    // Clients send each filter's neutral value unasked, and that is no wish to sample.
    options.top_p = fields.number("top_p")?.filter(|&p| p != 1.0).map(|p| if p == 0.0 { f32::MIN_POSITIVE } else { p });
    options.min_p = fields.number("min_p")?.filter(|&p| p != 0.0);
    let top_k = fields.read("top_k", "a whole number, or -1 for all", |k| k.integer::<i64>().filter(|&k| k >= -1))?;
    options.top_k = top_k.and_then(|k| k.try_into().ok()).filter(|&k| k > 0);
    options.repetition_penalty = fields.number("repetition_penalty")?.unwrap_or(options.repetition_penalty);
    options.min_tokens = fields.count("min_tokens", 0..=usize::MAX)?;
    options.no_repeat_ngram_size = fields.count("no_repeat_ngram_size", 0..=LONGEST_NGRAM)?;
    let [beams, num_beams] = ["beams", "num_beams"].map(|name| fields.count(name, 1..=MOST_BEAMS));
    options.beams = beams?.or(num_beams?).unwrap_or(options.beams);
    options.length_penalty = fields.number("length_penalty")?.unwrap_or(options.length_penalty);
    options.early_stopping = fields.read("early_stopping", "true, false or \"never\"", |when| match when {
        Value::Bool(flag) => flag.to_string().parse().ok(),
        word => word.into_text()?.parse().ok(),
    })?;
    options.ignore_generation_config = fields.flag("ignore_generation_config")?.unwrap_or(false);
    options.presence_penalty = fields.number("presence_penalty")?.unwrap_or(0.0);
    options.frequency_penalty = fields.number("frequency_penalty")?.unwrap_or(0.0);
    options.seed = fields.seed()?;
    options.ignore_eos = fields.flag("ignore_eos")?.unwrap_or(false);

    let bias =
        |(id, bias): (String, Value)| Some((id.parse().ok()?, bias.number().filter(|b| b.abs() <= 100.0)? as f32));
    let biases = |value| if let Value::Map(entries) = value { entries.into_iter().map(bias).collect() } else { None };
    options.logit_bias =
        fields.read("logit_bias", "token ids with numbers from -100 to 100", biases)?.unwrap_or_default();
    if options.logit_bias.len() > MOST_BIASES {
        return Err(fields.fault("logit_bias", format!("may have {MOST_BIASES} entries")));
    }

    let (most, longest) = MOST_STOPS;
    let stop = |value: Value| value.into_text().filter(|stop| stop.len() <= longest);
    let stops = |value| match value {
        Value::List(stops) if stops.len() <= most => stops.into_iter().map(stop).collect(),
        one => Some(vec![stop(one)?]),
    };
    let must_be = format!("a string of up to {longest} bytes, or a list of up to {most}");
    options.stop = fields.read("stop", &must_be, stops)?.unwrap_or_default();
    Ok(options)
}

fn prompts(fields: &mut Fields, name: &str, most: usize) -> Result<Vec<Prompt>> {
    let one = |value| match value {
        Value::Text(text) => Some(Prompt::Text(text)),
        ids => ids.into_list()?.iter().map(Value::integer).collect::<Option<_>>().map(Prompt::Tokens),
    };
    let prompts: Vec<_> =
        fields.require(name, "a string, a list of token ids, or a list of those", |value| match value {
            Value::List(items) if matches!(items.first(), Some(Value::Text(_) | Value::List(_))) => {
                items.into_iter().map(one).collect()
            }
            value => Some(vec![one(value)?]),
        })?;
    if prompts.len() > most {
        return Err(fields.fault(name, format!("has {} entries, and may have {most}", prompts.len())));
    }
    Ok(prompts)
}

fn message((index, value): (usize, Value)) -> Result<(&'static str, String)> {
    let mut fields = Fields::of(value, &format!("messages[{index}]"))?;
    let role = fields.require("role", "system, developer, user or assistant", |role| match &*role.into_text()? {
        "system" | "developer" => Some("system"),
        "user" => Some("user"),
        "assistant" => Some("assistant"),
        _ => None,
    })?;
    ["tool_calls", "function_call", "audio"].iter().try_for_each(|name| fields.refuse(name, |_| false))?;
    let content = match fields.take("content") {
        Some(Value::Text(text)) => text,
        Some(Value::List(parts)) => {
            let part = |(index, part)| text_part(Fields::of(part, &fields.path(&format!("content[{index}]")))?);
            parts.into_iter().enumerate().map(part).collect::<Result<Vec<_>>>()?.join("\n")
        }
        _ => return Err(fields.fault("content", "must be a string, or a list of text parts")),
    };
    Ok((role, content))
}

fn text_part(mut part: Fields) -> Result<String> {
    match &*part.require("type", "text", Value::into_text)? {
        "text" => part.require("text", "a string", Value::into_text),
        other => {
            Err(Failure::about(&part.path("type"), format!("is {}, and the model reads only text", quoted(other))))
        }
    }
}

impl Embedding {
    pub fn parse(body: &[u8]) -> Result<Self> {
        let mut fields = open(body)?;
        let mut second_of = |name, [first, second]: [&str; 2]| {
            let read = |value| is_word(&value, &[first, second]).then(|| is_word(&value, &[second]));
            fields.read(name, &format!("{first} or {second}"), read).map(|choice| choice == Some(true))
        };
        let asked = Self {
            base64: second_of("encoding_format", ["float", "base64"])?,
            pooling: if second_of("pooling", ["mean", "last"])? { Pooling::Last } else { Pooling::Mean },
            model: fields.text("model")?.unwrap_or_default(),
            inputs: prompts(&mut fields, "input", MOST_INPUTS)?,
            normalize: fields.flag("normalize")?.unwrap_or(true),
            dimensions: fields.count("dimensions", 1..=usize::MAX)?,
        };
        fields.ignore(&["user", "safety_identifier", "prompt_cache_key"]);
        fields.finish().map(|()| asked)
    }
}
