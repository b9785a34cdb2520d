//! `dataset_statistics.json`: between a robot's units and the model's.

use std::path::PathBuf;

use relume_diagnostic::{Diagnostic, Result, message, setting};
use relume_formats::Checkpoint;
use serde_json::Value;

use crate::contract::Fields;

pub const STATISTICS: &str = "dataset_statistics.json";

/// The file, or why there is none. It has the statistics of several datasets by name, or bare those of a fine-tune's.
#[derive(Clone, Debug)]
pub struct Statistics(pub Result<(PathBuf, Fields)>);

impl Default for Statistics {
    fn default() -> Self {
        let cause = format!("{STATISTICS} is missing, and actions have no units without it");
        Self(Err(Diagnostic::file(cause).remedy("it belongs beside config.json")))
    }
}

/// How an array was normalised for training.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scheme {
    /// To a mean of 0 and a deviation of 1.
    Normal,
    /// From the two statistics of these names to -1 and 1.
    Bounds([&'static str; 2]),
    None,
}

/// The statistics of one array in one dataset.
pub struct Entry<'a> {
    path: &'a PathBuf,
    /// Its place in the file.
    name: String,
    values: &'a Value,
}

impl Statistics {
    pub fn of(checkpoint: &Checkpoint) -> Self {
        checkpoint.side_json(STATISTICS).transpose().map(Self).unwrap_or_default()
    }

    /// None for a fine-tune.
    pub fn datasets(&self) -> Vec<&str> {
        let Ok((_, all)) = &self.0 else { return Vec::new() };
        let is_bare = ["action", "proprio", "num_transitions"].iter().any(|key| all.contains_key(*key));
        all.keys().map(String::as_str).filter(|_| !is_bare).collect()
    }

    /// Never guesses the dataset: another robot's statistics give actions that look right and are not.
    pub fn entry(&self, dataset: Option<&str>, array: &str) -> Result<Entry<'_>> {
        let ((path, all), names) = (self.0.as_ref().map_err(Diagnostic::clone)?, self.datasets());
        let (list, option) = (names.join(", "), setting("dataset"));
        let entry = |name, values: Option<_>| Ok(Entry { path, name, values: values.unwrap_or(&Value::Null) });
        let fault = match (dataset, &names[..]) {
            (None, []) => return entry(array.into(), all.get(array)),
            (None, &[name]) | (Some(name), _) if names.contains(&name) => {
                return entry(format!("{name}.{array}"), all[name].get(array));
            }
            (None, _) => message!("it has several datasets; choose the robot's with {}: {list}", option),
            (Some(name), []) => message!("it has one dataset without a name, and no {name:?}; leave out {}", option),
            (Some(name), _) => message!("it has no dataset {name:?}; it has {list}"),
        };
        Err(Diagnostic::input(Diagnostic::at(path, fault)))
    }
}

impl Entry<'_> {
    pub fn is_absent(&self) -> bool {
        self.values.is_null()
    }

    /// The model has room for `most` numbers. With `may_be_padded`, the dataset may have fewer.
    pub fn scale(&self, scheme: Scheme, most: usize, may_be_padded: bool) -> Result<Scale> {
        let keys = if let Scheme::Bounds(keys) = scheme { keys } else { ["mean", "std"] };
        let first = self.list(keys[0], if may_be_padded { 1 } else { most }, most)?;
        let length = first.len();
        let second = self.list(keys[1], length, length)?;
        let mask = if self.values["mask"].is_null() { vec![1.0; length] } else { self.list("mask", length, length)? };
        let number = |i: usize| match scheme {
            Scheme::Normal if mask[i] != 0.0 => Some((first[i], second[i])),
            Scheme::Bounds(_) if mask[i] != 0.0 => Some((first[i].midpoint(second[i]), (second[i] - first[i]) / 2.0)),
            _ => None,
        };
        Ok(Scale { numbers: (0..length).map(number).collect(), scheme })
    }

    fn list(&self, key: &str, fewest: usize, most: usize) -> Result<Vec<f32>> {
        let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from)).map(|number| number as f32);
        let finite = |value| number(value).filter(|number| number.is_finite());
        let cause =
            match self.values[key].as_array().and_then(|list| list.iter().map(finite).collect::<Option<Vec<_>>>()) {
                Some(numbers) if (fewest..=most).contains(&numbers.len()) => return Ok(numbers),
                Some(numbers) => format!("has {} numbers, and not {most}", numbers.len()),
                None if !self.values[key].is_null() => "is not a list of finite numbers".into(),
                None if matches!(key, "p01" | "p99") => {
                    "is missing, and the normalization `bounds` needs it; add that percentile of the training data"
                        .into()
                }
                None => "is missing; restore the file that training wrote".into(),
            };
        Err(Diagnostic::at(self.path, format!("the statistic {}.{key} {cause}", self.name)))
    }
}

/// `value = normalised · spread + centre`, for each number that is scaled at all.
pub struct Scale {
    /// The centre and the spread.
    numbers: Vec<Option<(f32, f32)>>,
    scheme: Scheme,
}

impl Scale {
    pub fn identity(length: usize) -> Self {
        Self { numbers: vec![None; length], scheme: Scheme::None }
    }

    /// How many numbers the dataset has.
    pub fn length(&self) -> usize {
        self.numbers.len()
    }

    /// Numbers beyond the dataset's are padding, and pass as they are.
    pub fn normalise(&self, values: &[f32]) -> Vec<f32> {
        let normalise = |(index, &value): (usize, &f32)| match self.numbers.get(index).copied().flatten() {
            Some((centre, spread)) if self.scheme == Scheme::Normal => (value - centre) / (spread + 1e-8),
            Some((centre, spread)) => ((value - centre + spread) / (spread + 0.5e-8) - 1.0).clamp(-1.0, 1.0),
            None => value,
        };
        values.iter().enumerate().map(normalise).collect()
    }

    /// Each row of `width` in the dataset's units, without the numbers that the dataset lacks.
    pub fn unnormalise(&self, rows: &[f32], width: usize) -> Result<Vec<Vec<f32>>> {
        let restore = |(&value, scale): (&f32, &Option<(f32, f32)>)| {
            scale.map_or(value, |(centre, spread)| value * spread + centre)
        };
        let rows: Vec<Vec<f32>> =
            rows.chunks(width).map(|row| row.iter().zip(&self.numbers).map(restore).collect()).collect();
        if rows.iter().flatten().all(|value| value.is_finite()) {
            Ok(rows)
        } else {
            Err(Diagnostic::file(format!("an action overflows in the units of {STATISTICS}"))
                .remedy("restore that file"))
        }
    }
}
