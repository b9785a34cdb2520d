//! Names that lead out of a checkpoint, and things that are no files.

use std::fs;
use std::os::unix::fs::symlink;

use super::*;
use crate::build;

const OUTSIDE: &str = "outside the checkpoint";
const CHUNK: &str = "checkpoint_9/target.token_embedder.embedding/0.0";

/// A fixture, and a part that a run needs.
const PARTS: [(&str, &str); 16] = [
    ("t5-mt5", "model.safetensors"),
    ("t5-mt5", "config.json"),
    ("t5-hf-v10-bin", "pytorch_model.bin"),
    ("t5-flax-v11", "flax_model.msgpack"),
    ("llama-gguf-q8-0", "tiny.Q8_0.gguf"),
    ("phi-lowbit-asym-int5", "model-00002-of-00003.safetensors"),
    ("phi-lowbit-asym-int5", "model.safetensors.index.json"),
    ("rwkv6-ncnn-edited-op", "rwkv6.bin"),
    ("rwkv6-ncnn-edited-op", "rwkv6.param"),
    ("t5-x-scanned", "config.gin"),
    ("t5-x-scanned", "checkpoint_9/checkpoint"),
    ("t5-x-scanned", "checkpoint_9/target.token_embedder.embedding/.zarray"),
    ("t5-x-scanned", CHUNK),
    ("t5-orbax-ocdbt", "checkpoint_3000/state/_METADATA"),
    ("t5-orbax-ocdbt", "checkpoint_3000/state/manifest.ocdbt"),
    ("t5-orbax-ocdbt", "checkpoint_3000/state/ocdbt.process_0/d/304103d8f7cce49af5c3b0a2e137a3a2"),
];

#[test]
fn a_link_to_an_ordinary_file_is_followed() {
    for (name, part) in PARTS {
        let (copy, elsewhere) = (copy_of(name), folder(&[]));
        let (link, target) = (copy.path().join(part), elsewhere.path().join("kept"));
        fs::rename(&link, &target).and_then(|()| symlink(&target, &link)).unwrap();
        assert_eq!(run(&copy, &["--tokens", "5,1"]).text(), run(&model(name), &["--tokens", "5,1"]).text());
    }
}

#[test]
fn a_name_cannot_lead_outside() {
    let elsewhere = folder(&[("private", &fs::read(fixture("spiece.model")).unwrap())]);
    let absolute = elsewhere.path().join("private");
    let relative = format!("../{}/private", elsewhere.path().file_name().unwrap().display());
    for name in [absolute.to_str().unwrap(), &relative] {
        let index = json!({"weight_map": {"w": name}}).to_string();
        let spec = json!({"driver": "zarr", "dtype": "uint8", "kvstore": {"path": name}, "metadata": {"shape": [1]}});
        let cases: [&[(&str, &[u8])]; 5] = [
            &[("model.safetensors.index.json", index.as_bytes())],
            &[("checkpoint", &build::t5x_tree(json!({"w": spec})))],
            &[("checkpoint", &build::msgpack(&json!({"w": format!("PLACEHOLDER://{name}")})))],
            &[("_METADATA", &listing(&[name])), ("checkpoint", b"\x80")],
            &[("_METADATA", &listing(&["w"])), ("manifest.ocdbt", &ocdbt_manifest(name, 0))],
        ];
        cases.iter().for_each(|files| export(&folder(files)).refuses(&[OUTSIDE]));
        let copy = copy_of("t5-x-scanned");
        edit(&copy.path().join("config.gin"), "spiece.model", name);
        run(&copy, &["hei"]).refuses(&["config.gin wants", "--tokenizer"]);
        tried("hostile", cases.len() + 1);
    }
}

#[test]
fn a_pipe_or_a_device_is_not_waited_for() {
    for (name, part) in PARTS {
        let copy = copy_of(name);
        let path = copy.path().join(part);
        fs::remove_file(&path).unwrap();
        Command::new("mkfifo").arg(&path).assert().success();
        run(&copy, &["--tokens", "5,1"]).refuses(&[part, "not an ordinary file"]);
        fs::remove_file(&path).unwrap();
        symlink("/dev/zero", &path).unwrap();
        run(&copy, &["--tokens", "5,1"]).refuses(&[part, "not an ordinary file"]);
    }
    let copy = chat_model();
    Command::new("mkfifo").arg(copy.path().join("chat_template.jinja")).assert().success();
    run(&copy, &["hei"]).refuses(&["chat_template.jinja", "not an ordinary file"]);
    run(&copy, &["--input", "/dev/zero"]).refuses(&["/dev/zero", "limit"]);
    capped("inspect", "/dev/zero", &[]).refuses(&["not an ordinary file"]);
    tried("hostile", 2 * PARTS.len() + 3);
}

#[test]
fn a_pickle_calls_nothing() {
    let here = folder(&[]);
    let call = build::pickle::call("os", "system", &[build::pickle::text("touch ran")]);
    fs::write(here.path().join("m.pt"), build::torch(&build::pickle::dict(&[("w", call)]), &[])).unwrap();
    export("m.pt").current_dir(&here).refuses(&["os.system", "only plain tensors"]);
    assert!(!here.path().join("ran").exists());
    tried("hostile", 1);
}
