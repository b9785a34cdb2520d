//! Sets up a language model's run that is not T5X's: its method, its recipe and its output.

use std::path::Path;

use relume_compute::Cpu;
use relume_diagnostic::{At, Diagnostic, Result, message, setting};
use relume_formats::Adapter;
use relume_models::export::{Parameters, Role};
use relume_models::training::{Method, Trainable};
use relume_models::{AdapterReport, Factors, Peft};
use serde_json::Map;

use crate::job::{Job, ModelWriter};
use crate::language::Corpus;
use crate::position::Identity;
use crate::quantized_base::{self, quantized_base_note};
use crate::random::Fingerprint;
use crate::recipe::Recipe;
use crate::start::{Prepared, Saved};
use crate::state::TrainState;
use crate::store::{self, Model, Store};
use crate::t5x::Bindings;
use crate::tape::Trainer;

/// A new adapter's `lora_alpha` is this times its rank.
const SCALE: f32 = 2.0;
/// The rates of dropout that a decoder's `config.json` can have.
const DROPOUT_KEYS: [&str; 4] = ["attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop"];

pub fn prepare(
    job: &Job<'_>,
    saved: Option<Saved>,
    scratch: &Path,
    cpu: Cpu,
    writer: Box<dyn ModelWriter>,
) -> Result<Prepared> {
    let mut recipe = recipe(job, saved.as_ref().and_then(|saved| saved.position.recipe.as_ref()))?;
    let model = trainable(job, recipe.seed)?;
    let (store, output) = store(job, &model, &recipe, writer)?;
    let threads = cpu.threads();
    let trainer = Trainer::new(&model, cpu)?;
    let corpus = Corpus::read(job, trainer.facts(), &recipe, threads, scratch, saved.is_some())?;
    if recipe.last_step == 0 {
        recipe.last_step = corpus.usual_steps(&recipe);
    }
    let mut position = job.position(identity(job, &model, &corpus, &recipe)?, saved.as_ref())?;
    position.recipe = Some(recipe.clone());

    let mut state = TrainState::new(trainer, recipe)?;
    let memory_bytes = corpus.load_weights(job, &mut state, &model)?;
    if let Some(saved) = &saved {
        store::restore(&mut state, &saved.path)?;
        state.step = saved.step;
    }
    let prepared = corpus.into_prepared(job, state, store, output, position, memory_bytes);
    Ok(Prepared { optimizer_restored: saved.is_some(), ..prepared })
}

/// The first and the last matrix tell models apart, and spare reading the rest.
fn identity(job: &Job<'_>, model: &Trainable<'_>, corpus: &Corpus, recipe: &Recipe) -> Result<Identity> {
    let (masters, mut fingerprint) = (model.masters(), Fingerprint::new());
    let mut matrices = masters.iter().filter(|master| master.role == Role::Matrix || master.factor.is_some());
    for master in [matrices.next(), matrices.next_back()].into_iter().flatten() {
        let name = master.factor.as_ref().map_or(&master.name, |factor| &factor.of);
        fingerprint.add(bytemuck::cast_slice(&model.parameters().get(name)?.to_f32()));
    }
    let mut overrides = Vec::from_iter(network_overrides(job).map(|(field, value)| format!("{field}={value}")));
    overrides.sort();
    Ok(Identity {
        lora: masters.iter().find(|master| master.factor.as_ref().is_some_and(|own| own.is_a)).map(|a| a.shape[0]),
        quantize: job.options.quantize.map(|to| to.blocks().name().into()),
        overrides,
        ..corpus.identity(fingerprint, recipe)
    })
}

/// The context only limits the lengths, and so may differ from one command to the next.
fn network_overrides<'a>(job: &Job<'a>) -> impl Iterator<Item = &'a (String, String)> + use<'a> {
    job.overrides.iter().filter(|(field, _)| field != "context")
}

