//! From `config.json` and the tensors' shapes to the fields of the config.

use regex_lite::Regex;
use relume_diagnostic::Result;
use relume_formats::Checkpoint;
use serde_json::{Map, Value, json};

use super::bins::Bins;
use super::config::{Diffusion, Discrete, Language, Readout};
use super::example::{EXAMPLE_BATCH, Example, Shapes};
use super::naming::{BLOCKS, positions_name, t5_scope};
use super::spec::Spec;
use super::tokenizer::{Encoder, IMAGE, Input, Tokenizer};
use super::training::{FINETUNE_CONFIG, Training};
use super::vision::{Resnet, Stem, StemLayer};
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
        let proprio = shape_of(checkpoint, &positions_name("obs_proprio")).and_then(|shape| shape.get(2).copied());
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
    builder.set("discrete", has("/vocab_proj/"));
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
                "nothing gives the size of what the tokenizer {name} reads; add it to resize_size, depth_resize_size or max_proprio_dim"
            ).into());
        }
        observations.push(tokenizer);
    }
    builder.set("observations", &observations);
    let tasks: Vec<_> =
        model.entries("task_tokenizers").filter(|(name, _)| is_stored(format!("task_{name}"))).collect();
    match tasks[..] {
        [] => builder.set("language", ()),
        [(name, spec)] => language(name, spec, config, checkpoint, builder)?,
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
            let spec = spec.child("encoder")?;
            let imagenet = match &*spec.or("img_norm_type", String::from("default"))? {
                "default" => false,
                "imagenet" => true,
                other => return Err(format!("config.json: the img_norm_type {other:?} is not implemented").into()),
            };
            Ok(Tokenizer { name, inputs, goals, imagenet, encoder: image_encoder(&spec)? })
        }
        "LowdimObsTokenizer" => {
            spec.only(&["obs_keys", "discretize", "n_bins", "bin_type", "low", "high"], &[masks])?;
            let patterns = spec.patterns("obs_keys", &[])?;
            let inputs = patterns.chunks(1).flat_map(|pattern| matching(&example.observations, pattern)).collect();
            let bins = spec.or("discretize", false)?.then_some(bins(spec, "n_bins", "bin_type")?);
            Ok(Tokenizer { name, inputs, goals: Vec::new(), imagenet: false, encoder: Encoder::Numbers { bins } })
        }
        _ => Err(spec.unknown("ImageTokenizer and LowdimObsTokenizer").into()),
    }
}

/// `count` and `kind` are the keys of those two arguments.
fn bins(spec: &Spec<'_>, count: &str, kind: &str) -> Result<Bins> {
    let range = match &*spec.or(kind, String::from("uniform"))? {
        "uniform" => Some([spec.or("low", 0.0)?, spec.or("high", 1.0)?]),
        "normal" => None,
        other => return Err(format!("config.json: the {kind} {other:?} is not implemented").into()),
    };
    Ok(Bins { count: spec.or(count, 256)?, range })
}

fn image_encoder(spec: &Spec<'_>) -> Result<Encoder> {
    let only = |known: &[&str]| spec.only(&[known, &["img_norm_type"]].concat(), &[("use_film", json!(false))]);
    let class = spec.class.to_owned();
    match spec.class {
        "SmallStem16" | "SmallStem32" | "SmallStem" => {
            only(&["features", "num_features", "strides", "padding", "kernel_sizes", "patch_size"])?;
            let features = spec.or("features", vec![32, 96, 192, 384])?;
            let kernels = spec.or("kernel_sizes", vec![3; 4])?;
            let (strides, paddings) = (spec.or("strides", vec![2; 4])?, spec.or("padding", vec![1; 4])?);
            let layer = |(((features, kernel), stride), padding)| StemLayer { features, kernel, stride, padding };
            Ok(Encoder::Stem(Stem {
                class,
                layers: features.into_iter().zip(kernels).zip(strides).zip(paddings).map(layer).collect(),
                patch: spec.or("patch_size", if spec.class == "SmallStem16" { 16 } else { 32 })? / 16,
                features: spec.or("num_features", 512)?,
            }))
        }
        "PatchEncoder" => {
            only(&["patch_size", "num_features"])?;
            let (patch, features) = (spec.or("patch_size", 32)?, spec.or("num_features", 512)?);
            Ok(Encoder::Stem(Stem { class, layers: Vec::new(), patch, features }))
        }
        "ResNet26FILM" if spec.or("use_film", true)? => {
            Err("config.json: FiLM, which a ResNet26FILM uses, is not implemented".into())
        }
        "ViTResnet" | "ResNet26FILM" => {
            only(&["width", "num_layers"])?;
            let stages = spec.or("num_layers", if spec.class == "ViTResnet" { Vec::new() } else { vec![2; 4] })?;
            Ok(Encoder::Resnet(Resnet { class, features: (64.0 * spec.or("width", 1.0)?) as usize, stages }))
        }
        _ => Err(spec.unknown("SmallStem16, SmallStem32, PatchEncoder and ViTResnet").into()),
    }
}

