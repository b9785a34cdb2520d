use std::path::{Path, PathBuf};

use relume::{Checkpoint, GenerateOptions, LoadOptions, Model, OpenOptions};

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

/// A fixture's model, with a tokenizer of 91 pieces and these fields of its config set.
pub fn model(name: &str, overrides: &[(&str, &str)]) -> Model {
    model_with(name, overrides, &fixture("spiece.model"))
}

pub fn model_with(name: &str, overrides: &[(&str, &str)], tokenizer: &Path) -> Model {
    let mut options = OpenOptions::default();
    options.overrides = overrides.iter().map(|&(field, value)| (field.into(), value.into())).collect();
    options.tokenizer = Some(tokenizer.display().to_string());
    Checkpoint::open(fixture(name).join("model"), &options).unwrap().load(&LoadOptions::default()).unwrap()
}

pub fn options(max_tokens: usize, adjust: impl FnOnce(&mut GenerateOptions)) -> GenerateOptions {
    let mut options = GenerateOptions::default();
    options.max_tokens = max_tokens;
    adjust(&mut options);
    options
}

/// The prompt that transformers' figures for `t5-hf-v10-bin` were made with.
pub const PROMPT: [u32; 12] = [77, 28, 29, 31, 69, 60, 89, 40, 43, 78, 68, 1];
