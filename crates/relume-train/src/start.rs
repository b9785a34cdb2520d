//! Sets a run up, or picks it up. Everything that can be wrong is found before the folder is touched.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::Path;
use std::sync::Arc;

use relume_compute::Cpu;
use relume_diagnostic::{At, Diagnostic, Message, Result, config_field, message, setting};
use relume_formats::gin::Gin;
use relume_formats::write::t5x::{Partitioning, model_info};
use relume_formats::{Checkpoint, Format, OpenOptions};
use relume_models::Recognised;
use relume_models::export::Parameters;
use relume_models::training::Trainable;
use relume_text::Tokenizer;

use crate::data::{Data, Reader, Stream};
use crate::events::Events;
use crate::folder::{Folder, another_out};
use crate::options::TrainOptions;
use crate::position::{Identity, Position};
use crate::random::Fingerprint;
use crate::recipe::Recipe;
use crate::report::TrainPlan;
use crate::run::Run;
use crate::settings::Settings;
use crate::trainer::Trainer;

/// What a run is made of.
pub struct Start<'a> {
    /// The model that it begins with.
    pub checkpoint: &'a Checkpoint,
    /// The model's family and config.
    pub recognised: &'a Recognised,
    /// Whether the user has overruled what the model's own files say of its network or its vocabulary.
    pub is_overridden: bool,
    /// Needed for text data, and copied to the output.
    pub tokenizer: Option<&'a Arc<Tokenizer>>,
    /// The file of examples.
    pub data: &'a Path,
    /// The run's folder. If it has checkpoints, the run goes on from the newest.
    pub out: &'a Path,
    /// The hyperparameters, and how the run is saved.
    pub options: &'a TrainOptions,
    /// Is told of choices and warnings.
    pub note: &'a dyn Fn(&Diagnostic),
}

/// The newest step of a run that is resumed.
struct Saved {
    checkpoint: Checkpoint,
    recognised: Recognised,
    position: Position,
}

