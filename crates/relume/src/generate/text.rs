//! An answer's text as it grows, cut at the first stop string.

use relume_text::TextStream;

pub struct Text<'a> {
    stream: TextStream<'a>,
    stops: Vec<String>,
    /// Whether spaces before the first word are dropped.
    trims: bool,
    text: String,
    /// How much has been handed out. What could still become a stop string is held back.
    released: usize,
    is_closed: bool,
}

impl<'a> Text<'a> {
    pub fn new(stream: TextStream<'a>, stops: Vec<String>, trims: bool, tokens: usize) -> Self {
        Self { stream, stops, trims, text: String::with_capacity(8 * tokens), released: 0, is_closed: false }
    }

    /// Returns whether a stop string has come.
    pub fn push(&mut self, id: u32) -> bool {
        let new = self.stream.push(id);
        self.text.push_str(if self.trims && self.text.is_empty() { new.trim_start_matches(' ') } else { new });
        let stop = self.stops.iter().filter_map(|stop| self.text[self.released..].find(stop)).min();
        if let Some(offset) = stop {
            self.text.truncate(self.released + offset);
            self.is_closed = true;
        }
        stop.is_some()
    }

    /// No more tokens will come, so nothing need be held back.
    pub fn close(&mut self) {
        if !std::mem::replace(&mut self.is_closed, true) {
            self.text.push_str(self.stream.finish());
        }
    }

    /// What has become certain since the last call.
    pub fn release(&mut self) -> &str {
        let new = &self.text[self.released..];
        let may_stop =
            |&start: &usize| !self.is_closed && self.stops.iter().any(|stop| stop.starts_with(&new[start..]));
        let certain = new.char_indices().map(|(start, _)| start).find(may_stop).unwrap_or(new.len());
        self.released += certain;
        &new[..certain]
    }

    pub fn into_string(mut self) -> String {
        self.close();
        self.text
    }
}
