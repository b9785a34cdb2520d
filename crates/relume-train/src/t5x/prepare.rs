//! Sets a T5X run up: from the model's step and optimizer state, or from the run's newest.

use std::path::Path;

use relume_compute::Cpu;
use relume_diagnostic::{At, Result, message, setting};
use relume_formats::write::t5x::{Partitioning, model_info};
use relume_models::Facts;
use relume_models::training::{Master, Trainable};

use super::arrays::{Arrays, factoring};
use super::settings::Settings;
use super::{open_step, trainable};
use crate::job::Job;
use crate::language::Corpus;
use crate::options::OptimizerKind;
use crate::random::Fingerprint;
use crate::start::{Prepared, Saved};
use crate::state::TrainState;
use crate::store::Store;
use crate::tape::Trainer;

/// The model in T5X's layout, if the run is one that T5X could make.
pub fn layout<'a>(job: &Job<'a>, saved: Option<&Saved>) -> Result<Option<Trainable<'a>>> {
    let is_adamw = job.options.optimizer == Some(OptimizerKind::AdamW);
    let model = || trainable(job.recognised, job.checkpoint, job.tokenizer_files.sentencepiece());
    match saved {
        None if job.is_t5() && !job.is_adapter() && !is_adamw => Ok(model().ok()),
        // Only a T5X run keeps its recipe elsewhere.
        Some(saved) if saved.position.recipe.is_none() => {
            if job.is_adapter() || is_adamw {
                let name = if is_adamw { "optimizer" } else { "lora" };
                return Err(job.not_the_same(message!("another {}", setting(name))));
            }
            let another = |_| job.not_the_same(message!("another model or another {}", setting("overrides")));
            model().map(Some).map_err(another)
        }
        _ => Ok(None),
    }
}

pub fn prepare(
    job: &Job<'_>,
    model: &Trainable<'_>,
    saved: Option<Saved>,
    scratch: &Path,
    cpu: Cpu,
) -> Result<Prepared> {
    let resumes = saved.is_some();
    let newest = saved.as_ref().map(|saved| open_step(job, &saved.path, model)).transpose()?;
    let mut settings = Settings::new(job, model, resumes)?;
    let resumed = newest.as_ref().map(|(checkpoint, recognised)| trainable(recognised, checkpoint, None));
    let resumed = resumed.transpose().at(job.out)?;
    let current = resumed.as_ref().unwrap_or(model);
    let threads = cpu.threads();
    let trainer = Trainer::new(current, cpu)?;
    // A step's folder does not record these.
    let (context, end_token) = model.limits();
    let facts = Facts { context, end_tokens: Vec::from_iter(end_token), ..trainer.facts().clone() };
    let corpus = Corpus::read(job, &facts, &settings.recipe, threads, scratch, resumes)?;
    settings.complete(job, model, corpus.usual_steps(&settings.recipe))?;
    let mut position = job.position(corpus.identity(model_fingerprint(model)?, &settings.recipe), saved.as_ref())?;

    let adafactor = settings.adafactor().clone();
    let factoring = |master: &Master| factoring(master, current.scan_axis(), &adafactor);
    let mut state = TrainState::with_factoring(trainer, settings.recipe.clone(), factoring)?;
    let memory_bytes = corpus.load_weights(job, &mut state, current)?;
    let arrays = Arrays::new(&state.trainer.layout, current.scan_axis(), &adafactor);
    let checkpoint = newest.as_ref().map_or(job.checkpoint, |(checkpoint, _)| checkpoint);
    let reads_state = resumes || !job.options.reset_optimizer;
    let optimizer_restored = (reads_state && arrays.restore(checkpoint, &mut state.optimizer)?) || resumes;
    state.step = checkpoint.step.unwrap_or(0);
    if !resumes {
        position.optimizer_reset_at = (!optimizer_restored).then_some(state.step);
    }
    settings.count_from(position.optimizer_reset_at, state.step)?;
    state.recipe = settings.recipe.clone();

    let listing = model_info(&arrays.variables, Partitioning::of(Some(&settings.gin)));
    let own = [("config.gin".into(), settings.text().into()), ("model-info.txt".into(), listing.into_bytes())];
    let side_files = [&own[..], &job.tokenizer_files.files].concat();
    let prepared = corpus.into_prepared(job, state, Store::T5x(arrays), "a T5X run", position, memory_bytes);
    Ok(Prepared { optimizer_restored, side_files, ..prepared })
}

/// One matrix tells models apart, and spares reading the rest of one that a resumed run does not need.
fn model_fingerprint(model: &Trainable<'_>) -> Result<Fingerprint> {
    let mut fingerprint = Fingerprint::new();
    for master in model.masters().iter().filter(|master| master.name == "encoder.0.attention.query") {
        fingerprint.add(bytemuck::cast_slice(&model.read(master)?.to_f32()));
    }
    Ok(fingerprint)
}
