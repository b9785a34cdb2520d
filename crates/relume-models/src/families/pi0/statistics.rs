//! `assets/ID/norm_stats.json`: between a robot's units and the model's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use relume_diagnostic::{At, Diagnostic, Result, message, setting};
use relume_formats::Checkpoint;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::contract::{Fields, check, object};

pub const FOLDER: &str = "assets";
pub const FILE: &str = "norm_stats.json";
/// A hub name has two parts, and a dataset's path a few more.
const DEEPEST: usize = 8;
const MOST_FOLDERS: usize = 256;
/// Keeps a spread from zero.
const EPSILON: f64 = 1e-6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Normalization {
    /// To a mean of 0 and a deviation of 1.
    Normal,
    /// From the first and the 99th percentile to -1 and 1, with no clipping.
    Quantile,
}

/// Each asset's file by its ID, or why they cannot be read.
#[derive(Clone, Debug)]
pub struct Statistics(Result<BTreeMap<String, (PathBuf, Fields)>>);

impl Default for Statistics {
    fn default() -> Self {
        Self(Ok(BTreeMap::new()))
    }
}

/// `value = normalised · spread + centre`, for each number.
pub struct Scale(Vec<(f64, f64)>);

pub struct Units {
    pub asset_id: String,
    pub state: Scale,
    pub actions: Scale,
}

impl Statistics {
    pub fn of(checkpoint: &Checkpoint) -> Self {
        let owner = checkpoint.folders.iter().find(|folder| folder.join(FOLDER).is_dir());
        owner.map_or_else(Self::default, |owner| Self(read_all(owner)))
    }

    /// For a fresh model: statistics that change nothing.
    pub fn identity(numbers: usize) -> Self {
        let all = |value: f64| vec![value; numbers];
        let lists = json!({ "mean": all(0.0), "std": all(1.0), "q01": all(-1.0), "q99": all(1.0) });
        let file = object(json!({ "norm_stats": { "state": lists, "actions": lists } }));
        Self(Ok([("identity".into(), (FILE.into(), file))].into()))
    }

    pub fn ids(&self) -> impl Iterator<Item = &str> {
        self.0.iter().flat_map(BTreeMap::keys).map(String::as_str)
    }

    /// Each file's content, by its path below the folder of assets.
    pub fn files(&self) -> Result<Vec<(PathBuf, Value)>> {
        let all = self.0.as_ref().map_err(Diagnostic::clone)?;
        Ok(all.iter().map(|(id, (_, file))| (Path::new(id).join(FILE), file.clone().into())).collect())
    }

    pub fn as_fields(&self) -> Result<Fields> {
        let all = self.0.as_ref().map_err(Diagnostic::clone)?;
        Ok(all.iter().map(|(id, (_, file))| (format!("{FOLDER}/{id}"), file.clone().into())).collect())
    }

    /// The ID that was asked for, or else the only one, or the `usual` one. Another robot's statistics give actions
    /// that look right and are not.
    pub fn choose<'a>(&'a self, asked: Option<&'a str>, usual: Option<&'a str>) -> Result<&'a str> {
        self.0.as_ref().map_err(Diagnostic::clone)?;
        let ids = Vec::from_iter(self.ids());
        let (list, option) = (ids.join(", "), setting("dataset"));
        match (asked, &ids[..]) {
            (_, []) => {
                Err(Diagnostic::file(format!("{FOLDER}/ID/{FILE} is missing, and actions have no units without it"))
                    .remedy(format!(
                        "copy the folder {FOLDER} from the training run's step, and put it beside the weights"
                    )))
            }
            (Some(id), _) if ids.contains(&id) => Ok(id),
            (Some(id), _) => Err(Diagnostic::input(format!("it has no statistics of {id:?}; it has {list}"))),
            (None, &[only]) => Ok(only),
            (None, _) => usual.filter(|usual| ids.contains(usual)).ok_or_else(|| {
                Diagnostic::input(message!("it has several statistics; choose the robot's with {}: {list}", option))
            }),
        }
    }

    /// For a state and an action of these lengths. `id` was chosen.
    pub fn units(&self, id: &str, normalization: Normalization, state: usize, actions: usize) -> Result<Units> {
        let (path, file) = &self.0.as_ref().map_err(Diagnostic::clone)?[id];
        let list = |array: &str, key: &str, length: usize| {
            let found = file.get("norm_stats").map_or(&Value::Null, |all| &all[array][key]);
            let finite = |value: &Value| value.as_f64().filter(|number| number.is_finite());
            let cause = match found.as_array().and_then(|list| list.iter().map(finite).collect::<Option<Vec<_>>>()) {
                // Some were worked out after padding.
                Some(numbers) if numbers.len() >= length => return Ok(numbers[..length].to_vec()),
                Some(numbers) => format!("has {} numbers, and the robot has {length}; check the robot", numbers.len()),
                None if !found.is_null() => "is not a list of finite numbers".into(),
                None => "is missing, and this normalization needs it; use the file that training had".into(),
            };
            Err(Diagnostic::at(path, format!("the statistic {array}.{key} {cause}")))
        };
        let scale = |array, length| -> Result<Scale> {
            let keys = if normalization == Normalization::Normal { ["mean", "std"] } else { ["q01", "q99"] };
            let pairs = list(array, keys[0], length)?.into_iter().zip(list(array, keys[1], length)?);
            let number = |(first, second): (f64, f64)| match normalization {
                Normalization::Normal => (first, second + EPSILON),
                Normalization::Quantile => (first.midpoint(second + EPSILON), (second - first + EPSILON) / 2.0),
            };
            let numbers = Vec::from_iter(pairs.map(number));
            let negative = Diagnostic::at(path, format!("the statistic {array}.{} gives a negative spread", keys[1]));
            check(numbers.iter().all(|&(_, spread)| spread > 0.0), negative).map(|()| Scale(numbers))
        };
        Ok(Units { asset_id: id.into(), state: scale("state", state)?, actions: scale("actions", actions)? })
    }
}

fn read_all(owner: &Path) -> Result<BTreeMap<String, (PathBuf, Fields)>> {
    let root = owner.join(FOLDER);
    let (mut all, mut folders, mut seen) = (BTreeMap::new(), vec![(root.clone(), Vec::new())], 0);
    while let Some((folder, id)) = folders.pop() {
        seen += 1;
        check(seen <= MOST_FOLDERS, Diagnostic::at(&root, format!("it holds over {MOST_FOLDERS} folders")))?;
        for entry in folder.read_dir().at(&folder)? {
            let (path, name) = entry.map(|entry| (entry.path(), entry.file_name())).at(&folder)?;
            if name == FILE {
                relume_formats::check_within(owner, &path)?;
                let file = relume_formats::read_json(&path)?;
                all.insert(if id.is_empty() { ".".into() } else { id.join("/") }, (path, file));
            } else if path.is_dir() && id.len() < DEEPEST && !name.to_string_lossy().starts_with('.') {
                folders.push((path, [&id[..], &[name.to_string_lossy().into_owned()]].concat()));
            }
        }
    }
    Ok(all)
}

impl Scale {
    pub fn normalise(&self, values: &[f64]) -> Vec<f64> {
        values.iter().zip(&self.0).map(|(value, (centre, spread))| (value - centre) / spread).collect()
    }

    /// Without the padding after the robot's numbers.
    pub fn unnormalise(&self, values: &[f32]) -> Vec<f64> {
        values.iter().zip(&self.0).map(|(&value, (centre, spread))| f64::from(value) * spread + centre).collect()
    }
}
