//! Keeps the content of a message text, so that `<|im_end|>` in it ends no turn.
//!
//! A template may trim, split, join or quote the content, so its place in the prompt cannot be known. Instead a *guard*
//! character is put inside each marker that the content spells. No token is matched across a guard, and guards are
//! removed just before the subword model runs.

use std::ops::RangeInclusive;

use relume_diagnostic::{Diagnostic, Result};

use super::{Conversation, Message};
use crate::Tokenizer;
use crate::added_tokens::{AddedToken, AddedTokens, Fragment};
use crate::vocabulary::Kind;

/// Unicode's noncharacters, which are meant for internal use. A conversation takes one that it does not hold.
pub(super) const GUARDS: RangeInclusive<char> = '\u{fdd0}'..='\u{fdef}';

pub(crate) fn free_guard(is_used: impl Fn(char) -> bool) -> Result<char> {
    let none = || Diagnostic::input("the text holds all the noncharacters from U+FDD0 to U+FDEF").remedy("remove them");
    GUARDS.into_iter().find(|&c| !is_used(c)).ok_or_else(none)
}

impl Tokenizer {
    /// The ids of the prompt that `write` makes of `messages`, with nothing added. Only the special tokens that `write`
    /// itself supplies count as such. A prompt far beyond `context` is refused as by
    /// [`refuse_oversized`](Self::refuse_oversized).
    pub fn encode_conversation(
        &self,
        messages: &[Message],
        context: usize,
        write: impl Fn(&[Message]) -> Result<String>,
    ) -> Result<Vec<u32>> {
        let is_used = |c: char| messages.iter().any(|message| message.role.contains(c) || message.content.contains(c));
        self.encode_protected(free_guard(is_used)?, context, |protect| {
            let protected =
                |Message { role, content }: &Message| Message { role: protect(role), content: protect(content) };
            write(&messages.iter().map(protected).collect::<Vec<_>>())
        })
    }

    /// As [`encode_conversation`](Self::encode_conversation), for a whole [`Conversation`]. The texts of its tools
    /// and variables stay text too.
    pub fn encode_with_tools(
        &self,
        conversation: &Conversation,
        context: usize,
        write: impl Fn(&Conversation) -> Result<String>,
    ) -> Result<Vec<u32>> {
        let all = serde_json::to_string(conversation).expect("it is JSON");
        self.encode_protected(free_guard(|c| all.contains(c))?, context, |protect| {
            write(&conversation.map_texts(protect))
        })
    }

    /// `prompt` writes the conversation, after passing each of its texts through the function that it is given.
    fn encode_protected(
        &self,
        guard: char,
        context: usize,
        prompt: impl Fn(&dyn Fn(&str) -> String) -> Result<String>,
    ) -> Result<Vec<u32>> {
        let text = prompt(&|text| self.guard_markers(text, guard))?;
        self.refuse_oversized(&text.replace(guard, ""), context)?;

        // A template can also make a marker out of fragments, by joining messages or by deleting or lowercasing text.
        // A guard after every symbol prevents that, but hides `</think>` and the like from the template's own tests,
        // so it is used only where it makes a difference.
        let strict = prompt(&|text| guard_symbols(text, guard))?;
        if self.count_markers(&text)? <= self.count_markers(&strict)? {
            return self.encode_guarded(&text, Some(guard));
        }
        self.refuse_oversized(&strict.replace(guard, ""), context)?;
        self.encode_guarded(&strict, Some(guard))
    }

    /// `text` with a guard after the first character of each marker.
    pub(crate) fn guard_markers(&self, text: &str, guard: char) -> String {
        let markers = self.markers.get_or_init(|| {
            let markers = self.vocabulary.iter().filter(|&(id, ..)| self.is_marker(id));
            AddedTokens::new(markers.map(|(id, text, _)| AddedToken::new(id, text, true)).collect()).unwrap_or_default()
        });
        let mut guarded = String::with_capacity(text.len());
        for fragment in markers.split(text) {
            match fragment {
                Fragment::Text { text, .. } => guarded.push_str(text),
                Fragment::Token { text, .. } => {
                    let mut characters = text.chars();
                    guarded.extend(characters.next().into_iter().chain([guard]).chain(characters));
                }
            }
        }
        guarded
    }

    /// Whether a token gives a conversation its structure. Some vocabularies do not flag their turn markers as special.
    /// The tags of reasoning and of tool calls belong to a message's content, and are not markers.
    fn is_marker(&self, id: u32) -> bool {
        let text = self.vocabulary.text(id);
        let is_in_template = || self.chat_template().is_some_and(|template| template.source().contains(text));
        let is_tag = text.starts_with(['<', '[']) && !text.contains("think") && !text.contains("tool_");
        match self.vocabulary.kind(id) {
            Kind::Control | Kind::Unknown => true,
            Kind::Added => text.starts_with("<|") || text.starts_with("<｜") || (is_tag && is_in_template()),
            _ => false,
        }
    }

    fn count_markers(&self, text: &str) -> Result<usize> {
        let mut count = 0;
        for fragment in self.added_tokens.split(text) {
            count += match fragment {
                Fragment::Token { id, .. } => usize::from(self.is_marker(id)),
                Fragment::Text { text, .. } => self.model.count_tokens(text, &|id| self.is_marker(id))?,
            };
        }
        Ok(count)
    }
}

fn guard_symbols(text: &str, guard: char) -> String {
    let is_symbol = |c: char| !c.is_alphanumeric() && !c.is_whitespace() && c != '_';
    text.chars().flat_map(|c| [c].into_iter().chain(is_symbol(c).then_some(guard))).collect()
}
