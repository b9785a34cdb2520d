//! Files as training, exporters and older versions leave them.

use std::fs;
use std::path::Path;

use relume_tensor::Tensor;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::build;
use crate::config_keys::{config_of, with_keys};
use crate::support::*;

fn answer(model: impl AsRef<Path>) -> Value {
    relume("run", &model, &["--tokens", "5,9,3", "--max-tokens", "6", "--ignore-eos", "--json"]).json()["tokens"].take()
}

/// A fixture whose tensors have other names.
fn renamed(name: &str, rename: impl Fn(&str) -> String) -> TempDir {
    let copy = copy_of(name);
    let path = copy.path().join("model.safetensors");
    let tensors = relume_formats::read_safetensors(&model(name).join("model.safetensors")).unwrap();
    let layout: Vec<_> = tensors.iter().map(|(name, it)| (rename(name), it.dtype(), it.shape().to_vec())).collect();
    relume_formats::write_safetensors(&path, true, &layout, |index| Ok(tensors[index].1.clone())).unwrap();
    copy
}

#[test]
fn a_state_dict_under_wrappers_gives_the_plain_ones_answer() {
    for name in ["llama-3-tied", "phi-head-norms", "t5-mt5", "qwen3"] {
        let plain = answer(model(name));
        for scope in ["module.", "_orig_mod.", "module._orig_mod.", "net.model.", "model."] {
            assert_eq!(answer(renamed(name, |own| format!("{scope}{own}"))), plain, "{name} under {scope}");
        }
    }
    let plain = answer(model("llama-3-tied"));
    let compiled_layers = |own: &str| own.replace(".mlp.", "._orig_mod.mlp.");
    let bare = |own: &str| own.trim_start_matches("model.").to_owned();
    let head_only = |own: &str| own.replace("model.embed_tokens", "lm_head");
    for rename in [&compiled_layers as &dyn Fn(&str) -> String, &bare, &head_only] {
        assert_eq!(answer(renamed("llama-3-tied", rename)), plain);
    }
}

#[test]
fn the_tensors_decide_where_t5s_two_keys_on_gating_disagree() {
    let copy = with_keys("t5-mt5", json!({"is_gated_act": true, "feed_forward_proj": "gelu_new"}));
    assert_eq!(answer(&copy), answer(model("t5-mt5")));
}

#[test]
fn a_long_t5_is_refused_by_name() {
    let local = renamed("t5-mt5", |own| own.replace("0.SelfAttention.q", "0.LocalSelfAttention.q"));
    relume("run", &local, &["--tokens", "5"]).refuses(&["LongT5"]);
    let named = with_keys("t5-mt5", json!({"model_type": "longt5"}));
    relume("run", &named, &["--tokens", "5"]).refuses(&["longt5"]);
}

#[test]
fn t5_goes_to_gguf_and_back() {
    for name in ["t5-mt5", "t5-hf-v10-bin", "t5-hf-umt5-bf16", "t5-encoder"] {
        let scratch = TempDir::new().unwrap();
        let (file, back) = (scratch.path().join("t5.gguf"), scratch.path().join("back"));
        relume("convert", model(name), &[]).arg(&file).text();
        relume("convert", &file, &[]).arg(&back).text();
        for written in [file, back] {
            relume("diff", model(name), &[]).arg(written).text();
        }
    }
}

#[test]
fn advice_on_quantising_works_when_followed() {
    for name in ["t5-mt5", "llama-3-tied"] {
        let scratch = TempDir::new().unwrap();
        let convert = |flags: &[&str]| {
            let mut command = relume("convert", model(name), &["out", "--quantize", "q8"]);
            command.args(flags).current_dir(&scratch);
            command
        };
        let said = String::from_utf8(convert(&[]).assert().code(1).get_output().stderr.clone()).unwrap();
        for format in said.trim().rsplit_once("use --to ").expect(&said).1.split(" or ") {
            convert(&["--to", format]).text();
            assert_eq!(relume("inspect", scratch.path().join("out"), &["--json"]).json()["problems"], json!([]));
            fs::rename(scratch.path().join("out"), scratch.path().join(format)).unwrap();
        }
    }
    relume("convert", model("rwkv6-pth"), &["out", "--quantize", "q8"]).refuses(&["leave out --quantize"]);
}

