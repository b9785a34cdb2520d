//! What the model's thread sends of an answer. It owns its text, as the library's deltas only borrow theirs.

use relume::{Completion, Delta, FinishReason, Hypothesis, Logprob, ToolCall, ToolCallDelta};

/// Some of one choice, or all of it if the reply is not streamed.
#[derive(Default)]
pub struct ChoiceDelta {
    pub index: usize,
    pub text: String,
    pub reasoning: Option<String>,
    pub calls: Vec<CallDelta>,
    /// The tokens that it adds.
    pub tokens: usize,
    pub logprobs: Vec<Logprob>,
    pub prompt_logprobs: Vec<Logprob>,
    pub end: Option<End>,
}

/// Some of a tool call. Its first part has the name.
pub struct CallDelta {
    pub index: usize,
    pub name: Option<String>,
    pub arguments: String,
}

#[derive(Clone, Copy)]
pub struct End {
    pub reason: FinishReason,
    pub cached_tokens: usize,
    /// How many of the request's choices this settles. A search may find fewer answers than were asked for.
    pub choices: usize,
}

impl ChoiceDelta {
    pub fn streamed(index: usize, delta: Delta<'_>) -> Self {
        let call = |call: &ToolCallDelta| CallDelta {
            index: call.index,
            name: call.name.clone(),
            arguments: call.arguments.clone(),
        };
        Self {
            index,
            text: delta.text.into(),
            reasoning: (!delta.reasoning.is_empty()).then(|| delta.reasoning.into()),
            calls: delta.tool_calls.iter().map(call).collect(),
            tokens: delta.tokens.len(),
            logprobs: delta.logprobs.to_vec(),
            prompt_logprobs: delta.prompt_logprobs.to_vec(),
            end: None,
        }
    }

    /// The answer, or each of a search's, with why it ended. They have no index and no end yet.
    pub fn whole(completion: Completion) -> Vec<(Self, FinishReason)> {
        let Completion { tokens, text, reasoning, tool_calls, finish_reason, logprobs, prompt_logprobs, beams, .. } =
            completion;
        let call = |(index, ToolCall { name, arguments, .. })| CallDelta { index, name: Some(name), arguments };
        let choice = |tokens: Vec<u32>, text: Option<String>, reasoning, calls: Vec<ToolCall>, logprobs| Self {
            text: text.unwrap_or_default(),
            reasoning,
            calls: calls.into_iter().enumerate().map(call).collect(),
            tokens: tokens.len(),
            logprobs,
            prompt_logprobs: prompt_logprobs.clone(),
            ..Self::default()
        };
        if beams.is_empty() {
            return vec![(choice(tokens, text, reasoning, tool_calls, logprobs), finish_reason)];
        }
        let of_beam = |Hypothesis { tokens, text, reasoning, tool_calls, finish_reason, logprobs, .. }| {
            (choice(tokens, text, reasoning, tool_calls, logprobs), finish_reason)
        };
        beams.into_iter().map(of_beam).collect()
    }
}

pub fn finish_reason(reason: FinishReason) -> &'static str {
    match reason {
        FinishReason::Stop => "stop",
        FinishReason::ToolCalls => "tool_calls",
        _ => "length",
    }
}
