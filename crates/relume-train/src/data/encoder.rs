//! From a row of text to the ids of its examples.

use std::thread;

use relume_data::Record;
use relume_diagnostic::{Diagnostic, Result, message, setting};
use relume_text::{Message, Tokenizer, enough_for};

use super::unspellable::Lost;
use super::{EncodeChat, GIVEN, Limits, chats};

/// What a file's rows are taken as. A row of messages is a chat whatever the others are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Task {
    /// Parts of one text, to be cut anywhere.
    RunningText,
    /// Texts that a decoder learns from their start to their end.
    Documents,
    /// An input and its target.
    Pairs,
    /// The same, as a user's message and its answer.
    Chats,
}

/// A row's ids.
#[derive(Default)]
pub struct Encoded {
    /// The input and the target of each of its examples, or its part of a running text.
    pub sequences: Vec<Vec<u32>>,
    /// What its input and its target lose.
    pub lost: [Option<Lost>; 2],
    pub is_cut: bool,
    /// What tells it from other rows, where its ids do not: a template may write today's date.
    pub identity: Option<Vec<u32>>,
}

pub struct RowEncoder<'a> {
    pub tokenizer: &'a Tokenizer,
    pub encode_chat: &'a EncodeChat<'a>,
    pub vocabulary: usize,
    /// Those that end an answer. The first is added to one.
    pub end_tokens: &'a [u32],
    pub limits: Limits,
    pub task: Task,
}

