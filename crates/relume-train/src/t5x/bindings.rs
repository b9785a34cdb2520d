//! Typed access to a gin file.

use std::ops::Range;

use relume_formats::gin::{Gin, Value};

use crate::Checked;

/// T5X has no decay of matrices alone, and passes over a macro that nothing uses.
pub const WEIGHT_DECAY: &str = "RELUME_WEIGHT_DECAY";

/// The macros of T5X's stock files, which count where the binding that would use them is in an included file.
const MACROS: [(&str, &str); 10] = [
    (WEIGHT_DECAY, WEIGHT_DECAY),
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

/// The bindings that training sees.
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

pub fn unusable(name: &str, value: &Value, wanted: &str) -> String {
    format!("it sets {name} = {value}, which is not {wanted}; correct it")
}

fn unimplemented(name: &str, value: &Value) -> String {
    format!("it sets {name} = {value}, which relume does not implement; remove that")
}
