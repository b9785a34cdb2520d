//! Keeps a reasoning model's `<think>` part apart from its answer, as the text streams.

/// What opens a model's reasoning, and what closes it.
pub const TAGS: [&str; 2] = ["<think>", "</think>"];
const OPEN: &str = TAGS[0];
const CLOSE: &str = TAGS[1];

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Only whitespace, or a part of the opening tag, has come.
    Start,
    Reasoning,
    /// Whitespace after the closing tag is dropped.
    Closed,
    Answer,
}

/// Takes a reply piece by piece. Reasoning counts only at the reply's start, and is trimmed.
pub struct ReasoningSplitter {
    state: State,
    /// What may yet turn out to be a tag, or whitespace beside one.
    held: String,
    reasoning: Option<String>,
    answer: String,
}

impl ReasoningSplitter {
    /// `prompt_end` is the last of the prompt's text, as some templates open the reasoning themselves.
    pub fn new(prompt_end: &str) -> Self {
        let reasoning = prompt_end.trim_end().ends_with(OPEN).then(String::new);
        let state = if reasoning.is_some() { State::Reasoning } else { State::Start };
        Self { state, held: String::new(), reasoning, answer: String::new() }
    }

    /// The reasoning and the answer that `text` makes certain. After the last piece, nothing is held back.
    pub fn push(&mut self, text: &str, is_last: bool) -> (&str, &str) {
        let before = (self.reasoning.as_ref().map_or(0, String::len), self.answer.len());
        self.held.push_str(text);
        let mut rest = &*self.held;
        if self.state == State::Start {
            match rest.trim_start().strip_prefix(OPEN) {
                Some(inside) => (self.state, rest) = (State::Reasoning, inside),
                None if is_last || !OPEN.starts_with(rest.trim_start()) => self.state = State::Answer,
                None => {}
            }
        }
        if self.state == State::Reasoning {
            let reasoning = self.reasoning.get_or_insert_default();
            rest = if reasoning.is_empty() { rest.trim_start() } else { rest };
            if let Some((inside, after)) = rest.split_once(CLOSE) {
                reasoning.push_str(inside.trim_end());
                (self.state, rest) = (State::Closed, after);
            } else {
                let tag_start = rest.rfind('<').filter(|&at| !is_last && CLOSE.starts_with(&rest[at..]));
                let certain = rest[..tag_start.unwrap_or(rest.len())].trim_end();
                reasoning.push_str(certain);
                rest = &rest[certain.len()..];
            }
        }
        if self.state == State::Closed {
            rest = rest.trim_start();
            self.state = if rest.is_empty() { State::Closed } else { State::Answer };
        }
        if self.state == State::Answer {
            self.answer.push_str(std::mem::take(&mut rest));
        }
        self.held.drain(..self.held.len() - rest.len());
        (&self.reasoning.as_deref().unwrap_or_default()[before.0..], &self.answer[before.1..])
    }

    /// How many bytes of answer have followed the reasoning, if the reply has such a part.
    pub fn answer_bytes(&self) -> Option<usize> {
        self.reasoning.as_ref().map(|_| self.answer.len())
    }

    /// All the reasoning, if the reply had such a part, and the whole answer.
    pub fn finish(mut self) -> (Option<String>, String) {
        self.push("", true);
        (self.reasoning, self.answer)
    }
}