#[test]
fn half_precision_leaves_a_graphs_constants_and_rope_factors_alone() {
    let scratch = TempDir::new().unwrap();
    let (graph, file) = (scratch.path().join("graph"), scratch.path().join("llama.gguf"));
    relume("convert", model("rwkv6-pth"), &["--to", "ncnn", "--dtype", "f16"]).arg(&graph).text();
    assert_eq!(config_of(&graph)["layers"], config_of(model("rwkv6-pth"))["layers"]);
    relume("convert", model("llama-3-tied"), &["--dtype", "f16"]).arg(&file).text();
    let written = relume_formats::open(&file, &Default::default()).unwrap();
    assert_eq!(written.get("rope_freqs.weight").unwrap().read().unwrap().dtype(), relume_tensor::DType::F32);
}

#[test]
fn byt5_needs_no_vocabulary_file() {
    let scratch = TempDir::new().unwrap();
    let config = json!({
        "model_type": "t5", "tokenizer_class": "ByT5Tokenizer", "vocab_size": 384, "d_model": 16, "d_kv": 8, "d_ff": 32,
        "num_heads": 2, "num_layers": 1, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": false,
    });
    fs::write(scratch.path().join("config.json"), config.to_string()).unwrap();
    relume("init", "config.json", &["out", "--to", "hf"]).current_dir(&scratch).text();
    let answer = relume("run", scratch.path().join("out"), &["hi é", "--max-tokens", "1", "--json"]).json();
    assert_eq!(answer["prompt_tokens"], json!([107, 108, 35, 198, 172, 1]));
}

#[test]
fn init_follows_the_includes_of_a_gin_file() {
    let scratch = TempDir::new().unwrap();
    let folder = scratch.path().join("t5x/examples");
    fs::create_dir_all(&folder).unwrap();
    let bind = |pairs: &str| String::from_iter(pairs.split(' ').map(|pair| format!("network.T5Config.{pair}\n")));
    let base = "vocab_size=64 emb_dim=32 num_heads=2 head_dim=8 mlp_dim=48 num_encoder_layers=3 num_decoder_layers=1";
    fs::write(folder.join("base.gin"), bind(base)).unwrap();
    fs::write(folder.join("small.gin"), format!("include 't5x/examples/base.gin'\n{}", bind("emb_dim=16"))).unwrap();
    let init = |out: &str| relume("init", folder.join("small.gin"), &[scratch.path().join(out).to_str().unwrap()]);
    init("out").text();
    let config = config_of(scratch.path().join("out"));
    assert_eq!((&config["width"], &config["encoder_layers"]), (&json!(16), &json!(3)));

    fs::write(folder.join("base.gin"), "include 't5x/examples/small.gin'\n").unwrap();
    init("circle").refuses(&["circle"]);
    fs::remove_file(folder.join("base.gin")).unwrap();
    init("lost").refuses(&["base.gin", "not found"]);
}

#[test]
fn a_file_for_each_step_is_a_run() {
    let scratch = TempDir::new().unwrap();
    for step in [9u8, 10] {
        let tree = json!({"params": {"w": build::array(&[2], &[step.into(); 2])}});
        fs::write(scratch.path().join(format!("checkpoint_{step}")), build::msgpack(&tree)).unwrap();
    }
    for (flags, value) in [(&[][..], 10.0), (&["--step", "9"], 9.0)] {
        let out = TempDir::new().unwrap();
        relume("convert", &scratch, flags).arg("--raw").arg(out.path().join("w")).text();
        assert_eq!(relume_formats::read_safetensors(&out.path().join("w")).unwrap()[0].1.to_f32(), [value; 2]);
    }
}

#[test]
fn raw_takes_a_type_and_patterns_and_writes_a_tree() {
    let scratch = TempDir::new().unwrap();
    let raw = |model: &Path, flags: &str| {
        let mut command = relume("convert", model, &["--raw"]);
        command.args(flags.split(' ')).current_dir(&scratch);
        command
    };
    let read = |name: &str| relume_formats::read_safetensors(&scratch.path().join(name)).unwrap();
    raw(&model("t5-mt5"), "part --only encoder.*.weight --only shared.* --dtype f32").text();
    let part = read("part");
    assert!(
        part.len() > 10 && part.iter().all(|(name, it)| !name.starts_with("dec") && it.dtype().to_string() == "f32")
    );
    raw(&model("t5-mt5"), "none --only nothing*").refuses(&["nothing*"]);

    raw(&model("t5-flax-v11"), "whole").text();
    raw(&model("t5-flax-v11"), "tree --to orbax").text();
    raw(&scratch.path().join("tree"), "back").text();
    let values = |name| {
        let flat = |(name, tensor): (String, Tensor)| (name, (tensor.shape().to_vec(), tensor.to_f32()));
        std::collections::BTreeMap::from_iter(read(name).into_iter().map(flat))
    };
    assert_eq!(values("back"), values("whole"));
}