/// The recipe, which is the `saved` one of a resumed run, or else the usual one, with what the options say.
fn recipe(job: &Job<'_>, saved: Option<&Recipe>) -> Result<Recipe> {
    let Job { checkpoint, options, .. } = *job;
    let has_encoder = job.is_t5();
    if options.dropout > Some(0.0) && !has_encoder && !job.is_adapter() {
        let remedy = message!("leave out {}, or train an adapter, whose inputs it drops", setting("dropout"));
        return Err(Diagnostic::input("a decoder's own dropout is as its config.json says, or off").remedy(remedy));
    } else if options.span_corruption && !has_encoder {
        let remedy = message!("leave out {}", setting("span_corruption"));
        return Err(Diagnostic::input("a decoder learns text by its next token, and has no sentinels").remedy(remedy));
    } else if options.optimizer.zip(saved).is_some_and(|(kind, saved)| kind != saved.optimizer.kind()) {
        return Err(job.not_the_same(message!("another {}", setting("optimizer"))));
    }
    let mut recipe = saved.cloned().unwrap_or_else(|| Recipe::usual(options, has_encoder, job.is_adapter()));
    if saved.is_none() {
        let settings = &checkpoint.settings;
        let of_gin =
            settings.gin.as_ref().and_then(|gin| Bindings(gin).number("T5Config.dropout_rate", 0.0..1.0).ok()?);
        let rate = |key: &str| settings.config.as_ref()?.get(key)?.as_f64();
        let own = job.recognised.info.dropout_key;
        let is_unmet = |key: &&str| Some(*key) != own && rate(key) > Some(0.0) && options.dropout != Some(0.0);
        if let Some(key) = DROPOUT_KEYS.into_iter().find(is_unmet) {
            let cause = format!("its config.json sets {key}, a dropout that relume does not implement for it");
            let remedy = message!("train without any, with {}", setting("dropout").to(0));
            return Err(Diagnostic::at(&checkpoint.path, cause).remedy(remedy));
        }
        let of_adapter = checkpoint.adapter.as_ref().and_then(|adapter| adapter.config.get("lora_dropout")?.as_f64());
        recipe.dropout = of_gin.or(own.and_then(rate)).unwrap_or(0.0);
        recipe.lora_dropout = of_adapter.unwrap_or(0.0);
    }
    recipe.overrule(options, has_encoder)?;
    if !recipe.is_sound() {
        let remedy = message!("give one with {}", setting("dropout"));
        return Err(Diagnostic::at(&checkpoint.path, "its rate of dropout is not from 0 to below 1").remedy(remedy));
    }
    recipe.end_after(options.steps).map(|()| recipe)
}

fn trainable<'a>(job: &Job<'a>, seed: u64) -> Result<Trainable<'a>> {
    let Job { checkpoint, options, .. } = *job;
    let rank = options.lora.map_or(1, usize::from);
    if let Some(adapter) = AdapterReport::of(checkpoint).filter(|_| options.lora.is_some())
        && adapter.ranks.iter().any(|&own| own != rank)
    {
        return Err(Diagnostic::at(&adapter.path, "this adapter has another rank, and a model takes only one").remedy(
            message!("leave out {} to carry it on, or convert the model first, which merges it", setting("lora")),
        ));
    }
    quantized_base_note(checkpoint, options.quantize).iter().for_each(job.note);
    let method = match job.is_adapter() {
        true => Method::Lora { rank, alpha: SCALE * rank as f32, seed, quantize: options.quantize },
        false => Method::Whole,
    };
    Parameters::stored(job.recognised, checkpoint)
        .and_then(|stored| Trainable::new(stored, method))
        .at(&checkpoint.path)
}

/// How the steps are saved, and what the run's folder is called. Fails if the result could not be written.
fn store(
    job: &Job<'_>,
    model: &Trainable<'_>,
    recipe: &Recipe,
    mut writer: Box<dyn ModelWriter>,
) -> Result<(Store, &'static str)> {
    let mut files = job.tokenizer_files.files.clone();
    if !job.is_adapter() {
        return writer.choose_format().map(|name| (Store::Framework { model: Model::Whole(writer), files }, name));
    }
    files.extend(quantized_base::record(model));
    let masters = model.masters();
    let pairs = masters.iter().filter_map(|a| {
        let factor = a.factor.as_ref().filter(|factor| factor.is_a)?;
        let b = masters.iter().find(|b| b.factor.as_ref().is_some_and(|own| !own.is_a && own.of == factor.of))?;
        Some((
            factor.of.clone(),
            Factors { names: [a.name.clone(), b.name.clone()], rank: a.shape[0], scale: factor.scale },
        ))
    });
    let mut peft = Peft::new(job.recognised, job.checkpoint, pairs.collect()).at(&job.checkpoint.path)?;
    let (base, revision) = job.base;
    peft.config.insert("base_model_name_or_path".into(), base.into());
    peft.config.insert("revision".into(), revision.into());
    peft.config.insert("lora_dropout".into(), recipe.lora_dropout.into());
    let task = if job.is_t5() { "SEQ_2_SEQ_LM" } else { "CAUSAL_LM" };
    peft.config.insert("task_type".into(), task.into());
    let overrides = Map::from_iter(network_overrides(job).map(|(field, value)| (field.clone(), value.as_str().into())));
    if !overrides.is_empty() {
        peft.config.insert(Adapter::OVERRIDES.into(), overrides.into());
    }
    Ok((Store::Framework { model: Model::Adapter(peft), files }, "a PEFT adapter"))
}
