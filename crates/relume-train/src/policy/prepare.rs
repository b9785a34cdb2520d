//! Sets a policy's run up: reads and checks the data, fits the model to it, and works out the memory.

use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use relume_compute::Cpu;
use relume_data::{Demonstrations, is_dataset};
use relume_diagnostic::{At, Diagnostic, Message, Result, message, setting};
use relume_models::export::Parameters;
use relume_models::fine_tune::{FineTune, Inputs, Instruction, Readouts, Settings};
use relume_models::graph::Graph;

use super::cloning::{Cloning, KEPT_BYTES, Passes, Source, kept_bytes};
use super::examples::Examples;
use super::options::{self, PolicyOptions};
use super::robot;
use crate::data::is_ready_batch;
use crate::demonstrations::{Modality, Sampling, Windows};
use crate::job::Job;
use crate::memory;
use crate::position::Identity;
use crate::random::Fingerprint;
use crate::recipe::Recipe;
use crate::start::{Prepared, Saved};
use crate::state::TrainState;
use crate::store::{self, Store};
use crate::tape::Trainer;

/// Up to so many instructions are encoded before the first step, so that the encoder's memory is free by then.
const ENCODED_AHEAD: usize = 1024;

/// The model for the data, and the data for the model.
struct Matched {
    model: FineTune,
    settings: Settings,
    recipe: Recipe,
    training: Examples,
    /// Those that were given apart from the training data.
    evaluation: Option<Examples>,
}

pub fn prepare(job: &Job<'_>, saved: Option<Saved>, scratch: &Path, cpu: Cpu) -> Result<Prepared> {
    let before = saved
        .as_ref()
        .map(|saved| saved.position.recipe.as_ref().ok_or_else(|| job.not_the_same("another model".into())));
    let Matched { model, settings, recipe, training, evaluation } = read_data(job, before.transpose()?, scratch)?;
    let mut position =
        job.position(Identity::new(model_fingerprint(job)?, training.fingerprint(), &recipe), saved.as_ref())?;
    position.recipe = Some(recipe.clone());

    let own = recipe.policy.clone().unwrap_or_default().options;
    let trainable = model.trainable(own.train.unwrap_or_default(), &settings)?;
    let mut state = TrainState::new(Trainer::new(&trainable, cpu)?, recipe)?;
    let trains_trunk = state.trainer.layout.arrays.iter().any(|((name, ..), _)| FineTune::is_of_trunk(name));
    let is_trunk_fixed = !trains_trunk && settings.dropout == 0.0 && own.augment != Some(true);
    let batch_size = if let Examples::Ready { rows, .. } = &training { rows.len() } else { state.recipe.batch_size };
    let scored = evaluation.as_ref().or(matches!(training, Examples::Recorded(_)).then_some(&training));
    let held_out = scored.map(|examples| (examples.held_out(), examples.fingerprint()));
    let held_out = held_out.filter(|(ids, _)| !ids.is_empty() && job.options.share.worker == 0);
    let instructions = training.instructions().into_iter().chain(evaluation.iter().flat_map(Examples::instructions));
    let instructions: HashSet<_> = instructions.filter(|instruction| model.reads(instruction)).collect();

    let tokens = job.options.microbatch_tokens.map_or(state.trainer.microbatch_tokens, NonZeroUsize::get);
    let most = batch_size.div_ceil(job.options.share.workers);
    let pass = Pass::plan(&model, &settings, &state.trainer, is_trunk_fixed, tokens, most)?;
    // A window comes again with every goal that it can have.
    let has_goals = own.modality.is_some_and(|modality| modality != Modality::Language);
    let drawn = usize::try_from(state.recipe.last_step.saturating_mul(batch_size as u64)).unwrap_or(usize::MAX);
    let distinct = if has_goals { drawn } else { drawn.min(training.count()) };
    let kept = if is_trunk_fixed { distinct.saturating_mul(kept_bytes(pass.outputs)).min(KEPT_BYTES) } else { 0 };
    let memory_bytes = peak(&model, &state, pass.bytes.saturating_add(kept), instructions.len())?;

    let mut language = model.language_encoder(state.trainer.learner.cpu().clone(), instructions.len())?;
    if instructions.len() <= ENCODED_AHEAD {
        instructions.iter().try_for_each(|instruction| language.encode(instruction).map(drop))?;
    }
    state.trainer.load(&trainable)?;
    if let Some(saved) = &saved {
        store::restore(&mut state, &saved.path)?;
        state.step = saved.step;
    }
    drop(trainable);

    let (side_files, examples, model) = (side_files(job, &model)?, training.count(), Arc::new(model));
    let objective = Cloning {
        passes: Passes { model: model.clone(), language, examples: pass.examples, is_trunk_fixed },
        settings,
        training: Source::new(training),
        evaluation: evaluation.map(Source::new),
        held_out,
        taken: position.examples_taken,
    };
    Ok(Prepared {
        state,
        store: Store::Octo(model),
        position,
        objective: Box::new(objective),
        examples,
        batch_size,
        packed: false,
        output: "an Octo folder",
        optimizer_restored: saved.is_some(),
        memory_bytes,
        side_files,
    })
}