impl RowEncoder<'_> {
    /// The results keep the rows' order, and the error is that of the first bad row.
    pub fn encode_all(&self, records: &[Record], threads: usize) -> Result<Vec<Encoded>> {
        let encode = |chunk: &[Record]| chunk.iter().map(|record| self.encode(record)).collect::<Result<Vec<_>>>();
        thread::scope(|scope| {
            let chunks = records.chunks(records.len().div_ceil(threads).max(16));
            let workers =
                chunks.map(|chunk| (chunk, thread::Builder::new().spawn_scoped(scope, move || encode(chunk))));
            let mut all = Vec::with_capacity(records.len());
            for (chunk, worker) in workers.collect::<Vec<_>>() {
                // A thread that cannot be had leaves its chunk to this one.
                all.extend(
                    worker.map_or_else(|_| encode(chunk), |worker| worker.join().expect("encoding does not panic"))?,
                );
            }
            Ok(all)
        })
    }

    fn encode(&self, Record { line, prompt, target, messages, .. }: &Record) -> Result<Encoded> {
        let message = |role: &str, content: &str| Message { role: role.into(), content: content.into() };
        let encoded = match (self.task, target.as_deref().filter(|target| !target.trim().is_empty())) {
            _ if !messages.is_empty() => {
                self.chat(&Vec::from_iter(messages.iter().map(|(role, text)| message(role, text))))
            }
            (Task::Documents, Some(_)) => {
                return Err(Diagnostic::file(format!("line {line} has a target, and the first row has none"))
                    .remedy("give every row one, or none"));
            }
            (Task::RunningText | Task::Documents, _) => self.text(prompt),
            (Task::Pairs, Some(target)) => self.pair([prompt, target]),
            (Task::Chats, Some(target)) => self.chat(&[message("user", prompt), message("assistant", target)]),
            (_, None) => {
                let (name, otherwise) = match self.limits {
                    Limits::Apart(_) => ("span_corruption", "to pre-train on the text alone"),
                    Limits::Together { .. } => ("column", "to name a column whose whole text is learned"),
                };
                return Err(Diagnostic::file(format!("line {line} has no target")).remedy(message!(
                    "fill it in, name its column with {}, or pass {} {otherwise}",
                    setting("target_column"),
                    setting(name)
                )));
            }
        };
        let encoded = encoded.map_err(|error| message!("line {line} cannot be encoded: {}", error))?;
        if let Some(id) =
            encoded.sequences.iter().flatten().map(|id| id & !GIVEN).find(|&id| id as usize >= self.vocabulary)
        {
            let cause = format!("line {line} has the token {id}, and the model has only {}", self.vocabulary);
            let remedy = message!("give the model's own vocabulary with {}", setting("tokenizer"));
            return Err(Diagnostic::file(cause).remedy(remedy));
        }
        Ok(encoded)
    }

    fn bare(&self, text: &str) -> Result<(Vec<u32>, Option<Lost>)> {
        let ids = self.tokenizer.encode_bare(text)?;
        let lost = Lost::of(text, self.tokenizer.unspellable(text, &ids));
        Ok((ids, lost))
    }

    fn text(&self, text: &str) -> Result<Encoded> {
        let (ids, lost) = self.bare(text)?;
        let sequences = match (self.task, self.limits) {
            (Task::Documents, Limits::Together { total, .. }) => {
                let start = self.tokenizer.with_special_tokens(&[]);
                let ids = [&start, &ids, &self.end_tokens[..1]].concat();
                // A long one goes on in further examples, each after the start token and the id before its own.
                let piece = total.saturating_sub(start.len() + 1).max(1);
                let pair = |first: usize| {
                    let inputs = if first == 1 { vec![ids[0]] } else { [&start, &ids[first - 1..first]].concat() };
                    [inputs, ids[first..ids.len().min(first + piece)].to_vec()]
                };
                (1..ids.len()).step_by(piece).flat_map(pair).collect()
            }
            _ => vec![ids],
        };
        if sequences.is_empty() {
            return Err("it has no tokens".into());
        }
        Ok(Encoded { sequences, lost: [lost, None], ..Encoded::default() })
    }

    fn pair(&self, [prompt, target]: [&str; 2]) -> Result<Encoded> {
        let (prompt, room) = match self.limits {
            Limits::Apart([inputs, targets]) => (enough_for(prompt, inputs), targets),
            Limits::Together { total, .. } => (end_of(prompt, total), total),
        };
        let ((inputs, of_input), (targets, of_target)) = (self.bare(prompt)?, self.bare(enough_for(target, room))?);
        let inputs = match self.limits {
            Limits::Apart(_) => [&inputs, &self.end_tokens[..1]].concat(),
            Limits::Together { .. } => self.tokenizer.with_special_tokens(&inputs),
        };
        self.fitted(vec![[inputs, [&targets, &self.end_tokens[..1]].concat()]], [of_input, of_target])
    }

    fn chat(&self, messages: &[Message]) -> Result<Encoded> {
        let chats = chats::Chats {
            tokenizer: self.tokenizer,
            encode: self.encode_chat,
            end_tokens: self.end_tokens,
            has_encoder: matches!(self.limits, Limits::Apart(_)),
        };
        let said = |by_model: bool| {
            let own = messages.iter().filter(|message| chats::is_answer(message) == by_model);
            let text = Vec::from_iter(own.map(|message| enough_for(&message.content, 0))).join(" ");
            if self.tokenizer.may_lose_characters() { self.bare(&text).map(|(_, lost)| lost) } else { Ok(None) }
        };
        let encoded = self.fitted(chats.examples(messages)?, [said(false)?, said(true)?])?;
        let text = messages.iter().flat_map(|Message { role, content }| role.chars().chain(content.chars()));
        let answers = encoded.sequences.iter().skip(1).step_by(2).flatten().copied().filter(|id| id & GIVEN == 0);
        Ok(Encoded { identity: Some(text.map(u32::from).chain(answers).collect()), ..encoded })
    }

    /// Cuts examples to the limits.
    fn fitted(&self, mut pairs: Vec<[Vec<u32>; 2]>, lost: [Option<Lost>; 2]) -> Result<Encoded> {
        if pairs.iter().flatten().any(Vec::is_empty) {
            return Err("its prompt has no tokens".into());
        }
        let mut is_cut = false;
        for [inputs, targets] in pairs.iter_mut().filter(|pair| !self.limits.allow(pair.each_ref().map(Vec::len))) {
            is_cut = true;
            match self.limits {
                Limits::Apart(lengths) => {
                    for (ids, length) in
                        [inputs, targets].into_iter().zip(lengths).filter(|(ids, length)| ids.len() > *length)
                    {
                        ids.truncate(length - 1);
                        ids.push(self.end_tokens[0]);
                    }
                }
                // The answer continues the prompt's end. One that is cut gets no end token, which would teach breaking off.
                Limits::Together { total, input } => {
                    let kept = total.saturating_sub(targets.len()).max(input).min(inputs.len());
                    let start = self.tokenizer.with_special_tokens(&[]).len().min(kept - 1);
                    inputs.drain(start..start + inputs.len() - kept);
                    targets.truncate(total - kept);
                }
            }
        }
        Ok(Encoded { sequences: pairs.into_iter().flatten().collect(), lost, is_cut, identity: None })
    }
}

/// As much of `text` as its last `tokens` tokens can cover.
fn end_of(text: &str, tokens: usize) -> &str {
    &text[text.floor_char_boundary(text.len() - enough_for(text, tokens).len())..]
}
