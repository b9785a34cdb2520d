//! LoRA adapters. The fixtures' own outputs, which PEFT computed, are checked with all the others.

use std::fs;
use std::path::{Path, PathBuf};

use relume_tensor::{Bytes, DType, Tensor};
use serde_json::json;
use tempfile::TempDir;

use crate::gemma::assert_computes;
use crate::support::*;

const LLAMA: &str = "lora-llama-tied";
const PHI: &str = "lora-phi-lowbit";

fn adapter(name: &str) -> String {
    fixture(name).join("adapter").to_str().unwrap().into()
}

fn base(name: &str) -> PathBuf {
    model(if name == LLAMA { "llama-3-tied" } else { name })
}

fn copy_adapter(name: &str, to: &Path) {
    for file in fs::read_dir(adapter(name)).unwrap().flatten() {
        fs::write(to.join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
    }
}

fn adapter_with(name: &str, key: &str, value: serde_json::Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    copy_adapter(name, folder.path());
    let path = folder.path().join("adapter_config.json");
    let mut config: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config[key] = value;
    fs::write(path, config.to_string()).unwrap();
    folder
}

#[test]
fn an_adapter_beside_its_base_applies_by_itself() {
    let both = copy_of("llama-3-tied");
    copy_adapter(LLAMA, both.path());
    assert_computes(both.path(), LLAMA, &[]);
    relume("run", &both, &["--tokens", "1", "--adapter", &adapter(LLAMA)]).refuses(&["takes only one"]);
    fs::remove_file(both.path().join("adapter_config.json")).unwrap();
    relume("run", &both, &["--tokens", "1"]).refuses(&["adapter_config.json", "missing"]);
}

#[test]
fn an_adapters_folder_finds_its_base() {
    let folder = adapter_with(LLAMA, "base_model_name_or_path", json!(base(LLAMA)));
    assert_computes(folder.path(), LLAMA, &[]);
    let report = relume("inspect", &folder, &["--json"]).json();
    assert_eq!((&report["family"], &report["adapter"]["ranks"]), (&json!("llama"), &json!([2, 3])));

    let lost = adapter_with(LLAMA, "base_model_name_or_path", json!("/no/such/model"));
    relume("run", &lost, &["--tokens", "1"]).refuses(&["/no/such/model", "--adapter"]);
    assert!(relume("inspect", &lost, &[]).text().contains("q_proj"));
    relume("convert", &lost, &["--raw"]).arg(folder.path().join("raw.safetensors")).text();
}

#[test]
fn it_fits_its_base_in_any_container() {
    let scratch = TempDir::new().unwrap();
    let gguf = scratch.path().join("base.gguf");
    relume("convert", base(LLAMA), &[]).arg(&gguf).text();
    assert_computes(&gguf, LLAMA, &["--adapter", &adapter(LLAMA)]);
}

#[test]
fn convert_merges_it() {
    for (name, out) in [(LLAMA, "hf"), (LLAMA, "model.gguf"), (PHI, "hf")] {
        let scratch = TempDir::new().unwrap();
        let out = scratch.path().join(out);
        relume("convert", base(name), &["--adapter", &adapter(name)]).arg(&out).text();
        assert_computes(&out, name, &["--exact"]);
        assert!(relume("inspect", &out, &["--json"]).json()["adapter"].is_null());
    }
}

#[test]
fn a_variant_is_refused_by_name() {
    let table = [
        ("use_dora", json!(true)),
        ("init_lora_weights", json!("pissa_niter_4")),
        ("training_mode", json!("qalora")),
        ("some_new_config", json!({"on": true})),
    ];
    for (key, value) in table {
        let folder = adapter_with(LLAMA, key, value);
        relume("run", base(LLAMA), &["--tokens", "1", "--adapter"]).arg(folder.path()).refuses(&[key, "not implement"]);
    }
}

#[test]
fn another_models_adapter_is_refused() {
    let run = |base: PathBuf, adapter: &str| relume("run", base, &["--tokens", "1", "--adapter", adapter]);
    run(base(LLAMA), &adapter(PHI)).refuses(&["adapter_model.safetensors", "model's"]);
    run(model("llama-gguf-q8-0"), &adapter(LLAMA)).refuses(&["adapter_model.safetensors"]);
    run(base(LLAMA), model("qwen3").to_str().unwrap()).refuses(&["no LoRA adapter"]);
}

/// An adapter of rank 2 on modules of these names and `[outputs, inputs]`.
fn adapter_on(modules: &[(&str, [usize; 2])]) -> TempDir {
    let folder = TempDir::new().unwrap();
    let factor = |shape: [usize; 2]| {
        Tensor::from_f32(shape.into(), (0..shape[0] * shape[1]).map(|i| (i as f32).sin() / 4.0).collect())
    };
    let both = |&(module, [outputs, inputs]): &(&str, [usize; 2])| {
        [("A", [2, inputs]), ("B", [outputs, 2])]
            .map(|(side, shape)| (format!("base_model.model.{module}.lora_{side}.weight"), factor(shape)))
    };
    let tensors: Vec<_> = modules.iter().flat_map(both).collect();
    let layout: Vec<_> =
        tensors.iter().map(|(name, tensor)| (name.clone(), tensor.dtype(), tensor.shape().to_vec())).collect();
    let file = folder.path().join("adapter_model.safetensors");
    relume_formats::write_safetensors(&file, false, &layout, |index| Ok(tensors[index].1.clone())).unwrap();
    fs::write(folder.path().join("adapter_config.json"), r#"{"peft_type": "LORA", "lora_alpha": 4}"#).unwrap();
    folder
}

fn logits(model: &Path, adapter: &TempDir) -> Vec<f32> {
    let out = adapter.path().join("out.safetensors");
    let mut forward = relume("forward", model, &["--exact", "--force", "--adapter"]);
    forward
        .arg(adapter.path())
        .arg("--inputs")
        .arg(fixture("gemma-2/inputs.safetensors"))
        .arg("--outputs")
        .arg(&out)
        .text();
    relume_formats::read_safetensors(&out).unwrap().remove(0).1.to_f32()
}

#[test]
fn it_follows_what_a_conversion_did_to_its_base() {
    let scratch = TempDir::new().unwrap();
    let qwen2 = crate::config_keys::with_keys("qwen3", json!({"model_type": "qwen2"}));
    let [fresh, low_bit, gguf] = ["fresh", "low-bit", "folded.gguf"].map(|name| scratch.path().join(name));
    // GGUF has this Gemma's query scalar folded in, and IPEX-LLM pads a Qwen2's MLP.
    relume("convert", model("gemma-2"), &[]).arg(&gguf).text();
    relume("init", qwen2.path().join("config.json"), &[]).arg(&fresh).text();
    relume("convert", &fresh, &["--to", "ipex-low-bit", "--quantize", "q8"]).arg(&low_bit).text();
    let adapter =
        adapter_on(&[("model.layers.0.self_attn.q_proj", [64, 32]), ("model.layers.1.mlp.down_proj", [32, 64])]);
    for (original, converted, limit) in [(model("gemma-2"), gguf, 1e-4), (fresh, low_bit, 5e-3)] {
        let (expected, got) = (logits(&original, &adapter), logits(&converted, &adapter));
        assert!(expected.iter().zip(got).all(|(a, b)| (a - b).abs() < limit), "{}", converted.display());
    }
}

#[test]
fn one_name_of_t5s_shared_embedding_cannot_be_trained_alone() {
    let adapter = adapter_on(&[("shared", [48, 32])]);
    relume("run", model("t5-mt5"), &["--tokens", "1", "--adapter"])
        .arg(adapter.path())
        .refuses(&["shared", "not implement"]);
}

#[test]
fn diff_sees_an_update_of_a_tied_head() {
    let (adapter, adapted) = (adapter_on(&[("lm_head", [48, 32])]), copy_of("llama-3-tied"));
    for file in fs::read_dir(&adapter).unwrap().flatten() {
        fs::copy(file.path(), adapted.path().join(file.file_name())).unwrap();
    }
    relume("diff", base(LLAMA), &[]).arg(adapted.path()).assert().code(1);
    relume("diff", &adapted, &[]).arg(adapted.path()).text();
}

#[test]
fn a_factor_without_its_partner_is_refused() {
    for lost in ["lora_A", "lora_B"] {
        let adapter = adapter_on(&[("model.layers.0.self_attn.q_proj", [64, 32])]);
        let file = adapter.path().join("adapter_model.safetensors");
        let tensors = relume_formats::read_safetensors(&file).unwrap();
        let (name, kept) = tensors.iter().find(|(name, _)| !name.contains(lost)).unwrap();
        let layout = [(name.clone(), kept.dtype(), kept.shape().to_vec())];
        relume_formats::write_safetensors(&file, true, &layout, |_| Ok(kept.clone())).unwrap();
        relume("run", base(LLAMA), &["--tokens", "1", "--adapter"]).arg(adapter.path()).refuses(&[lost, "missing"]);
    }
}

/// The loss before each step of training on one batch.
fn losses(model: &Path, out: &Path, flags: &str) -> Vec<f64> {
    let batch = out.with_extension("safetensors");
    let ids = Tensor::new(DType::I64, vec![1, 8], Bytes::new(vec![1i64, 5, 9, 3, 7, 2, 8, 4])).unwrap();
    let layout = ["input_ids", "labels"].map(|name| (name.to_owned(), ids.dtype(), ids.shape().to_vec()));
    relume_formats::write_safetensors(&batch, false, &layout, |_| Ok(ids.clone())).unwrap();
    let mut train = relume("train", model, &["--json", "--learning-rate", "0.02", "--data"]);
    let steps = train.arg(batch).arg("--out").arg(out).args(flags.split(' ')).text();
    steps
        .lines()
        .map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()["loss"].as_f64().unwrap())
        .collect()
}

#[test]
fn one_trained_on_a_converted_base_is_the_originals() {
    let scratch = TempDir::new().unwrap();
    let [gguf, graph] = ["folded.gguf", "graph"].map(|name| scratch.path().join(name));
    relume("convert", model("gemma-2"), &[]).arg(&gguf).text();
    relume("convert", model("rwkv6-pth"), &["--to", "ncnn"]).arg(&graph).text();
    let padded = model("llama-lowbit-qwen2-sym-int8");
    for (converted, original) in [(gguf, model("gemma-2")), (graph, model("rwkv6-pth")), (padded.clone(), padded)] {
        let runs = TempDir::new().unwrap();
        let [whole, begun, rest] = ["whole", "begun", "rest"].map(|name| runs.path().join(name));
        let expected = losses(&converted, &whole, "--lora 2 --steps 3")[2];
        losses(&converted, &begun, "--lora 2 --steps 2");
        let got = losses(&original, &rest, &format!("--steps 1 --adapter {}", begun.display()))[0];
        assert!((got - expected).abs() < 2e-4, "{got} is not {expected} for {}", converted.display());
        relume("run", &rest, &["--tokens", "1", "--max-tokens", "1"]).text();
    }
}
