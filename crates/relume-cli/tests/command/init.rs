//! Fresh models, and the four published manifests that their configs must give.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::support::*;

fn example(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples").join(name)
}

fn init(config: &Path, flags: &[&str]) -> TempDir {
    let out = TempDir::new().unwrap();
    relume("init", config, flags).arg(out.path()).text();
    out
}

fn hash(file: impl AsRef<Path>) -> String {
    Sha256::digest(fs::read(file).unwrap()).iter().map(|byte| format!("{byte:02x}")).collect()
}

fn statistics(model: &Path) -> impl Fn(&str, &str) -> f64 {
    let listed = relume("inspect", model, &["--tensors", "--stats", "--json"]).json()["tensor_list"].take();
    move |name, key| {
        let mut tensors = listed.as_array().unwrap().iter();
        tensors.find(|tensor| tensor["name"] == name).expect(name)["stats"][key].as_f64().unwrap()
    }
}

#[test]
fn t5_gives_the_published_model_info_and_t5xs_first_values() {
    let out = init(&example("t5-tiny-nl6.json"), &["--to", "t5x"]);
    let manifest = out.path().join("model-info.txt");
    assert_eq!(hash(&manifest), "adfbfb72af0dae96d501b0f4d03f135b28b4b86ff98153898af3474775b27484");
    assert_eq!(relume("inspect", &out, &["--format", "model-info"]).text(), fs::read_to_string(manifest).unwrap());

    let of = statistics(out.path());
    let deviations = [
        ("token_embedder/embedding", 1.0),
        ("encoder/layers_0/attention/query/kernel", 1.0 / 128.0),
        ("encoder/layers_0/attention/key/kernel", 1.0 / 16.0),
        ("encoder/layers_0/mlp/wo/kernel", 1.0 / 32.0),
    ];
    for (name, wanted) in deviations {
        assert!((of(&format!("target/{name}"), "standard_deviation") / wanted - 1.0).abs() < 0.02, "{name}");
    }
    assert!(of("target/encoder/layers_0/mlp/wo/kernel", "max") < 2.0 / 32.0 / 0.8796);
    assert_eq!(of("target/decoder/decoder_norm/scale", "min"), 1.0);
}

#[test]
fn octo_gives_the_published_metadata() {
    let out = init(&example("octo-small-primary.json"), &["--to", "orbax"]);
    let published = "4efc963e100515a603db2884787f06e01df4646ddb3454399bd0da0665c4ca8c";
    assert_eq!(hash(out.path().join("0/default/_METADATA")), published);
}

#[test]
fn rwkv_gives_the_published_graph() {
    let out = init(&example("rwkv6-sudoku.json"), &["--to", "ncnn"]);
    let graph = out.path().join("model.ncnn.param");
    assert_eq!(hash(&graph), "1433b29f16675c53615a69ad9db20c7e0a614c6440a3fb135717543c5dbf5383");
    relume("diff", &out, &[]).arg(init(&graph, &[]).path()).text();

    let of = statistics(out.path());
    let square = |name| of(name, "standard_deviation").powi(2) + of(name, "mean").powi(2);
    assert!((square("gemm_att_0_receptance/b") * 320.0 - 1.0).abs() < 1e-4);
}

/// The list depends only on the depth, so this Phi is narrow.
#[test]
fn phi_gives_the_published_load_keys() {
    let scratch = TempDir::new().unwrap();
    let mut config: Value = serde_json::from_slice(&fs::read(example("phi-2.json")).unwrap()).unwrap();
    for (key, size) in [("vocab_size", 64), ("hidden_size", 64), ("intermediate_size", 64), ("num_attention_heads", 4)]
    {
        config[key] = size.into();
    }
    fs::write(scratch.path().join("phi.json"), config.to_string()).unwrap();
    let [low_bit, floats] = ["ipex-low-bit", "hf"].map(|to| init(&scratch.path().join("phi.json"), &["--to", to]));
    let manifest = low_bit.path().join("load_keys.json");
    assert_eq!(hash(&manifest), "cf9608b8d4e516aeca7583a269fb481d8b58ee94386b7661bf8ad6d52fa35bca");
    assert_eq!(relume("inspect", &low_bit, &["--json"]).json()["variant"], json!("sym_int4"));
    for model in [&low_bit, &floats] {
        assert_eq!(relume("inspect", model, &["--format", "load-keys"]).text(), fs::read_to_string(&manifest).unwrap());
    }
}

