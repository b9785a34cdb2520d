//! Behaviour cloning: a policy learns the actions of demonstrations, by its head's own loss.

use std::collections::HashMap;
use std::sync::Arc;

use relume_diagnostic::Result;
use relume_models::fine_tune::{FineTune, Labels, LanguageEncoder, Readouts, Settings};
use relume_models::graph::Graph;

use super::examples::{Examples, Id};
use crate::objective::Objective;
use crate::random::{Purpose, Random};
use crate::report::Evaluation;
use crate::share::Share;
use crate::state::TrainState;
use crate::tape::{Direction, Metrics, Trainer};

/// The most bytes of a frozen trunk's outputs that are kept. A window beyond that is worked out each time.
pub const KEPT_BYTES: usize = 512 << 20;

pub struct Cloning {
    pub passes: Passes,
    pub settings: Settings,
    pub training: Source,
    /// Without it, the training data's own held-out episodes are scored.
    pub evaluation: Option<Source>,
    /// The examples that an evaluation scores, and their fingerprint.
    pub held_out: Option<(Vec<Id>, String)>,
    pub taken: u64,
}

pub struct Passes {
    pub model: Arc<FineTune>,
    pub language: LanguageEncoder,
    /// The most examples in one pass.
    pub examples: usize,
    /// Whether the trunk gives an example the same outputs every time, so that it has to run only once.
    pub is_trunk_fixed: bool,
}

/// Examples, and what a fixed trunk has made of them.
pub struct Source {
    pub examples: Examples,
    outputs: HashMap<Id, Arc<Outputs>>,
    bytes: usize,
}

/// One example's part of the [`Readouts`].
struct Outputs {
    tokens: Vec<f32>,
    counts: Vec<usize>,
}

/// An example of a batch, with its place there.
struct Chosen {
    key: u64,
    id: Id,
    labels: Labels,
}

impl Source {
    pub fn new(examples: Examples) -> Self {
        Self { examples, outputs: HashMap::new(), bytes: 0 }
    }

    /// Labels the examples, and counts the numbers that have a loss. `draws` gives each its own noise.
    fn choose(&self, ids: &[Id], draws: Random) -> (Vec<Chosen>, usize) {
        let choose =
            |(key, &id): (u64, &Id)| Chosen { key, id, labels: self.examples.labels(id, draws.fork(key).bits()) };
        let chosen: Vec<_> = (0..).zip(ids).map(choose).collect();
        let labelled = chosen.iter().map(|it| it.labels.labelled()).sum();
        (chosen, labelled)
    }
}

impl Passes {
    /// What the `chosen` add to the loss of a batch with so many `labelled` numbers.
    fn loss(
        &mut self,
        trainer: &mut Trainer,
        direction: Direction,
        settings: &Settings,
        source: &mut Source,
        (chosen, labelled): (&[Chosen], usize),
    ) -> Result<f64> {
        // Passes of equal size are faster than full ones and a remainder.
        let (size, mut loss) = (chosen.len().div_ceil(chosen.len().div_ceil(self.examples).max(1)).max(1), 0.0);
        for part in chosen.chunks(size) {
            let (model, labels) = (self.model.clone(), Vec::from_iter(part.iter().map(|it| (it.key, &it.labels))));
            let of_head = |g: &mut dyn Graph, readouts| model.loss(g, settings, &readouts, &labels, labelled);
            loss += if self.is_trunk_fixed {
                let outputs = part.iter().map(|it| self.outputs(trainer, settings, source, it.id));
                let outputs = outputs.collect::<Result<Vec<_>>>()?;
                trainer.loss(direction, |g| {
                    let tokens =
                        g.constant(outputs.iter().map(|it| &it.tokens[..]).collect::<Vec<_>>().concat(), model.width());
                    Ok(of_head(g, Readouts { tokens, counts: outputs.iter().map(|it| it.counts.clone()).collect() }))
                })?
            } else {
                let inputs =
                    source.examples.inputs(&Vec::from_iter(part.iter().map(|it| it.id)), trainer.learner.threads())?;
                let inputs: Vec<_> = part.iter().map(|it| it.key).zip(&inputs).collect();
                trainer.loss(direction, |g| {
                    let readouts =
                        model.trunk(g, settings, &inputs, &mut |instruction| self.language.encode(instruction))?;
                    Ok(of_head(g, readouts))
                })?
            };
        }
        Ok(loss)
    }

    /// Each example has a pass to itself, so that its bits do not depend on the batch in which it first came.
    fn outputs(
        &mut self,
        trainer: &mut Trainer,
        settings: &Settings,
        source: &mut Source,
        id: Id,
    ) -> Result<Arc<Outputs>> {
        if let Some(known) = source.outputs.get(&id) {
            return Ok(known.clone());
        }
        let inputs = source.examples.inputs(&[id], 1)?;
        let (tokens, mut counts) = trainer.values(|g| {
            let readouts = self.model.trunk(g, settings, &[(0, &inputs[0])], &mut |it| self.language.encode(it))?;
            Ok((readouts.tokens, readouts.counts))
        })?;
        let outputs = Arc::new(Outputs { tokens, counts: counts.remove(0) });
        if source.bytes < KEPT_BYTES {
            source.bytes += kept_bytes(outputs.tokens.len());
            source.outputs.insert(id, outputs.clone());
        }
        Ok(outputs)
    }
}

/// What it takes to keep an example's outputs of so many `values`.
pub fn kept_bytes(values: usize) -> usize {
    values * size_of::<f32>() + 2 * size_of::<(Id, Outputs)>()
}

impl Objective for Cloning {
    fn gradients(&mut self, state: &mut TrainState, share: Share) -> Result<(Metrics, usize)> {
        let (seed, step) = (state.recipe.seed, state.step);
        let ids = self.training.examples.batch(self.taken, state.recipe.batch_size);
        let (chosen, labelled) = self.training.choose(&ids, Random::new(Purpose::Diffusion, seed).fork(step));
        let (own, direction) = (&chosen[share.of_equal(chosen.len())], Direction::Backward { seed, step });
        let loss =
            self.passes.loss(&mut state.trainer, direction, &self.settings, &mut self.training, (own, labelled))?;
        self.taken += ids.len() as u64;
        Ok((Metrics { loss, ..Metrics::default() }, ids.len() * self.passes.model.tokens()))
    }

    fn scores(&self, metrics: Metrics) -> Evaluation {
        Evaluation::of_loss(metrics.loss)
    }

    fn taken(&self) -> u64 {
        self.taken
    }

    fn held_out(&self) -> Option<&str> {
        self.held_out.as_ref().map(|(_, fingerprint)| &**fingerprint)
    }

    fn evaluate(&mut self, state: &mut TrainState) -> Result<Option<Evaluation>> {
        let Some((ids, _)) = &self.held_out else { return Ok(None) };
        let (source, settings) =
            (self.evaluation.as_mut().unwrap_or(&mut self.training), self.settings.without_dropout());
        // Held-out actions have the same noise every time.
        let (chosen, labelled) = source.choose(ids, Random::new(Purpose::Diffusion, u64::MAX));
        let loss = self.passes.loss(&mut state.trainer, Direction::Forward, &settings, source, (&chosen, labelled))?;
        Ok(Some(Evaluation::of_loss(loss)))
    }
}
