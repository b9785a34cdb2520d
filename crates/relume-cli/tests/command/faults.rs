//! One fault at a time, and the sentence that names it.

use std::fs;
use std::path::Path;

use crate::support::*;

const CHUNK: &str = "checkpoint_9/target.encoder.encoder.mlp.wo.kernel/1.0.0";
const SHARD: &str = "model-00002-of-00003.safetensors";

#[track_caller]
fn damaged(name: &str, damage: impl FnOnce(&Path), words: &[&str]) {
    let copy = copy_of(name);
    damage(copy.path());
    relume("run", &copy, &["--tokens", "5,1"]).refuses(words);
}

fn halve(path: &Path) {
    let bytes = fs::read(path).unwrap();
    fs::write(path, &bytes[..bytes.len() / 2]).unwrap();
}

#[test]
fn missing_files() {
    damaged("t5-x-scanned", |model| fs::remove_file(model.join(CHUNK)).unwrap(), &["wo.kernel/1.0.0", "missing"]);
    damaged("phi-lowbit-asym-int5", |model| fs::remove_file(model.join(SHARD)).unwrap(), &[SHARD, "missing"]);
    relume("run", "/no/such/model", &["hi"]).refuses(&["/no/such/model", "no such file"]);
}

#[test]
fn short_files() {
    for (name, file) in [
        ("t5-x-scanned", CHUNK),
        ("t5-hf-umt5-bf16", "model.safetensors"),
        ("t5-hf-v10-bin", "pytorch_model.bin"),
        ("t5-flax-v11", "flax_model.msgpack"),
        ("llama-gguf-q8-0", "tiny.Q8_0.gguf"),
    ] {
        damaged(name, |model| halve(&model.join(file)), &[file, "short"]);
    }
}

#[test]
fn git_lfs_pointers() {
    let pointer = format!("version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 12345\n", "a".repeat(64));
    for (name, file) in [("t5-x-scanned", CHUNK), ("t5-mt5", "model.safetensors"), ("phi-gguf-fused", "tiny.Q4_0.gguf")]
    {
        damaged(name, |model| fs::write(model.join(file), &pointer).unwrap(), &[file, "LFS"]);
    }
}

#[test]
fn options_that_change_the_maths() {
    let option = "network.T5Config.use_rotary = True\nnetwork.T5Config.dtype";
    let add = |model: &Path| edit(&model.join("config.gin"), "network.T5Config.dtype", option);
    damaged("t5-x-scanned", add, &["config.gin", "use_rotary"]);
    damaged(
        "llama-3-tied",
        |model| edit(&model.join("config.json"), "\"llama3\"", "\"spiral\""),
        &["config.json", "spiral"],
    );
    damaged("llama-3-tied", |model| edit(&model.join("config.json"), "\"llama\"", "\"olmo\""), &["olmo"]);
    let rebuild = |model: &Path| edit(&model.join("config.gin"), "@network.Transformer()", "@my.ScaledTransformer()");
    damaged("t5-x-scanned", rebuild, &["config.gin", "ScaledTransformer"]);
    let retype = |model: &Path| edit(&model.join("config.json"), "asym_int5", "gguf_iq2_xxs");
    damaged("phi-lowbit-asym-int5", retype, &["gguf_iq2_xxs"]);
}

#[test]
fn another_models_config() {
    let replace = |from: &'static str| {
        move |to: &Path| fs::write(to.join("config.json"), fs::read(model(from).join("config.json")).unwrap()).unwrap()
    };
    damaged("t5-hf-v10-bin", replace("t5-mt5"), &["config.json", "vocab_size"]);
    damaged("llama-mistral-window", replace("llama-3-tied"), &["q_proj.weight", "config"]);
    damaged("phi-lowbit-asym-int5", replace("llama-lowbit-qwen2-sym-int8"), &["o_proj.weight", "missing", "config"]);
    let narrow = |model: &Path| {
        edit(&model.join("config.json"), "\"intermediate_size\": ", "\"intermediate_size\": 64, \"x\": ")
    };
    damaged("phi-lowbit-asym-int5", narrow, &["mlp.fc1.weight", "bytes"]);
}

#[test]
fn prompts_that_cannot_run() {
    let run = |flags| relume("run", model("t5-flax-v11"), flags);
    run(&[""]).with_tokenizer().refuses(&["empty"]);
    run(&["kirja kirja kirja", "--set", "context=4"]).with_tokenizer().refuses(&["7 tokens", "context is 4"]);
    run(&["--tokens", "5,96"]).refuses(&["96", "outside"]);
    run(&["hei"]).refuses(&["spiece.model", "--tokenizer"]);
    run(&["--tokens", "5", "--set", "depth=3"]).refuses(&["depth", "width"]);
    run(&["--tokens", "5", "--top-p", "2"]).assert().code(2);
}

#[test]
fn a_vocabulary_in_a_bucket_comes_with_its_command() {
    let copy = copy_of("t5-x-scanned");
    edit(&copy.path().join("config.gin"), "'spiece.model'", "'gs://bucket/cc.model'");
    relume("run", &copy, &["hei"]).refuses(&["cp gs://bucket/cc.model .", "--tokenizer cc.model"]);
    fs::copy(fixture("spiece.model"), copy.path().join("cc.model")).unwrap();
    fs::write(copy.path().join("tokenizer.json"), "a stray file, which the gin does not name").unwrap();
    assert!(relume("run", &copy, &["hei", "--json", "--max-tokens", "2"]).json()["text"].is_string());
}

#[test]
fn a_name_in_a_config_is_never_taken_for_a_local_path() {
    let (copy, here) = (copy_of("phi-lowbit-asym-int5"), tempfile::tempdir().unwrap());
    edit(&copy.path().join("config.json"), "\"vocab_size\"", "\"_name_or_path\": \"./\", \"vocab_size\"");
    fs::copy(fixture("spiece.model"), here.path().join("tokenizer.model")).unwrap();
    relume("run", &copy, &["hei"]).current_dir(&here).refuses(&["names ./", "--tokenizer"]);
}

#[test]
fn outputs_replace_nothing_unasked() {
    let copy = copy_of("t5-mt5");
    let (weights, out) = (copy.path().join("model.safetensors"), tempfile::NamedTempFile::new().unwrap());
    relume("convert", &copy, &["--raw", "--force"]).arg(&weights).refuses(&["part of the checkpoint"]);
    relume("convert", &copy, &["--raw"]).arg(out.path()).refuses(&["--force"]);
    relume("convert", &copy, &["--raw", "--force"]).arg(out.path()).text();
    assert_eq!(relume_formats::read_safetensors(out.path()).unwrap().len(), 28);
}
