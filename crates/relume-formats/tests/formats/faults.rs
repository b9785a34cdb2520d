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
    /// Overwrites the bytes from this offset on.
    Put(usize, &'static [u8]),
    Append(&'static str),
}

impl Fault {
    fn apply(self, path: &Path) {
        let old = fs::read(path).unwrap();
        let new = match self {
            Remove => return fs::remove_file(path).unwrap(),
            Halve => old[..old.len() / 2].to_vec(),
            Become(content) => content.into(),
            Put(at, bytes) => [&old[..at], bytes, &old[at + bytes.len()..]].concat(),
            Append(tail) => [&old, tail.as_bytes()].concat(),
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
const TORCH: (&str, &str) = ("t5-hf-v10-bin", "pytorch_model.bin");
const FLAX: (&str, &str) = ("t5-flax-v11", "flax_model.msgpack");
const GGUF: (&str, &str) = ("phi-gguf-fused", "tiny.Q4_0.gguf");
const NCNN: &str = "ncnn-pnnx-speech";
const OCDBT: &str = "store-orbax-ocdbt-deep";
const ZARR_3: &str = "store-orbax-zarr3-sharded";

#[test]
fn failed_downloads_are_named_in_every_container() {
    let weights = [
        (T5X, TREE),
        (T5X, CHUNK),
        (HF, "model.safetensors"),
        TORCH,
        FLAX,
        GGUF,
        (LOW_BIT, SHARD),
        (OCDBT, "manifest.ocdbt"),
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

/// Each is a fixture, a file of it, what is done to that, and words of the complaint.
#[track_caller]
fn assert_sentences(cases: &[(&str, &str, Fault, &str)]) {
    let mismatch = |&(case, file, fault, words): &(&str, &str, Fault, &str)| {
        let folder = Scratch::copy_of(case);
        fault.apply(&folder.path(file));
        let said = complaint_with(folder.root(), &OpenOptions::default()).unwrap_or_default();
        (!said.contains(words)).then(|| format!("{file}: {said:?} does not say {words:?}"))
    };
    let mismatches: Vec<_> = cases.iter().filter_map(mismatch).collect();
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
}

#[test]
fn t5x() {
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
        (T5X, CHUNK, Put(200, b"????"), "gzip chunk is cut short or damaged"),
    ];
    assert_sentences(&cases);
}

#[test]
fn safetensors() {
    let cases = [
        (HF, "model.safetensors", Put(0, b"\xff\xff\xff\xff"), "does not start as a safetensors file does"),
        (HF, "model.safetensors", Put(0, b"\0\0\x10"), "cut short"),
        (HF, "model.safetensors", Append("0000"), "the file is too long"),
        (HF, "model.safetensors", Replace("[0,", "[2,"), "its header is damaged"),
        (HF, "model.safetensors", Replace("BF16", "BF17"), "its header is damaged"),
        (HF, "config.json", Halve, "config.json: it is not a valid JSON object"),
        (HF, "generation_config.json", Become(LFS_POINTER), "generation_config.json: it is a Git LFS pointer"),
        (HF, "model.safetensors", Remove, "it has a config.json but no weights"),
        (HF, "model.safetensors", Replace("\"BF16\"", " \"F32\""), "its header is damaged"),
        (LOW_BIT, SHARD, Remove, "00002-of-00003.safetensors: this shard is missing"),
        (LOW_BIT, INDEX, Replace("model-00002", "../model-00002"), "leads outside the checkpoint"),
        (LOW_BIT, INDEX, Replace("lm_head.bias", "lm_head.other"), "it lacks tensor \"lm_head.other\""),
        (LOW_BIT, INDEX, Become("{}"), "it has no weight_map"),
    ];
    assert_sentences(&cases);
}

#[test]
fn ipex() {
    let cases = [
        (LOW_BIT, "config.json", Remove, "config.json: it is missing, and only it gives"),
        (LOW_BIT, "config.json", Halve, "config.json: it is not a valid JSON object"),
        (LOW_BIT, "config.json", Replace("asym_int5", "fp6"), "the low-bit type \"fp6\" is not supported"),
        (LOW_BIT, "config.json", Replace("asym_int5", "mixed_fp4"), "each matrix is not recorded"),
        (LOW_BIT, "config.json", Replace("bigdl_transformers", "x"), "it lacks bigdl_transformers_low_bit"),
    ];
    assert_sentences(&cases);
}

#[test]
fn pytorch() {
    let cases = [
        (Put(0, b"XX"), "does not start as a file from torch.save does"),
        (Replace("PK\x01\x02", "PK\x01\x09"), "its ZIP archive is damaged"),
        (Replace("little", "big   "), "big-endian"),
        (Replace("FloatStorage", "QInt8Storage"), "QInt8Storage"),
        (Replace("FloatStorage", "LongStorage\n"), "its pickle is damaged"),
        (Replace("_rebuild_tensor_v2", "_rebuild_sparse_v2"), "only plain tensors are read"),
        (Replace("X\x01\0\0\x000", "X\x01\0\0\0x"), "the storage of tensor"),
    ];
    assert_sentences(&cases.map(|(fault, words)| (TORCH.0, TORCH.1, fault, words)));
}

#[test]
fn flax() {
    let cases = [
        (Put(0, b"\xc1"), "it is not MessagePack"),
        (Put(2, b"\xff"), "a name in it is not UTF-8"),
        (Append("0"), "it is not MessagePack, or is damaged"),
        (Replace("float32", "float16"), "bytes, but f16"),
        (Replace("float32", "float99"), "float99"),
    ];
    assert_sentences(&cases.map(|(fault, words)| (FLAX.0, FLAX.1, fault, words)));
}

#[test]
fn gguf() {
    let cases = [
        (Put(0, b"GGML"), "does not start as a GGUF file does"),
        (Put(4, b"\x01"), "version 1"),
        (Put(4, b"\0\0\0\x03"), "big-endian"),
        (Put(12, b"\x01"), "it announces"),
        (Put(28, b"\x01"), "cut short"),
        (Replace("architecture\x08", "architecture\x20"), "the unknown type 32"),
        (Replace("token_embd.weight\x02", "token_embd.weight\x7f"), "its list of tensors is damaged"),
        (Replace("blk.1.attn_norm.bias", "blk.0.attn_norm.bias"), "two tensors named"),
    ];
    assert_sentences(&cases.map(|(fault, words)| (GGUF.0, GGUF.1, fault, words)));
}

#[test]
fn orbax() {
    const DATA: &str = "d/970f8e95771c1ab5bb72ca259b468b55";
    let cases = [
        (OCDBT, "_METADATA", Halve, "its list of leaves is missing, cut short or damaged"),
        (OCDBT, "_METADATA", Replace("key_metadata", "key"), "is damaged"),
        (OCDBT, "checkpoint", Remove, "the file that holds the tensors is missing"),
        (OCDBT, "manifest.ocdbt", Remove, "manifest.ocdbt: the index of the arrays is missing"),
        (OCDBT, "manifest.ocdbt", Put(0, b"\0"), "does not hold the OCDBT record"),
        (OCDBT, "manifest.ocdbt", Put(40, b"??"), "its checksum does not match"),
        (OCDBT, "manifest.ocdbt", Append("0"), "its OCDBT records are damaged"),
        (OCDBT, DATA, Remove, "this data file is missing"),
        (OCDBT, DATA, Halve, "cut short"),
        (ZARR_3, "codes/zarr.json", Remove, "the array's header is missing"),
        (ZARR_3, "codes/zarr.json", Replace("zstd", "blosc"), "its list of codecs"),
        (ZARR_3, "codes/zarr.json", Replace("regular", "rectangular"), "its chunk_grid"),
        (ZARR_3, "codes/zarr.json", Replace("[8,12]", "[8,13]"), "cannot tile a shard"),
        (ZARR_3, "codes/zarr.json", Replace("int8", "string"), "its dtype is \"string\""),
        (ZARR_3, "codes/c/0/0", Halve, "its checksum does not match"),
    ];
    assert_sentences(&cases);
}

#[test]
fn ncnn() {
    const GRAPH: &str = "speech.ncnn.param";
    const WEIGHTS: &str = "speech.ncnn.bin";
    let cases = [
        (GRAPH, Replace("7767517", "7767518"), "does not start as an ncnn graph does"),
        (GRAPH, Halve, "its header counts"),
        (GRAPH, Become(LFS_POINTER), "Git LFS pointer"),
        (GRAPH, Replace(" in0\n", " other\n"), "which no layer makes"),
        (GRAPH, Replace(" 0=", " 0=1x"), "not a 32-bit whole number"),
        (GRAPH, Remove, "it holds no checkpoint"),
        (WEIGHTS, Remove, "an ncnn graph without its weights"),
        (WEIGHTS, Halve, "it is cut short or another graph's"),
        (WEIGHTS, Append("0000"), "but the graph reads"),
    ];
    assert_sentences(&cases.map(|(file, fault, words)| (NCNN, file, fault, words)));
}

#[test]
fn what_can_still_be_listed_is() {
    let cases = [
        (GGUF.0, GGUF.1, Halve),
        (HF, "model.safetensors", Halve),
        (LOW_BIT, "config.json", Remove),
        (LOW_BIT, "config.json", Replace("asym_int5", "fp6")),
    ];
    for (case, file, fault) in cases {
        let folder = Scratch::copy_of(case);
        let whole = open(fixture(case).join("model"));
        fault.apply(&folder.path(file));
        let damaged = open(folder.root());
        assert_eq!((damaged.format, names(&damaged), damaged.problems.len()), (whole.format, names(&whole), 1));
        assert_says(damaged.tensors.iter().find_map(|tensor| tensor.read().err()).unwrap(), file);
    }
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
