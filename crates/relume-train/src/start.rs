//! Sets a run up, or picks it up. Everything that can be wrong is found before the folder is touched.

use std::num::NonZeroU64;
use std::path::PathBuf;

use relume_compute::Cpu;
use relume_diagnostic::{Diagnostic, Result, message, setting};

use crate::data::is_ready_batch;
use crate::events::Events;
use crate::folder::Folder;
use crate::job::{Job, ModelWriter};
use crate::objective::Objective;
use crate::position::{Identity, Position};
use crate::report::TrainPlan;
use crate::run::Run;
use crate::state::TrainState;
use crate::store::Store;
use crate::{framework, policy, t5x};

const USUAL_SAVE_EVERY: u64 = 100;

/// The newest step of a run that is resumed.
pub(crate) struct Saved {
    pub step: u64,
    pub path: PathBuf,
    pub position: Position,
}

/// A run that has read all that it needs, and written nothing.
pub(crate) struct Prepared {
    pub state: TrainState,
    pub store: Store,
    pub position: Position,
    pub objective: Box<dyn Objective>,
    pub examples: usize,
    pub batch_size: usize,
    pub packed: bool,
    pub output: &'static str,
    pub optimizer_restored: bool,
    pub memory_bytes: u64,
    /// Those of the run's own folder.
    pub side_files: Vec<(String, Vec<u8>)>,
}

impl Job<'_> {
    /// Checks and tokenises the data, reads the weights, and prepares the folder.
    pub fn start(&self, cpu: Cpu, writer: Box<dyn ModelWriter>) -> Result<Run> {
        let options = self.options;
        options.check()?;
        let is_policy = self.recognised.info.is_policy;
        if let Some(name) = options.policy.differences(&Default::default()).next().filter(|_| !is_policy) {
            return Err(Diagnostic::of_setting(setting(name), "is for robot policies, and this is a language model"));
        } else if options.quantize.is_some() && !self.is_adapter() && !is_policy {
            let remedy = message!("train an adapter with {}, or leave out {}", setting("lora"), setting("quantize"));
            return Err(Diagnostic::input("weights that are trained stay in f32").remedy(remedy));
        }
        let writes = options.share.worker == 0;
        let folder = if writes { Folder::look_at(self.out, self.checkpoint)? } else { Folder::unchecked(self.out) };
        let read = |(step, path): (u64, PathBuf)| Position::read(&path).map(|position| Saved { step, path, position });
        let saved = folder.steps()?.pop().map(read).transpose()?;
        let scratch = if writes { folder.nearest().to_owned() } else { std::env::temp_dir() };
        let prepared = if is_policy {
            policy::prepare(self, saved, &scratch, cpu)?
        } else if let Some(model) = t5x::layout(self, saved.as_ref())? {
            t5x::prepare(self, &model, saved, &scratch, cpu)?
        } else {
            framework::prepare(self, saved, &scratch, cpu, writer)?
        };
        if is_ready_batch(self.data) {
            self.warn_of_batching();
        }
        self.begin(prepared, folder)
    }

    /// A ready batch is taken as it is, whatever the options say of making one.
    fn warn_of_batching(&self) {
        let options = self.options;
        let batching = [
            (options.batch_size.is_some(), "batch_size"),
            (options.pack == Some(true), "pack"),
            (options.input_length.is_some(), "input_length"),
            (options.target_length.is_some(), "target_length"),
            (options.chat, "chat"),
            (options.span_corruption, "span_corruption"),
        ];
        for (_, name) in batching.into_iter().filter(|(is_given, _)| *is_given) {
            let cause =
                message!("it is one batch, used whole at every step, so {} does not apply to it", setting(name));
            (self.note)(&Diagnostic::warning(Diagnostic::at(self.data, cause)));
        }
    }

    /// Where the run stands. One that is resumed must be the same run.
    pub(crate) fn position(&self, identity: Identity, saved: Option<&Saved>) -> Result<Position> {
        let resets = self.options.reset_optimizer;
        let Some(Saved { position, .. }) = saved else {
            let mut position = Position::new(identity);
            position.optimizer_reset_at = resets.then_some(position.identity.model_step);
            return Ok(position);
        };
        if let Some(difference) = position.identity.difference(&identity) {
            return Err(self.not_the_same(difference));
        }
        if resets && position.optimizer_reset_at.is_none() {
            let fault = message!("the run in it was started without {}", setting("reset_optimizer"));
            let remedy = message!("to reset it, give the run as the model, and a new {}", setting("out"));
            return Err(Diagnostic::at(self.out, fault).remedy(remedy));
        }
        Ok(position.clone())
    }

    fn begin(&self, prepared: Prepared, mut folder: Folder) -> Result<Run> {
        let Prepared { state, store, mut position, objective, side_files, .. } = prepared;
        let (options, recipe, step) = (self.options, &state.recipe, state.step);
        let writes = options.share.worker == 0;
        let kept = position.keep;
        position.keep = options.keep.unwrap_or(kept);
        position.save_every = options.save_every.or(position.save_every);
        position.evaluate_every = options.evaluate_every.or(position.evaluate_every);
        // A run that has nothing left to do only finishes what a kill interrupted.
        let is_done = step >= recipe.last_step;
        if writes {
            folder.prepare(if is_done { &[] } else { &side_files })?;
        }
        let warmup_steps = recipe
            .schedule
            .curve()
            .map_or(0, |curve| curve.warmup_steps.saturating_sub((!curve.counts_from_zero).into()));
        let plan = TrainPlan {
            first_step: recipe.first_step,
            step,
            last_step: recipe.last_step,
            output: prepared.output,
            is_policy: self.recognised.info.is_policy,
            optimizer: recipe.optimizer.get().name(),
            optimizer_restored: prepared.optimizer_restored,
            learning_rate: recipe.learning_rate(step.max(recipe.first_step.saturating_add(warmup_steps))),
            schedule: recipe.schedule.factored(recipe.first_step..recipe.last_step).describe(),
            dropout: recipe.dropout.max(recipe.lora_dropout) as f32,
            parameters: state.trainer.layout.masters.iter().map(|(_, range)| range.len()).sum(),
            examples: prepared.examples,
            batch_size: prepared.batch_size,
            packed: prepared.packed,
            memory_bytes: prepared.memory_bytes,
            fingerprint: position.identity.fingerprint(),
        };
        let save_every = position.save_every.map_or(USUAL_SAVE_EVERY, NonZeroU64::get);
        let keep = kept.max(position.keep);
        let events = |name: &str| Events::start(&self.out.join(name), step + 1);
        let run = Run {
            evaluation_events: objective.held_out().map(|_| events("training_eval")).transpose()?,
            events: writes.then(|| events("train")).transpose()?,
            share: options.share,
            pending: None,
            evaluate_every: position.evaluate_every.map_or(save_every, NonZeroU64::get),
            saved: step,
            is_poisoned: false,
            objective,
            state,
            store,
            folder,
            position,
            plan,
            save_every,
        };
        if writes {
            run.publish()?;
        }
        if writes && is_done {
            run.keep_only(keep.get())?;
        }
        Ok(run)
    }
}
