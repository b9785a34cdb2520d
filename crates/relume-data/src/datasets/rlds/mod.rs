//! RLDS, as TensorFlow Datasets writes it: shards of TFRecords, each record a whole episode.

mod example;
mod features;

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use relume_diagnostic::{At, Diagnostic, Message, Result, message};
use relume_formats::read_json;
use serde_json::Value;

use self::example::Example;
use self::features::Encoding;
use super::{DatasetInfo, Feature, FeatureKind, MOST_COUNT, Reader, Recording, Split, inside, mismatch};
use crate::tfrecord;

const INFO: &str = "dataset_info.json";
const TEMPLATE: &str = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}";

struct Rlds {
    shards: Vec<Shard>,
    encodings: HashMap<String, Encoding>,
    /// The smallest key of the steps. No record states how many steps it has, so they are counted in this.
    counter: Feature,
}

struct Shard {
    path: PathBuf,
    episodes: Range<usize>,
    records: OnceLock<Result<Vec<Range<u64>>>>,
}

/// The newest version of each dataset at or under `path`, which may be `DATA_DIR/NAME/CONFIG/VERSION` or any start of it.
pub(super) fn find(path: &Path) -> Vec<PathBuf> {
    if path.join(INFO).exists() { vec![path.into()] } else { versions(path, 3) }
}

fn versions(folder: &Path, depth: usize) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let mut folders: Vec<_> = entries.filter(|path| path.is_dir()).collect();
    folders.sort();
    let version = |path: &PathBuf| {
        let numbers: Vec<u64> =
            path.file_name()?.to_str()?.split('.').map(|n| n.parse().ok()).collect::<Option<_>>()?;
        (numbers.len() == 3 && path.join(INFO).exists()).then(|| (numbers, path.clone()))
    };
    match folders.iter().filter_map(version).max() {
        Some((_, newest)) => vec![newest],
        None if depth > 1 => folders.iter().flat_map(|folder| versions(folder, depth - 1)).collect(),
        None => Vec::new(),
    }
}

pub(super) fn open(path: &Path) -> Result<(DatasetInfo, Box<dyn Reader>)> {
    let folder = match &find(path)[..] {
        [folder] => folder.clone(),
        [] => {
            return Err(Diagnostic::at(path, "it is not a robot dataset")
                .remedy(format!("give an RLDS folder, which has {INFO}, or a LeRobot one, which has meta/info.json")));
        }
        several => {
            let list = Message::join(several, ", ");
            return Err(Diagnostic::at(path, "it holds several datasets").remedy(message!("give one of {}", list)));
        }
    };
    let info_path = folder.join(INFO);
    let info = Value::Object(read_json(&info_path)?);
    let (splits, shards) = shards(&folder, &info).at(&info_path)?;
    let (features, encodings) = features::read(&folder.join("features.json"))?;
    let is_counter = |it: &&Feature| it.is_per_step && it.kind != FeatureKind::Unsupported;
    let counter = features.iter().filter(is_counter).min_by_key(|it| (it.kind == FeatureKind::Picture, it.size()));
    let counter = counter.ok_or_else(|| Diagnostic::at(&folder, "it has no `steps`, and so is not RLDS"))?.clone();
    let text = |key| info[key].as_str().map(String::from);
    let info = DatasetInfo {
        format: "rlds",
        version: text("version").unwrap_or_default(),
        name: text("name"),
        robot: None,
        fps: None,
        episodes: shards.last().map_or(0, |shard| shard.episodes.end),
        splits,
        features,
    };
    Ok((info, Box::new(Rlds { shards, encodings, counter })))
}

fn shards(folder: &Path, info: &Value) -> Result<(Vec<Split>, Vec<Shard>)> {
    let format = info["fileFormat"].as_str().unwrap_or("tfrecord");
    if format != "tfrecord" {
        return Err(Diagnostic::file(format!("its shards are {format}, and only tfrecord is read"))
            .remedy("build it again with that file format"));
    }
    let (Some(dataset), Some(listed)) = (info["name"].as_str(), info["splits"].as_array()) else {
        return Err("it lacks the `name` and `splits` that TensorFlow Datasets writes".into());
    };
    let (mut splits, mut shards, mut episodes) = (Vec::new(), Vec::new(), 0);
    for split in listed {
        let (name, first) = (split["name"].as_str().ok_or("a split has no name")?, episodes);
        let lengths = split["shardLengths"].as_array().map_or(&[][..], Vec::as_slice);
        let template = split["filepathTemplate"].as_str().unwrap_or(TEMPLATE);
        let template = template.replace("{DATASET}", dataset).replace("{SPLIT}", name).replace("{FILEFORMAT}", format);
        if template.len() > relume_formats::limits::NAME_BYTES {
            return Err(format!("the shards of {name} have too long a name").into());
        }
        let count = format!("{:05}", lengths.len());
        for (index, length) in lengths.iter().enumerate() {
            let length = integer(length).and_then(|length| usize::try_from(length).ok());
            let length = length.filter(|&length| length <= MOST_COUNT - episodes);
            let length = length.ok_or_else(|| format!("the shardLengths of {name} are not counts of episodes"))?;
            let index = format!("{index:0width$}", width = count.len());
            let file = template.replace("{SHARD_X_OF_Y}", &format!("{index}-of-{count}"));
            let path = inside(folder, &file.replace("{SHARD_INDEX}", &index).replace("{NUM_SHARDS}", &count))?;
            shards.push(Shard { path, episodes: episodes..episodes + length, records: OnceLock::new() });
            episodes += length;
        }
        splits.push(Split { name: name.into(), episodes: first..episodes });
    }
    Ok((splits, shards))
}

/// Protobuf's JSON writes a 64-bit integer as a string.
fn integer(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_str()?.parse().ok())
}

impl Shard {
    fn record(&self, episode: usize) -> Result<Vec<u8>> {
        let records = self.records.get_or_init(|| tfrecord::index(&self.path)).as_ref()?;
        let (found, listed) = (records.len(), self.episodes.len());
        if found != listed {
            return Err(tfrecord::damaged(&self.path, format!("it has {found} episodes, and {INFO} lists {listed}")));
        }
        let number = episode - self.episodes.start;
        tfrecord::read(&self.path, number, &records[number])
    }
}

impl Reader for Rlds {
    fn read(&self, episode: usize, features: &[&Feature]) -> Result<Recording> {
        let shard = &self.shards[self.shards.partition_point(|shard| shard.episodes.end <= episode)];
        let example = Example::parse(shard.record(episode)?, &shard.path, episode)?;
        let column = |feature: &Feature| example.column(feature, self.encodings[&feature.key]);
        let (steps, _) = column(&self.counter)?;
        if steps > MOST_COUNT {
            return Err(Diagnostic::at(&shard.path, format!("episode {episode} has over {MOST_COUNT} steps")));
        }
        let checked = |feature: &&Feature| {
            let ((count, column), wanted) = (column(feature)?, if feature.is_per_step { steps } else { 1 });
            if count != wanted {
                return Err(mismatch(&shard.path, episode, feature, &format!("fills {count} steps of {wanted}")));
            }
            Ok((feature.key.clone(), column))
        };
        Ok(Recording { steps, columns: features.iter().map(checked).collect::<Result<_>>()? })
    }
}
