//! Damaged checkpoints: one fault with its message, and random damage that must not panic.

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::Index;
use relume_formats::OpenOptions;
use serde_json::json;

use crate::build::{self, pickle};
use crate::support::*;
use Fault::*;

#[derive(Clone, Copy)]
enum Fault {
    Remove,
    Halve,
    Become(&'static str),
    Replace(&'static str, &'static str),
}

impl Fault {
    fn apply(self, path: &Path) {
        let old = fs::read(path).unwrap();
        let new = match self {
            Remove => return fs::remove_file(path).unwrap(),
            Halve => old[..old.len() / 2].to_vec(),
            Become(content) => content.into(),
            Replace(from, to) => {
                let at = old.windows(from.len()).position(|window| window == from.as_bytes()).expect(from);
                [&old[..at], to.as_bytes(), &old[at + from.len()..]].concat()
            }
        };
        fs::write(path, new).unwrap();
    }
}

const T5X: &str = "t5-x-scanned";
const TREE: &str = "checkpoint_9/checkpoint";
const CHUNK: &str = "checkpoint_9/target.token_embedder.embedding/0.0";
const ZARRAY: &str = "checkpoint_9/target.token_embedder.embedding/.zarray";
const HF: &str = "t5-hf-umt5-bf16";
const LOW_BIT: &str = "phi-lowbit-asym-int5";
const SHARD: &str = "model-00002-of-00003.safetensors";
const INDEX: &str = "model.safetensors.index.json";

#[test]
fn failed_downloads_are_named_in_every_container() {
    let weights = [
        (T5X, TREE),
        (T5X, CHUNK),
        (HF, "model.safetensors"),
        ("t5-hf-v10-bin", "pytorch_model.bin"),
        ("t5-flax-v11", "flax_model.msgpack"),
        ("phi-gguf-fused", "tiny.Q4_0.gguf"),
        (LOW_BIT, SHARD),
    ];
    let faults = [
        (Halve, "cut short"),
        (Become(""), "the file is empty"),
        (Become(LFS_POINTER), "run `git lfs pull`"),
        (Become("\n<!DOCTYPE html>\n<html lang=\"en\"><head><title>Sign in</title></head></html>"), "it is a web page"),
    ];
    for (case, file) in weights {
        let folder = Scratch::copy_of(case);
        for (fault, words) in faults {
            fault.apply(&folder.path(file));
            for path in [folder.root(), &folder.path(file)] {
                assert_complains(path, words);
                assert_complains(path, file.rsplit('/').next().unwrap());
            }
        }
    }
}

#[test]
fn each_fault_has_its_sentence() {
    let cases = [
        (T5X, CHUNK, Remove, "0.0: this chunk is missing"),
        (T5X, ZARRAY, Remove, ".zarray: the array's header is missing"),
        (T5X, ZARRAY, Replace("gzip", "blosc"), "blosc"),
        (T5X, ZARRAY, Replace("\"C\"", "\"F\""), "its order is \"F\""),
        (T5X, ZARRAY, Replace("<f4", ">f4"), "its dtype is \">f4\""),
        (T5X, ZARRAY, Replace("\"shape\":[80", "\"shape\":[40"), "but the checkpoint lists f32 [80, 24]"),
        (T5X, TREE, Remove, "no finished step; it has only the unfinished checkpoint_9"),
        (T5X, TREE, Replace("version\x03", "version\x01"), "version 1"),
        (T5X, TREE, Replace("version", "edition"), "it has no version"),
        (T5X, TREE, Replace("target.token", "../../.token"), "leads outside the checkpoint"),
        (T5X, TREE, Replace("target.token", "/arget.token"), "leads outside the checkpoint"),
        (T5X, "config.gin", Replace("('gelu', 'linear')", "('gelu', 'linear'"), "config.gin: line"),
        (HF, "config.json", Halve, "config.json: it is not a valid JSON object"),
        (HF, "generation_config.json", Become(LFS_POINTER), "generation_config.json: it is a Git LFS pointer"),
        (HF, "model.safetensors", Remove, "it has a config.json but no weights"),
        (HF, "model.safetensors", Replace("\"BF16\"", " \"F32\""), "its header is damaged"),
        (LOW_BIT, SHARD, Remove, "00002-of-00003.safetensors: this shard is missing"),
        (LOW_BIT, INDEX, Replace("model-00002", "../model-00002"), "leads outside the checkpoint"),
        (LOW_BIT, INDEX, Replace("lm_head.bias", "lm_head.other"), "it lacks tensor \"lm_head.other\""),
        (LOW_BIT, INDEX, Become("{}"), "it has no weight_map"),
        (LOW_BIT, "config.json", Replace("asym_int5", "fp6"), "the low-bit type \"fp6\" is not supported"),
        (LOW_BIT, "config.json", Replace("asym_int5", "mixed_fp4"), "each matrix is not recorded"),
        (LOW_BIT, "config.json", Replace("bigdl_transformers", "x"), "it lacks bigdl_transformers_low_bit"),
        ("phi-gguf-fused", "tiny.Q4_0.gguf", Replace("GGUF\x03", "GGUF\x01"), "version 1"),
    ];
    for (case, file, fault, words) in cases {
        let folder = Scratch::copy_of(case);
        fault.apply(&folder.path(file));
        assert_complains(folder.root(), words);
    }
}

#[test]
fn a_deep_tree_is_refused() {
    assert_complains(Scratch::new().write("deep.msgpack", b"\x81\xa1a".repeat(100_000)), "too deep");
}

/// Files that are mostly structure, so that random damage meets it.
fn samples() -> Vec<(&'static str, Vec<u8>)> {
    let state = pickle::dict(&[("w", pickle::tensor(1, &[2, 2], &[1, 2]))]);
    let leaf = build::array(&[2], &[1.0, 2.0]);
    let chunked = json!({"__msgpack_chunked_array__": true, "shape": {"0": 2}, "chunks": {"0": leaf}});
    let spec = json!({"driver": "zarr", "dtype": "int8", "kvstore": {"path": "w"}, "metadata": {"shape": [2]}});
    let header = br#"{"w":{"dtype":"F32","shape":[1,2],"data_offsets":[0,8]}}"#;
    let list = [&8u32.to_le_bytes()[..], &1u64.to_le_bytes(), &1u64.to_le_bytes(), b"a"].concat();
    let info = "Variable w size 2 shape (a=2) partition spec ('model',)\nTotal number of parameters: 2\n";
    vec![
        ("model.pt", build::torch(&state, &[0.0; 5])),
        ("model.pth", build::legacy_torch(&state, &[0.0; 5])),
        ("model.msgpack", build::msgpack(&json!({"a": {"b": leaf}, "c": chunked}))),
        ("checkpoint", build::t5x_tree(json!({"a": leaf, "w": spec}))),
        ("model.safetensors", [&(header.len() as u64).to_le_bytes()[..], header, &[0; 8]].concat()),
        ("model.gguf", build::gguf(&[("general.alignment", 4, &[32, 0, 0, 0]), ("list", 9, &list)], "w", 0)),
        ("model-info.txt", info.into()),
    ]
}

#[test]
fn no_shortened_file_passes() {
    for (name, bytes) in samples() {
        let folder = Scratch::new();
        for length in 0..bytes.len() {
            let path = folder.write(name, &bytes[..length]);
            assert!(complaint_with(&path, &OpenOptions::default()).is_some(), "{name} at {length}");
        }
    }
}

proptest! {
    #![proptest_config(seeded(250))]

    #[test]
    fn no_damage_panics(
        edits in prop::collection::vec((any::<Index>(), prop_oneof![any::<u8>(), Just(0), Just(0x7f), Just(0xff)]), 1..4),
    ) {
        for (name, mut bytes) in samples() {
            for (index, byte) in &edits {
                *index.get_mut(&mut bytes) = *byte;
            }
            complaint_with(&Scratch::new().write(name, bytes), &OpenOptions::default());
        }
    }
}
