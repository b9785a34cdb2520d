//! The memory that all keys and values may take together, and what an answer will need of it.

use relume_diagnostic::{Diagnostic, Kind, Result, message, setting};
use relume_models::Session;

use crate::answer::{Answer, Request};
use crate::prefix_cache::Prefix;
use crate::rules::Rules;
use crate::speculation::MAX_DRAFT_TOKENS;

/// A request starts only if it and all others can then grow by so many tokens, so that few are ever preempted.
const HEADROOM: usize = 256;
/// What a fork may copy of a sequence that it otherwise shares.
const COPIED: usize = 144;

pub struct Budget {
    bytes: usize,
    token_bytes: usize,
    /// The bytes for each token in a draft model, whose sequences share nothing.
    draft_token_bytes: usize,
}

impl Budget {
    /// `None` if there is no limit, or nothing that grows.
    pub fn new(bytes: Option<usize>, session: &dyn Session, draft_token_bytes: usize) -> Option<Self> {
        let token_bytes = session.token_bytes();
        bytes.filter(|_| token_bytes + draft_token_bytes > 0).map(|bytes| Self {
            bytes,
            token_bytes,
            draft_token_bytes,
        })
    }

    /// The most tokens that an answer could have if it ran alone. It fails if that is none.
    pub fn affordable(&self, rules: &Rules<'_>, prompt: &[u32]) -> Result<usize> {
        let (beams, opening, each) =
            (rules.options.beams, rules.opening(prompt).len(), self.token_bytes + self.draft_token_bytes);
        let fixed = rules.source(prompt).len() + opening + copied_by_beams(rules, opening);
        (self.bytes / each).checked_sub(fixed).map(|left| left / beams).filter(|&tokens| tokens > 0).ok_or_else(|| {
            let [needed, all] = [(fixed + beams) * each, self.bytes].map(|bytes| bytes as f64 / 1e6);
            let cause = format!("the prompt's keys and values need {needed:.1} MB, and there are {all:.1} MB for all");
            Diagnostic::new(Kind::ContextFull, cause)
                .remedy(message!("shorten it, or raise {}", setting("cache_memory")))
        })
    }

    /// Whether the running answers can take their next step.
    pub fn allows_step(&self, session: &dyn Session, running: &[Answer<'_>]) -> bool {
        self.committed(session, running, MAX_DRAFT_TOKENS) <= self.bytes
    }

    /// Whether a request can start from `prefix`, with the tokens that it has `generated` before it was preempted.
    pub fn admits(
        &self,
        session: &dyn Session,
        running: &[Answer<'_>],
        request: &Request<'_>,
        generated: usize,
        prefix: Option<Prefix>,
    ) -> bool {
        let Request { prompt, rules, .. } = request;
        let (opening, ahead) = (rules.opening(prompt).len(), (rules.limit(prompt) - generated).min(HEADROOM));
        let shared = prefix.map_or(0, |Prefix { tokens, source_tokens, .. }| match rules.start {
            Some(_) => tokens,
            // A backend copies what is only the lesser part of a sequence.
            None => tokens.saturating_sub(COPIED + source_tokens - tokens),
        });
        let whole = rules.source(prompt).len() + opening + generated;
        let own = whole - shared + rules.options.beams * ahead + copied_by_beams(rules, opening + ahead);
        let bytes = own * self.token_bytes + (whole + ahead) * self.draft_token_bytes;
        self.committed(session, running, HEADROOM) + bytes <= self.bytes
    }

    /// The bytes that are held now, and that the answers take once each has gone so many tokens `ahead`.
    fn committed(&self, session: &dyn Session, running: &[Answer<'_>], ahead: usize) -> usize {
        let to_come = |answer: &Answer<'_>| {
            let Request { prompt, rules, .. } = &answer.request;
            let ahead = ahead.min(answer.span.end - answer.seen.len());
            let unread = answer.seen.len() - answer.cursor.fed + if answer.unencoded > 0 { prompt.len() } else { 0 };
            let own = unread + rules.options.beams * ahead + copied_by_beams(rules, answer.span.end);
            own * self.token_bytes + (rules.source(prompt).len() + answer.seen.len() + ahead) * self.draft_token_bytes
        };
        session.cached_tokens() * self.token_bytes + running.iter().map(to_come).sum::<usize>()
    }
}

/// What the beams of a search may copy in one step, from sequences of so many `tokens`.
fn copied_by_beams(rules: &Rules<'_>, tokens: usize) -> usize {
    if rules.options.beams > 1 { rules.options.beams * tokens.min(COPIED) } else { 0 }
}
