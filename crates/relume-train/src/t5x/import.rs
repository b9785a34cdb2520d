//! From a gin file to a recipe. Whatever would change the maths and is not implemented is refused.

use std::ops::Range;

use relume_diagnostic::{Diagnostic, Result, message, setting};
use relume_formats::gin::{Gin, Value};

use super::bindings::{Bindings, WEIGHT_DECAY, unusable};
use crate::Checked;
use crate::optimizer::{Adafactor, OptimizerSettings};
use crate::options::{MOST_ROWS, TrainOptions};
use crate::recipe::{MOST_STEPS, Normaliser, Recipe};
use crate::schedule::{Curve, FACTORS, Factored, Schedule};

const CLASS: &str = "create_learning_rate_scheduler";
const FINE_TUNING_RATE: f64 = 0.001;
const POSITIVE: Range<f64> = f32::MIN_POSITIVE as f64..f32::MAX as f64;

impl Recipe {
    /// What the file leaves out is as in T5X. What `options` replace is not read. An error does not name the file.
    pub fn from_gin(gin: &Gin, options: &TrainOptions) -> Result<Self> {
        let gin = Bindings(gin);
        gin.require("train.model", &["EncoderDecoderModel"])?;
        gin.require("train.trainer_cls", &["Trainer"])?;
        gin.refuse_others("Trainer", &["learning_rate_fn", "num_microbatches", "weight_metrics_computer"])?;
        let model = ["decode_fn", "input_vocabulary", "output_vocabulary", "module", "optimizer_def"];
        let loss = ["label_smoothing", "loss_normalizing_factor", "z_loss"];
        gin.refuse_others("EncoderDecoderModel", &[&model[..], &loss].concat())?;
        for class in ["MultiHeadDotProductAttention", "MlpBlock"] {
            if let Some((option, _)) = gin.options_of(class).find(|(option, _)| option.ends_with("dropout_rate")) {
                return Err(format!(
                    "it sets {class}.{option}, but only T5Config.dropout_rate is implemented; remove it"
                )
                .into());
            }
        }
        if !options.reset_optimizer {
            gin.require("EncoderDecoderModel.optimizer_def", &["Adafactor"])
                .map_err(|fault| message!("{fault}, or start Adafactor afresh with {}", setting("reset_optimizer")))?;
        }
        let has_schedule = gin.get("Trainer.learning_rate_fn").is_some() || gin.options_of(CLASS).next().is_some();
        let mut recipe = Self {
            first_step: 0,
            last_step: match options.steps {
                Some(_) => 0,
                None => gin.count("train.total_steps", 0..MOST_STEPS + 1)?.unwrap_or(0) as u64,
            },
            schedule: match has_schedule && options.learning_rate.is_none() {
                true => Schedule::T5x(schedule(&gin)?),
                false => Schedule::Curve(Curve::constant(FINE_TUNING_RATE)),
            },
            optimizer: OptimizerSettings::Adafactor(adafactor(&gin)?),
            weight_decay: gin.number(WEIGHT_DECAY, 0.0..POSITIVE.end)?.unwrap_or(0.0),
            clip_norm: gin.number("Adafactor.global_norm_clip_threshold", POSITIVE)?,
            z_loss: gin.number("EncoderDecoderModel.z_loss", 0.0..POSITIVE.end)?.unwrap_or(0.0),
            label_smoothing: gin.number("EncoderDecoderModel.label_smoothing", 0.0..1.0)?.unwrap_or(0.0),
            normaliser: normaliser(&gin)?,
            dropout: gin.number("T5Config.dropout_rate", 0.0..1.0)?.unwrap_or(0.1),
            lora_dropout: 0.0,
            seed: gin.count("train.random_seed", 0..usize::MAX)?.unwrap_or(0) as u64,
            batch_size: gin.count("DatasetConfig.batch_size", 1..MOST_ROWS + 1)?.unwrap_or(16),
            lengths: options
                .input_length
                .zip(options.target_length)
                .map_or_else(|| gin.lengths(), |both| Ok(both.into()))?,
            packs: gin.flag("DatasetConfig.pack")?.unwrap_or(false),
            shuffles: gin.flag("DatasetConfig.shuffle")?.unwrap_or(true),
            policy: None,
        };
        recipe.overrule(options, true).map(|()| recipe)
    }
}