fn language(
    name: &str,
    spec: &Value,
    config: &Map<String, Value>,
    checkpoint: Option<&Checkpoint>,
    builder: &mut ConfigBuilder<'_>,
) -> Result<()> {
    let spec = Spec::new(format!("model.task_tokenizers.{name}"), spec)?;
    if spec.class != "LanguageTokenizer" {
        return Err(spec.unknown("only LanguageTokenizers").into());
    }
    spec.only(&["encoder", "finetune_encoder"], &[("proper_pad_mask", json!(true))])?;
    let model = spec.or("encoder", String::new())?;
    if !model.contains("t5") {
        return Err("config.json: a language encoder other than a T5 within the model is not implemented".into());
    }
    let processor = &config.get("text_processor").unwrap_or(&Value::Null)["kwargs"];
    let (tokens, encoder) = match checkpoint {
        Some(checkpoint) => {
            let positions = shape_of(checkpoint, &positions_name(&format!("task_{name}")));
            let tokens = positions.and_then(|shape| shape.get(1).copied());
            (
                tokens.ok_or("the language's positions have no shape")?,
                Some(EncoderSizes::of_flax(checkpoint, &t5_scope(name))?),
            )
        }
        // HFTokenizer's own default.
        None => (
            Spec::bare("tokenizer_kwargs", &processor["tokenizer_kwargs"]).or("max_length", 64)?,
            EncoderSizes::published(&model),
        ),
    };
    let tokenizer = processor["tokenizer_name"].as_str().map(|name| match name {
        // These have moved since Octo was trained.
        "t5-small" | "t5-base" | "t5-large" | "t5-3b" | "t5-11b" => format!("google-t5/{name}"),
        _ => name.into(),
    });
    let language = Language { name: name.into(), tokens, tokenizer, encoder: encoder.unwrap_or(EncoderSizes::BASE) };
    match encoder {
        Some(_) => builder.set("language", language),
        None => {
            builder.assume("language", language, format!("with t5-base's sizes, as those of {model} are not known"))
        }
    }
    Ok(())
}

fn head(spec: &Spec<'_>, builder: &mut ConfigBuilder<'_>) -> Result<()> {
    const SHARED: [&str; 5] = ["readout_key", "action_horizon", "pred_horizon", "action_dim", "use_map"];
    const OF_DIFFUSION: [&str; 9] = [
        "max_action",
        "loss_type",
        "diffusion_steps",
        "time_dim",
        "hidden_dim",
        "num_blocks",
        "use_layer_norm",
        "n_diffusion_samples",
        "dropout_rate",
    ];
    let only = |known: &[&str]| spec.only(&[&SHARED, known].concat(), &[]);
    let horizon: usize = spec.or("action_horizon", spec.or("pred_horizon", 1)?)?;
    let action_dim: usize = spec.or("action_dim", 7)?;
    let (mut diffusion, mut discrete) = (None, None);
    match spec.class {
        "L1ActionHead" | "MSEActionHead" | "ContinuousActionHead" => only(&["max_action", "loss_type"])?,
        "DiffusionActionHead" => {
            only(&OF_DIFFUSION)?;
            diffusion = Some(Diffusion {
                steps: spec.or("diffusion_steps", 20)?,
                time_dim: spec.or("time_dim", 32)?,
                hidden: spec.or("hidden_dim", 256)?,
                blocks: spec.or("num_blocks", 3)?,
                layer_norm: spec.or("use_layer_norm", true)?,
            });
        }
        "DiscreteActionHead" | "TokenPerDimActionHead" => {
            only(&["token_per", "vocab_size", "normalization_type"])?;
            // Octo 1.0 calls the horizon `pred_horizon` here too.
            let tokens = match &*spec.or("token_per", String::from("action_dim_and_action_horizon"))? {
                "" => 1,
                "action_horizon" | "pred_horizon" => horizon,
                "action_dim_and_action_horizon" | "action_dim_and_pred_horizon" => horizon.saturating_mul(action_dim),
                other => return Err(format!("config.json: the token_per {other:?} is not implemented").into()),
            };
            discrete = Some(Discrete { tokens, bins: bins(spec, "vocab_size", "normalization_type")? });
        }
        _ => {
            let known = "DiffusionActionHead, L1ActionHead, MSEActionHead, ContinuousActionHead and DiscreteActionHead";
            return Err(spec.unknown(known).into());
        }
    }
    builder.set("readout_key", spec.need::<String>("readout_key")?);
    builder.set("attention_pooling", spec.or("use_map", matches!(spec.class, "L1ActionHead" | "MSEActionHead"))?);
    builder.set("diffusion", diffusion);
    builder.set("discrete", discrete);
    builder.set("temperature", 1.0);
    builder.set("horizon", horizon);
    builder.set("action_dim", action_dim);
    builder.set("max_action", spec.or("max_action", 5.0)?);
    Ok(())
}
