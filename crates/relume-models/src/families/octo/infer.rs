//! From `config.json` and the tensors' shapes to the fields of the config.

use regex_lite::Regex;
use relume_diagnostic::Result;
use relume_formats::Checkpoint;
use serde_json::{Map, Value, json};

use super::config::{Diffusion, IMAGE, Language, Readout};
use super::example::{EXAMPLE_BATCH, Example, Shapes};
use super::naming::{BLOCKS, positions_name, t5_scope};
use super::spec::Spec;
use super::tokenizer::{Bins, Encoder, Input, Stem, StemLayer, Tokenizer};
use super::training::{FINETUNE_CONFIG, Training};
use crate::contract::{ConfigBuilder, count_layers, shape_of};
use crate::families::t5::EncoderSizes;

pub fn from_checkpoint(checkpoint: &Checkpoint, builder: &mut ConfigBuilder<'_>) -> Result<()> {
    let Some(config) = checkpoint.settings.config.as_ref().filter(|config| config.contains_key("model")) else {
        describe_by_names(checkpoint, builder);
        return Err("Octo's config.json is missing; it belongs in the model's folder, beside the steps".into());
    };
    let finetune = checkpoint.side_json(FINETUNE_CONFIG)?;
    let training = Training { config, finetune: finetune.as_ref().map(|(_, settings)| settings) };
    let Some(batch) = &checkpoint.side_arrays(EXAMPLE_BATCH)? else {
        let proprio = shape_of(checkpoint, &[&positions_name("obs_proprio")]).and_then(|shape| shape.get(2).copied());
        let example =
            Example::of_config(training, proprio).map_err(|cause| format!("{cause}; restore example_batch.msgpack"))?;
        read(training, &example, Some(checkpoint), builder)?;
        let because = "with the image sizes of config.json, as example_batch.msgpack is missing";
        builder.assume("window", example.window, because);
        return Ok(());
    };
    read(training, &Example::of_batch(batch)?, Some(checkpoint), builder)
}

/// What a manifest shows.
fn describe_by_names(checkpoint: &Checkpoint, builder: &mut ConfigBuilder<'_>) {
    let groups = |kind: &str| -> Vec<&str> {
        let names = checkpoint.parameters().filter_map(|tensor| tensor.name.strip_prefix("octo_transformer/"));
        names.filter_map(|name| name.strip_prefix(kind)?.strip_suffix("_pos_embedding")).collect()
    };
    let has = |part: &str| checkpoint.parameters().any(|tensor| tensor.name.contains(part));
    builder.set("layers", count_layers(checkpoint, &format!("{BLOCKS}/encoderblock_")));
    builder.set("observations", groups("obs_"));
    builder.set("language", groups("task_"));
    builder.set("readouts", groups("readout_"));
    builder.set("attention_pooling", has("/map_head/"));
    builder.set("diffusion", has("/diffusion_model/"));
}

