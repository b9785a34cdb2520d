//! What generation gives back.

use serde::Serialize;

use crate::{Logprob, ToolCall, ToolCallDelta};

/// An answer.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Completion {
    /// The ids of the prompt.
    pub prompt_tokens: Vec<u32>,
    /// The generated ids, with the end token if one came.
    pub tokens: Vec<u32>,
    /// Their text, without any stop string. `None` without a tokenizer.
    pub text: Option<String>,
    /// In a chat, what the model wrote between `<think>` and `</think>` before its answer. `text` leaves it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<String>,
    /// The functions that it calls. `text` leaves them out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    /// Why it ends here.
    pub finish_reason: FinishReason,
    /// One for each of `tokens`, if they were asked for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub logprobs: Vec<Logprob>,
    /// One for each of `prompt_tokens` but the first, if they were asked for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub prompt_logprobs: Vec<Logprob>,
    /// With [`n_best`](crate::GenerateOptions::n_best) above 1, up to so many answers. The first is this one.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub beams: Vec<Hypothesis>,
}

/// One of a beam search's answers. The fields are those of a [`Completion`].
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Hypothesis {
    pub tokens: Vec<u32>,
    pub text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    pub finish_reason: FinishReason,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub logprobs: Vec<Logprob>,
    /// Its log-likelihood after the length penalty: transformers' `sequences_scores`.
    pub score: f32,
}

/// What a step adds to an answer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Delta<'a> {
    /// The new ids.
    pub tokens: &'a [u32],
    /// The text that they made certain, which may be none.
    pub text: &'a str,
    /// What they add to [`Completion::reasoning`], all of which comes before any text.
    pub reasoning: &'a str,
    /// What they add to [`Completion::tool_calls`], which come after all text.
    pub tool_calls: &'a [ToolCallDelta],
    /// One for each new id, if they were asked for.
    pub logprobs: &'a [Logprob],
    /// In an answer's first delta, [`Completion::prompt_logprobs`].
    pub prompt_logprobs: &'a [Logprob],
}

/// Why an answer ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FinishReason {
    /// An end token or a stop string came, or its constraint allows nothing more.
    Stop,
    /// It stopped after calls of functions.
    ToolCalls,
    /// It reached `max_tokens`, the end of the context, or that of the scheduler's memory.
    Length,
    /// The caller broke it off.
    Interrupted,
}
