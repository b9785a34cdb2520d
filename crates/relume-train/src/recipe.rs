//! How to train, as a gin file says it. Whatever would change the maths and is not implemented is refused.

use std::ops::Range;

use relume_compute::learn::Loss;
use relume_diagnostic::Result;
use relume_formats::gin::{Gin, Value};

use crate::Checked;
use crate::adafactor::Adafactor;
use crate::schedule::Schedule;

/// The most rows in a batch: far beyond any real one, and still a list that fits in memory.
pub const MOST_ROWS: usize = 1 << 16;
/// T5X counts steps in an i32.
pub const MOST_STEPS: usize = i32::MAX as usize;

/// The macros of T5X's stock files, which count where the binding that would use them is in an included file.
const MACROS: [(&str, &str); 9] = [
    ("T5Config.dropout_rate", "DROPOUT_RATE"),
    ("EncoderDecoderModel.z_loss", "Z_LOSS"),
    ("EncoderDecoderModel.label_smoothing", "LABEL_SMOOTHING"),
    ("EncoderDecoderModel.loss_normalizing_factor", "LOSS_NORMALIZING_FACTOR"),
    ("EncoderDecoderModel.optimizer_def", "OPTIMIZER"),
    ("DatasetConfig.batch_size", "BATCH_SIZE"),
    ("DatasetConfig.task_feature_lengths", "TASK_FEATURE_LENGTHS"),
    ("train.total_steps", "TRAIN_STEPS"),
    ("train.random_seed", "RANDOM_SEED"),
];

/// What a batch's summed loss is divided by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Normaliser {
    Fixed(f64),
    RealTokens,
    PaddedTokens,
    /// Each example's tokens, and then the examples.
    PerSequence,
}

/// The settings that decide a run's numbers.
#[derive(Clone, Debug)]
pub struct Recipe {
    pub(crate) schedule: Schedule,
    pub(crate) optimizer: Adafactor,
    pub(crate) loss: Loss,
    pub(crate) normaliser: Normaliser,
    pub(crate) dropout: f32,
    pub(crate) seed: u64,
    pub(crate) batch_size: usize,
    /// The most tokens of an input, and of a target.
    pub(crate) lengths: [usize; 2],
    pub(crate) packs: bool,
    pub(crate) shuffles: bool,
}

impl Recipe {
    /// What the file leaves out is as in T5X. An error does not name the file.
    pub fn read(gin: &Gin) -> Result<Self> {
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
        Ok(Self {
            schedule: Schedule::read(&gin)?,
            optimizer: Adafactor::read(&gin)?,
            loss: Loss {
                z_loss: gin.number("EncoderDecoderModel.z_loss", 0.0..f32::MAX.into())?.unwrap_or(0.0) as f32,
                label_smoothing: gin.number("EncoderDecoderModel.label_smoothing", 0.0..1.0)?.unwrap_or(0.0) as f32,
            },
            normaliser: normaliser(&gin)?,
            dropout: gin.number("T5Config.dropout_rate", 0.0..1.0)?.unwrap_or(0.1) as f32,
            seed: gin.count("train.random_seed", 0..usize::MAX)?.unwrap_or(0) as u64,
            batch_size: gin.count("DatasetConfig.batch_size", 1..MOST_ROWS + 1)?.unwrap_or(16),
            lengths: gin.lengths()?,
            packs: gin.flag("DatasetConfig.pack")?.unwrap_or(false),
            shuffles: gin.flag("DatasetConfig.shuffle")?.unwrap_or(true),
        })
    }

    /// The rate of the update that starts at `step`.
    pub fn learning_rate(&self, step: u64) -> f64 {
        self.schedule.rate(step)
    }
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

/// Typed access to the bindings that training sees.
pub struct Bindings<'a>(pub &'a Gin);

