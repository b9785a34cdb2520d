//! Conversions, held against what each fixture's own framework computed before it was converted.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

fn convert(from: impl AsRef<Path>, out: &Path, flags: &str) -> assert_cmd::Command {
    let mut command = relume("convert", from, &flags.split_whitespace().collect::<Vec<_>>());
    command.arg(out);
    command
}

fn names_in(folder: impl AsRef<Path>) -> Vec<String> {
    let mut names: Vec<_> =
        folder.as_ref().read_dir().unwrap().map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn assert_computes_as(case: &str, model: &Path) {
    let facts: Value = serde_json::from_slice(&fs::read(fixture(case).join("case.json")).unwrap()).unwrap();
    let tolerance = facts["exact_tolerance"].as_f64().or(facts["tolerance"].as_f64()).unwrap() as f32;
    let (inputs, outputs) = (fixture(case).join("inputs.safetensors"), model.with_extension("outputs"));
    let own_flags = facts["args"].as_array().into_iter().flatten().filter_map(Value::as_str);
    relume("forward", model, &["--exact"])
        .args(own_flags)
        .arg("--inputs")
        .arg(inputs)
        .arg("--outputs")
        .arg(&outputs)
        .text();
    let got = relume_formats::read_safetensors(&outputs).unwrap();
    for (name, expected) in relume_formats::read_safetensors(&fixture(case).join("expected.safetensors")).unwrap() {
        let (got, expected) = (got.iter().find(|(own, _)| *own == name).unwrap().1.to_f32(), expected.to_f32());
        let limit = tolerance * expected.iter().fold(1.0, |most, value| value.abs().max(most));
        assert!(
            got.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= limit),
            "{name} of {case}, as {}",
            model.display()
        );
    }
}

#[test]
fn chains_of_lossless_conversions_keep_tensors_and_outputs() {
    let chains = [
        ("t5-x-scanned", "t5x orbax hf t5x"),
        ("t5-orbax-ocdbt", "t5x hf"),
        ("t5-hf-v10-bin", "t5x hf"),
        ("t5-hf-umt5-bf16", "t5x hf"),
        ("t5-flax-v11", "hf orbax"),
        ("t5-mt5", "hf"),
        ("t5-encoder", "hf"),
        ("phi-head-norms", "hf"),
        ("phi-gguf-fused", "gguf hf gguf"),
        ("phi-lowbit-asym-int5", "ipex-low-bit gguf hf"),
        ("llama-3-tied", "hf gguf hf gguf"),
        ("llama-gguf-q8-0", "gguf hf"),
        ("llama-mistral-window", "gguf hf"),
        ("llama-phi3-longrope", "hf gguf hf"),
        ("llama-lowbit-qwen2-sym-int8", "ipex-low-bit hf gguf"),
        ("rwkv6-pth", "hf pytorch ncnn ncnn"),
        ("rwkv6-ncnn-kclamp-fp16", "ncnn"),
        ("rwkv6-time-state", "hf pytorch"),
        ("rwkv7-pth", "pytorch ncnn ncnn"),
        ("rwkv7-time-state", "pytorch"),
        ("octo-15-wrist-goal-padded", "orbax"),
    ];
    for (case, formats) in chains {
        let (scratch, mut from) = (TempDir::new().unwrap(), model(case));
        for (step, format) in formats.split(' ').enumerate() {
            let out = scratch.path().join(format!("{step}-{format}"));
            convert(&from, &out, &format!("--to {format}")).text();
            relume("diff", model(case), &[]).arg(&out).text();
            assert_computes_as(case, &out);
            from = out;
        }
    }
}

