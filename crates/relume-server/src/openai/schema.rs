//! OpenAI's requests as they are on the wire. A field that is null counts as absent.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Number, Value};

/// The fields that a struct does not list.
pub type Others = BTreeMap<String, Option<IgnoredAny>>;

/// The body of `/v1/completions` or `/v1/chat/completions`.
#[derive(Deserialize)]
#[serde(expecting = "an object of named fields")]
pub struct GenerationBody {
    pub model: Option<String>,
    pub prompt_cache_key: Option<String>,
    pub user: Option<String>,
    pub safety_identifier: Option<String>,
    pub n: Option<Whole>,
    pub stream: Option<bool>,
    pub stream_options: Option<StreamOptions>,
    pub max_tokens: Option<Whole>,
    /// A count in a completion, and a flag in a chat.
    pub logprobs: Option<Value>,

    pub temperature: Option<f32>,
    pub top_k: Option<Whole>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub logit_bias: Option<BTreeMap<String, f32>>,
    pub seed: Option<Whole>,
    pub stop: Option<Stops>,
    pub ignore_eos: Option<bool>,
    pub min_tokens: Option<Whole>,
    pub no_repeat_ngram_size: Option<Whole>,
    #[serde(alias = "num_beams")]
    pub beams: Option<Whole>,
    pub length_penalty: Option<f32>,
    pub early_stopping: Option<Value>,
    pub ignore_generation_config: Option<bool>,

    pub prompt: Option<Prompts>,
    pub echo: Option<bool>,
    pub best_of: Option<Whole>,
    pub suffix: Option<String>,

    pub messages: Option<Vec<Message>>,
    pub max_completion_tokens: Option<Whole>,
    pub top_logprobs: Option<Whole>,
    pub tools: Option<Vec<Value>>,
    pub tool_choice: Option<Value>,
    pub parallel_tool_calls: Option<bool>,
    pub chat_template_kwargs: Option<Map<String, Value>>,
    pub continue_final_message: Option<bool>,
    pub add_generation_prompt: Option<bool>,
    pub functions: Option<Vec<Value>>,
    pub function_call: Option<Value>,
    pub modalities: Option<Vec<String>>,
    pub response_format: Option<Value>,

    #[serde(flatten)]
    pub others: Others,
}

/// The body of `/v1/embeddings`.
#[derive(Deserialize)]
#[serde(expecting = "an object of named fields")]
pub struct EmbeddingBody {
    pub model: Option<String>,
    pub input: Option<Prompts>,
    pub encoding_format: Option<EncodingFormat>,
    pub dimensions: Option<Whole>,
    pub pooling: Option<Pooling>,
    pub normalize: Option<bool>,
    #[serde(flatten)]
    pub others: Others,
}

/// Some clients write a whole number as a float.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Number")]
pub struct Whole(pub i128);

impl TryFrom<Number> for Whole {
    type Error = &'static str;

    fn try_from(number: Number) -> Result<Self, Self::Error> {
        let float = || number.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i128);
        number.as_i128().or_else(float).map(Self).ok_or("it must be a whole number")
    }
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct StreamOptions {
    pub include_usage: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a string, or a list of them")]
pub enum Stops {
    One(String),
    Several(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a string, a list of token ids, or a list of those")]
pub enum Prompts {
    One(Prompt),
    Several(Vec<Prompt>),
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    #[serde(skip)]
    Messages(relume::Conversation),
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct Message {
    pub role: Role,
    pub content: Option<Content>,
    pub tool_calls: Option<Vec<Value>>,
    pub tool_call_id: Option<String>,
    /// How DeepSeek and Mistral mark a message that is to be continued.
    pub prefix: Option<bool>,
    pub function_call: Option<IgnoredAny>,
    pub audio: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a string, or a list of text parts")]
pub enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize)]
pub struct Part {
    pub r#type: String,
    pub text: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EncodingFormat {
    Float,
    Base64,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pooling {
    Mean,
    Last,
}
