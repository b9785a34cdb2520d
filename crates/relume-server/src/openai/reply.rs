//! Choices as OpenAI words them, whole or in chunks.

use std::sync::Arc;

use relume::Model;
use serde_json::{Value, json};

use super::engine::{CallDelta, ChoiceDelta, finish_reason};
use super::logprobs;
use super::request::{Generation, Prompt};
use crate::failure::Failure;
use crate::log::Entry;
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

    pub fn count(&mut self, part: &ChoiceDelta) {
        self.completion_tokens += if self.asked.is_echo_only { 0 } else { part.tokens };
        let Some(end) = part.end else { return };
        self.ended += end.choices;
        self.end = if self.end == "length" { self.end } else { finish_reason(end.reason) };
        // A prompt counts once, however many answers it has.
        self.cached_tokens += if part.index.is_multiple_of(self.asked.n) { end.cached_tokens } else { 0 };
    }

    /// Notes why it will never be whole.
    pub fn fail(&self, failure: &Failure) {
        self.entry.outcome().end = Some(failure.end());
    }

    pub fn is_whole(&self) -> bool {
        self.ended == self.offsets.len()
    }

    pub fn whole(&mut self, parts: &[ChoiceDelta]) -> Value {
        let choices = parts.iter().map(|part| self.choice(part)).collect();
        self.object(choices, Some(self.usage()))
    }

    /// The chunk of a delta, if it has anything to tell, and after the last, that of the usage.
    pub fn chunks(&mut self, part: &ChoiceDelta) -> Vec<Value> {
        let is_silent = part.text.is_empty()
            && part.reasoning.is_none()
            && part.calls.is_empty()
            && part.logprobs.is_empty()
            && part.end.is_none();
        let choice = (!is_silent || self.offsets[part.index].is_none()).then(|| self.choice(part));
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

    fn choice(&mut self, part: &ChoiceDelta) -> Value {
        let Self { model, asked, prompts, offsets, .. } = self;
        let (is_first, offset) = (offsets[part.index].is_none(), offsets[part.index].get_or_insert(0));
        let reason = part.end.map(|end| if asked.is_echo_only { "length" } else { finish_reason(end.reason) });
        let mut choice = json!({ "index": part.index, "logprobs": null, "finish_reason": reason });
        if asked.options.chat {
            let message = &mut choice[if asked.stream { "delta" } else { "message" }];
            *message = match &*part.text {
                text if is_first => json!({ "role": "assistant", "content": text }),
                "" => json!({}),
                text => json!({ "content": text }),
            };
            if let Some(reasoning) = &part.reasoning {
                message["reasoning_content"] = reasoning.as_str().into();
            }
            if !part.calls.is_empty() {
                message["tool_calls"] = part.calls.iter().map(|call| tool_call(call, asked.stream)).collect();
                if is_first && part.text.is_empty() {
                    message["content"] = Value::Null;
                }
            }
            asked
                .options
                .logprobs
                .inspect(|_| choice["logprobs"] = logprobs::for_chat(model, &part.logprobs, &part.text, offset));
            return choice;
        }

        let (ids, echoes) = (&prompts[part.index / asked.n], asked.echo && is_first);
        let mut text = match &asked.prompts[part.index / asked.n] {
            _ if !echoes => String::new(),
            Prompt::Text(text) => text.clone(),
            _ => model.decode(ids).unwrap_or_default(),
        };
        let (new, generated) = if asked.is_echo_only { ("", &[][..]) } else { (&*part.text, &part.logprobs[..]) };
        text.push_str(new);
        if asked.options.logprobs.is_some() {
            let scored = part.prompt_logprobs.iter().chain(generated);
            choice["logprobs"] = logprobs::for_completion(model, echoes.then_some(ids[0]), scored, &text, offset);
        }
        choice["text"] = text.into();
        choice
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        let mut outcome = self.entry.outcome();
        outcome.tokens = Some([self.prompts.iter().map(Vec::len).sum(), self.cached_tokens, self.completion_tokens]);
        outcome.end.get_or_insert(if self.is_whole() { self.end } else { "abandoned" });
    }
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