impl<'a> Bindings<'a> {
    pub fn get(&self, name: &str) -> Option<&'a Value> {
        let by_macro = || self.0.get(MACROS.iter().find(|(binding, _)| *binding == name)?.1);
        self.0.get_in("train", name).or_else(by_macro)
    }

    pub fn options_of(&self, class: &str) -> impl Iterator<Item = (&'a str, &'a Value)> {
        self.0.bindings().filter_map(move |(key, value)| Some((key.strip_prefix(class)?.strip_prefix('.')?, value)))
    }

    /// `None` counts as not bound.
    fn read<T>(&self, name: &str, wanted: &str, read: impl Fn(&'a Value) -> Option<T>) -> Checked<Option<T>> {
        let value = self.get(name).filter(|value| **value != Value::None);
        value.map(|value| read(value).ok_or_else(|| unusable(name, value, wanted))).transpose()
    }

    pub fn number(&self, name: &str, range: Range<f64>) -> Checked<Option<f64>> {
        let wanted = if range.end == 1.0 { "a number from 0 to below 1" } else { "a number in its usual range" };
        self.read(name, wanted, |value| match *value {
            Value::Int(number) => Some(number as f64).filter(|number| range.contains(number)),
            Value::Float(number) => range.contains(&number).then_some(number),
            _ => None,
        })
    }

    pub fn count(&self, name: &str, range: Range<usize>) -> Checked<Option<usize>> {
        self.read(name, &format!("a whole number from {} to {}", range.start, range.end - 1), |value| match *value {
            Value::Int(count) => usize::try_from(count).ok().filter(|count| range.contains(count)),
            _ => None,
        })
    }

    pub fn flag(&self, name: &str) -> Checked<Option<bool>> {
        self.read(name, "True or False", |value| if let Value::Bool(flag) = *value { Some(flag) } else { None })
    }

    pub fn text(&self, name: &str) -> Checked<Option<&'a str>> {
        self.read(name, "a string", |value| if let Value::Text(text) = value { Some(&**text) } else { None })
    }

    /// From a dict such as `{'inputs': 512, 'targets': 114}`.
    pub fn lengths(&self) -> Checked<[usize; 2]> {
        let read = |value: &Value| {
            let text = value.to_string();
            let length = |key: &str| {
                let mut items = text.trim_matches(['{', '}']).split(',').filter_map(|item| item.split_once(':'));
                let (_, length) = items.find(|(name, _)| name.trim().trim_matches(['\'', '"']) == key)?;
                length.trim().parse().ok().filter(|&length| length >= 2)
            };
            Some([length("inputs")?, length("targets")?])
        };
        let wanted = "like {'inputs': 512, 'targets': 114}";
        Ok(self.read("DatasetConfig.task_feature_lengths", wanted, read)?.unwrap_or([512, 512]))
    }

    /// If `name` is bound, it must end in one of these names.
    pub fn require(&self, name: &str, implemented: &[&str]) -> Checked<()> {
        let Some(value) = self.get(name).filter(|value| **value != Value::None) else { return Ok(()) };
        let text = value.to_string();
        let last = text.trim_end_matches(['(', ')', '\'']).rsplit(['.', '/', '@', '\'']).next().unwrap_or_default();
        if implemented.contains(&last) { Ok(()) } else { Err(unimplemented(name, value)) }
    }

    /// Of `class`, only these options may be switched on.
    pub fn refuse_others(&self, class: &str, known: &[&str]) -> Checked<()> {
        let is_on = |value: &Value| !matches!(value, Value::None | Value::Bool(false));
        let other = self.options_of(class).find(|(option, value)| !known.contains(option) && is_on(value));
        other.map_or(Ok(()), |(option, value)| Err(unimplemented(&format!("{class}.{option}"), value)))
    }
}

fn unusable(name: &str, value: &Value, wanted: &str) -> String {
    format!("it sets {name} = {value}, which is not {wanted}; correct it")
}

fn unimplemented(name: &str, value: &Value) -> String {
    format!("it sets {name} = {value}, which relume does not implement; remove that")
}
