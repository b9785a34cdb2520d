//! `dataset_statistics.json`: between a robot's units and the model's.

use std::path::PathBuf;

use relume_models::policy::{Facts, Normalization};
use serde_json::{Map, Value};

use crate::{Checkpoint, Error, Result, message, setting};

pub struct Datasets {
    path: PathBuf,
    /// By name, unless it is the one dataset of a fine-tune.
    statistics: Map<String, Value>,
    facts: Facts,
}

/// The statistics of one dataset.
pub struct Dataset<'a> {
    all: &'a Datasets,
    name: Option<&'a str>,
}

/// `value = normalised · spread + centre`, for each number that is scaled at all.
pub struct Scale {
    numbers: Vec<Option<(f32, f32)>>,
    normalization: Normalization,
}

impl Datasets {
    pub fn of(checkpoint: &Checkpoint, facts: &Facts) -> Result<Self> {
        let Some((path, statistics)) = checkpoint.stored.settings.statistics.clone() else {
            return Err(Error::file(checkpoint.about(
                "dataset_statistics.json is missing, and actions have no units without it; it belongs beside config.json",
            )));
        };
        let datasets = Self { path, statistics, facts: facts.clone() };
        if datasets.names().len() <= 1 {
            datasets.choose(None)?.action()?;
        }
        Ok(datasets)
    }

    /// None for a fine-tune.
    pub fn names(&self) -> Vec<&str> {
        let is_bare = ["action", "proprio", "num_transitions"].iter().any(|key| self.statistics.contains_key(*key));
        self.statistics.keys().map(String::as_str).filter(|_| !is_bare).collect()
    }

    /// Never guesses: another robot's statistics give actions that look right and are not.
    pub fn choose(&self, wanted: Option<&str>) -> Result<Dataset<'_>> {
        let names = self.names();
        let list = names.join(", ");
        let fault = match (wanted, &names[..]) {
            (None, [] | [_]) => return Ok(Dataset { all: self, name: names.first().copied() }),
            (None, _) => message!("it has several datasets; choose the robot's with {}: {list}", setting("dataset")),
            (Some(wanted), []) => {
                message!("it has one dataset without a name, and no {wanted:?}; leave out {}", setting("dataset"))
            }
            (Some(wanted), _) => match names.iter().find(|&&name| name == wanted) {
                Some(&name) => return Ok(Dataset { all: self, name: Some(name) }),
                None => message!("it has no dataset {wanted:?}; it has {list}"),
            },
        };
        Err(Error::input(Error::at(&self.path, fault)))
    }
}

impl Dataset<'_> {
    pub fn action(&self) -> Result<Scale> {
        self.scale("action", self.all.facts.action_dim)
    }

    /// That of the array `of`, for which the model has room for `most` numbers.
    pub fn scale(&self, of: &str, most: usize) -> Result<Scale> {
        let Datasets { path, statistics, facts } = self.all;
        let normalization = &facts.normalization;
        let entry = self.name.map_or(statistics.get(of), |name| statistics[name].get(of)).unwrap_or(&Value::Null);
        let fault = |key: &str, cause: String| {
            let dataset = self.name.map(|name| format!("{name}.")).unwrap_or_default();
            Error::at(path, format!("the statistic {dataset}{of}.{key} {cause}"))
        };
        let list = |key: &str, length: Option<usize>| {
            let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from)).map(|number| number as f32);
            let numbers = entry[key].as_array().and_then(|list| list.iter().map(number).collect::<Option<Vec<_>>>());
            match numbers.filter(|numbers| numbers.iter().all(|number| number.is_finite())) {
                None if entry[key].is_null() && matches!(key, "p01" | "p99") => Err(fault(
                    key,
                    "is missing, and the normalization `bounds` needs it; add that percentile of the training data"
                        .into(),
                )),
                None if entry[key].is_null() => {
                    Err(fault(key, "is missing; restore the file that training wrote".into()))
                }
                None => Err(fault(key, "is not a list of finite numbers".into())),
                Some(numbers) if length.map_or((1..=most).contains(&numbers.len()), |n| n == numbers.len()) => {
                    Ok(numbers)
                }
                Some(numbers) => {
                    Err(fault(key, format!("has {} numbers, and not {}", numbers.len(), length.unwrap_or(most))))
                }
            }
        };
        let keys = match normalization {
            Normalization::Normal => ["mean", "std"],
            Normalization::Bounds if facts.percentile_bounds => ["p01", "p99"],
            Normalization::Bounds => ["min", "max"],
        };
        let first = list(keys[0], Some(most).filter(|_| of != "action" && !facts.pads_proprio))?;
        let (second, length) = (list(keys[1], Some(first.len()))?, first.len());
        let mask = if entry["mask"].is_null() { vec![1.0; length] } else { list("mask", Some(length))? };
        let number = |i: usize| match normalization {
            _ if mask[i] == 0.0 || facts.unnormalized.iter().any(|name| name == of) => None,
            Normalization::Normal => Some((first[i], second[i])),
            Normalization::Bounds => Some((first[i].midpoint(second[i]), (second[i] - first[i]) / 2.0)),
        };
        Ok(Scale { numbers: (0..length).map(number).collect(), normalization: *normalization })
    }
}

impl Scale {
    /// How many numbers the dataset has.
    pub fn length(&self) -> usize {
        self.numbers.len()
    }

    /// Numbers beyond the dataset's are padding, and pass as they are.
    pub fn normalise(&self, values: &[f32]) -> Vec<f32> {
        let normalise = |(index, &value): (usize, &f32)| match (self.numbers.get(index), self.normalization) {
            (Some(&Some((centre, spread))), Normalization::Normal) => (value - centre) / (spread + 1e-8),
            (Some(&Some((centre, spread))), Normalization::Bounds) => {
                ((value - centre + spread) / (spread + 0.5e-8) - 1.0).clamp(-1.0, 1.0)
            }
            _ => value,
        };
        values.iter().enumerate().map(normalise).collect()
    }

    /// Each row of `width` in the dataset's units, without the numbers that the dataset lacks.
    pub fn restore(&self, rows: &[f32], width: usize) -> Result<Vec<Vec<f32>>> {
        let restore = |(&value, scale): (&f32, &Option<(f32, f32)>)| {
            scale.map_or(value, |(centre, spread)| value * spread + centre)
        };
        let rows: Vec<Vec<f32>> =
            rows.chunks(width).map(|row| row.iter().zip(&self.numbers).map(restore).collect()).collect();
        if rows.iter().flatten().all(|value| value.is_finite()) {
            Ok(rows)
        } else {
            Err(Error::file("an action overflows in the units of dataset_statistics.json; restore that file"))
        }
    }
}
