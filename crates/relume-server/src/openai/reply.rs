//! Choices as OpenAI words them, whole or in chunks.

use std::sync::Arc;

use relume::Model;
use serde_json::{Value, json};

use super::delta::{CallDelta, ChoiceDelta, finish_reason};
use super::logprobs;
use super::request::{Generation, Prompt};
use crate::failure::Failure;
use crate::log::{Entry, Tokens};
use crate::shared::{random, unix_time};

pub struct Reply {
    model: Model,
    asked: Generation,
    prompts: Vec<Vec<u32>>,
    /// What every chunk starts with.
    head: Value,
    /// For each choice that has begun, the characters of its tokens so far.
    offsets: Vec<Option<usize>>,
    ended: usize,
    completion_tokens: usize,
    cached_tokens: usize,
    /// How it ended, for the log. Of several choices, one that was cut short counts.
    end: &'static str,
    entry: Arc<Entry>,
}

impl Reply {
    pub fn new(model: &Model, name: &str, asked: Generation, prompts: Vec<Vec<u32>>, entry: Arc<Entry>) -> Self {
        let (prefix, object) = match (asked.options.chat, asked.stream) {
            (true, true) => ("chatcmpl", "chat.completion.chunk"),
            (true, false) => ("chatcmpl", "chat.completion"),
            (false, _) => ("cmpl", "text_completion"),
        };
        let head = json!({ "id": format!("{prefix}-{:016x}", random()), "object": object, "created": unix_time(), "model": name });
        let offsets = vec![None; prompts.len() * asked.n];
        Self {
            model: model.clone(),
            asked,
            prompts,
            head,
            offsets,
            ended: 0,
            completion_tokens: 0,
            cached_tokens: 0,
            end: "stop",
            entry,
        }
    }

    pub fn count(&mut self, delta: &ChoiceDelta) {
        self.completion_tokens += if self.asked.is_echo_only { 0 } else { delta.tokens };
        let Some(end) = delta.end else { return };
        self.ended += end.choices;
        self.end = if self.end == "length" { self.end } else { finish_reason(end.reason) };
        // A prompt counts once, however many answers it has.
        self.cached_tokens += if delta.index.is_multiple_of(self.asked.n) { end.cached_tokens } else { 0 };
    }

    /// Notes why it will never be whole.
    pub fn fail(&self, failure: &Failure) {
        self.entry.outcome().end = Some(failure.end());
    }

    pub fn is_whole(&self) -> bool {
        self.ended == self.offsets.len()
    }

    pub fn whole(&mut self, deltas: &[ChoiceDelta]) -> Value {
        let choices = deltas.iter().map(|delta| self.choice(delta)).collect();
        self.object(choices, Some(self.usage()))
    }

    /// The chunk of a delta, if it has anything to tell, and after the last, that of the usage.
    pub fn chunks(&mut self, delta: &ChoiceDelta) -> Vec<Value> {
        let is_silent = delta.text.is_empty()
            && delta.reasoning.is_none()
            && delta.calls.is_empty()
            && delta.logprobs.is_empty()
            && delta.end.is_none();
        let choice = (!is_silent || self.offsets[delta.index].is_none()).then(|| self.choice(delta));
        let include_usage = self.asked.include_usage;
        let chunk = choice.map(|choice| self.object(vec![choice], include_usage.then_some(Value::Null)));
        let usage = (include_usage && self.is_whole()).then(|| self.object(Vec::new(), Some(self.usage())));
        chunk.into_iter().chain(usage).collect()
    }

    fn object(&self, choices: Vec<Value>, usage: Option<Value>) -> Value {
        let mut object = self.head.clone();
        object["choices"] = choices.into();
        usage.into_iter().for_each(|usage| object["usage"] = usage);
        object
    }

    fn usage(&self) -> Value {
        let prompt_tokens: usize = self.prompts.iter().map(Vec::len).sum();
        json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": { "cached_tokens": self.cached_tokens },
        })
    }

    fn choice(&mut self, delta: &ChoiceDelta) -> Value {
        let is_first = self.offsets[delta.index].is_none();
        let mut offset = self.offsets[delta.index].unwrap_or(0);
        let reason = delta.end.map(|end| if self.asked.is_echo_only { "length" } else { finish_reason(end.reason) });
        let mut choice = json!({ "index": delta.index, "logprobs": null, "finish_reason": reason });
        let has_logprobs = self.asked.options.logprobs.is_some();
        if self.asked.options.chat {
            choice[if self.asked.stream { "delta" } else { "message" }] = message(delta, is_first, self.asked.stream);
            if has_logprobs {
                choice["logprobs"] = logprobs::for_chat(&self.model, &delta.logprobs, &delta.text, &mut offset);
            }
        } else {
            let (prompt, echoes) = (delta.index / self.asked.n, self.asked.echo && is_first);
            let (new, generated) =
                if self.asked.is_echo_only { ("", &[][..]) } else { (&*delta.text, &delta.logprobs[..]) };
            let text = if echoes { self.prompt_text(prompt) + new } else { new.into() };
            if has_logprobs {
                let first = echoes.then_some(self.prompts[prompt][0]);
                let scored = delta.prompt_logprobs.iter().chain(generated);
                choice["logprobs"] = logprobs::for_completion(&self.model, first, scored, &text, &mut offset);
            }
            choice["text"] = text.into();
        }
        self.offsets[delta.index] = Some(offset);
        choice
    }

    fn prompt_text(&self, prompt: usize) -> String {
        match &self.asked.prompts[prompt] {
            Prompt::Text(text) => text.clone(),
            _ => self.model.decode(&self.prompts[prompt]).unwrap_or_default(),
        }
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        let mut outcome = self.entry.outcome();
        outcome.tokens = Some(Tokens {
            prompt: self.prompts.iter().map(Vec::len).sum(),
            cached: self.cached_tokens,
            generated: self.completion_tokens,
        });
        outcome.end.get_or_insert(if self.is_whole() { self.end } else { "abandoned" });
    }
}

/// The assistant's message, or what a chunk adds to it.
fn message(delta: &ChoiceDelta, is_first: bool, is_streamed: bool) -> Value {
    let mut message = match &*delta.text {
        "" if is_first && !delta.calls.is_empty() => json!({ "role": "assistant", "content": null }),
        text if is_first => json!({ "role": "assistant", "content": text }),
        "" => json!({}),
        text => json!({ "content": text }),
    };
    if let Some(reasoning) = &delta.reasoning {
        message["reasoning_content"] = reasoning.as_str().into();
    }
    if !delta.calls.is_empty() {
        message["tool_calls"] = delta.calls.iter().map(|call| tool_call(call, is_streamed)).collect();
    }
    message
}

fn tool_call(CallDelta { index, name, arguments }: &CallDelta, is_streamed: bool) -> Value {
    let mut call = match name {
        // Mistral's templates take back only an id of nine letters and digits.
        Some(name) => {
            let id = format!("{:09x}", random() >> 28);
            json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } })
        }
        None => json!({ "function": { "arguments": arguments } }),
    };
    if is_streamed {
        call["index"] = json!(index);
    }
    call
}