impl Start<'_> {
    /// Checks and tokenises the data, reads the weights, and prepares the folder.
    pub fn run(&self, cpu: Cpu) -> Result<Run> {
        let Self { checkpoint, options, .. } = *self;
        options.check()?;
        let vocabulary = self.tokenizer.map(|tokenizer| tokenizer.files()).transpose()?.unwrap_or_default();
        let model = trainable(self.recognised, checkpoint, vocabulary.sentencepiece())?;
        let writes = options.share.worker == 0;
        let mut folder = if writes { Folder::look_at(self.out, checkpoint)? } else { Folder::unchecked(self.out) };
        let newest = folder.steps()?.last().map(|&step| folder.step(step));
        let saved = newest.as_deref().map(|step| self.open_saved(step, &model, vocabulary.extra_ids)).transpose()?;
        let mut settings = Settings::new(self, &model, saved.is_some())?;
        let (first_step, last_step) = (checkpoint.step.unwrap_or(0), settings.last_step(self)?);
        let scratch = if writes { folder.nearest().to_owned() } else { std::env::temp_dir() };
        let (data, held_out) = self.read_data(&model, &settings.recipe, cpu.threads(), &scratch, saved.is_some())?;

        let identity = identity(&model, first_step, &data, &settings.recipe)?;
        let (mut trainer, mut position, optimizer_restored) = match saved {
            Some(saved) => self.resume(saved, identity, settings.recipe.clone(), cpu)?,
            None => self.begin(&model, identity, settings.recipe.clone(), cpu)?,
        };
        settings.count_from(position.optimizer_reset_at, trainer.step)?;
        trainer.recipe = settings.recipe.clone();
        trainer.model.microbatch_tokens =
            options.microbatch_tokens.map_or(trainer.model.microbatch_tokens, NonZeroUsize::get);

        let text = settings.text().to_owned();
        let Settings { recipe, gin, .. } = settings;
        let listing = model_info(&trainer.variables(), Partitioning::of(Some(&gin)));
        let own = [("config.gin".into(), text.into_bytes()), ("model-info.txt".into(), listing.into_bytes())];
        let (step, kept) = (trainer.step, position.keep);
        position.keep = options.keep.unwrap_or(kept);
        // A run that has nothing left to do only finishes what a kill interrupted.
        let is_done = step >= last_step;
        if writes {
            folder.prepare(&if is_done { Vec::new() } else { [&own[..], &vocabulary.files].concat() })?;
        }
        if writes && is_done {
            folder.keep_only(kept.max(position.keep).get())?;
        }
        let events = |name: &str| Events::start(&self.out.join(name), step + 1);
        let plan = TrainPlan {
            first_step,
            step,
            last_step,
            optimizer_restored,
            learning_rate: recipe.learning_rate(step),
            schedule: recipe.schedule.describe(),
            dropout: recipe.dropout,
            parameters: trainer.parameters().map(|(_, range)| range.len()).sum(),
            examples: data.examples(),
            batch_size: data.ready_rows().unwrap_or(recipe.batch_size),
            packed: recipe.packs && data.ready_rows().is_none(),
            memory_bytes: memory(&trainer, &data, held_out.as_ref())?,
            fingerprint: position.identity.fingerprint(),
        };
        let save_every = options.save_every.map_or(100, NonZeroU64::get);
        Ok(Run {
            stream: Stream::new(data, position.examples_taken),
            held_out: held_out.map(|data| events("training_eval").map(|events| (data, events))).transpose()?,
            events: writes.then(|| events("train")).transpose()?,
            share: options.share,
            pending: None,
            evaluate_every: options.evaluate_every.map_or(save_every, NonZeroU64::get),
            saved: step,
            is_poisoned: false,
            tokenizer: self.tokenizer.cloned(),
            trainer,
            folder,
            position,
            plan,
            save_every,
        })
    }

    fn read_data(
        &self,
        model: &Trainable<'_>,
        recipe: &Recipe,
        threads: usize,
        scratch: &Path,
        resumes: bool,
    ) -> Result<(Data, Option<Data>)> {
        let Self { checkpoint, options, note, .. } = *self;
        let (vocabulary, context, end_token) = model.limits();
        let end_token = end_token.ok_or_else(|| {
            let remedy = message!("give one with {}", config_field("end_tokens", 1));
            Diagnostic::at(&checkpoint.path, "the model has no end token").remedy(remedy)
        })?;
        let reader = Reader {
            tokenizer: self.tokenizer.map(Arc::as_ref),
            columns: &options.columns,
            span_corruption: options.span_corruption,
            lengths: recipe.lengths,
            vocabulary,
            context,
            end_token,
            threads,
            scratch,
            note,
        };
        // The data of a run that has begun was accepted then.
        let data = reader.read(self.data, !resumes)?;
        let held_out = options.evaluation.as_deref().filter(|_| options.share.worker == 0);
        Ok((data, held_out.map(|path| reader.read(path, false)).transpose()?))
    }

    /// Also returns whether the optimizer's state was read.
    fn begin(
        &self,
        model: &Trainable<'_>,
        identity: Identity,
        recipe: Recipe,
        cpu: Cpu,
    ) -> Result<(Trainer, Position, bool)> {
        let (mut trainer, mut position) = (Trainer::new(model, self.checkpoint, recipe, cpu)?, Position::new(identity));
        let is_restored = !self.options.reset_optimizer && trainer.restore(self.checkpoint)?;
        position.optimizer_reset_at = (!is_restored).then_some(trainer.step);
        Ok((trainer, position, is_restored))
    }

    /// Refuses a `model` whose network or count of sentinels is not the run's, as an override can make it.
    fn open_saved(&self, step: &Path, model: &Trainable<'_>, extra_ids: usize) -> Result<Saved> {
        let position = Position::read(step)?;
        let mut checkpoint =
            relume_formats::open(step, &OpenOptions { format: Some(Format::T5x), ..Default::default() })?;
        let recognised = relume_models::recognise(&mut checkpoint, &[]);
        let recognised = recognised.ok_or_else(|| Diagnostic::at(step, "it is not a T5").remedy(another_out()))?;

        let own = Gin::parse(trainable(&recognised, &checkpoint, None)?.gin()).at(step)?;
        let given = Gin::parse(model.gin()).at(step)?;
        let network = own.bindings().filter(|(key, _)| key.starts_with("T5Config.") && !key.ends_with("dropout_rate"));
        let changed = network.filter(|(key, value)| given.get(key) != Some(value));
        let sentinels = |recognised: &Recognised| recognised.config.get("extra_ids")?.as_u64();
        let counts = sentinels(&recognised).zip(sentinels(self.recognised));
        let recounted = counts.filter(|&(own, given)| own != given && own != extra_ids as u64);
        let mut differences = changed.map(|(key, value)| format!("{key} = {value}"));
        if let Some(binding) = differences.next().or(recounted.map(|(own, _)| format!("extra_ids = {own}"))) {
            return Err(
                self.not_the_same(message!("another model or another {}, as it has {binding}", setting("overrides")))
            );
        }
        Ok(Saved { checkpoint, recognised, position })
    }

    fn resume(&self, saved: Saved, identity: Identity, recipe: Recipe, cpu: Cpu) -> Result<(Trainer, Position, bool)> {
        let Saved { checkpoint, recognised, position } = saved;
        if let Some(difference) = position.identity.difference(&identity) {
            return Err(self.not_the_same(difference));
        }
        if self.options.reset_optimizer && position.optimizer_reset_at.is_none() {
            let remedy = message!("to reset it, give the run as the model, and a new {}", setting("out"));
            return Err(Diagnostic::at(self.out, "the run in it kept the model's optimizer state").remedy(remedy));
        }
        let mut trainer = Trainer::new(&trainable(&recognised, &checkpoint, None)?, &checkpoint, recipe, cpu)?;
        trainer.restore(&checkpoint)?;
        Ok((trainer, position, true))
    }

    fn not_the_same(&self, difference: Message) -> Diagnostic {
        Diagnostic::at(self.out, message!("the run in it was made with {}", difference))
            .remedy(message!("give the same again to go on, or {}", another_out()))
    }
}

