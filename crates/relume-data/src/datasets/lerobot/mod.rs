//! LeRobot v2 and v3: a row of Parquet for each frame, with pictures in the rows or in videos beside them.

mod meta;
mod table;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use bytes::Bytes;
use relume_diagnostic::{At, Diagnostic, Result};

use self::meta::{Episode, Info, Video};
use self::table::{Cells, Table, Values};
use super::pictures::Stored;
use super::video::Clip;
use super::{
    Column, DatasetInfo, Feature, FeatureKind, MOST_COUNT, Pictures, Reader, Recording, Split, inside, mismatch,
};
use crate::picture::PICTURE_BYTES;

/// The key under which LeRobot hands out a frame's instruction.
const TASK: &str = "task";
/// A column with up to so many numbers in a row is read whole, once for all the episodes of its file.
const NARROW: usize = 256;

struct LeRobot {
    root: PathBuf,
    fps: f64,
    tasks: HashMap<i64, String>,
    episodes: Vec<Episode>,
    /// The file that was read last. In v3 the next episode is most often in it too.
    open: Mutex<Option<DataFile>>,
}

/// A file of rows.
struct DataFile {
    table: Table,
    by_episode: HashMap<i64, Range<usize>>,
    narrow: HashMap<String, Cells>,
}

pub(super) fn open(root: &Path) -> Result<(DatasetInfo, Box<dyn Reader>)> {
    let info = Info::read(root)?;
    let (tasks, episodes) = (info.tasks(root)?, info.episodes(root)?);
    let mut features: Vec<_> = info.features.iter().map(|(key, described)| described.feature(key)).collect();
    if !info.features.contains_key(TASK) {
        features.push(Feature { is_stored: false, ..Feature::new(TASK, "string", Vec::new(), FeatureKind::Text) });
    }
    let described = DatasetInfo {
        format: "lerobot",
        splits: splits(&info, &episodes).at(&root.join(super::LEROBOT_INFO))?,
        version: info.codebase_version,
        name: None,
        robot: info.robot_type,
        fps: Some(info.fps),
        episodes: episodes.len(),
        features,
    };
    Ok((described, Box::new(LeRobot { root: root.into(), fps: info.fps, tasks, episodes, open: Mutex::new(None) })))
}

fn splits(info: &Info, episodes: &[Episode]) -> Result<Vec<Split>> {
    // LeRobot never reads the ranges, so a lone one is often out of date.
    if info.splits.len() <= 1 {
        let name = info.splits.keys().next().map_or("train", String::as_str).into();
        return Ok(vec![Split { name, episodes: 0..episodes.len() }]);
    }
    let place =
        |index: &str| index.trim().parse().ok().map(|index: i64| episodes.partition_point(|it| it.index < index));
    let split = |(name, range): (&String, &String)| {
        let places = range.split_once(':').and_then(|(start, end)| place(start).zip(place(end)));
        let (start, end) = places.ok_or_else(|| format!("the split {name} is {range:?}, and not a range like 0:50"))?;
        Ok(Split { name: name.clone(), episodes: start..end.max(start) })
    };
    info.splits.iter().map(split).collect()
}

impl Reader for LeRobot {
    fn read(&self, number: usize, features: &[&Feature]) -> Result<Recording> {
        let (episode, mut open) = (&self.episodes[number], self.open.lock().unwrap_or_else(PoisonError::into_inner));
        let file = match open.take().filter(|file| file.table.path == episode.rows) {
            Some(file) => open.insert(file),
            None => open.insert(DataFile::open(&episode.rows)?),
        };
        let rows = file.by_episode.get(&episode.index).cloned().unwrap_or_default();
        let (steps, listed) = (rows.len(), episode.length);
        if steps as i64 != listed || steps > MOST_COUNT {
            let cause = format!("it has {steps} rows of episode {number}, which is listed with {listed}");
            return Err(Diagnostic::at(&episode.rows, cause).remedy("download or copy the dataset again"));
        }
        let mut reader = EpisodeRows { dataset: self, file, episode, number, rows };
        let columns = features.iter().map(|feature| Ok((feature.key.clone(), reader.column(feature)?)));
        Ok(Recording { steps, columns: columns.collect::<Result<_>>()? })
    }
}

impl DataFile {
    fn open(path: &Path) -> Result<Self> {
        let (table, mut by_episode, mut start) = (Table::open(path)?, HashMap::new(), 0);
        for run in table.integers("episode_index")?.chunk_by(|a, b| a == b) {
            if by_episode.insert(run[0], start..start + run.len()).is_some() {
                return Err(Diagnostic::at(path, format!("the rows of episode {} are not together", run[0])));
            }
            start += run.len();
        }
        Ok(Self { table, by_episode, narrow: HashMap::new() })
    }
}

