//! Files that are made to do harm. The real command meets each under a cap on its memory and its CPU time.

mod escapes;
mod outside;
mod sizes;
mod templates;

use std::fs;
use std::path::Path;

use assert_cmd::Command;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// Past either, the system kills the process, which no test takes for a refusal. An unoptimised build is far slower.
const MEMORY_KIB: usize = 1 << 20;
const SECONDS: usize = if cfg!(debug_assertions) { 60 } else { 10 };

fn capped(command: &str, model: &(impl AsRef<Path> + ?Sized), flags: &[&str]) -> Command {
    let mut shell = Command::new("sh");
    shell.arg("-c").arg(format!("ulimit -v {MEMORY_KIB} && ulimit -t {SECONDS} && exec \"$@\""));
    shell.args(["sh", env!("CARGO_BIN_EXE_relume"), command]).arg(model.as_ref()).args(flags);
    // Waiting for a pipe takes no CPU time.
    shell.timeout(std::time::Duration::from_secs(600));
    shell
}

/// Reads every tensor.
fn export(model: &(impl AsRef<Path> + ?Sized)) -> Command {
    let out = Path::new(env!("CARGO_TARGET_TMPDIR")).join("hostile.safetensors");
    capped("convert", model, &["--raw", "--force", out.to_str().unwrap()])
}

fn run(model: &(impl AsRef<Path> + ?Sized), flags: &[&str]) -> Command {
    capped("run", model, &[&["--threads", "1", "--max-tokens", "1"], flags].concat())
}

fn folder(files: &[(&str, &[u8])]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, content) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    folder
}

/// A Llama with a vocabulary that it can use.
fn chat_model() -> TempDir {
    let copy = copy_of("llama-3-tied");
    fs::copy(fixture("spiece.model"), copy.path().join("tokenizer.model")).unwrap();
    copy
}

/// The `_METADATA` of an Orbax tree of zarr arrays.
fn listing(names: &[&str]) -> Vec<u8> {
    let leaf = |name| json!({"key_metadata": [{"key": name}], "value_metadata": {"value_type": "jax.Array"}});
    json!({"tree_metadata": names.iter().map(|&name| (name, leaf(name))).collect::<Value>()}).to_string().into()
}

/// The header of an array of bytes.
fn zarray(shape: u64, chunk: u64, compressor: Option<&str>) -> Vec<u8> {
    let compressor = compressor.map(|id| json!({"id": id}));
    let header = json!({"zarr_format": 2, "order": "C", "dtype": "|u1", "fill_value": 0,
        "shape": [shape], "chunks": [chunk], "compressor": compressor});
    header.to_string().into()
}

/// The manifest of an OCDBT tree of two keys, whose root is the first 64 bytes of `file`.
fn ocdbt_manifest(file: &str, height: u8) -> Vec<u8> {
    let start = [&[0; 18][..], &[0, 100, 100, 4, 0], &[1, file.len() as u8, 0], file.as_bytes()].concat();
    ocdbt_record(0x0cdb_3a2a, &[&start[..], &[1, 1, height, 0, 0, 64, 2]].concat())
}

fn ocdbt_record(magic: u32, body: &[u8]) -> Vec<u8> {
    let record = [&magic.to_be_bytes()[..], &(body.len() as u64 + 16).to_le_bytes(), body].concat();
    [&record[..], &crc32c::crc32c(&record).to_le_bytes()].concat()
}
