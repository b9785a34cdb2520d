//! Incremental detokenisation: an answer's text as it grows, cut at the first stop string.

use relume_text::{ReasoningSplitter, TextStream, Tokenizer};

use crate::tools::CallParser;
use crate::{ToolCall, ToolCallDelta};

/// What is dropped before the first word.
#[derive(Clone, Copy)]
pub enum Trim {
    Nothing,
    OneSpace,
    Spaces,
}

/// The parts of an answer: all of each, or what is new.
#[derive(Default)]
pub struct Parts<Reasoning, Text, Calls> {
    pub reasoning: Reasoning,
    pub text: Text,
    pub calls: Calls,
}

pub struct Detokenizer<'a> {
    tokenizer: &'a Tokenizer,
    stream: TextStream<'a>,
    stops: Vec<String>,
    trim: Trim,
    /// The special tokens that count as text.
    pub shown: Vec<(u32, String)>,
    text: String,
    /// How much has been handed out. What could still become a stop string is held back.
    released: usize,
    /// The special tokens that some stop string spells, by their offsets from `released` on. The text leaves them out.
    specials: Vec<(usize, String)>,
    is_closed: bool,
    /// In a chat, takes the text as it is released.
    splitter: Option<ReasoningSplitter>,
    /// Takes the text as it comes, to tell where the answer starts: a stop string does not end the reasoning.
    lookahead: Option<ReasoningSplitter>,
    /// Takes what follows the reasoning, if there are tools.
    pub calls: Option<CallParser>,
}

impl<'a> Detokenizer<'a> {
    /// With room for so many `tokens`.
    pub fn new(
        tokenizer: &'a Tokenizer,
        stream: TextStream<'a>,
        stops: Vec<String>,
        trim: Trim,
        tokens: usize,
    ) -> Self {
        Self {
            tokenizer,
            stream,
            stops,
            trim,
            shown: Vec::new(),
            text: String::with_capacity(8 * tokens),
            released: 0,
            specials: Vec::new(),
            is_closed: false,
            splitter: None,
            lookahead: None,
            calls: None,
        }
    }

    /// Keeps the reasoning apart from the answer to a chat's prompt, which ends with this text.
    pub fn split_reasoning(&mut self, prompt_end: &str) {
        let new = || Some(ReasoningSplitter::new(prompt_end));
        (self.splitter, self.lookahead) = (new(), new().filter(|_| !self.stops.is_empty()));
    }

    /// Returns whether a stop string has come.
    pub fn push(&mut self, id: u32) -> bool {
        let shown = self.shown.iter().find(|(special, _)| *special == id);
        let (new, before) = (shown.map_or(self.stream.push(id), |(_, text)| text), self.text.len());
        let kept = match self.trim {
            Trim::Nothing => new,
            Trim::OneSpace => new.strip_prefix(' ').unwrap_or(new),
            Trim::Spaces => new.trim_start_matches(' '),
        };
        self.text.push_str(kept);
        if !kept.is_empty() || (matches!(self.trim, Trim::OneSpace) && !new.is_empty()) {
            self.trim = Trim::Nothing;
        }
        if new.is_empty() && !self.stops.is_empty() {
            self.note_special(id);
        }
        let answered = self.lookahead.as_mut().and_then(|splitter| {
            splitter.push(&self.text[before..], false);
            splitter.answer_bytes()
        });
        let start = answered.map_or(0, |bytes| self.text.len() - bytes).max(self.released);
        let plain = self.stops.iter().filter_map(|stop| Some(start + self.text[start..].find(stop)?));
        let stop = plain.chain(self.find_spelled(|rest, stop| rest.starts_with(stop))).min();
        if let Some(offset) = stop {
            self.text.truncate(offset);
            self.is_closed = true;
        }
        stop.is_some()
    }

    /// A token that gave no text is special, unless it is part of a character or a leading space.
    fn note_special(&mut self, id: u32) {
        let name = String::from_utf8(self.tokenizer.bytes(id)).unwrap_or_default();
        if !name.trim().is_empty() && self.stops.iter().any(|stop| stop.contains(&name)) {
            self.specials.push((self.text.len(), name));
        }
    }

    /// The first offset at which the unreleased text, with its special tokens spelled out, `matches` a stop string
    /// that spells one of them.
    fn find_spelled(&self, matches: impl Fn(&str, &str) -> bool) -> Option<usize> {
        if self.specials.is_empty() {
            return None;
        }
        // Where each character or special token starts, in `spelled` and in the text.
        let (mut spelled, mut starts) = (String::new(), Vec::new());
        let mut specials = self.specials.iter().peekable();
        let characters = self.text[self.released..].char_indices().map(|(index, c)| (self.released + index, Some(c)));
        for (offset, character) in characters.chain([(self.text.len(), None)]) {
            while let Some((_, name)) = specials.next_if(|(at, _)| *at == offset) {
                starts.push((spelled.len(), offset));
                spelled.push_str(name);
            }
            starts.extend(character.map(|_| (spelled.len(), offset)));
            spelled.extend(character);
        }
        let stops = self.stops.iter().filter(|stop| self.specials.iter().any(|(_, name)| stop.contains(name)));
        let found = starts.into_iter().find(|&(start, _)| stops.clone().any(|stop| matches(&spelled[start..], stop)));
        found.map(|(_, offset)| offset)
    }

    /// No more tokens will come, so nothing need be held back.
    pub fn close(&mut self) {
        if !std::mem::replace(&mut self.is_closed, true) {
            self.text.push_str(self.stream.finish());
        }
    }

    /// What has become certain since the last call.
    pub fn release(&mut self) -> Parts<&str, &str, &[ToolCallDelta]> {
        let (start, new) = (self.released, &self.text[self.released..]);
        let may_stop = |&index: &usize| self.stops.iter().any(|stop| stop.starts_with(&new[index..]));
        let plain = new.char_indices().map(|(index, _)| index).find(may_stop).map(|index| start + index);
        let held = plain.into_iter().chain(self.find_spelled(|rest, stop| stop.starts_with(rest))).min();
        self.released = held.filter(|_| !self.is_closed).unwrap_or(self.text.len());
        self.specials.retain(|&(offset, _)| held.is_some_and(|held| offset >= held));
        let certain = &self.text[start..self.released];
        let is_last = self.is_closed;
        let (reasoning, text) =
            self.splitter.as_mut().map_or(("", certain), |splitter| splitter.push(certain, is_last));
        let (text, calls) = self.calls.as_mut().map_or((text, &[][..]), |parser| parser.push(text, is_last));
        Parts { reasoning, text, calls }
    }

    /// All the reasoning, if there was any, and the whole answer.
    pub fn finish(mut self) -> Parts<Option<String>, String, Vec<ToolCall>> {
        self.close();
        self.release();
        let (reasoning, text) = self.splitter.map_or((None, self.text), ReasoningSplitter::finish);
        let (text, calls) = self.calls.map_or((text, Vec::new()), CallParser::finish);
        Parts { reasoning, text, calls }
    }
}
