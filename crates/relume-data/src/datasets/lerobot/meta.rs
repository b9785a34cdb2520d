//! The folder `meta`: the features, the tasks, and where each episode is.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use relume_diagnostic::{At, Diagnostic, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::table::Table;
use crate::datasets::{Feature, FeatureKind, LEROBOT_INFO, MOST_COUNT, inside};

/// `meta/info.json`.
#[derive(Deserialize)]
pub struct Info {
    pub codebase_version: String,
    pub fps: f64,
    pub robot_type: Option<String>,
    #[serde(default)]
    pub splits: IndexMap<String, String>,
    pub features: IndexMap<String, Described>,
    total_episodes: Option<usize>,
    chunks_size: Option<i64>,
    data_path: String,
    video_path: Option<String>,
}

#[derive(Deserialize)]
pub struct Described {
    dtype: String,
    #[serde(default)]
    shape: Vec<i64>,
    #[serde(default)]
    names: Value,
}

/// Where an episode is.
pub struct Episode {
    /// Its `episode_index`.
    pub index: i64,
    pub length: i64,
    pub rows: PathBuf,
    /// By key.
    pub videos: HashMap<String, Video>,
}

pub struct Video {
    pub path: PathBuf,
    /// The second at which the episode starts in it.
    pub start: f64,
}

impl Described {
    pub fn feature(&self, key: &str) -> Feature {
        let kind = match &*self.dtype {
            "image" | "video" => FeatureKind::Picture,
            "string" => FeatureKind::Text,
            "bool" | "float32" | "float64" | "int8" | "int16" | "int32" | "int64" => FeatureKind::Numbers,
            "uint8" | "uint16" | "uint32" | "uint64" => FeatureKind::Numbers,
            _ => FeatureKind::Unsupported,
        };
        let mut feature = Feature::new(key, &self.dtype, self.shape.clone(), kind);
        // A list of names, or such lists by group.
        let groups = self.names.as_object().map_or(vec![&self.names], |groups| groups.values().collect());
        let names = groups.into_iter().filter_map(Value::as_array).flatten().filter_map(Value::as_str);
        let names: Vec<_> = names.map(String::from).collect();
        if kind == FeatureKind::Numbers && names.len() == feature.size() {
            feature.names = names;
        }
        feature
    }
}

impl Info {
    pub fn read(root: &Path) -> Result<Self> {
        let path = root.join(LEROBOT_INFO);
        let json = Value::Object(relume_formats::read_json(&path)?);
        let version = json["codebase_version"].as_str().unwrap_or("unknown");
        if !["v2.0", "v2.1", "v3.0"].contains(&version) {
            let cause = format!("its codebase_version is {version}, and v2.0, v2.1 and v3.0 are read");
            return Err(Diagnostic::at(path, cause).remedy("convert it with LeRobot's scripts"));
        }
        let info = Self::deserialize(&json).map_err(|cause| format!("it is not as LeRobot writes it ({cause})"));
        match info.at(&path)? {
            info if (1e-3..=1e6).contains(&info.fps) => Ok(info),
            _ => Err(Diagnostic::at(path, "its fps is not a frame rate")),
        }
    }

    fn is_v3(&self) -> bool {
        self.codebase_version == "v3.0"
    }

    /// The texts, by `task_index`.
    pub fn tasks(&self, root: &Path) -> Result<HashMap<i64, String>> {
        #[derive(Deserialize)]
        struct Task {
            task_index: i64,
            task: String,
        }
        if !self.is_v3() {
            let tasks = json_lines::<Task>(&root.join("meta/tasks.jsonl"))?;
            return Ok(tasks.into_iter().map(|task| (task.task_index, task.task)).collect());
        }
        let table = Table::open(&root.join("meta/tasks.parquet"))?;
        // The first releases left the texts as pandas' unnamed index.
        let texts = table.texts(if table.has("task") { "task" } else { "__index_level_0__" }, None, None)?;
        Ok(table.integers("task_index")?.into_iter().zip(texts).collect())
    }

    /// In the order of their indices.
    pub fn episodes(&self, root: &Path) -> Result<Vec<Episode>> {
        let mut episodes = if self.is_v3() { self.episodes_v3(root)? } else { self.episodes_v2(root)? };
        episodes.sort_by_key(|episode| episode.index);
        let (count, fault) = (episodes.len(), |cause: String| Diagnostic::at(root.join("meta"), cause));
        if let Some([episode, _]) = episodes.windows(2).find(|pair| pair[0].index == pair[1].index) {
            return Err(fault(format!("it lists episode {} twice", episode.index)));
        }
        match self.total_episodes {
            Some(total) if total > count => Err(fault(format!("it lists {count} episodes, and info.json has {total}"))
                .remedy("download or copy the dataset again, or correct total_episodes")),
            _ => Ok(episodes),
        }
    }