#[test]
fn a_training_state_goes_along() {
    let (scratch, run) = (TempDir::new().unwrap(), model("t5-x-scanned"));
    let [copy, bare] = ["copy", "bare"].map(|name| scratch.path().join(name));
    convert(&run, &copy, "--to t5x").text();
    for file in ["model-info.txt", "config.gin"] {
        assert_eq!(fs::read(copy.join(file)).unwrap(), fs::read(run.join(file)).unwrap());
    }
    let raw = |model: &Path, name: &str| {
        convert(model, &scratch.path().join(name), "--raw").text();
        fs::read(scratch.path().join(name)).unwrap()
    };
    assert!(raw(&run, "a") == raw(&copy, "b"));

    convert(&run, &bare, "--to t5x --params-only --set activations=silu,linear").text();
    let gin = |run: &Path| fs::read_to_string(run.join("config.gin")).unwrap();
    assert!(gin(&bare).strip_prefix(&gin(&run)).unwrap().contains("mlp_activations = ('silu', 'linear')"));
    let report = relume("inspect", &bare, &["--json"]).json();
    assert_eq!((&report["step"], &report["optimizer"]), (&json!(9), &Value::Null));
}

#[test]
fn low_bit_blocks_reach_gguf_and_come_back_untouched() {
    let scratch = TempDir::new().unwrap();
    let (gguf, back) = (scratch.path().join("phi.gguf"), scratch.path().join("back"));
    convert(model("phi-lowbit-asym-int5"), &gguf, "").text();
    assert!(relume("inspect", &gguf, &[]).text().contains("Q5_1"));
    convert(&gguf, &back, "--to ipex-low-bit --quantize asym_int5").text();
    relume("diff", model("phi-lowbit-asym-int5"), &[]).arg(&back).text();

    let (_, notes) = convert(model("llama-lowbit-qwen2-sym-int8"), &gguf, "--force").streams();
    assert!(notes.contains("rounds their scales"), "{notes}");
    relume("diff", model("llama-lowbit-qwen2-sym-int8"), &["--tolerance", "5e-4"]).arg(&gguf).text();
}

#[test]
fn large_outputs_are_sharded() {
    for (format, first) in [("hf", "model-00001"), ("gguf", "model-00001"), ("ipex-low-bit", "pytorch_model-00001")] {
        let (scratch, from) = (TempDir::new().unwrap(), model("phi-lowbit-asym-int5"));
        let out = scratch.path().join("out");
        convert(&from, &out, &format!("--to {format} --shard-size 20kB")).text();
        assert!(names_in(&out).iter().any(|name| name.starts_with(first)), "{:?}", names_in(&out));
        relume("diff", &from, &[]).arg(&out).text();
        let sharded = names_in(&out);
        for size in [if format == "gguf" { "40kB" } else { "1GB" }, "1kB", "20kB"] {
            convert(&from, &out, &format!("--to {format} --shard-size {size} --force")).text();
            assert_eq!(names_in(&out) == sharded, size == "20kB", "{format} in shards of {size}");
        }
    }
}

#[test]
fn the_vocabulary_and_its_sentinels_go_along() {
    let scratch = TempDir::new().unwrap();
    let [t5x, hf] = ["t5x", "hf"].map(|name| scratch.path().join(name));
    convert(model("t5-flax-v11"), &t5x, "--to t5x --set extra_ids=3").with_tokenizer().text();
    assert!(fs::read_to_string(t5x.join("config.gin")).unwrap().contains("extra_ids = 3"));
    let said = convert(&t5x, &hf, "").streams().1;
    assert!(said.starts_with(&format!("wrote {}: t5 as safetensors, with ", hf.display())), "{said}");
    assert_eq!(said.lines().count(), 1, "{said}");
    let ids = relume("run", &hf, &["<extra_id_0>", "--max-tokens", "1", "--json"]).json()["prompt_tokens"].clone();
    assert_eq!(ids, json!([93, 1]));
}