/// Without a checkpoint, the model is a fresh one that has every tokenizer whose input is in `example`.
pub fn read(
    training: Training<'_>,
    example: &Example,
    checkpoint: Option<&Checkpoint>,
    builder: &mut ConfigBuilder,
) -> Result<()> {
    let config = training.config;
    let arguments = config.get("model").unwrap_or(&Value::Null);
    let (model, transformer) =
        (Spec::bare("model", arguments), Spec::bare("model.transformer_kwargs", &arguments["transformer_kwargs"]));
    const PARTS: [&str; 5] = ["observation_tokenizers", "task_tokenizers", "heads", "readouts", "transformer_kwargs"];
    const SETTINGS: [&str; 4] = ["token_embedding_size", "max_horizon", "repeat_task_tokens", "use_correct_attention"];
    model.only(&[&PARTS[..], &SETTINGS].concat(), &[])?;
    transformer.only(
        &["num_layers", "mlp_dim", "num_attention_heads", "dropout_rate", "attention_dropout_rate"],
        &[("add_position_embedding", json!(false))],
    )?;
    builder.set("width", model.need::<usize>("token_embedding_size")?);
    builder.set("layers", transformer.need::<usize>("num_layers")?);
    builder.set("heads", transformer.need::<usize>("num_attention_heads")?);
    builder.set("hidden", transformer.need::<usize>("mlp_dim")?);
    builder.set("window", example.window);
    builder.set("max_window", model.need::<usize>("max_horizon")?);
    builder.set("repeat_task_tokens", model.or("repeat_task_tokens", false)?);
    let correct_attention = model.or("use_correct_attention", false)?;
    builder.set("correct_attention", correct_attention);

    // A tokenizer whose input was missing in training is listed, but has no parameters.
    let is_stored =
        |group: String| checkpoint.is_none_or(|checkpoint| checkpoint.get(&positions_name(&group)).is_some());
    let mut observations = Vec::new();
    for (name, spec) in model.entries("observation_tokenizers").filter(|(name, _)| is_stored(format!("obs_{name}"))) {
        let tokenizer = tokenizer(name, &Spec::new(format!("model.observation_tokenizers.{name}"), spec)?, example)?;
        if checkpoint.is_none() && tokenizer.inputs.is_empty() {
            return Err(format!(
                "nothing gives the size of what the tokenizer {name} reads; add it to resize_size, or set max_proprio_dim"
            ).into());
        }
        observations.push(tokenizer);
    }
    builder.set("observations", &observations);
    let tasks: Vec<_> =
        model.entries("task_tokenizers").filter(|(name, _)| is_stored(format!("task_{name}"))).collect();
    match tasks[..] {
        [] => builder.set("language", ()),
        [(name, spec)] => builder.set("language", language(name, spec, config, checkpoint)?),
        _ => return Err("config.json: more than one task tokenizer is not implemented".into()),
    }
    let tokens = Spec::bare("model.readouts", &arguments["readouts"]);
    let readouts =
        model.entries("readouts").map(|(name, _)| Ok(Readout { name: name.clone(), tokens: tokens.need(name)? }));
    builder.set("readouts", readouts.collect::<Result<Vec<_>>>()?);

    head(&Spec::new("model.heads.action".into(), &arguments["heads"]["action"])?, builder)?;
    let is_1_0 = !correct_attention && !example.is_from_1_5;
    let inputs = observations.iter().flat_map(|tokenizer| &tokenizer.inputs);
    let cameras: Vec<_> = inputs.filter_map(|input| input.name.strip_prefix(IMAGE)).collect();
    training.read_scaling(is_1_0, builder);
    training.read_crops(&cameras, is_1_0, !correct_attention, builder);
    builder.set("threefry_partitionable", false);
    Ok(())
}

/// In the order of their names.
fn matching(shapes: &Shapes, patterns: &[Regex]) -> Vec<Input> {
    let matches = shapes.iter().filter(|(name, _)| patterns.iter().any(|pattern| pattern.is_match(name)));
    matches.map(|(name, shape)| Input { name: name.clone(), shape: shape.clone() }).collect()
}

fn tokenizer(name: &str, spec: &Spec<'_>, example: &Example) -> Result<Tokenizer> {
    let (name, masks) = (name.to_owned(), ("proper_pad_mask", json!(true)));
    match spec.class {
        "ImageTokenizer" => {
            spec.only(
                &["encoder", "obs_stack_keys", "task_stack_keys", "num_tokens", "conditioning_type"],
                &[masks, ("use_token_learner", json!(false)), ("task_film_keys", json!([]))],
            )?;
            let inputs = matching(&example.observations, &spec.patterns("obs_stack_keys", &["image_.*", "depth_.*"])?);
            // An observation without a goal of its name gets a black one.
            let candidates = example.observations.clone().into_iter().chain(example.goals.clone()).collect();
            let goals = matching(&candidates, &spec.patterns("task_stack_keys", &[])?);
            Ok(Tokenizer { name, inputs, goals, encoder: Encoder::Stem(stem(&spec.child("encoder")?)?) })
        }
        "LowdimObsTokenizer" => {
            spec.only(&["obs_keys", "discretize", "n_bins", "bin_type", "low", "high"], &[masks])?;
            let patterns = spec.patterns("obs_keys", &[])?;
            let inputs = patterns.chunks(1).flat_map(|pattern| matching(&example.observations, pattern)).collect();
            let range = match &*spec.or("bin_type", String::from("uniform"))? {
                "uniform" => Some([spec.or("low", 0.0)?, spec.or("high", 1.0)?]),
                "normal" => None,
                other => return Err(format!("config.json: the bin_type {other:?} is not implemented").into()),
            };
            let bins = spec.or("discretize", false)?.then_some(Bins { count: spec.or("n_bins", 256)?, range });
            Ok(Tokenizer { name, inputs, goals: Vec::new(), encoder: Encoder::Numbers { bins } })
        }
        _ => Err(spec.unknown("ImageTokenizer and LowdimObsTokenizer").into()),
    }
}