fn trainable<'a>(
    recognised: &Recognised,
    checkpoint: &'a Checkpoint,
    pieces: Option<(&str, usize)>,
) -> Result<Trainable<'a>> {
    Parameters::stored(recognised, checkpoint).and_then(|stored| Trainable::t5x(stored, pieces)).at(&checkpoint.path)
}

fn identity(model: &Trainable<'_>, model_step: u64, data: &Data, recipe: &Recipe) -> Result<Identity> {
    // One matrix tells models apart, and spares reading the rest of one that a resumed run does not need.
    let (mut fingerprint, masters) = (Fingerprint::new(), model.masters());
    for master in masters.iter().filter(|master| master.name == "encoder.0.attention.query") {
        fingerprint.add(bytemuck::cast_slice(&model.read(master)?.to_f32()));
    }
    Ok(Identity {
        model_step,
        model_fingerprint: fingerprint.text(),
        data_fingerprint: data.fingerprint.clone(),
        corrupted_piece: data.piece(),
        seed: recipe.seed,
        shuffle: recipe.shuffles,
    })
}

/// The weights, their gradients, the optimizer's state, a pass's results, and the copies made in saving an array.
fn memory(trainer: &Trainer, data: &Data, held_out: Option<&Data>) -> Result<u64> {
    const PROGRAM_BYTES: usize = 40 << 20;
    let sizes: Vec<usize> = trainer.variables().iter().map(|variable| variable.shape.iter().product()).collect();
    let gradients: usize = trainer.parameters().map(|(_, range)| range.len()).sum();
    let pass = |data: &Data, examples: usize| trainer.model.memory(data.longest, examples).map(|it| it.activations);
    let rows = if trainer.recipe.packs { usize::MAX } else { trainer.recipe.batch_size };
    let of_held_out = held_out.map_or(Ok(0), |data| pass(data, data.examples()))?;
    let results = pass(data, data.ready_rows().unwrap_or(rows))?.max(of_held_out);
    let floats = sizes.iter().sum::<usize>() + gradients + 3 * sizes.iter().max().unwrap_or(&0);
    Ok((PROGRAM_BYTES + results + floats * size_of::<f32>()) as u64)
}
