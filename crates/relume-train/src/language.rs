//! What the runs of all language models share at their start: the data, and the memory that it takes to learn it.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use relume_diagnostic::{Result, message, setting};
use relume_models::Facts;
use relume_models::training::Trainable;

use crate::data::{Data, Reader, Stream};
use crate::job::Job;
use crate::memory;
use crate::objective::{EVALUATED_TOGETHER, NextToken};
use crate::position::{Identity, Position};
use crate::random::Fingerprint;
use crate::recipe::{Recipe, usual_steps};
use crate::start::Prepared;
use crate::state::TrainState;
use crate::store::Store;
use crate::tape::Memory;

/// A run's data, checked and tokenised.
pub struct Corpus {
    pub training: Data,
    /// Only the worker that evaluates has it.
    held_out: Option<Data>,
}

impl Corpus {
    pub fn read(
        job: &Job<'_>,
        model: &Facts,
        recipe: &Recipe,
        threads: usize,
        scratch: &Path,
        resumes: bool,
    ) -> Result<Self> {
        let Job { options, note, encode_chat, .. } = *job;
        let tokenizer = job.tokenizer.ok().map(Arc::as_ref);
        let reader = Reader { tokenizer, encode_chat, options, lengths: recipe.lengths, model, threads, scratch, note };
        // The data of a run that has begun was accepted then.
        let training = reader.read(job.data, !resumes)?;
        let held_out = options.evaluation.as_deref().filter(|_| options.share.worker == 0);
        Ok(Self { training, held_out: held_out.map(|path| reader.read(path, false)).transpose()? })
    }

    pub fn identity(&self, model: Fingerprint, recipe: &Recipe) -> Identity {
        let data = &self.training;
        Identity { corrupted_piece: data.piece(), ..Identity::new(model, data.fingerprint.clone(), recipe) }
    }

    /// The length of a run that is not told one.
    pub fn usual_steps(&self, recipe: &Recipe) -> u64 {
        let data = &self.training;
        usual_steps(data.rows(recipe.packs), data.ready_rows().unwrap_or(recipe.batch_size))
    }

    /// Reads the weights, unless the run would not fit in memory. Returns the peak that it will reach.
    pub fn load_weights(&self, job: &Job<'_>, state: &mut TrainState, model: &Trainable<'_>) -> Result<u64> {
        let (data, TrainState { trainer, optimizer, recipe, .. }) = (&self.training, state);
        trainer.microbatch_tokens = job.options.microbatch_tokens.map_or(trainer.microbatch_tokens, NonZeroUsize::get);
        let per_row = if recipe.packs { data.examples().div_ceil(data.rows(true)) } else { 1 };
        let examples = data.ready_rows().unwrap_or(recipe.batch_size * per_row);
        let Memory { frozen, weights, gradients, activations, .. } = trainer.memory(data.longest, examples)?;
        let evaluating =
            self.held_out.as_ref().map(|data| trainer.memory(data.longest, data.examples().min(EVALUATED_TOGETHER)));
        // The buffers of an evaluation stay for the next, beside those of training.
        let activations = activations.saturating_add(evaluating.transpose()?.map_or(0, |memory| memory.forward));
        let order = if recipe.shuffles { data.examples() * size_of::<usize>() } else { 0 };
        // An array is copied on its way to the disk: joined, and then compressed or read back.
        let arrays = trainer.layout.masters.iter().map(|(master, range)| match (master.layer_axis, &master.factor) {
            (Some(_), None) => master.array.2.iter().product(),
            _ => range.len(),
        });
        let saving = 2 * size_of::<f32>() * arrays.max().unwrap_or(0);
        let parts = [frozen, weights, gradients, optimizer.bytes(), activations, order, saving];

        let remedy = match (activations > frozen + weights + gradients + optimizer.bytes(), job.is_adapter()) {
            (true, _) => message!("lower {} or {}", setting("microbatch_tokens"), setting("input_length")),
            (false, true) => message!("use {}, a lower rank or a smaller model", setting("quantize").to("q4")),
            (false, false) => message!("train an adapter with {}, or a smaller model", setting("lora").to(16)),
        };
        let peak = memory::peak_with(parts.iter().fold(0, |sum: u64, &part| sum.saturating_add(part as u64)), remedy)?;
        trainer.load(model).map(|()| peak)
    }

    /// A run with a fresh optimizer and no side files.
    pub fn into_prepared(
        self,
        job: &Job<'_>,
        state: TrainState,
        store: Store,
        output: &'static str,
        position: Position,
        memory_bytes: u64,
    ) -> Prepared {
        let Self { training, held_out } = self;
        let (examples, ready_rows) = (training.examples(), training.ready_rows());
        let stream = Stream::new(training, position.examples_taken);
        Prepared {
            objective: Box::new(NextToken { stream, held_out, tokenizer: job.tokenizer.ok().cloned() }),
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
}