#[test]
fn what_a_format_cannot_hold_is_refused() {
    let scratch = TempDir::new().unwrap();
    let refusals: [(&str, &str, &[&str]); 16] = [
        ("t5-mt5", "--to ncnn", &["t5x, hf, orbax, gguf", "rwkv6: "]),
        ("rwkv6-pth", "--to pytorch --tokenizer vocab.txt", &["leave out --tokenizer"]),
        ("t5-mt5", "--to t5x --dtype f16", &["f32, bf16"]),
        ("t5-mt5", "--quantize q4", &["--to gguf"]),
        ("t5-flax-v11", "--to t5x --set max_distance=64", &["max_distance = 64"]),
        ("t5-flax-v11", "--to t5x --set activations=gelu_erf,linear", &["tanh"]),
        ("t5-encoder", "--to t5x", &["decoder"]),
        ("phi-head-norms", "--to gguf", &["norms"]),
        ("llama-3-tied", "--to gguf --set activation=relu", &["activation", "relu"]),
        ("llama-3-tied", "--to gguf --quantize sym_int4", &["q4_0"]),
        ("rwkv6-ncnn-kclamp-fp16", "--to pytorch", &["ln0"]),
        ("octo-mean-of-obs", "--set max_action=2", &["max_action = 2", "change its config.json"]),
        ("gemma-1-orbax-lora", "--set qkv_bias=true --set out_bias=true", &["biases"]),
        ("rwkv7-ncnn", "--to pytorch", &["ln0"]),
        ("rwkv7-time-state", "--to ncnn", &["time_state", "--to pytorch"]),
        ("rwkv6-pth", "--to hf --set key_clamp=true", &["key clamp", "--to ncnn"]),
    ];
    for (case, flags, words) in refusals {
        convert(model(case), &scratch.path().join("out"), flags).refuses(words);
    }
    convert(model("t5-mt5"), &scratch.path().join("out.safetensors"), "").refuses(&["--raw"]);
    convert(model("llama-3-tied"), &scratch.path().join("x.gguf"), "--to hf").refuses(&["says gguf", "says hf"]);
    for flags in ["--to gguf", "--raw"] {
        convert(model("llama-3-tied"), &scratch.path().join("x/"), flags).refuses(&["names a folder"]);
    }
    for flags in ["--to onnx", "--to gguf --quantize nf4"] {
        convert(model("llama-3-tied"), &scratch.path().join("out"), flags).assert().code(2);
    }
    assert!(names_in(&scratch).is_empty());
}

#[test]
fn the_input_is_never_the_output() {
    let scratch = TempDir::new().unwrap();
    let (folder, file) = (scratch.path().join("outer/llama"), scratch.path().join("outer/llama.gguf"));
    fs::create_dir(scratch.path().join("outer")).unwrap();
    convert(model("llama-3-tied"), &folder, "").text();
    convert(&folder, &file, "").text();
    for (from, out) in [(&folder, folder.clone()), (&folder, scratch.path().join("outer")), (&file, file.clone())] {
        convert(from, &out, "--force --dtype bf16").refuses(&["choose another"]);
        relume("diff", model("llama-3-tied"), &[]).arg(from).text();
    }
    convert(&folder, &file, "").refuses(&["--force"]);
    fs::write(folder.join("notes.txt"), "mine").unwrap();
    convert(&file, &folder, "--force").refuses(&["notes.txt"]);
}

/// A limit on the size of files fails a write as a full disk does.
#[cfg(unix)]
#[test]
fn a_failed_write_leaves_nothing() {
    for (case, format) in [("t5-x-scanned", "hf"), ("llama-3-tied", "gguf"), ("llama-3-tied", "ipex-low-bit")] {
        let (scratch, mut command) = (TempDir::new().unwrap(), assert_cmd::Command::new("sh"));
        command.args(["-c", "trap '' XFSZ; ulimit -f 16; exec \"$@\"", "sh", env!("CARGO_BIN_EXE_relume"), "convert"]);
        command.arg(model(case)).arg(scratch.path().join("out")).args(["--to", format]).refuses(&["/out", "too large"]);
        assert!(names_in(&scratch).is_empty());
    }
}

