//! The loop's body: a step, its logs, and whatever is due after it.

use std::time::Instant;

use relume_diagnostic::{Diagnostic, Kind, Message, Result, message, setting};
use relume_formats::AtomicFolder;

use crate::events::Events;
use crate::folder::Folder;
use crate::objective::Objective;
use crate::parameters::is_finite;
use crate::position::{self, Best, Position};
use crate::report::{Evaluation, TrainPlan, TrainStep};
use crate::share::{Gradients, Share, Totals};
use crate::state::TrainState;
use crate::store::{self, Store};
use crate::tape::Metrics;

/// A training run that has its folder. [`Job::start`](crate::Job::start) makes one.
pub struct Run {
    pub(crate) state: TrainState,
    pub(crate) store: Store,
    pub(crate) objective: Box<dyn Objective>,
    pub(crate) folder: Folder,
    /// The training log. Only the worker that writes has one.
    pub(crate) events: Option<Events>,
    /// The log of the evaluations, if there are held-out examples.
    pub(crate) evaluation_events: Option<Events>,
    pub(crate) share: Share,
    pub(crate) pending: Option<PendingStep>,
    pub(crate) position: Position,
    pub(crate) plan: TrainPlan,
    pub(crate) evaluate_every: u64,
    pub(crate) save_every: u64,
    /// The newest step that is on disk, here or as the model.
    pub(crate) saved: u64,
    /// Whether a step failed half way, so that the state is no step's.
    pub(crate) is_poisoned: bool,
}

/// A step whose gradients are not yet applied.
pub(crate) struct PendingStep {
    began: Instant,
    /// The tokens of the whole batch, and not only of this worker's share.
    tokens: usize,
    totals: Totals,
}

impl Run {
    /// What it found at its start.
    pub fn plan(&self) -> &TrainPlan {
        &self.plan
    }

    /// [`gradients`](Self::gradients), then [`apply`](Self::apply), for a worker that is alone.
    pub fn step(&mut self) -> Result<Option<TrainStep>> {
        if self.share.workers > 1 {
            return Err(Diagnostic::input("workers must sum their gradients: call `gradients`, sum, and `apply`"));
        }
        if self.gradients()?.is_none() { Ok(None) } else { self.apply().map(Some) }
    }

