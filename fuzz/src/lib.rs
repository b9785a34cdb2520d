//! What the targets share: an input unpacked as a folder, and the uses to which a stranger's files are put.

mod folder;
mod watchdog;

use std::num::NonZeroUsize;
use std::path::Path;

pub use folder::{Folder, sections};
use relume::{Checkpoint, Dataset, GenerateOptions, Keys, LoadOptions, OpenOptions};
use relume_text::{Message, Tokenizer};
pub use watchdog::watch;

/// A sparse array or a repeating view may rightly be far larger than its file, and reading it would only be slow.
const READ_BYTES: usize = 1 << 20;
const LOADED_PARAMETERS: u64 = 1 << 20;

/// Does what `inspect --stats` does, and runs a small model for two tokens.
pub fn inspect(path: &Path) {
    let Ok(checkpoint) = Checkpoint::open(path, &OpenOptions::default()) else { return };
    let report = checkpoint.report();
    if report.runnable && report.parameters.is_some_and(|count| count <= LOADED_PARAMETERS) {
        return run(&checkpoint);
    }
    for tensor in checkpoint.tensors().iter().filter(|tensor| tensor.bytes <= Some(READ_BYTES)).take(8) {
        let _ = checkpoint.statistics(&tensor.name);
    }
}

fn run(checkpoint: &Checkpoint) {
    let (mut loading, mut generating) = (LoadOptions::default(), GenerateOptions::default());
    (loading.threads, generating.max_tokens) = (Some(NonZeroUsize::MIN), 2);
    if checkpoint.policy_interface().is_some() {
        let _ = checkpoint.load_policy(&loading);
    } else if let Ok(model) = checkpoint.load(&loading) {
        let _ = model.generate(&[1, 2], &generating);
    }
}

/// Does what `inspect` does with a robot dataset, and reads its first episodes. Videos are FFmpeg's to decode.
pub fn read_dataset(path: &Path) {
    let Ok(dataset) = Dataset::open(path) else { return };
    let Ok(report) = dataset.report(&Keys::default()) else { return };
    for (key, _) in report.keys.iter().filter(|(_, feature)| feature.dtype != "video") {
        (0..dataset.episodes().min(4)).for_each(|episode| drop(dataset.read(episode, &[key])));
    }
}

/// Encodes and decodes a text, and writes a conversation of it.
pub fn tokenize(tokenizer: &Tokenizer, text: &str) {
    let ids = tokenizer.encode(text).unwrap_or_default();
    tokenizer.decode(&[ids, (0..40).collect(), vec![u32::MAX]].concat());
    let messages = ["system", "user"].map(|role| Message { role: role.into(), content: text.into() });
    let _ = tokenizer
        .chat_template()
        .map(|template| tokenizer.encode_conversation(&messages, 4096, |messages| template.render(messages, true)));
}
