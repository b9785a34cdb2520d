//! What a dataset's description says of one key.

use relume_diagnostic::{Diagnostic, Result};
use serde::Serialize;

/// One key of a dataset.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Feature {
    /// Its whole name, such as `steps/observation/image_0` or `observation.state`.
    #[serde(skip)]
    pub key: String,
    /// As the format spells it: `float32`, `uint8`, `string`, `video` and so on.
    pub dtype: String,
    /// The shape of one step. A size that varies is -1.
    pub shape: Vec<i64>,
    /// How it is read.
    #[serde(skip)]
    pub kind: FeatureKind,
    /// The names of its numbers, if it has them.
    #[serde(skip)]
    pub names: Vec<String>,
    /// Whether it has a value for each step, and not one for the episode.
    #[serde(skip)]
    pub is_per_step: bool,
    /// False for LeRobot's `task`, which is looked up by `task_index`.
    #[serde(skip)]
    pub is_stored: bool,
}

/// How a key is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FeatureKind {
    /// Floats, integers or booleans of a fixed shape.
    Numbers,
    /// One string.
    Text,
    /// A picture, or a frame of a video.
    Picture,
    /// It is listed, and cannot be read.
    Unsupported,
}

impl Feature {
    /// A stored key with a value for each step. One that holds no numbers, or too many, cannot be read.
    pub(super) fn new(key: &str, dtype: &str, shape: Vec<i64>, kind: FeatureKind) -> Self {
        let (key, dtype) = (key.into(), dtype.into());
        let mut feature = Self { key, dtype, shape, kind, names: Vec::new(), is_per_step: true, is_stored: true };
        if kind == FeatureKind::Numbers && feature.size() == 0 {
            feature.kind = FeatureKind::Unsupported;
        }
        feature
    }

    /// The numbers in one step. It is 0 if that varies, or is beyond the limit.
    pub fn size(&self) -> usize {
        let size = self.shape.iter().try_fold(1usize, |size, &axis| size.checked_mul(axis.try_into().ok()?));
        size.filter(|&size| size <= super::MOST_NUMBERS).unwrap_or(0)
    }

    /// The last part of its key.
    pub(crate) fn leaf(&self) -> &str {
        self.key.rsplit(['/', '.']).next().unwrap_or_default()
    }
}

pub(super) fn find<'a>(features: &'a [Feature], name: &str) -> Result<&'a Feature> {
    let under = |prefix| features.iter().find(|it| it.key.strip_prefix(prefix) == Some(name));
    if let Some(feature) = ["", "steps/", "steps/observation/"].into_iter().find_map(under) {
        return Ok(feature);
    }
    let ends_so = |it: &&Feature| it.key.strip_suffix(name).is_some_and(|start| start.ends_with(['/', '.']));
    match features.iter().filter(ends_so).collect::<Vec<_>>()[..] {
        [feature] => Ok(feature),
        [] => Err(Diagnostic::input(format!("it has no key {name:?}; it has {}", list(features)))),
        ref several => Err(Diagnostic::input(format!("{name:?} could be any of {}", list(several.iter().copied())))),
    }
}

/// Their keys, for a message.
pub(crate) fn list<'a>(features: impl IntoIterator<Item = &'a Feature>) -> String {
    let keys: Vec<_> = features.into_iter().map(|feature| &*feature.key).collect();
    if keys.is_empty() { "none".into() } else { keys.join(", ") }
}
