//! Gemma and Qwen3 on their way between containers. The fixtures' own outputs are checked with all the others.

use std::collections::BTreeMap;
use std::path::Path;

use relume_tensor::Tensor;
use serde_json::json;
use tempfile::TempDir;

use crate::config_keys::{config_of, with_keys};
use crate::support::*;

const KAULDRON: &str = "gemma-3-kauldron-lora";

/// Holds what `model` computes against what the fixture's framework did.
#[track_caller]
pub fn assert_computes(model: &Path, name: &str, flags: &[&str]) {
    let scratch = TempDir::new().unwrap();
    let (inputs, out) = (fixture(name).join("inputs.safetensors"), scratch.path().join("out"));
    relume("forward", model, flags).arg("--inputs").arg(inputs).arg("--outputs").arg(&out).text();
    let logits = |path: &Path| relume_formats::read_safetensors(path).unwrap().remove(0).1.to_f32();
    let (got, expected) = (logits(&out), logits(&fixture(name).join("expected.safetensors")));
    let limit = 1e-4 * expected.iter().fold(1.0, |most, value| value.abs().max(most));
    assert!(got.len() == expected.len() && got.iter().zip(expected).all(|(a, b)| (a - b).abs() <= limit), "{name}");
}

#[test]
fn each_goes_to_transformers_and_to_gguf_and_computes_the_same() {
    for name in ["qwen3", "gemma-1", "gemma-2", "gemma-3-vision", "gemma-1-orbax-lora", KAULDRON] {
        let (scratch, flags) =
            (TempDir::new().unwrap(), if name == KAULDRON { &["--set", "window=5"][..] } else { &[] });
        let [hf, gguf, back] = ["hf", "model.gguf", "back"].map(|out| scratch.path().join(out));
        relume("convert", model(name), flags).arg(&hf).text();
        relume("convert", &hf, &[]).arg(&gguf).text();
        relume("convert", &gguf, &[]).arg(&back).text();
        [&hf, &gguf, &back].into_iter().for_each(|out| assert_computes(out, name, &[]));
        relume("diff", &hf, &[]).arg(&gguf).text();
    }
}

#[test]
fn each_initialises_from_its_config() {
    for name in ["qwen3", "gemma-1", "gemma-2", "gemma-3-vision"] {
        let scratch = TempDir::new().unwrap();
        let out = scratch.path().join("out");
        relume("init", model(name).join("config.json"), &[]).arg(&out).text();
        assert_eq!(config_of(&out), config_of(model(name)), "{name}");
        relume("run", &out, &["--tokens", "2,3", "--max-tokens", "2"]).text();
    }
}

#[test]
fn qwen3_goes_to_ipex_llm_and_back() {
    let scratch = TempDir::new().unwrap();
    let out = scratch.path().join("out");
    relume("convert", model("qwen3"), &["--to", "ipex-low-bit", "--quantize", "q8"]).arg(&out).text();
    relume("diff", model("qwen3"), &["--tolerance", "0.01"]).arg(&out).text();
}

/// The Kauldron fixture's parameters, in a tree of their own under the names that `rename` gives. Those that get one
/// name are stacked.
fn rearranged(rename: impl Fn(&str) -> Option<String>) -> TempDir {
    let run = relume_formats::open(&model(KAULDRON), &Default::default()).unwrap();
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for tensor in run.parameters() {
        let name = tensor.name.strip_prefix("params/").and_then(&rename);
        name.into_iter().for_each(|name| groups.entry(name).or_default().push(tensor.read().unwrap()));
    }
    let join = |(name, parts): (&String, &Vec<Tensor>)| match name.contains("stacked_layers") {
        true => Tensor::joined(parts, 0, &[&[parts.len()], parts[0].shape()].concat()),
        false => parts[0].clone(),
    };
    let (names, tensors): (Vec<_>, Vec<_>) =
        (groups.keys().map(String::as_str).collect(), groups.iter().map(join).collect());
    let folder = TempDir::new().unwrap();
    relume_formats::write_orbax(&folder.path().join("tree"), &names, |index| Ok(tensors[index].clone())).unwrap();
    folder
}

#[test]
fn the_flat_layout_with_stacked_layers_is_the_same_model() {
    let tree = rearranged(|name| {
        let leaf = if name.ends_with("mlp/linear") || name.ends_with("mlp/gating_einsum") { "/w" } else { "" };
        Some(match name.strip_prefix("layer_").and_then(|rest| rest.split_once('/')) {
            Some((layer, path)) => {
                format!("transformer/stacked_layers/attention_type_{}/{path}{leaf}", layer.parse::<u32>().unwrap() % 4)
            }
            None => format!("transformer/{name}"),
        })
    });
    assert_computes(&tree.path().join("tree"), KAULDRON, &["--set", "window=5"]);
}

#[test]
fn a_tree_says_what_it_assumes_and_what_it_lacks() {
    let report = relume("inspect", model(KAULDRON), &["--json"]).json();
    assert_eq!((&report["family"], &report["step"]), (&json!("gemma"), &json!(30)));
    assert!(report["assumptions"][0].as_str().unwrap().starts_with("window = 1024"));

    let run =
        |tree: TempDir, words: &[&str]| relume("run", tree.path().join("tree"), &["--tokens", "2"]).refuses(words);
    run(rearranged(|name| name.contains("/lora/").then(|| name.into())), &["only LoRA's factors"]);
    run(
        rearranged(|name| (name != "layer_3/mlp/_LoRAEinsum_linear/lora/b").then(|| name.into())),
        &["lora/b", "missing"],
    );
    run(rearranged(|name| Some(name.replace("final_norm/", "embedder/per_layer_norm/"))), &["Gemma 3n"]);
}

#[test]
fn a_config_is_obeyed_or_refused() {
    assert!(relume("inspect", model("gemma-3-vision"), &[]).text().contains("pictures are not supported"));
    let table = [
        (json!({"use_bidirectional_attention": true}), "use_bidirectional_attention"),
        (json!({"layer_types": ["full_attention"]}), "layer_types"),
        (json!({"query_pre_attn_scalar": 0}), "query_scalar"),
    ];
    for (keys, word) in table {
        let copy = with_keys("gemma-2", keys);
        relume("run", &copy, &["--tokens", "2"]).refuses(&[word]);
    }
}

#[test]
fn a_stack_that_was_saved_without_its_scope_runs() {
    for name in ["qwen3", "gemma-2", "llama-3-tied"] {
        let copy = copy_of(name);
        let file = copy.path().join("model.safetensors");
        let bytes = std::fs::read(&file).unwrap();
        let length = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        // Spaces before each name keep the header's length.
        let header = str::from_utf8(&bytes[8..length]).unwrap().replace("\"model.", "      \"");
        std::fs::write(file, [&bytes[..8], header.as_bytes(), &bytes[length..]].concat()).unwrap();
        assert_computes(copy.path(), name, &[]);
    }
}