fn read_data(job: &Job<'_>, saved: Option<&Recipe>, scratch: &Path) -> Result<Matched> {
    let mut model = FineTune::new(job.recognised, job.checkpoint)?;
    let is_ready = is_ready_batch(job.data);
    if !is_ready && job.data.is_file() && !is_dataset(job.data) {
        let remedy = "give the folder of an RLDS or a LeRobot dataset, or a batch in a .safetensors file";
        return Err(Diagnostic::at(job.data, "a robot policy learns from demonstrations").remedy(remedy));
    } else if let Some(path) = job.options.evaluation.as_ref().filter(|path| is_ready_batch(path) != is_ready) {
        let remedy = message!("give {} a dataset with a dataset, and a batch with a batch", setting("evaluation"));
        return Err(Diagnostic::at(path, "it is not of the same kind as the data").remedy(remedy));
    }
    let mut asked = options::asked(job, saved, is_ready)?;
    let (dropout, apart) = (asked.dropout.map(|rate| rate as f32), job.options.evaluation.as_deref());
    let apart = apart.filter(|_| job.options.share.worker == 0);
    asked.options.train.get_or_insert_default();

    let (settings, mut recipe, training, evaluation);
    if is_ready {
        (settings, recipe) = (model.settings(dropout)?, options::recipe(job.options, saved, 0)?);
        // The window of the batch that is read last is the model's.
        evaluation = apart.map(|path| Examples::ready(path, &mut model, &settings, job.note)).transpose()?;
        training = Examples::ready(job.data, &mut model, &settings, job.note)?;
    } else {
        let data = Arc::new(Demonstrations::open(job.data, &asked.options.keys, job.note)?);
        let frames = data.training_episodes().iter().map(|&episode| data.length(episode)).sum();
        recipe = options::recipe(job.options, saved, frames)?;
        let sampling = robot::adapt(&mut model, &data, &mut asked.options, recipe.seed, job.note)?;
        settings = model.settings(dropout)?;
        let examples = |windows| Examples::recorded(windows, &model, job.tokenizer.map(Arc::as_ref), job.note);
        let other = apart.map(|path| other_dataset(job, path, &asked.options, &data, &sampling, scratch));
        evaluation = other.transpose()?.map(examples).transpose()?;
        training = examples(Windows::new(data, sampling, scratch)?)?;
    }
    (recipe.dropout, recipe.policy) = (settings.dropout.into(), Some(asked));
    Ok(Matched { model, settings, recipe, training, evaluation })
}

/// All the training episodes of a dataset that is given for evaluation, in the units of the one that is learned.
fn other_dataset(
    job: &Job<'_>,
    path: &Path,
    options: &PolicyOptions,
    learned: &Arc<Demonstrations>,
    sampling: &Sampling,
    scratch: &Path,
) -> Result<Windows> {
    let mut keys = options.keys.clone();
    if keys.held_out.replace(1.0).is_none() && !learned.held_out_episodes().is_empty() {
        let cause =
            format!("{} episodes of the data are still held out, and unused", learned.held_out_episodes().len());
        (job.note)(&Diagnostic::note(cause).remedy(message!("{} trains on them too", setting("held_out").to(0))));
    }
    let data = Arc::new(Demonstrations::open(path, &keys, &|_| ())?);
    let [own, wanted] = [&data, learned].map(|it| [it.action_dim(), it.proprio_dim()]);
    if own != wanted {
        let cause = format!("its actions and proprioception have {own:?} numbers, and those of the data {wanted:?}");
        return Err(Diagnostic::at(path, cause).remedy("evaluate on episodes of the same robot"));
    }
    Windows::for_evaluation(data, learned.clone(), sampling.clone(), scratch).at(path)
}