fn stem(spec: &Spec<'_>) -> Result<Stem> {
    let patch_size = match spec.class {
        "SmallStem16" => 16,
        "SmallStem32" | "SmallStem" => 32,
        _ => return Err(spec.unknown("SmallStem16 and SmallStem32").into()),
    };
    spec.only(
        &["features", "num_features", "strides", "padding", "kernel_sizes", "patch_size"],
        &[("use_film", json!(false)), ("img_norm_type", json!("default"))],
    )?;
    let (features, kernels) = (spec.or("features", vec![32, 96, 192, 384])?, spec.or("kernel_sizes", vec![3; 4])?);
    let (strides, paddings) = (spec.or("strides", vec![2; 4])?, spec.or("padding", vec![1; 4])?);
    let layer = |(((features, kernel), stride), padding)| StemLayer { features, kernel, stride, padding };
    Ok(Stem {
        class: spec.class.into(),
        layers: features.into_iter().zip(kernels).zip(strides).zip(paddings).map(layer).collect(),
        patch: spec.or("patch_size", patch_size)? / 16,
        features: spec.or("num_features", 512)?,
    })
}

fn language(
    name: &str,
    spec: &Value,
    config: &Map<String, Value>,
    checkpoint: Option<&Checkpoint>,
) -> Result<Language> {
    let spec = Spec::new(format!("model.task_tokenizers.{name}"), spec)?;
    if spec.class != "LanguageTokenizer" {
        return Err(spec.unknown("only LanguageTokenizers").into());
    }
    spec.only(&["encoder", "finetune_encoder"], &[("proper_pad_mask", json!(true))])?;
    if !spec.or("encoder", String::new())?.contains("t5") {
        return Err("config.json: a language encoder other than a T5 within the model is not implemented".into());
    }
    let processor = &config.get("text_processor").unwrap_or(&Value::Null)["kwargs"];
    let (tokens, encoder) = match checkpoint {
        Some(checkpoint) => {
            let positions = shape_of(checkpoint, &[&positions_name(&format!("task_{name}"))]);
            let tokens = positions.and_then(|shape| shape.get(1).copied());
            (
                tokens.ok_or("the language's positions have no shape")?,
                EncoderSizes::of_flax(checkpoint, &t5_scope(name))?,
            )
        }
        // HFTokenizer's own default.
        None => {
            (Spec::bare("tokenizer_kwargs", &processor["tokenizer_kwargs"]).or("max_length", 64)?, EncoderSizes::BASE)
        }
    };
    let tokenizer = processor["tokenizer_name"].as_str().map(|name| match name {
        // These have moved since Octo was trained.
        "t5-small" | "t5-base" | "t5-large" | "t5-3b" | "t5-11b" => format!("google-t5/{name}"),
        _ => name.into(),
    });
    Ok(Language { name: name.into(), tokens, tokenizer, encoder })
}

fn head(spec: &Spec<'_>, builder: &mut ConfigBuilder<'_>) -> Result<()> {
    const SHARED: [&str; 7] =
        ["readout_key", "action_horizon", "pred_horizon", "action_dim", "max_action", "use_map", "loss_type"];
    const OF_DIFFUSION: [&str; 7] = [
        "diffusion_steps",
        "time_dim",
        "hidden_dim",
        "num_blocks",
        "use_layer_norm",
        "n_diffusion_samples",
        "dropout_rate",
    ];
    let (pools, diffuses) = match spec.class {
        "L1ActionHead" | "MSEActionHead" => (true, false),
        "ContinuousActionHead" => (false, false),
        "DiffusionActionHead" => (false, true),
        _ => {
            return Err(spec
                .unknown("DiffusionActionHead, L1ActionHead, MSEActionHead and ContinuousActionHead")
                .into());
        }
    };
    spec.only(&[&SHARED[..], if diffuses { &OF_DIFFUSION } else { &[] }].concat(), &[])?;
    let diffusion = Diffusion {
        steps: spec.or("diffusion_steps", 20)?,
        time_dim: spec.or("time_dim", 32)?,
        hidden: spec.or("hidden_dim", 256)?,
        blocks: spec.or("num_blocks", 3)?,
        layer_norm: spec.or("use_layer_norm", true)?,
    };
    builder.set("readout_key", spec.need::<String>("readout_key")?);
    builder.set("attention_pooling", spec.or("use_map", pools)?);
    builder.set("diffusion", diffuses.then_some(diffusion));
    builder.set("horizon", spec.or::<usize>("action_horizon", spec.or("pred_horizon", 1)?)?);
    builder.set("action_dim", spec.or::<usize>("action_dim", 7)?);
    builder.set("max_action", spec.or("max_action", 5.0)?);
    Ok(())
}
