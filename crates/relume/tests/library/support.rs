use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use relume::{
    Checkpoint, Completion, GenerateOptions, LoadOptions, Model, OpenOptions, Progress, Result, Scheduler, Ticket,
};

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

/// One fixture for each way in which a sequence is kept.
pub const FAMILIES: [&str; 8] = [
    "t5-hf-v10-bin",
    "phi-lowbit-asym-int5",
    "llama-gguf-q8-0",
    "llama-phi3-longrope",
    "llama-mistral-window",
    "rwkv6-pth",
    "rwkv7-time-state",
    "rwkv6-ncnn-edited-op",
];

/// Ids that every fixture has.
pub fn made_up(seed: u32, length: u32) -> Vec<u32> {
    (0..length).map(|i| 3 + (i * i + 7 * seed + i * seed) % 37).collect()
}

/// Steps until all have ended. Returns how each did, and how many tokens of its prompt were cached.
pub fn drain(scheduler: &mut Scheduler<'_>) -> BTreeMap<Ticket, (Result<Completion>, usize)> {
    let (mut cached, mut ended) = (BTreeMap::new(), BTreeMap::new());
    while !scheduler.is_idle() {
        let note = |ticket, progress: Progress<'_>| match progress {
            Progress::Started { cached_tokens } => drop(cached.insert(ticket, cached_tokens)),
            Progress::Ended(end) => drop(ended.insert(ticket, (end, cached.remove(&ticket).unwrap_or(0)))),
            _ => {}
        };
        scheduler.step(note).unwrap();
    }
    ended
}

/// The prompt that transformers' figures for `t5-hf-v10-bin` were made with.
pub const PROMPT: [u32; 12] = [77, 28, 29, 31, 69, 60, 89, 40, 43, 78, 68, 1];

/// The ids of `<|end|>`, `<call>`, `<think>` and `</think>` in [`speller`]'s vocabulary, whose first ids are the bytes.
pub const END: u32 = 270;
pub const CALL: u32 = 273;
pub const THINK: [u32; 2] = [275, 276];

/// A model with random weights that can spell anything, with its own chat template or this one.
pub fn speller(template: Option<&str>) -> Model {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("model");
    let config = fixture("tools/config.json");
    relume::init(&config, &out, &Default::default(), |_, _| std::ops::ControlFlow::Continue(())).unwrap();
    template.into_iter().for_each(|template| std::fs::write(out.join("chat_template.jinja"), template).unwrap());
    Checkpoint::open(out, &OpenOptions::default()).unwrap().load(&LoadOptions::default()).unwrap()
}

/// Sampling that soon closes a string, a list or an object, for [`speller`].
pub fn sampled(seed: u64, adjust: impl FnOnce(&mut GenerateOptions)) -> GenerateOptions {
    options(300, |o| {
        (o.temperature, o.seed) = (Some(1.0), Some(seed));
        o.logit_bias = b"\"]},".iter().map(|&byte| (byte.into(), 3.0)).collect();
        adjust(o);
    })
}
