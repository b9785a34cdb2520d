//! What a run learns from and is scored on, whatever the kind of model.

use std::sync::Arc;

use relume_diagnostic::Result;
use relume_text::Tokenizer;

use crate::data::{Batch, Data, Stream};
use crate::evaluate::evaluate;
use crate::report::Evaluation;
use crate::share::Share;
use crate::state::TrainState;
use crate::tape::Metrics;

/// The held-out texts that are in memory at once.
pub const EVALUATED_TOGETHER: usize = 256;

pub trait Objective: Send {
    /// Adds the gradients of a worker's share of the next batch. Also gives the tokens of the whole batch.
    fn gradients(&mut self, state: &mut TrainState, share: Share) -> Result<(Metrics, usize)>;

    /// The scores of a batch, from the sums of all its shares.
    fn scores(&self, metrics: Metrics) -> Evaluation;

    /// The examples consumed since the run began.
    fn taken(&self) -> u64;

    /// The fingerprint of the held-out examples, if there are any.
    fn held_out(&self) -> Option<&str>;

    /// Scores those, if there are any.
    fn evaluate(&mut self, state: &mut TrainState) -> Result<Option<Evaluation>>;
}

/// A language model's: the next token of each target.
pub struct NextToken {
    pub stream: Stream,
    pub held_out: Option<Data>,
    /// Gives the held-out answers their text.
    pub tokenizer: Option<Arc<Tokenizer>>,
}

impl Objective for NextToken {
    fn gradients(&mut self, state: &mut TrainState, share: Share) -> Result<(Metrics, usize)> {
        let batch = self.stream.next(&state.recipe)?;
        Ok((state.gradients(&batch, share.of(&batch))?, batch.tokens()))
    }

    fn scores(&self, metrics: Metrics) -> Evaluation {
        metrics.into()
    }

    fn taken(&self) -> u64 {
        self.stream.taken
    }

    fn held_out(&self) -> Option<&str> {
        self.held_out.as_ref().map(|data| &*data.fingerprint)
    }

    fn evaluate(&mut self, state: &mut TrainState) -> Result<Option<Evaluation>> {
        let Some(data) = &self.held_out else { return Ok(None) };
        let mut metrics = Metrics::default();
        for first in (0..data.examples()).step_by(EVALUATED_TOGETHER) {
            let indices = first..data.examples().min(first + EVALUATED_TOGETHER);
            // Held-out text has the same noise every time.
            let examples = indices.map(|index| data.example(index, index as u64)).collect::<Result<_>>()?;
            metrics += evaluate(state, Batch { examples, padded_targets: 1 }, self.tokenizer.as_deref())?;
        }
        Ok(Some(metrics.into()))
    }
}
