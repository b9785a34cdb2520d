//! A key of a config that changes the maths is obeyed or refused.

use std::fs;
use std::path::Path;

use relume_formats::write::gguf;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// A fixture whose `config.json` has these keys, and lacks those that are null.
pub fn with_keys(name: &str, keys: Value) -> TempDir {
    let copy = copy_of(name);
    let path = copy.path().join("config.json");
    let mut config: serde_json::Map<_, _> = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    for (key, value) in keys.as_object().unwrap() {
        _ = if value.is_null() { config.remove(key) } else { config.insert(key.clone(), value.clone()) };
    }
    fs::write(path, Value::from(config).to_string()).unwrap();
    copy
}

pub fn config_of(model: impl AsRef<Path>) -> Value {
    let mut report = relume("inspect", &model, &["--json"]).json();
    assert_eq!(report["problems"], json!([]));
    report["config"].take()
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    let table = [
        ("llama-3-tied", json!({"is_causal": false}), "is_causal"),
        ("t5-mt5", json!({"is_causal": false}), "is_causal"),
        ("llama-3-tied", json!({"per_layer_config": {"0": {"sliding_window": 2}}}), "per_layer_config"),
        ("llama-3-tied", json!({"quantization_config": {"quant_method": "gptq", "bits": 4}}), "GPTQ"),
        ("phi-head-norms", json!({"quantization_config": {"quant_method": "awq"}}), "AWQ"),
        ("t5-mt5", json!({"quantization_config": {"load_in_8bit": true}}), "bitsandbytes"),
    ];
    for (name, keys, word) in table {
        let copy = with_keys(name, keys);
        relume("run", &copy, &["--tokens", "1,2"]).refuses(&[word, "does not implement"]);
        relume("convert", &copy, &[]).arg(copy.path().join("out")).refuses(&[word]);
    }
}

#[test]
fn keys_that_the_framework_ignores_change_nothing() {
    let table = [
        ("llama-mistral-window", json!({"attention_bias": true, "qk_layernorm": true, "is_causal": true})),
        ("phi-head-norms", json!({"rms_norm_eps": 0.5, "quantization_config": {}})),
        ("phi-lowbit-asym-int5", json!({"quantization_config": {"quant_method": "gptq"}})),
    ];
    for (name, keys) in table {
        assert_eq!(config_of(with_keys(name, keys)), config_of(model(name)), "{name}");
    }
}

#[test]
fn rope_scaling_holds_what_rope_parameters_would() {
    let rope = json!({"rope_type": "linear", "factor": 2.0, "rope_theta": 123.0, "partial_rotary_factor": 0.25});
    let inside = config_of(with_keys("phi-head-norms", json!({"rope_scaling": rope, "rope_theta": 7.0})));
    assert_eq!(inside["rope_theta"], 123.0);
    assert_eq!(inside["rotary_size"], inside["head_size"].as_u64().unwrap() / 4);
}

#[test]
fn a_tied_mt5_is_scaled_only_by_transformers_4() {
    for (version, tied, is_scaled) in [("4.36.2", true, true), ("4.36.2", false, false), ("5.1.0", true, false)] {
        let copy = with_keys("t5-mt5", json!({"transformers_version": version, "tie_word_embeddings": tied}));
        assert_eq!(relume("inspect", &copy, &["--json"]).json()["config"]["scale_output"], is_scaled);
    }
}

#[test]
fn a_config_without_an_end_token_has_that_of_its_type() {
    let copy = with_keys("llama-3-tied", json!({"eos_token_id": null}));
    fs::remove_file(copy.path().join("generation_config.json")).unwrap();
    assert_eq!(config_of(&copy)["end_tokens"], json!([2]));
}

/// The Llama fixture in GGUF, with one more key in its header.
fn gguf_with(key: &str, value: Value) -> TempDir {
    let source = relume_formats::open(&model("llama-gguf-q8-0"), &Default::default()).unwrap();
    let mut header = source.settings.header.clone().unwrap();
    header.insert(format!("llama.{key}"), value);
    let layout: Vec<_> =
        source.tensors.iter().map(|t| (t.name.clone(), t.dtype.unwrap(), t.shape.clone().unwrap())).collect();
    let folder = TempDir::new().unwrap();
    gguf(&folder.path().join("model.gguf"), &header, &layout, &mut |index| source.tensors[index].read()).unwrap();
    folder
}

#[test]
fn the_keys_of_a_gguf_are_obeyed_or_refused() {
    for (key, value) in [("attention.causal", json!(false)), ("attention.max_alibi_bias", json!(8.5))] {
        let file = gguf_with(key, value);
        relume("run", &file, &["--tokens", "1,2"]).refuses(&[key, "does not implement"]);
    }
    let scaled = config_of(gguf_with("rope.scaling.attn_factor", json!(1.5)));
    assert_eq!(scaled["rope_scaling"]["magnitude"], 1.5);
}

#[test]
fn training_obeys_a_configs_dropout_or_refuses_it() {
    let train = |keys: Value, flags: &[&str]| {
        let copy = with_keys("phi-head-norms", keys);
        fs::write(copy.path().join("rows.csv"), "prompt,target\na,a a\n").unwrap();
        let mut command = relume("train", &copy, &["--data", "rows.csv", "--out", "run", "--steps", "1", "--json"]);
        fs::write(copy.path().join("vocab.txt"), "1 'a' 1\n2 ' ' 1\n").unwrap();
        command.args(["--tokenizer", "vocab.txt"]).args(flags).current_dir(&copy);
        (command, copy)
    };
    let loss = |keys: Value, flags: &[&str]| train(keys, flags).0.json()["loss"].as_f64().unwrap();
    let plain = loss(json!({}), &[]);
    assert_ne!(loss(json!({"resid_pdrop": 0.5}), &[]), plain);
    assert_eq!(loss(json!({"resid_pdrop": 0.5, "attention_dropout": 0.1}), &["--dropout", "0"]), plain);
    train(json!({"attention_dropout": 0.1}), &[]).0.refuses(&["attention_dropout", "--dropout 0"]);
}
