//! A sequence that can take back what it was fed, whatever its family.

use relume_compute::Result;
use relume_models::{Feed, Sequence, Session};

pub struct Cursor {
    pub sequence: Sequence,
    /// How many tokens it holds.
    pub fed: usize,
    /// A recurrent model's earlier state, and the tokens in that.
    saved: Option<(Sequence, usize)>,
}

impl Cursor {
    pub fn new(sequence: Sequence, fed: usize) -> Self {
        Self { sequence, fed, saved: None }
    }

    /// Counts `tokens` as fed.
    pub fn feed(&mut self, tokens: usize, outputs: usize) -> Feed {
        self.fed += tokens;
        Feed { sequence: self.sequence, tokens, outputs }
    }

    /// Makes sure that [`Self::rewind`] need go back no further than here.
    pub fn save(&mut self, session: &mut dyn Session) -> Result<()> {
        if session.is_recurrent() && self.saved.is_none() {
            self.saved = Some((session.fork(self.sequence, self.fed)?, self.fed));
        }
        Ok(())
    }

    /// Keeps at most the first `tokens`. What a recurrent model loses beyond that is fed again with the next step.
    pub fn rewind(&mut self, session: &mut dyn Session, tokens: usize) {
        match self.saved.take() {
            Some((saved, fed)) if fed <= tokens && tokens < self.fed => {
                session.end(std::mem::replace(&mut self.sequence, saved));
                self.fed = fed;
            }
            saved => {
                saved.into_iter().for_each(|(saved, _)| session.end(saved));
                self.fed = session.rewind(self.sequence, tokens.min(self.fed));
            }
        }
    }
}
