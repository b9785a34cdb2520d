//! Follows one answer through its grammar.
//!
//! A model's first word usually comes with a space, so every grammar starts with one, which the answer's text leaves
//! out. If the first token has none, it is supplied. A reasoning model thinks freely before all that.

use std::sync::Arc;

use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;
use relume_diagnostic::{Diagnostic, Result};
use relume_text::REASONING_TAGS;

use super::grammar::{Grammar, explanation};

const CLOSE: &[u8] = REASONING_TAGS[1].as_bytes();
/// The tokens of whitespace that may follow the reasoning.
const BLANKS: usize = 2;

#[derive(Clone)]
enum Phase {
    /// Before the answer's first token.
    Opening {
        may_reason: bool,
        blanks: usize,
    },
    /// With the last bytes, which may be the start of the closing tag.
    Reasoning(Vec<u8>),
    Answer,
}

/// What a token does to its answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Continues,
    /// It is the last of the text, as the grammar allows nothing more.
    Completes,
    /// It ends the answer, and is no part of its text.
    Ends,
}

#[derive(Clone)]
pub struct Guide {
    grammar: Arc<Grammar>,
    matcher: Matcher,
    phase: Phase,
    is_chat: bool,
    /// What the grammar has been given.
    text: Vec<u8>,
}

impl Guide {
    /// In a chat, `prompt_end` is the last of the prompt's text, which may open or close the reasoning.
    pub fn new(grammar: &Arc<Grammar>, prompt_end: Option<&str>) -> Self {
        // With a lexer of its own, an answer that exhausts llguidance's limits harms no other.
        let matcher = grammar.matcher.deep_clone();
        Self {
            grammar: grammar.clone(),
            matcher,
            phase: Phase::new(grammar, prompt_end),
            is_chat: prompt_end.is_some(),
            text: Vec::new(),
        }
    }

    /// Whether an answer after this `prompt_end` can have reasoning.
    pub fn may_reason(grammar: &Grammar, prompt_end: &str) -> bool {
        !matches!(Phase::new(grammar, Some(prompt_end)), Phase::Opening { may_reason: false, .. })
    }

    /// The answer so far, without its reasoning.
    pub fn text(&self) -> &[u8] {
        self.text.strip_prefix(b" ").unwrap_or(&self.text)
    }

    /// The tokens that may come next. It fails if there are none.
    pub fn mask(&mut self) -> Result<SimpleVob> {
        let vocabulary = &*self.grammar.vocabulary;
        let ids = || 0..vocabulary.size;
        let mut mask = match &self.phase {
            Phase::Answer => self.matcher.compute_mask_or_eos().map_err(stuck)?,
            &Phase::Opening { may_reason, blanks } => {
                let mut mask = self.grammar.first_tokens.clone();
                vocabulary.reasoning_start.filter(|_| may_reason).into_iter().for_each(|id| mask.allow_token(id));
                ids().filter(|&id| blanks > 0 && is_blank(vocabulary.bytes(id))).for_each(|id| mask.allow_token(id));
                mask
            }
            Phase::Reasoning(last) => {
                let mut mask = SimpleVob::alloc(vocabulary.size as usize + 2);
                mask.allow_range(0..=vocabulary.size - 1);
                vocabulary.end_tokens.iter().for_each(|&id| mask.disallow_token(id));
                // A token that closes the tag must not start the answer too.
                if let Some(rest) =
                    (1..CLOSE.len()).find(|&done| last.ends_with(&CLOSE[..done])).map(|done| &CLOSE[done..])
                {
                    let overshoots = |id: &u32| {
                        vocabulary.bytes(*id).strip_prefix(rest).is_some_and(|more| !more.trim_ascii().is_empty())
                    };
                    ids().filter(overshoots).for_each(|id| mask.disallow_token(id));
                }
                mask
            }
        };
        if mask.is_allowed(vocabulary.size) {
            let turn_ends = vocabulary.turn_ends.iter().filter(|_| self.is_chat);
            vocabulary.end_tokens.iter().chain(turn_ends).for_each(|&id| mask.allow_token(id));
        }
        let has_token = mask.first_bit_set().is_some_and(|id| id < vocabulary.size as usize);
        if has_token { Ok(mask) } else { Err(stuck("the model's vocabulary cannot spell what must come next")) }
    }

    /// Takes a token that the mask allowed.
    pub fn advance(&mut self, id: u32) -> Result<Step> {
        let Self { grammar, matcher, phase, text, .. } = self;
        let (vocabulary, bytes) = (&*grammar.vocabulary, grammar.vocabulary.bytes(id));
        match phase {
            _ if vocabulary.end_tokens.contains(&id) => return Ok(Step::Ends),
            Phase::Reasoning(last) => {
                last.extend(bytes);
                if last.windows(CLOSE.len()).any(|text| text == CLOSE) {
                    *phase = Phase::Opening { may_reason: false, blanks: BLANKS };
                } else {
                    last.drain(..last.len().saturating_sub(CLOSE.len()));
                }
                return Ok(Step::Continues);
            }
            Phase::Opening { may_reason: true, .. } if vocabulary.reasoning_start == Some(id) => {
                *phase = Phase::Reasoning(Vec::new());
                return Ok(Step::Continues);
            }
            Phase::Opening { blanks: blanks @ 1.., .. } if is_blank(bytes) => {
                *blanks -= 1;
                return Ok(Step::Continues);
            }
            Phase::Opening { .. } if !bytes.starts_with(b" ") => {
                matcher.consume_token(vocabulary.space).map_err(stuck)?
            }
            Phase::Opening { .. } | Phase::Answer => {}
        }
        *phase = Phase::Answer;
        if vocabulary.turn_ends.contains(&id) && matcher.validate_tokens(&[id]).map_err(stuck)? == 0 {
            return Ok(Step::Ends);
        }
        matcher.consume_token(id).map_err(stuck)?;
        text.extend(bytes);
        Ok(if matcher.is_stopped() { Step::Completes } else { Step::Continues })
    }
}

impl Phase {
    fn new(grammar: &Grammar, prompt_end: Option<&str>) -> Self {
        let [opens, closes] = REASONING_TAGS.map(|tag| prompt_end.is_some_and(|end| end.trim_end().ends_with(tag)));
        let may_reason = prompt_end.is_some() && !closes && grammar.vocabulary.reasoning_start.is_some();
        if opens { Self::Reasoning(Vec::new()) } else { Self::Opening { may_reason, blanks: 0 } }
    }
}

fn is_blank(bytes: &[u8]) -> bool {
    !bytes.is_empty() && bytes.trim_ascii().is_empty()
}

fn stuck(cause: impl ToString) -> Diagnostic {
    let cause = format!("the answer cannot go on within its constraint ({})", explanation(&cause.to_string()));
    Diagnostic::input(cause).sanitised().remedy("simplify the constraint")
}
