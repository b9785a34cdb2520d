//! The weights of a Hugging Face folder: one file, or numbered shards with an index.

use std::ops::Range;
use std::path::Path;

use relume_diagnostic::Result;
use serde_json::{Map, Value, json};

use super::{Entry, Next, byte_count, file, pytorch};
use crate::write_safetensors;

/// Cuts a layout into runs of at most `limit` bytes. A larger tensor is alone in its run.
pub(super) fn runs(layout: &[Entry], limit: u64) -> Vec<Range<usize>> {
    let (mut runs, mut start, mut filled) = (Vec::new(), 0, 0u64);
    for (index, size) in layout.iter().map(byte_count).enumerate() {
        if index > start && filled.saturating_add(size) > limit {
            runs.push(start..index);
            (start, filled) = (index, 0);
        }
        filled = filled.saturating_add(size);
    }
    runs.push(start..layout.len());
    runs
}

/// How many files a layout takes, at `shard_bytes` each.
pub fn shard_count(layout: &[Entry], shard_bytes: u64) -> usize {
    runs(layout, shard_bytes).len()
}

/// Writes `model.safetensors`, or its shards, into a folder that exists.
pub fn transformers(folder: &Path, layout: &[Entry], shard_bytes: u64, next: &mut Next<'_>) -> Result<()> {
    let write: Writer = |path, layout, next| write_safetensors(path, false, layout, next);
    sharded(folder, ["model", "safetensors"], layout, shard_bytes, write, next)
}

/// Writes `pytorch_model.bin`, or its shards, and `load_keys.json` into a folder that exists.
pub fn ipex_low_bit(folder: &Path, layout: &[Entry], shard_bytes: u64, next: &mut Next<'_>) -> Result<()> {
    sharded(folder, ["pytorch_model", "bin"], layout, shard_bytes, pytorch, next)?;
    file(&folder.join("load_keys.json"), load_keys(layout.iter().map(|(name, ..)| &**name)).as_bytes())
}

/// The text of IPEX-LLM's `load_keys.json`, with Python's spaces.
pub fn load_keys<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let names: Vec<_> = names.map(|name| Value::from(name).to_string()).collect();
    format!("{{\"all_checkpoint_keys\": [{}]}}", names.join(", "))
}

type Writer = fn(&Path, &[Entry], &mut Next<'_>) -> Result<()>;

fn sharded(
    folder: &Path,
    [stem, extension]: [&str; 2],
    layout: &[Entry],
    shard_bytes: u64,
    write: Writer,
    next: &mut Next<'_>,
) -> Result<()> {
    let runs = runs(layout, shard_bytes);
    if runs.len() == 1 {
        return write(&folder.join(format!("{stem}.{extension}")), layout, next);
    }
    let mut weight_map = Map::new();
    for (run, number) in runs.iter().zip(1..) {
        let (shard, entries) = (format!("{stem}-{number:05}-of-{:05}.{extension}", runs.len()), &layout[run.clone()]);
        write(&folder.join(&shard), entries, &mut |index| next(run.start + index))?;
        weight_map.extend(entries.iter().map(|(name, ..)| (name.clone(), shard.as_str().into())));
    }
    let index =
        json!({"metadata": {"total_size": layout.iter().map(byte_count).sum::<u64>()}, "weight_map": weight_map});
    file(&folder.join(format!("{stem}.{extension}.index.json")), format!("{index:#}\n").as_bytes())
}