    fn video_keys(&self) -> impl Iterator<Item = &String> {
        self.features.iter().filter(|(_, feature)| feature.dtype == "video").map(|(key, _)| key)
    }

    fn video(&self, root: &Path, key: &str, numbers: &[(&str, i64)], start: f64) -> Result<Video> {
        let missing =
            || Diagnostic::at(root.join(LEROBOT_INFO), format!("{key} is a video, but there is no video_path"));
        fill(root, self.video_path.as_ref().ok_or_else(missing)?, key, numbers).map(|path| Video { path, start })
    }

    fn episodes_v2(&self, root: &Path) -> Result<Vec<Episode>> {
        #[derive(Deserialize)]
        struct Line {
            episode_index: i64,
            length: i64,
        }
        let locate = |Line { episode_index: index, length }| {
            let numbers =
                [("episode_index", index), ("episode_chunk", index / self.chunks_size.unwrap_or(1000).max(1))];
            let videos = self.video_keys().map(|key| Ok((key.clone(), self.video(root, key, &numbers, 0.0)?)));
            let (rows, videos) = (fill(root, &self.data_path, "", &numbers)?, videos.collect::<Result<_>>()?);
            Ok(Episode { index, length, rows, videos })
        };
        json_lines(&root.join("meta/episodes.jsonl"))?.into_iter().map(locate).collect()
    }

    fn episodes_v3(&self, root: &Path) -> Result<Vec<Episode>> {
        let list =
            |folder: &Path| folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>();
        let (folder, mut episodes) = (root.join("meta/episodes"), Vec::new());
        for chunk in list(&folder).at(&folder)?.into_iter().filter(|chunk| chunk.is_dir()) {
            for file in list(&chunk).at(&chunk)? {
                let name = file.file_name().unwrap_or_default().to_string_lossy();
                if name.ends_with(".parquet") && !name.starts_with('.') {
                    self.add_episodes(root, &Table::open(&file)?, &mut episodes)?;
                }
            }
        }
        Ok(episodes)
    }

    fn add_episodes(&self, root: &Path, table: &Table, episodes: &mut Vec<Episode>) -> Result<()> {
        let files = |prefix: &str| -> Result<Vec<_>> {
            let [chunks, files] = ["chunk_index", "file_index"].map(|name| table.integers(&format!("{prefix}/{name}")));
            let numbers = |(chunk, file)| [("chunk_index", chunk), ("file_index", file)];
            Ok(chunks?.into_iter().zip(files?).map(numbers).collect())
        };
        let (indices, first) = (table.integers("episode_index")?, episodes.len());
        if first + indices.len() > MOST_COUNT {
            return Err(Diagnostic::at(&table.path, format!("there are over {MOST_COUNT} episodes")));
        }
        for ((index, length), numbers) in indices.into_iter().zip(table.integers("length")?).zip(files("data")?) {
            let rows = fill(root, &self.data_path, "", &numbers)?;
            episodes.push(Episode { index, length, rows, videos: HashMap::new() });
        }
        for key in self.video_keys() {
            let (files, starts) =
                (files(&format!("videos/{key}"))?, table.floats(&format!("videos/{key}/from_timestamp"))?);
            for ((episode, numbers), start) in episodes[first..].iter_mut().zip(files).zip(starts) {
                episode.videos.insert(key.clone(), self.video(root, key, &numbers, start)?);
            }
        }
        Ok(())
    }
}

fn json_lines<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    let parse = |(line, text): (u64, &str)| {
        serde_json::from_str(text)
            .map_err(|cause| Diagnostic::at_row(path, line, format!("it cannot be read ({cause})")))
    };
    (1..).zip(relume_formats::read_text(path)?.lines()).filter(|(_, text)| !text.trim().is_empty()).map(parse).collect()
}

/// Fills in `{video_key}`, and each number as `{name}` or `{name:03d}`.
fn fill(root: &Path, template: &str, video_key: &str, numbers: &[(&str, i64)]) -> Result<PathBuf> {
    let field = |field: &str| {
        let (name, format) = field.split_once(':').unwrap_or((field, "0d"));
        let width = format.strip_suffix('d').filter(|width| width.starts_with('0'))?.parse::<u8>().ok()?.into();
        match numbers.iter().find(|(own, _)| *own == name) {
            Some((_, number)) => Some(format!("{number:0width$}")),
            None => (name == "video_key").then(|| video_key.into()),
        }
    };
    let mut parts = template.split('{');
    let start = parts.next().unwrap_or_default().to_owned();
    let name = parts.try_fold(start, |name, part| {
        let (inner, rest) = part.split_once('}')?;
        Some(name + &field(inner)? + rest).filter(|name| name.len() <= relume_formats::limits::NAME_BYTES)
    });
    let fault = || Diagnostic::at(root.join(LEROBOT_INFO), format!("the path {template:?} cannot be filled in"));
    inside(root, &name.ok_or_else(fault)?)
}
