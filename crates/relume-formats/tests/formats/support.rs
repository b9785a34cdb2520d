use std::fs;
use std::path::{Path, PathBuf};

use proptest::test_runner::{Config, RngSeed};
use relume_formats::{Checkpoint, OpenOptions};
use tempfile::TempDir;

pub const LFS_POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 12345\n";

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

pub fn fixture(case: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(case)
}

/// A temporary folder.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// A copy of a fixture's checkpoint.
    pub fn copy_of(case: &str) -> Self {
        let scratch = Self::new();
        scratch.add(case);
        scratch
    }

    pub fn add(&self, case: &str) {
        let model = fixture(case).join("model");
        for file in files(&model) {
            self.write(file.strip_prefix(&model).unwrap(), fs::read(&file).unwrap());
        }
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root().join(name)
    }

    pub fn write(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }
}

pub fn files(folder: &Path) -> Vec<PathBuf> {
    let mut entries: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    entries.sort();
    entries.into_iter().flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

#[track_caller]
pub fn open(path: impl AsRef<Path>) -> Checkpoint {
    relume_formats::open(path.as_ref(), &OpenOptions::default()).unwrap()
}

#[track_caller]
pub fn values(checkpoint: &Checkpoint, name: &str) -> Vec<f32> {
    checkpoint.get(name).expect(name).read().unwrap().to_f32()
}

pub fn names(checkpoint: &Checkpoint) -> Vec<(&str, bool)> {
    checkpoint.tensors.iter().map(|tensor| (tensor.name.as_str(), tensor.is_state)).collect()
}

/// The first thing to go wrong in opening a checkpoint and reading its parameters.
pub fn complaint_with(path: &Path, options: &OpenOptions) -> Option<String> {
    let checkpoint = match relume_formats::open(path, options) {
        Ok(checkpoint) => checkpoint,
        Err(error) => return Some(error.to_string()),
    };
    let mut shaped = checkpoint.parameters().filter(|tensor| !tensor.is_unshaped());
    let unreadable = shaped.find_map(|tensor| tensor.read().err()).map(|error| error.to_string());
    checkpoint.problems.first().map(ToString::to_string).or(unreadable)
}

#[track_caller]
pub fn assert_complains(path: impl AsRef<Path>, words: &str) {
    assert_says(complaint_with(path.as_ref(), &OpenOptions::default()).expect(words), words);
}

#[track_caller]
pub fn assert_says(message: impl ToString, words: &str) {
    let message = message.to_string();
    assert!(message.contains(words), "{message:?} does not say {words:?}");
}