fn schedule(gin: &Bindings<'_>) -> Result<Factored> {
    gin.require("Trainer.learning_rate_fn", &[CLASS])
        .map_err(|fault| message!("{fault}, or pass {}", setting("learning_rate")))?;
    let mut known = vec!["factors"];
    let mut number = |option: &'static str, default: f64, min: f64| {
        known.push(option);
        Ok::<_, Diagnostic>(gin.number(&format!("{CLASS}.{option}"), min..f64::INFINITY)?.unwrap_or(default))
    };
    let names = gin.text(&format!("{CLASS}.factors"))?.unwrap_or("constant * linear_warmup * rsqrt_decay");
    let factor = |name: &str| {
        let unknown = || {
            Diagnostic::file(format!("the rate's factor {:?} is not one of T5X's", name.trim()))
                .remedy(message!("pass {}", setting("learning_rate")))
        };
        FACTORS.into_iter().find(|(known, _)| *known == name.trim()).ok_or_else(unknown)
    };
    let schedule = Factored {
        factors: names.split('*').map(factor).collect::<Result<_>>()?,
        base: number("base_learning_rate", 0.5, 0.0)?,
        warmup: number("warmup_steps", 1000.0, 0.0)?,
        decay_factor: number("decay_factor", 0.5, 0.0)?,
        steps_per_decay: number("steps_per_decay", 20_000.0, 1.0)?,
        steps_per_cycle: number("steps_per_cycle", 100_000.0, 1.0)?,
        step_offset: number("step_offset", 0.0, f64::MIN)?,
        min: number("min_learning_rate", 1e-8, 0.0)?,
    };
    gin.refuse_others(CLASS, &known)?;
    Ok(schedule)
}

fn adafactor(gin: &Bindings<'_>) -> Result<Adafactor> {
    gin.require("Adafactor.logical_factor_rules", &["standard_logical_factor_rules"])?;
    gin.require("Adafactor.dtype_momentum", &["float32"])?;
    let options = [
        "beta1",
        "clipping_threshold",
        "decay_rate",
        "dtype_momentum",
        "epsilon1",
        "epsilon2",
        "factored",
        "global_norm_clip_threshold",
        "learning_rate",
        "logical_factor_rules",
        "max_parameter_scale",
        "min_dim_size_to_factor",
        "multiply_by_parameter_scale",
        "step_offset",
        "weight_decay_rate",
    ];
    gin.refuse_others("Adafactor", &options)?;
    let positive = |name| gin.number(name, POSITIVE);
    let min_dim_size_to_factor = gin.count("Adafactor.min_dim_size_to_factor", 0..usize::MAX)?.unwrap_or(128);
    let clipping = "Adafactor.clipping_threshold";
    Ok(Adafactor {
        min_dim_size_to_factor: gin.flag("Adafactor.factored")?.unwrap_or(true).then_some(min_dim_size_to_factor),
        momentum: gin.number("Adafactor.beta1", 0.0..1.0)?.map(|beta| beta as f32),
        step_offset: gin.number("Adafactor.step_offset", f64::MIN..f64::MAX)?.unwrap_or(0.0),
        decay_rate: gin.number("Adafactor.decay_rate", 0.0..f64::MAX)?.unwrap_or(0.8),
        multiply_by_parameter_scale: gin.flag("Adafactor.multiply_by_parameter_scale")?.unwrap_or(true),
        max_parameter_scale: positive("Adafactor.max_parameter_scale")?,
        epsilon1: positive("Adafactor.epsilon1")?.unwrap_or(1e-30) as f32,
        epsilon2: gin.number("Adafactor.epsilon2", 0.0..f64::MAX)?.unwrap_or(1e-3),
        clipping_threshold: if gin.get(clipping).is_some() { positive(clipping)? } else { Some(1.0) },
        weight_decay: gin.number("Adafactor.weight_decay_rate", 0.0..1.0)?.unwrap_or(0.0) as f32,
    })
}

fn normaliser(gin: &Bindings<'_>) -> Checked<Normaliser> {
    const NAME: &str = "EncoderDecoderModel.loss_normalizing_factor";
    let Some(value @ Value::Text(name)) = gin.get(NAME) else {
        return Ok(Normaliser::Fixed(gin.number(NAME, f64::MIN_POSITIVE..f64::MAX)?.unwrap_or(1.0)));
    };
    if gin.count("Trainer.num_microbatches", 0..usize::MAX)? > Some(1) {
        return Err(format!(
            "{NAME} = {value} is not implemented for each microbatch; remove Trainer.num_microbatches"
        ));
    }
    match &*name.to_uppercase() {
        "NUM_REAL_TARGET_TOKENS" => Ok(Normaliser::RealTokens),
        "NUM_TOTAL_TARGET_TOKENS" => Ok(Normaliser::PaddedTokens),
        "AVERAGE_PER_SEQUENCE" => Ok(Normaliser::PerSequence),
        _ => Err(unusable(NAME, value, "a number or one of T5X's three names")),
    }
}
