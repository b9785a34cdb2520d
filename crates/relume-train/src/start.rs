//! Sets a run up, or picks it up. Everything that can be wrong is found before the folder is touched.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use relume_compute::Cpu;
use relume_diagnostic::{At, Diagnostic, Result, message, setting};
use relume_formats::write::t5x::{Partitioning, model_info};
use relume_models::Facts;
use relume_models::export::Role;
use relume_models::training::{Master, Trainable};

use crate::data::{Data, Reader, Stream, is_ready_batch};
use crate::events::Events;
use crate::folder::Folder;
use crate::job::{Job, ModelWriter};
use crate::objective::{EVALUATED_TOGETHER, NextToken, Objective};
use crate::options::OptimizerKind;
use crate::position::{Identity, Position};
use crate::random::Fingerprint;
use crate::recipe::{Recipe, usual_steps};
use crate::report::TrainPlan;
use crate::run::Run;
use crate::state::TrainState;
use crate::store::{self, Store};
use crate::tape::{Memory, Trainer};
use crate::{framework, memory, policy, t5x};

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

impl<'a> Job<'a> {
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
        } else if let Some(model) = self.as_t5x(saved.as_ref())? {
            self.prepare_t5x(&model, saved, &scratch, cpu)?
        } else {
            self.prepare(saved, &scratch, cpu, writer)?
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

    /// The model in T5X's layout, if the run is one that T5X could make.
    fn as_t5x(&self, saved: Option<&Saved>) -> Result<Option<Trainable<'a>>> {
        let is_adamw = self.options.optimizer == Some(OptimizerKind::AdamW);
        let model = match saved.map(|saved| saved.position.recipe.is_none()) {
            Some(false) => return Ok(None),
            Some(true) if self.is_adapter() || is_adamw => {
                return Err(
                    self.not_the_same(message!("another {}", setting(if is_adamw { "optimizer" } else { "lora" })))
                );
            }
            None if !self.is_t5() || self.is_adapter() || is_adamw => return Ok(None),
            _ => t5x::trainable(self.recognised, self.checkpoint, self.tokenizer_files.sentencepiece()),
        };
        match model {
            Err(_) if saved.is_some() => {
                Err(self.not_the_same(message!("another model or another {}", setting("overrides"))))
            }
            model => Ok(model.ok()),
        }
    }

    fn prepare_t5x(&self, model: &Trainable<'_>, saved: Option<Saved>, scratch: &Path, cpu: Cpu) -> Result<Prepared> {
        let newest = saved.as_ref().map(|saved| t5x::open_step(self, &saved.path, model)).transpose()?;
        let mut settings = t5x::Settings::new(self, model, saved.is_some())?;
        let resumed = newest.as_ref().map(|(checkpoint, recognised)| t5x::trainable(recognised, checkpoint, None));
        let (resumed, threads) = (resumed.transpose().at(self.out)?, cpu.threads());
        let trainer = Trainer::new(resumed.as_ref().unwrap_or(model), cpu)?;
        // A step's folder does not record these.
        let (_, context, end_token) = model.limits();
        let facts = Facts { context, end_tokens: Vec::from_iter(end_token), ..trainer.facts().clone() };
        let (data, held_out) = self.read_data(&facts, &settings.recipe, threads, scratch, saved.is_some())?;
        // One matrix tells models apart, and spares reading the rest of one that a resumed run does not need.
        let mut fingerprint = Fingerprint::new();
        for master in model.masters().iter().filter(|master| master.name == "encoder.0.attention.query") {
            fingerprint.add(bytemuck::cast_slice(&model.read(master)?.to_f32()));
        }
        let mut position = self.position(identity(fingerprint, &data, &settings.recipe), saved.as_ref())?;

        let checkpoint = newest.as_ref().map_or(self.checkpoint, |(checkpoint, _)| checkpoint);
        let (model, adafactor) = (resumed.as_ref().unwrap_or(model), settings.adafactor().clone());
        let factoring = |master: &Master| t5x::factoring(master, model.scan_axis(), &adafactor);
        let mut state = TrainState::with_factoring(trainer, settings.recipe.clone(), factoring)?;
        let memory_bytes = self.load(&mut state, model, &data, held_out.as_ref())?;
        let arrays = t5x::Arrays::new(&state.trainer.layout, model.scan_axis(), &adafactor);
        let reads_state = saved.is_some() || !self.options.reset_optimizer;
        let optimizer_restored = (reads_state && arrays.restore(checkpoint, &mut state.optimizer)?) || saved.is_some();
        state.step = checkpoint.step.unwrap_or(0);
        if saved.is_none() {
            position.optimizer_reset_at = (!optimizer_restored).then_some(state.step);
        }
        settings.count_from(position.optimizer_reset_at, state.step)?;
        state.recipe = settings.recipe.clone();

        let listing = model_info(&arrays.variables, Partitioning::of(Some(&settings.gin)));
        let own = [("config.gin".into(), settings.text().into()), ("model-info.txt".into(), listing.into_bytes())];
        let side_files = [&own[..], &self.tokenizer_files.files].concat();
        let prepared = self.of_text(state, (Store::T5x(arrays), "a T5X run"), position, (data, held_out), memory_bytes);
        Ok(Prepared { optimizer_restored, side_files, ..prepared })
    }

    fn prepare(
        &self,
        saved: Option<Saved>,
        scratch: &Path,
        cpu: Cpu,
        writer: Box<dyn ModelWriter>,
    ) -> Result<Prepared> {
        let mut recipe = framework::recipe(self, saved.as_ref().and_then(|saved| saved.position.recipe.as_ref()))?;
        let model = framework::trainable(self, recipe.seed)?;
        let store = framework::store(self, &model, &recipe, writer)?;
        let (threads, trainer) = (cpu.threads(), Trainer::new(&model, cpu)?);
        let (data, held_out) = self.read_data(trainer.facts(), &recipe, threads, scratch, saved.is_some())?;
        if recipe.last_step == 0 {
            recipe.last_step = usual_steps(data.rows(recipe.packs), data.ready_rows().unwrap_or(recipe.batch_size));
        }

        let (masters, mut fingerprint) = (model.masters(), Fingerprint::new());
        let mut matrices =
            masters.iter().filter(|master| matches!(master.role, Role::Matrix) || master.factor.is_some());
        for master in [matrices.next(), matrices.next_back()].into_iter().flatten() {
            let name = master.factor.as_ref().map_or(&master.name, |factor| &factor.of);
            fingerprint.add(bytemuck::cast_slice(&model.parameters().get(name)?.to_f32()));
        }
        let overrides = self.overrides.iter().filter(|(field, _)| field != "context");
        let mut overrides = Vec::from_iter(overrides.map(|(field, value)| format!("{field}={value}")));
        overrides.sort();
        let identity = Identity {
            lora: masters.iter().find(|master| master.factor.as_ref().is_some_and(|own| own.is_a)).map(|a| a.shape[0]),
            quantize: self.options.quantize.map(|to| to.blocks().name().into()),
            overrides,
            ..identity(fingerprint, &data, &recipe)
        };
        let mut position = self.position(identity, saved.as_ref())?;
        position.recipe = Some(recipe.clone());

        let mut state = TrainState::new(trainer, recipe)?;
        let memory_bytes = self.load(&mut state, &model, &data, held_out.as_ref())?;
        if let Some(saved) = &saved {
            store::restore(&mut state, &saved.path)?;
            state.step = saved.step;
        }
        Ok(Prepared {
            optimizer_restored: saved.is_some(),
            ..self.of_text(state, store, position, (data, held_out), memory_bytes)
        })
    }

    fn of_text(
        &self,
        state: TrainState,
        (store, output): (Store, &'static str),
        position: Position,
        (data, held_out): (Data, Option<Data>),
        memory_bytes: u64,
    ) -> Prepared {
        let (examples, ready_rows, tokenizer) = (data.examples(), data.ready_rows(), self.tokenizer.ok().cloned());
        Prepared {
            objective: Box::new(NextToken { stream: Stream::new(data, position.examples_taken), held_out, tokenizer }),
            examples,
            batch_size: ready_rows.unwrap_or(state.recipe.batch_size),
            packed: state.recipe.packs && ready_rows.is_none(),
            optimizer_restored: false,
            side_files: Vec::new(),
            state,
            store,
            position,
            output,
            memory_bytes,
        }
    }

    fn read_data(
        &self,
        model: &Facts,
        recipe: &Recipe,
        threads: usize,
        scratch: &Path,
        resumes: bool,
    ) -> Result<(Data, Option<Data>)> {
        let Self { options, note, encode_chat, .. } = *self;
        let tokenizer = self.tokenizer.ok().map(Arc::as_ref);
        let reader = Reader { tokenizer, encode_chat, options, lengths: recipe.lengths, model, threads, scratch, note };
        // The data of a run that has begun was accepted then.
        let data = reader.read(self.data, !resumes)?;
        let held_out = options.evaluation.as_deref().filter(|_| options.share.worker == 0);
        Ok((data, held_out.map(|path| reader.read(path, false)).transpose()?))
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

    /// Reads the weights, unless the run would not fit in memory. Returns the peak that it will reach.
    fn load(&self, state: &mut TrainState, model: &Trainable<'_>, data: &Data, held_out: Option<&Data>) -> Result<u64> {
        let TrainState { trainer, optimizer, recipe, .. } = state;
        trainer.microbatch_tokens = self.options.microbatch_tokens.map_or(trainer.microbatch_tokens, NonZeroUsize::get);
        let per_row = if recipe.packs { data.examples().div_ceil(data.rows(true)) } else { 1 };
        let examples = data.ready_rows().unwrap_or(recipe.batch_size * per_row);
        let Memory { frozen, weights, gradients, activations, .. } = trainer.memory(data.longest, examples)?;
        let evaluating = held_out.map(|data| trainer.memory(data.longest, data.examples().min(EVALUATED_TOGETHER)));
        // The buffers of an evaluation stay for the next, beside those of training.
        let activations = activations.saturating_add(evaluating.transpose()?.map_or(0, |memory| memory.forward));
        let order = if recipe.shuffles { data.examples() * size_of::<usize>() } else { 0 };
        // An array is copied on its way to the disk: joined, and then compressed or read back.
        let arrays = trainer
            .layout
            .masters
            .iter()
            .map(|(master, range)| range.len() * master.layer_axis.map_or(1, |axis| master.array.2[axis]));
        let saving = 2 * size_of::<f32>() * arrays.max().unwrap_or(0);
        let parts = [frozen, weights, gradients, optimizer.bytes(), activations, order, saving];

        let remedy = match (activations > frozen + weights + gradients + optimizer.bytes(), self.is_adapter()) {
            (true, _) => message!("lower {} or {}", setting("microbatch_tokens"), setting("input_length")),
            (false, true) => message!("use {}, a lower rank or a smaller model", setting("quantize").to("q4")),
            (false, false) => message!("train an adapter with {}, or a smaller model", setting("lora").to(16)),
        };
        let peak = memory::peak_with(parts.iter().fold(0, |sum: u64, &part| sum.saturating_add(part as u64)), remedy)?;
        trainer.load(model).map(|()| peak)
    }

    fn begin(&self, prepared: Prepared, mut folder: Folder) -> Result<Run> {
        let Prepared { state, store, mut position, objective, side_files, .. } = prepared;
        let (options, writes, TrainState { recipe, step, .. }) = (self.options, self.options.share.worker == 0, &state);
        let (step, kept) = (*step, position.keep);
        position.keep = options.keep.unwrap_or(kept);
        position.save_every = options.save_every.or(position.save_every);
        position.evaluate_every = options.evaluate_every.or(position.evaluate_every);
        // A run that has nothing left to do only finishes what a kill interrupted.
        let is_done = step >= recipe.last_step;
        if writes {
            folder.prepare(if is_done { &[] } else { &side_files })?;
        }
        let warm = recipe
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
            learning_rate: recipe.learning_rate(step.max(recipe.first_step.saturating_add(warm))),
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

fn identity(model: Fingerprint, data: &Data, recipe: &Recipe) -> Identity {
    Identity { corrupted_piece: data.piece(), ..Identity::new(model, data.fingerprint.clone(), recipe) }
}