#[cfg(unix)]
#[test]
fn a_signal_in_mid_write_leaves_no_output() {
    let config = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../examples/octo-small-primary.json");
    for (signal, clears_up) in [("-KILL", false), ("-INT", true), ("-TERM", true)] {
        let (scratch, mut command) = (TempDir::new().unwrap(), Command::new(env!("CARGO_BIN_EXE_relume")));
        let mut child =
            command.arg("init").arg(&config).arg(scratch.path().join("out")).stderr(Stdio::null()).spawn().unwrap();
        let holds_data = |aside: &String| {
            let files = scratch.path().join(aside).join("new/0/default").read_dir();
            files.into_iter().flatten().flatten().any(|file| file.metadata().is_ok_and(|file| file.len() > 0))
        };
        while !names_in(&scratch).iter().any(holds_data) {
            assert!(child.try_wait().unwrap().is_none());
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        assert!(Command::new("sh").arg("-c").arg(format!("kill {signal} {}", child.id())).status().unwrap().success());
        assert!(!child.wait().unwrap().success());
        assert!(names_in(&scratch).iter().all(|name| name.starts_with('.') && !clears_up), "{:?}", names_in(&scratch));
    }
}

#[test]
fn a_guess_is_told_before_it_is_recorded() {
    let notes = |flags| convert(model("rwkv6-pth"), TempDir::new().unwrap().path(), flags).streams().1;
    assert!(notes("--to ncnn").contains("note: assuming key_clamp = false"));
    assert!(!notes("--to ncnn --set key_clamp=false").contains("assuming key_clamp"));
}

#[test]
fn phi3_gets_the_three_rope_keys_that_transformers_4_wants() {
    let written = |from: &Path| {
        let out = TempDir::new().unwrap();
        convert(from, out.path(), "").text();
        serde_json::from_slice::<Value>(&fs::read(out.path().join("config.json")).unwrap()).unwrap()
    };
    let source = copy_of("llama-phi3-longrope");
    let mut wanted =
        json!({"type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.5, 2.0, 4.0, 8.0]});
    let config = written(source.path());
    assert_eq!((&config["rope_scaling"], &config["original_max_position_embeddings"]), (&wanted, &json!(12)));
    edit(&source.path().join("config.json"), "\"long_factor\"", "\"attention_factor\": 1.5, \"long_factor\"");
    wanted["attention_factor"] = 1.5.into();
    assert_eq!(written(source.path())["rope_scaling"], wanted);
}

#[test]
fn a_graph_or_a_policy_takes_a_vocabulary_along() {
    for (case, name) in [("rwkv6-ncnn-edited-op", "tokenizer.model"), ("octo-15-wrist-goal-padded", "spiece.model")] {
        let [bare, given, beside] = [(); 3].map(|()| TempDir::new().unwrap());
        assert!(!convert(model(case), bare.path(), "").streams().1.contains("tokenizer"));
        convert(model(case), given.path(), "").with_tokenizer().text();
        convert(&given, beside.path(), "").text();
        assert_eq!(fs::read(beside.path().join(name)).unwrap(), fs::read(fixture("spiece.model")).unwrap());
    }
}

#[test]
fn a_broken_side_file_stops_a_raw_export_only_if_shapes_need_it() {
    let scratch = TempDir::new().unwrap();
    let [store, low_bit] = ["store-orbax-zarr3-sharded", "phi-lowbit-asym-int5"].map(copy_of);
    [&store, &low_bit].iter().for_each(|folder| fs::write(folder.path().join("config.json"), "[1,2]").unwrap());
    let (_, notes) = convert(&store, &scratch.path().join("a"), "--raw").streams();
    assert!(notes.starts_with("note: ") && notes.contains("config.json"), "{notes}");
    convert(&low_bit, &scratch.path().join("b"), "--raw").refuses(&["config.json"]);
    assert_eq!(names_in(&scratch), ["a"]);
}

#[test]
fn end_tokens_go_along_or_their_loss_is_told() {
    for (case, format, ends, kept) in [
        ("rwkv6-pth", "hf", "5", json!([5])),
        ("llama-3-tied", "hf", "", json!([])),
        ("rwkv6-pth", "ncnn", "5", json!([0])),
        ("t5-mt5", "t5x", "5", json!([1])),
    ] {
        let out = TempDir::new().unwrap();
        let said = convert(model(case), out.path(), &format!("--to {format} --set end_tokens={ends}")).streams().1;
        assert_eq!(relume("inspect", &out, &["--json"]).json()["config"]["end_tokens"], kept);
        assert_eq!(said.contains("cannot record end_tokens = [5]"), format != "hf", "{said}");
    }
}

#[test]
fn a_size_that_octos_files_would_not_record_is_named() {
    let (config, out) = (fixture("../../examples/octo-small-primary.json"), TempDir::new().unwrap());
    relume("init", config, &["--set", "layers=1"]).arg(out.path()).refuses(&["layers = 1", "change its config.json"]);
}