#[test]
fn a_manifest_and_a_gin_file_describe_the_same_model() {
    let (run, scratch) = (model("t5-x-scanned"), TempDir::new().unwrap());
    let listed = fs::read_to_string(run.join("model-info.txt")).unwrap();
    assert_eq!(relume("inspect", &run, &["--format", "model-info"]).text(), listed);
    fs::write(scratch.path().join("model-info.txt"), &listed).unwrap();
    let [a, b] = [scratch.path().join("model-info.txt"), run.join("config.gin")].map(|config| init(&config, &[]));
    assert_eq!(fs::read_to_string(a.path().join("model-info.txt")).unwrap(), listed);
    relume("diff", &a, &[]).arg(b.path()).text();
    relume("diff", &a, &[]).arg(init(&run.join("config.gin"), &["--seed", "1"]).path()).assert().code(1);
}

#[test]
fn a_config_that_cannot_be_built_is_refused() {
    let scratch = TempDir::new().unwrap();
    let huge = json!({"model_type": "phi", "vocab_size": 1 << 24, "hidden_size": 1 << 24, "num_hidden_layers": 1,
        "num_attention_heads": 1 << 20, "intermediate_size": 8});
    let refusals = [
        (json!({"model_type": "bert"}), "none of the families"),
        (json!({"model_type": "t5", "num_layers": 2}), "vocab_size is missing"),
        (json!({"model_type": "rwkv6", "hidden_size": 0, "vocab_size": 1, "num_hidden_layers": 1}), "width is 0"),
        (huge, "GiB"),
    ];
    for (config, cause) in refusals {
        fs::write(scratch.path().join("config.json"), config.to_string()).unwrap();
        relume("init", scratch.path().join("config.json"), &[])
            .arg(scratch.path().join("out"))
            .refuses(&["config.json", cause]);
    }
    relume("inspect", model("rwkv6-pth"), &["--format", "model-info"]).refuses(&["T5"]);
}

#[test]
fn a_folder_gives_its_shapes_or_else_its_config() {
    let run = model("octo-10-proprio-l1-goal");
    let [a, b] = [init(&run, &[]), init(&run.join("4999"), &[])];
    relume("diff", &a, &[]).arg(b.path()).text();
    let (whole, bare) = (model("llama-phi3-longrope"), copy_of("llama-phi3-longrope"));
    fs::remove_file(bare.path().join("model.safetensors")).unwrap();
    let [a, b] = [init(&whole, &[]), init(bare.path(), &[])];
    relume("diff", &a, &[]).arg(b.path()).text();
}

#[test]
fn fields_can_be_set() {
    for (case, field) in [("t5-hf-v10-bin", "encoder_layers"), ("llama-3-tied", "layers")] {
        let config = model(case).join("config.json");
        let out = init(&config, &["--set", &format!("{field}=5")]);
        assert_eq!(relume("inspect", &out, &["--json"]).json()["config"][field], 5);
        relume("init", &config, &["--set", "bogus=1"]).arg(out.path().join("x")).refuses(&["no such field"]);
    }
}

#[test]
fn rwkv7_starts_as_its_trainer_starts_it() {
    let (scratch, config) = (
        TempDir::new().unwrap(),
        json!({
            "model_type": "rwkv7", "hidden_size": 64, "head_dim": 32, "num_hidden_layers": 3, "vocab_size": 20,
        }),
    );
    let [path, out] = ["config.json", "fresh.pth"].map(|name| scratch.path().join(name));
    fs::write(&path, config.to_string()).unwrap();
    relume("init", &path, &[]).arg(&out).text();
    let report = relume("inspect", &out, &["--json"]).json();
    let sizes = ["hidden", "decay_rank", "value_rank", "gate_rank"].map(|field| report["config"][field].as_u64());
    assert_eq!((report["runnable"].as_bool(), sizes), (Some(true), [256, 32, 32, 32].map(Some)));

    let statistic = statistics(&out);
    let ranges = [("w0", -8.0, 3.0), ("a0", -0.69, 0.31), ("v0", 0.53, 0.93), ("k_k", 0.66, 0.76), ("w1", 0.0, 0.0)];
    for (name, least, most) in ranges {
        let [min, max] = ["min", "max"].map(|key| statistic(&format!("blocks.1.att.{name}"), key));
        assert!((min - least).abs() < 1e-5 && (max - most).abs() < 1e-5, "{name}: {min} to {max}");
    }
    // The trainer's model has this one too, though nothing reads it.
    assert_eq!(statistic("blocks.0.att.v1", "max"), 0.0);
    relume("diff", &out, &[]).arg(init(&path, &["--to", "ncnn"]).path()).text();
}
