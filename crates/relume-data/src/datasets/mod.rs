//! Robot datasets as they were recorded: episodes of steps, read one episode at a time.

mod feature;
#[cfg(feature = "parquet")]
mod lerobot;
mod pictures;
mod rlds;
#[cfg_attr(not(feature = "parquet"), allow(dead_code))]
mod video;

use std::ops::Range;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use relume_diagnostic::{At, Diagnostic, Result};
use serde::Serialize;

pub(crate) use self::feature::list;
pub use self::feature::{Feature, FeatureKind};
pub use self::pictures::Pictures;
pub use self::video::set_bundled_ffmpeg;

const LEROBOT_INFO: &str = "meta/info.json";
/// The most steps in an episode, and episodes in a dataset.
const MOST_COUNT: usize = 1 << 24;
/// The most numbers of one key in one episode or file.
const MOST_NUMBERS: usize = 1 << 28;

/// Whether a folder holds an RLDS or a LeRobot dataset.
pub fn is_dataset(path: &Path) -> bool {
    path.join(LEROBOT_INFO).exists() || !rlds::find(path).is_empty()
}

/// An RLDS or a LeRobot dataset. Opening it reads only its description.
pub struct Dataset {
    path: PathBuf,
    info: DatasetInfo,
    reader: Box<dyn Reader>,
}

/// What a dataset says of itself.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DatasetInfo {
    /// `rlds` or `lerobot`.
    pub format: &'static str,
    /// LeRobot's version of the format, or an RLDS dataset's own.
    pub version: String,
    /// An RLDS dataset's name.
    pub name: Option<String>,
    /// LeRobot's `robot_type`.
    pub robot: Option<String>,
    /// The steps in a second, which RLDS does not record.
    pub fps: Option<f64>,
    /// How many episodes all the splits have. They are numbered from 0.
    pub episodes: usize,
    /// In the order of the dataset's description.
    pub splits: Vec<Split>,
    /// What an episode holds.
    pub features: Vec<Feature>,
}

/// A named run of episodes.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Split {
    /// Such as `train` or `val`.
    pub name: String,
    /// Their numbers.
    pub episodes: Range<usize>,
}

/// The keys of an episode that were asked for.
#[derive(Debug)]
#[non_exhaustive]
pub struct Recording {
    /// How many steps it has.
    pub steps: usize,
    /// By key, in the order in which they were asked for.
    pub columns: IndexMap<String, Column>,
}

/// The values of one key, step after step.
#[derive(Debug)]
pub enum Column {
    /// Each step's numbers in C order.
    Floats(Vec<f64>),
    /// Each step's integers in C order. Booleans are 0 and 1.
    Integers(Vec<i64>),
    /// One for each step.
    Texts(Vec<String>),
    /// One for each step, not yet decoded.
    Pictures(Pictures),
}

impl Column {
    /// Its numbers, of which texts and pictures have none.
    pub fn into_floats(self) -> Vec<f64> {
        match self {
            Self::Floats(values) => values,
            Self::Integers(values) => values.into_iter().map(|value| value as f64).collect(),
            Self::Texts(_) | Self::Pictures(_) => Vec::new(),
        }
    }
}

/// A format's way to an episode's values.
trait Reader: Send + Sync {
    /// Each column has a value of its feature's shape for every step, or one if the feature is the episode's.
    fn read(&self, episode: usize, features: &[&Feature]) -> Result<Recording>;
}

impl Dataset {
    /// `path` is a LeRobot dataset's root, or an RLDS folder at any level from the data directory to the version.
    pub fn open(path: &Path) -> Result<Self> {
        path.metadata().at(path)?;
        let (info, reader) = if path.join(LEROBOT_INFO).exists() { lerobot::open(path)? } else { rlds::open(path)? };
        Ok(Self { path: path.into(), info, reader })
    }

    /// As it was given.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What it says of itself.
    pub fn info(&self) -> &DatasetInfo {
        &self.info
    }

    /// The feature with this key, or with a key that ends in this name, as `steps/observation/image_0` does in `image_0`.
    pub fn feature(&self, name: &str) -> Result<&Feature> {
        feature::find(&self.info.features, name).at(&self.path)
    }

    /// Reads these keys of an episode.
    pub fn read(&self, episode: usize, keys: &[&str]) -> Result<Recording> {
        let count = self.info.episodes;
        if episode >= count {
            return Err(Diagnostic::input(format!("the dataset has {count} episodes, and no episode {episode}")));
        }
        let features = keys.iter().map(|key| self.feature(key)).collect::<Result<Vec<_>>>()?;
        if let Some(Feature { key, dtype, shape, .. }) = features.iter().find(|it| it.kind == FeatureKind::Unsupported)
        {
            return Err(Diagnostic::at(&self.path, format!("{key} is {dtype} of shape {shape:?}, which is not read")));
        }
        self.reader.read(episode, &features)
    }
}

/// Joins a name from a dataset's description to its folder, unless it would lead out of it.
fn inside(folder: &Path, name: &str) -> Result<PathBuf> {
    relume_formats::inside(folder, name)
        .map_err(|_| Diagnostic::at(folder, format!("it names the file {name:?}, which is outside the dataset")))
}

/// The error for an episode whose key does not fit the dataset's description.
fn mismatch(path: &Path, episode: usize, feature: &Feature, found: &str) -> Diagnostic {
    let Feature { key, dtype, shape, .. } = feature;
    Diagnostic::at(path, format!("in episode {episode}, {key} {found}, but it is described as {dtype} {shape:?}"))
        .remedy("every episode must have the same shapes; mend that one or remove it")
}

#[cfg(not(feature = "parquet"))]
mod lerobot {
    use super::{DatasetInfo, Diagnostic, Path, Reader, Result};

    pub(super) fn open(path: &Path) -> Result<(DatasetInfo, Box<dyn Reader>)> {
        Err(Diagnostic::at(path, "it is a LeRobot dataset, and this build does not read Parquet")
            .remedy("build with the cargo feature `parquet`, or install the Python package"))
    }
}