/// An episode's rows in their file.
struct EpisodeRows<'a> {
    dataset: &'a LeRobot,
    file: &'a mut DataFile,
    episode: &'a Episode,
    number: usize,
    rows: Range<usize>,
}

impl EpisodeRows<'_> {
    fn column(&mut self, feature: &Feature) -> Result<Column> {
        let (key, episode) = (feature.key.clone(), self.number);
        Ok(match feature.kind {
            FeatureKind::Text if !feature.is_stored => Column::Texts(self.tasks()?),
            FeatureKind::Text => Column::Texts(self.file.table.texts(&key, None, Some(self.rows.clone()))?),
            FeatureKind::Picture => {
                let (path, stored) = match self.episode.videos.get(&key) {
                    Some(Video { path, start }) => (path, Stored::Video(self.clip(feature, *start)?)),
                    None => (&self.episode.rows, Stored::Files(self.files(&key)?)),
                };
                Column::Pictures(Pictures { stored, path: path.clone(), episode, key })
            }
            _ => self.numbers(feature)?,
        })
    }

    fn numbers(&mut self, feature: &Feature) -> Result<Column> {
        let (DataFile { table, narrow, .. }, key, wide) = (&mut *self.file, &feature.key, &mut None);
        let (cells, rows) = match narrow.entry(key.clone()) {
            Entry::Occupied(entry) => (entry.into_mut(), self.rows.clone()),
            Entry::Vacant(entry) if feature.size() <= NARROW => {
                (entry.insert(table.read(key, None, None)?), self.rows.clone())
            }
            Entry::Vacant(_) => (wide.insert(table.read(key, None, Some(self.rows.clone()))?), 0..self.rows.len()),
        };
        let mismatch = |found: &str| mismatch(&table.path, self.number, feature, found);
        let mut sizes = rows.clone().map(|row| cells.span(row..row + 1).len()).enumerate();
        if let Some((step, size)) = sizes.find(|&(_, size)| size != feature.size()) {
            return Err(mismatch(&format!("has {size} numbers in step {step}")));
        }
        match &cells.values {
            Values::Floats(values) => Ok(Column::Floats(values[cells.span(rows)].to_vec())),
            Values::Integers(values) => Ok(Column::Integers(values[cells.span(rows)].to_vec())),
            Values::Bytes(_) => Err(mismatch("is of another type")),
        }
    }

    fn scalars(&mut self, key: &str, dtype: &str) -> Result<Vec<f64>> {
        Ok(self.numbers(&Feature::new(key, dtype, vec![1], FeatureKind::Numbers))?.into_floats())
    }

    fn tasks(&mut self) -> Result<Vec<String>> {
        let indices = self.scalars("task_index", "int64")?;
        let (number, path) = (self.number, &self.episode.rows);
        let unknown =
            |index| Diagnostic::at(path, format!("episode {number} has task {index}, which meta does not list"));
        let text = |index: f64| self.dataset.tasks.get(&(index as i64)).cloned().ok_or_else(|| unknown(index));
        indices.into_iter().map(text).collect()
    }

    fn clip(&mut self, feature: &Feature, start: f64) -> Result<Clip> {
        let (times, fps, number) = (self.scalars("timestamp", "float32")?, self.dataset.fps, self.number);
        let frames: Vec<_> = times.iter().map(|time| ((start + time) * fps).round()).collect();
        if !frames.is_sorted() || !frames.iter().all(|frame| (0.0..=u32::MAX.into()).contains(frame)) {
            let cause = format!("the timestamps of episode {number} go back, or are not times in a video");
            return Err(Diagnostic::at(&self.episode.rows, cause));
        }
        let size = match feature.shape[..] {
            [height, width, 1 | 3 | 4] | [_, height, width] => [height, width].map(|side| side.max(1) as usize),
            _ => return Err(mismatch(&self.episode.rows, number, feature, "is a video")),
        };
        Ok(Clip { frames: frames.into_iter().map(|frame| frame as u64).collect(), fps, size })
    }

    /// Each row holds its picture's bytes, or else the path of its file.
    fn files(&self, key: &str) -> Result<Vec<Bytes>> {
        let table = &self.file.table;
        let files = table.read(key, Some("bytes"), Some(self.rows.clone()))?.bytes();
        let mut files = files.ok_or_else(|| table.wrong_type(key, "a picture"))?;
        if files.iter().any(Bytes::is_empty) {
            let names = table.texts(key, Some("path"), Some(self.rows.clone()))?;
            for (file, name) in files.iter_mut().zip(names).filter(|(file, name)| file.is_empty() && !name.is_empty()) {
                let (path, mut bytes) = (inside(&self.dataset.root, &name)?, Vec::new());
                relume_formats::open_file(&path)?.take(PICTURE_BYTES).read_to_end(&mut bytes).at(&path)?;
                *file = bytes.into();
            }
        }
        Ok(files)
    }
}