    /// The gradients of this worker's share of the next batch. `None` once the last step is done.
    pub fn gradients(&mut self) -> Result<Option<Gradients<'_>>> {
        self.check_usable()?;
        if self.state.step >= self.plan.last_step {
            return Ok(None);
        }
        self.is_poisoned = true;
        let began = Instant::now();
        let (metrics, tokens) = self.objective.gradients(&mut self.state, self.share)?;
        let pending = self.pending.insert(PendingStep { began, tokens, totals: metrics.into() });
        Ok(Some(Gradients { values: &mut self.state.trainer.gradients, totals: &mut pending.totals }))
    }

    /// Makes the update, then evaluates and saves if that is due.
    pub fn apply(&mut self) -> Result<TrainStep> {
        let Some(PendingStep { began, tokens, totals }) = self.pending.take() else {
            return Err(Diagnostic::input("there is nothing to apply; call `gradients` first"));
        };
        let (metrics, step) = (Metrics::from(totals), self.state.step + 1);
        let learning_rate = self.state.recipe.learning_rate(self.state.step);
        if !metrics.loss.is_finite() {
            return Err(self.diverged(step, "the loss is not finite", self.saved + 1 == step));
        } else if self.saved + 1 == step && self.writes() {
            self.keep_only(self.position.keep.get())?;
        }
        self.state.apply().map_err(|cause| self.diverged(step, &cause, false))?;
        self.is_poisoned = false;

        let seconds = began.elapsed().as_secs_f64();
        let Evaluation { mean_loss, token_accuracy, .. } = self.objective.scores(metrics);
        let scalars = [
            ("loss", metrics.loss),
            ("mean_loss", mean_loss),
            ("accuracy", token_accuracy),
            ("learning_rate", learning_rate),
            ("tokens_per_second", tokens as f64 / seconds),
        ];
        self.events.iter_mut().try_for_each(|events| events.scalars(step, &scalars))?;
        let is_due = |period: u64| step.is_multiple_of(period) || step == self.plan.last_step;
        let (evaluates, saves) = (is_due(self.evaluate_every), is_due(self.save_every));
        let evaluation = if evaluates { self.evaluate()? } else { None };
        let saved = evaluation.is_some_and(|own| self.note_if_best(own.mean_loss)) || saves;
        if saved {
            // The oldest stays until the next loss has shown that these weights are good.
            self.save_keeping(self.position.keep.get().saturating_add(usize::from(step < self.plan.last_step)))?;
        }
        let best = self.position.best.as_ref().map(|best| self.store.step_name(best.step));
        Ok(TrainStep { step, loss: metrics.loss, mean_loss, learning_rate, tokens, seconds, evaluation, saved, best })
    }

    /// Returns whether the present step's held-out loss is the lowest so far.
    fn note_if_best(&mut self, mean_loss: f64) -> bool {
        let Some(fingerprint) = self.objective.held_out() else { return false };
        let rival = self.position.best.as_ref().filter(|best| best.data_fingerprint == fingerprint);
        let is_best = mean_loss < rival.map_or(f64::INFINITY, |best| best.mean_loss);
        if is_best {
            self.position.best = Some(Best { step: self.state.step, mean_loss, data_fingerprint: fingerprint.into() });
        }
        is_best
    }

    /// Scores the held-out examples, if there are any, and logs the result.
    pub fn evaluate(&mut self) -> Result<Option<Evaluation>> {
        self.check_usable()?;
        let Some(evaluation) = self.objective.evaluate(&mut self.state)? else { return Ok(None) };
        let Evaluation { mean_loss, token_accuracy, exact_match } = evaluation;
        let scalars = [("mean_loss", mean_loss), ("accuracy", token_accuracy), ("exact_match", exact_match)];
        self.evaluation_events.iter_mut().try_for_each(|events| events.scalars(self.state.step, &scalars))?;
        Ok(Some(evaluation))
    }

    /// Writes a checkpoint, unless this step has one, and removes the oldest. Returns the step.
    pub fn save(&mut self) -> Result<u64> {
        self.save_keeping(self.position.keep.get())
    }

    fn save_keeping(&mut self, count: usize) -> Result<u64> {
        self.check_usable()?;
        let step = self.state.step;
        if !self.writes() {
            self.saved = step;
            return Ok(step);
        } else if step == self.saved {
            return self.keep_only(count).map(|()| step);
        } else if !is_finite(&self.state.trainer.weights) {
            return Err(self.diverged(step, "the weights are not finite", false));
        }
        self.position.examples_taken = self.objective.taken();
        let folder = AtomicFolder::create(&self.folder.path.join(self.store.step_name(step)), false)?;
        self.store.save(&self.state, &folder.path())?;
        folder.write(position::FILE, self.position.text().as_bytes())?;
        folder.commit()?;
        self.saved = step;
        self.publish()?;
        self.keep_only(count).map(|()| step)
    }

    /// Makes the run's folder the model of its newest step. One of T5X's or of Octo's is that by itself.
    pub(crate) fn publish(&self) -> Result<()> {
        match self.store {
            Store::Framework { .. } if self.saved > self.plan.first_step => {
                let newest = self.folder.path.join(self.store.step_name(self.saved));
                self.folder.publish(&newest, &[position::FILE, store::STATE])
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn keep_only(&self, count: usize) -> Result<()> {
        self.folder.keep_only(count, self.position.best.as_ref().map(|best| best.step))
    }

    fn writes(&self) -> bool {
        self.share.worker == 0
    }

    fn check_usable(&self) -> Result<()> {
        if self.pending.is_some() {
            return Err(Diagnostic::input("a step is half made; call `apply` first"));
        }
        let refusal =
            || Diagnostic::input("a step of this run has failed; start it again to go on from its last checkpoint");
        if self.is_poisoned { Err(refusal()) } else { Ok(()) }
    }

    fn diverged(&self, step: u64, cause: &str, is_of_saved_weights: bool) -> Diagnostic {
        let newest = self.folder.path.join(self.store.step_name(self.saved));
        let left: Message = match self.saved == self.plan.first_step {
            true => "nothing was saved".into(),
            false if is_of_saved_weights => message!("the weights of {} gave it, so remove that folder", newest),
            false => message!("{} is the last good checkpoint", newest),
        };
        Diagnostic::new(Kind::Compute, message!("{cause} at step {step}, and {}", left))
            .remedy(message!("go on with a lower {}", setting("learning_rate")))
    }
}