/// A matrix of the trunk and the head's last layer tell models apart, and spare reading the rest.
fn model_fingerprint(job: &Job<'_>) -> Result<Fingerprint> {
    let (stored, mut fingerprint) = (Parameters::stored(job.recognised, job.checkpoint)?, Fingerprint::new());
    let names: Vec<_> = job.recognised.parameters().map(|(name, ..)| name).collect();
    for name in names.iter().rev().take(2).chain(&["blocks.0.mlp.up"]) {
        fingerprint.add(bytemuck::cast_slice(&stored.get(name)?.to_f32()));
    }
    Ok(fingerprint)
}

fn side_files(job: &Job<'_>, model: &FineTune) -> Result<Vec<(String, Vec<u8>)>> {
    let mut files = job.tokenizer_files.files.clone();
    for (name, file) in model.side_files() {
        files.extend(file.contents(name)?);
    }
    Ok(files)
}

/// The largest pass of a run.
struct Pass {
    examples: usize,
    bytes: usize,
    /// The values that the trunk gives for one example.
    outputs: usize,
}

impl Pass {
    /// It has at least one example, and otherwise no more than `most_tokens` or `most_examples`.
    fn plan(
        model: &FineTune,
        settings: &Settings,
        trainer: &Trainer,
        is_trunk_fixed: bool,
        most_tokens: usize,
        most_examples: usize,
    ) -> Result<Self> {
        let (inputs, labels) = model.blank();
        let trunk = |g: &mut dyn Graph, count: usize| {
            let mut zeros = |_: &Instruction| Ok(vec![0.0; model.language_bytes()[1] / size_of::<f32>()].into());
            model.trunk(g, settings, &vec![(0, &inputs); count], &mut zeros)
        };
        let mut counts = Vec::new();
        let alone = trainer.pass_bytes(|g| {
            let Readouts { tokens, counts: own } = trunk(g, 1)?;
            counts = own.concat();
            Ok(tokens)
        })?;
        let (read, width) = (counts.iter().sum::<usize>(), model.width());
        let examples = (most_tokens / if is_trunk_fixed { read } else { model.tokens() }).clamp(1, most_examples);
        let pictures = if is_trunk_fixed { 0 } else { examples.saturating_mul(input_bytes(&inputs)) };
        // Recording a pass takes the memory of its pictures as floats.
        memory::peak_with(pictures.saturating_mul(size_of::<f32>()) as u64, smaller_passes())?;
        let bytes = trainer.pass_bytes(|g| {
            let readouts = match is_trunk_fixed {
                true => Readouts {
                    tokens: g.constant(vec![0.0; examples * read * width], width),
                    counts: vec![counts; examples],
                },
                false => trunk(g, examples)?,
            };
            Ok(model.loss(g, settings, &readouts, &vec![(0, &labels); examples], 1).output)
        })?;
        Ok(Self { examples, bytes: bytes.max(alone) + pictures, outputs: read * width })
    }
}

/// The bytes of an example's frames, and as many again for its goals.
fn input_bytes(inputs: &Inputs) -> usize {
    2 * inputs.frames.iter().flat_map(|frame| frame.inputs.values()).map(|array| array.elements()).sum::<usize>()
}

fn smaller_passes() -> Message {
    message!("lower {} or {}", setting("microbatch_tokens"), setting("image_sizes"))
}

/// The process's peak memory, if the `passes` take so many bytes. Fails if the machine lacks that much.
fn peak(model: &FineTune, state: &TrainState, passes: usize, instructions: usize) -> Result<u64> {
    let (TrainState { trainer, optimizer, .. }, [encoder, encoded]) = (state, model.language_bytes());
    let weights = trainer.frozen_bytes + 2 * trainer.layout.len * size_of::<f32>() + optimizer.bytes();
    let rest = (weights + model.largest_leaf_bytes()).saturating_add(passes);
    let most = match instructions {
        0 => rest,
        1..=ENCODED_AHEAD => rest.max(encoder),
        _ => rest.saturating_add(encoder),
    };
    let remedy = if passes > weights { smaller_passes() } else { message!("use {}", setting("train").to("head")) };
    memory::peak_with(most.saturating_add(instructions * encoded) as u64, remedy)
}
