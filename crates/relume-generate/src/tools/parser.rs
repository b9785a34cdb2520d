//! Keeps an answer's calls apart from its text, as that streams. The grammar has made sure of their form.

use relume_text::ToolFormat;

use super::{ToolCall, ToolCallDelta, Tools};

#[derive(Clone, Copy)]
enum State {
    Text,
    /// Within what leads up to a call's arguments, or what closes the calls.
    Frame,
    Arguments {
        depth: usize,
        is_in_string: bool,
        is_escaped: bool,
    },
}

pub struct CallParser {
    format: ToolFormat,
    tools: Tools,
    state: State,
    /// What may yet turn out to be the start of a call, or whitespace before one.
    held: String,
    text: String,
    calls: Vec<ToolCall>,
    /// What the last piece added to the calls.
    deltas: Vec<ToolCallDelta>,
}

impl CallParser {
    pub fn new(format: &ToolFormat, tools: &Tools) -> Self {
        let (held, text, calls, deltas) = Default::default();
        let state = if format.tag().is_some() { State::Text } else { State::Frame };
        Self { format: format.clone(), tools: tools.clone(), state, held, text, calls, deltas }
    }

    /// The text and the parts of calls that `piece` makes certain. After the last piece, nothing is held back.
    pub fn push(&mut self, piece: &str, is_last: bool) -> (&str, &[ToolCallDelta]) {
        let before = self.text.len();
        self.held.push_str(piece);
        self.deltas.clear();
        while !self.held.is_empty() && self.advance(is_last) {}
        (&self.text[before..], &self.deltas)
    }

    /// All the text, and the calls.
    pub fn finish(self) -> (String, Vec<ToolCall>) {
        (self.text, self.calls)
    }

    /// Takes what it can of `held`, and returns whether another state may take more.
    fn advance(&mut self, is_last: bool) -> bool {
        match self.state {
            State::Text => self.take_text(is_last),
            State::Frame => self.take_frame(is_last),
            State::Arguments { depth, is_in_string, is_escaped } => {
                self.take_arguments(depth, is_in_string, is_escaped)
            }
        }
    }

    fn take_text(&mut self, is_last: bool) -> bool {
        let (held, tag) = (&self.held, self.format.tag());
        let whole = tag.and_then(|tag| held.find(tag));
        let partial =
            || held.char_indices().map(|(at, _)| at).find(|&at| tag.is_some_and(|tag| tag.starts_with(&held[at..])));
        let certain = match whole {
            None if is_last || tag.is_none() => held.len(),
            _ => held[..whole.or_else(partial).unwrap_or(held.len())].trim_end().len(),
        };
        self.text.extend(self.held.drain(..certain));
        self.state = if whole.is_some() { State::Frame } else { State::Text };
        whole.is_some()
    }

    fn take_frame(&mut self, is_last: bool) -> bool {
        let lead = if self.calls.is_empty() { Some(&self.format.opening) } else { self.format.joint.as_ref() };
        let (held, mut is_possible) = (self.held.trim_start(), false);
        for (lead, (name, _)) in lead.into_iter().flat_map(|lead| self.tools.callable().map(move |tool| (lead, tool))) {
            let frame = format!("{}{name}{}", lead.trim_start(), self.format.middle);
            let rest = held.strip_prefix(&frame).map(str::trim_start);
            if let Some(arguments) = rest.filter(|rest| rest.starts_with('{')) {
                self.deltas.push(ToolCallDelta {
                    index: self.calls.len(),
                    name: Some(name.into()),
                    arguments: String::new(),
                });
                self.calls.push(ToolCall { name: name.into(), arguments: String::new() });
                self.held = arguments.to_owned();
                self.state = State::Arguments { depth: 0, is_in_string: false, is_escaped: false };
                return true;
            }
            is_possible |= frame.starts_with(held) || rest == Some("");
        }
        if !self.calls.is_empty() || (is_possible && !is_last) {
            return false;
        }
        // It only looked like a call, or was cut short before its name.
        let first = self.held.len() - held.len() + held.chars().next().map_or(0, char::len_utf8);
        self.text.extend(self.held.drain(..first));
        self.state = State::Text;
        true
    }

    fn take_arguments(&mut self, mut depth: usize, mut is_in_string: bool, mut is_escaped: bool) -> bool {
        let last = self.held.bytes().position(|byte| {
            match byte {
                _ if std::mem::take(&mut is_escaped) => {}
                b'\\' => is_escaped = true,
                b'"' => is_in_string = !is_in_string,
                b'{' if !is_in_string => depth += 1,
                b'}' if !is_in_string => depth -= 1,
                _ => {}
            }
            depth == 0
        });
        let arguments = String::from_iter(self.held.drain(..last.map_or(self.held.len(), |last| last + 1)));
        let index = self.calls.len() - 1;
        self.calls[index].arguments.push_str(&arguments);
        self.deltas.push(ToolCallDelta { index, name: None, arguments });
        self.state = if last.is_some() { State::Frame } else { State::Arguments { depth, is_in_string, is_escaped } };
        last.is_some()
    }
}
