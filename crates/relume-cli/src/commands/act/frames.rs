//! The observations that the command line names.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Once;

use anyhow::{Context, Result, bail, ensure};
use relume::{Camera, Observation, Picture, PolicyInterface};

use crate::terminal;

/// Observations that are read when they are needed.
pub struct Frames {
    /// Each camera's files, oldest first.
    files: BTreeMap<String, Vec<PathBuf>>,
    policy: PolicyInterface,
    proprio: Vec<Vec<f32>>,
    pub count: usize,
    /// Whether they came as a folder.
    pub is_episode: bool,
}

/// Splits `[CAMERA=]PATH`.
pub fn camera_and_path(argument: &Path, policy: &PolicyInterface) -> Result<(String, PathBuf)> {
    let named = argument.to_str().and_then(|text| text.split_once('='));
    let usual = policy.camera("primary").or_else(|error| policy.cameras.first().ok_or(error));
    Ok(match named.filter(|(camera, _)| !argument.exists() && !camera.contains(std::path::is_separator)) {
        Some((camera, path)) => (policy.camera(camera)?.name.clone(), path.into()),
        None => (usual?.name.clone(), argument.into()),
    })
}

impl Frames {
    pub fn find(images: &[PathBuf], proprio: &[String], policy: &PolicyInterface) -> Result<Self> {
        let (mut files, mut is_episode) = (BTreeMap::<_, Vec<_>>::new(), false);
        let mut last_named = None;
        for image in images {
            let (camera, path) = camera_and_path(image, policy)?;
            if path != *image {
                last_named = Some(camera.clone());
            } else if let Some(other) = last_named.as_ref().filter(|&other| *other != camera) {
                let path = path.display();
                terminal::note(format!("{path} is the {camera} camera's; write {other}={path} if it is that one's"));
            }
            is_episode |= path.is_dir();
            files.entry(camera).or_default().extend(if path.is_dir() { pictures_in(&path)? } else { vec![path] });
        }
        let proprio = proprio.iter().map(|argument| rows(argument)).collect::<Result<Vec<_>>>()?.concat();
        ensure!(
            policy.proprio == 0 || !proprio.is_empty(),
            "the policy takes {} numbers of proprioception; give them with --proprio",
            policy.proprio
        );
        let mut counts: Vec<_> = files.iter().map(|(camera, files)| (files.len(), &**camera)).collect();
        counts.extend((!proprio.is_empty()).then_some((proprio.len(), "--proprio")));
        let Some(&(count, first)) = counts.first() else { bail!("there is no observation; give one with --image") };
        if let Some((other, name)) = counts.iter().find(|(other, _)| *other != count) {
            bail!("{first} has {count} frames and {name} has {other}; give as many of each");
        }
        ensure!(
            is_episode || count <= policy.window,
            "the policy sees up to {} frames at once, and was given {count}; give their folder to run them as an episode",
            policy.window
        );
        Ok(Self { files, policy: policy.clone(), proprio, count, is_episode })
    }

    pub fn has_camera(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    /// The file name of a frame, without its folder.
    pub fn name(&self, index: usize) -> String {
        let files = self.files.get("primary").or(self.files.values().next());
        files.and_then(|files| files[index].file_name()).unwrap_or_default().to_string_lossy().into()
    }

    pub fn read(&self, index: usize) -> Result<Observation> {
        let mut observation = Observation::default();
        for (camera, files) in &self.files {
            observation.images.insert(camera.clone(), picture(self.policy.camera(camera)?, &files[index])?);
        }
        observation.proprio = self.proprio.get(index).cloned().unwrap_or_default();
        Ok(observation)
    }
}

fn pictures_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let names = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    let mut names: Vec<_> = names.with_context(|| folder.display().to_string())?;
    names.retain(|name| {
        let name = name.to_string_lossy().to_lowercase();
        !name.starts_with('.') && [".png", ".jpg", ".jpeg"].iter().any(|extension| name.ends_with(extension))
    });
    ensure!(!names.is_empty(), "{}: it holds no PNG or JPEG files", folder.display());
    names.sort_by_cached_key(|name| (by_number(&name.to_string_lossy()), name.clone()));
    Ok(names.into_iter().map(|name| folder.join(name)).collect())
}

/// A key that puts `frame9` before `frame10`. Digits after a point are a fraction in a time stamp: a number that
/// starts the name, or has nine digits or more.
fn by_number(name: &str) -> Vec<u8> {
    let (mut key, mut is_stamp) = (Vec::new(), false);
    for run in name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
        let is_fraction = is_stamp && matches!(key[..], [.., b'0'..=b'9', b'.']);
        if run[0].is_ascii_digit() && !is_fraction {
            is_stamp = key.is_empty() || run.len() >= 9;
            key.resize(key.len() + 32usize.saturating_sub(run.len()), b'0');
        }
        key.extend(run);
    }
    key
}

/// Warns once, as a camera's frames are all alike.
pub fn picture(camera: &Camera, path: &Path) -> Result<Picture> {
    static WARNED: Once = Once::new();
    let picture = Picture::open_for(camera, path)?;
    if let Some(warning) = picture.warning() {
        WARNED.call_once(|| terminal::warn(format!("{}: {warning}", path.display())));
    }
    Ok(picture)
}

/// One row of numbers, or a file with one on each line.
fn rows(argument: &str) -> Result<Vec<Vec<f32>>> {
    let row = |text: &str| {
        ensure!(
            !(text.contains(';') && text.contains(',')),
            "it has semicolons and commas, which may be decimal commas; write numbers like 0.5"
        );
        let words = text.split(|c: char| c.is_whitespace() || ",;[]".contains(c)).filter(|word| !word.is_empty());
        let number = |word: &str| word.parse().ok().filter(|number: &f32| number.is_finite());
        words
            .map(|word| number(word).with_context(|| format!("{word:?} is not a finite number")))
            .collect::<Result<_>>()
    };
    if !Path::new(argument).is_file() {
        return Ok(vec![row(argument).context("--proprio takes numbers, or a file of them")?]);
    }
    let text = relume::read_text(Path::new(argument))?;
    let lines = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
    lines.map(|(line, number)| row(line).with_context(|| format!("{argument}, line {number}"))).collect()
}
