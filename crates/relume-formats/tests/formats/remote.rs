//! A checkpoint whose weights are not downloaded yet.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use relume_diagnostic::Result;
use relume_formats::{OpenOptions, Remote, open_remote};

use crate::support::*;

const WEIGHTS: &str = "model.safetensors";
const ADAPTER: [&str; 2] = ["adapter_config.json", "adapter_model.safetensors"];

/// The adapter is in the folder, and the weights are not.
struct Adapted {
    folder: PathBuf,
    weights: Vec<u8>,
}

impl Remote for Adapted {
    fn folder(&self) -> &Path {
        &self.folder
    }

    fn files(&self) -> Vec<(String, bool)> {
        ADAPTER.into_iter().chain([WEIGHTS]).map(|file| (file.into(), file != WEIGHTS)).collect()
    }

    fn size(&self, _: &str) -> u64 {
        self.weights.len() as u64
    }

    fn read(&self, _: &str, range: Range<u64>) -> Result<Vec<u8>> {
        Ok(self.weights[range.start as usize..range.end as usize].to_vec())
    }

    fn download(&self) -> Result<()> {
        unreachable!("listing reads only headers")
    }
}

#[test]
fn an_adapter_has_its_real_path() {
    let cache = Scratch::new();
    let folder = cache.path("snapshots/commit");
    fs::create_dir_all(&folder).unwrap();
    for file in ADAPTER {
        fs::copy(fixture("lora-llama-tied/adapter").join(file), folder.join(file)).unwrap();
    }
    let weights = fs::read(fixture("llama-3-tied/model").join(WEIGHTS)).unwrap();
    let remote = Box::new(Adapted { folder: folder.clone(), weights });
    let checkpoint = open_remote(&folder, &OpenOptions::default(), remote).unwrap();
    assert_eq!(checkpoint.adapter.unwrap().path, folder.join(ADAPTER[1]));
}
