//! From a recipe to the bindings that make a gin file say the same.

use std::fmt::Debug;

use super::bindings::{Bindings, WEIGHT_DECAY};
use crate::options::TrainOptions;
use crate::recipe::Recipe;
use crate::schedule::Schedule;

const PREAMBLE: &str = "
# Set by `relume train`. Of two bindings, the later counts.
import __main__ as train_script
from t5x import adafactor
from t5x import models
from t5x import trainer
from t5x import utils
";

/// What follows `gin` in the run's file: all in which `options` have made the recipe differ from it.
pub fn bindings(recipe: &Recipe, options: &TrainOptions, gin: &Bindings<'_>) -> String {
    fn number(value: Option<impl Debug>) -> Option<String> {
        value.map(|value| format!("{value:?}"))
    }
    let flag = |value: Option<bool>| value.map(|value| if value { "True" } else { "False" }.to_owned());
    let mut text = String::from(PREAMBLE);
    let mut bind = |name: &str, value: Option<String>| text.extend(value.map(|value| format!("{name} = {value}\n")));

    if let Schedule::Curve(_) = recipe.schedule {
        let own = recipe.schedule.factored(recipe.first_step..recipe.last_step);
        let varying = |value: f64| (own.factors.len() > 1).then(|| value.to_string());
        bind("trainer.Trainer.learning_rate_fn", Some("@utils.create_learning_rate_scheduler()".into()));
        bind("utils.create_learning_rate_scheduler.factors", Some(format!("'{}'", own.describe())));
        bind("utils.create_learning_rate_scheduler.base_learning_rate", number(Some(own.base)));
        bind("utils.create_learning_rate_scheduler.min_learning_rate", number(Some(own.min)));
        bind("utils.create_learning_rate_scheduler.warmup_steps", varying(own.warmup));
        bind("utils.create_learning_rate_scheduler.steps_per_cycle", varying(own.steps_per_cycle));
        bind("utils.create_learning_rate_scheduler.step_offset", varying(own.step_offset));
    }
    if gin.require("EncoderDecoderModel.optimizer_def", &["Adafactor"]).is_err() {
        bind("models.EncoderDecoderModel.optimizer_def", Some("@adafactor.Adafactor()".into()));
    }
    let threshold = number(recipe.clip_norm).unwrap_or_else(|| "None".into());
    bind("adafactor.Adafactor.global_norm_clip_threshold", options.clip_norm.and(Some(threshold)));
    bind(WEIGHT_DECAY, number(options.weight_decay));
    bind("models.EncoderDecoderModel.z_loss", number(options.z_loss));
    bind("models.EncoderDecoderModel.label_smoothing", number(options.label_smoothing));
    bind("network.T5Config.dropout_rate", number(options.dropout));
    bind("train_script.train.random_seed", number(options.seed));
    bind("train/utils.DatasetConfig.batch_size", number(options.batch_size));
    bind("train/utils.DatasetConfig.pack", flag(options.pack));
    bind("train/utils.DatasetConfig.shuffle", flag(options.shuffle));
    let [inputs, targets] = recipe.lengths;
    let lengths =
        options.input_length.or(options.target_length).map(|_| format!("{{'inputs': {inputs}, 'targets': {targets}}}"));
    bind("train/utils.DatasetConfig.task_feature_lengths", lengths);
    text
}
