//! Names that lead out of a checkpoint, and things that are no files.

use std::fs;
use std::os::unix::fs::symlink;

use super::*;
use crate::build;

const OUTSIDE: &str = "outside the checkpoint";
const LINK: &str = "a link that leads outside the model";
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
fn a_link_is_followed_to_weights_and_not_to_a_side_file() {
    for (name, part) in PARTS {
        let (copy, elsewhere) = (copy_of(name), folder(&[]));
        let (link, target) = (copy.path().join(part), elsewhere.path().join("kept"));
        fs::rename(&link, &target).and_then(|()| symlink(&target, &link)).unwrap();
        if part.starts_with("config.") {
            run(&copy, &["--tokens", "5,1"]).refuses(&[part, LINK]);
            continue;
        }
        assert_eq!(run(&copy, &["--tokens", "5,1"]).text(), run(&model(name), &["--tokens", "5,1"]).text());
        // Any bytes would pass for these.
        if part == CHUNK || part == "rwkv6.bin" || part.contains("/d/") {
            export(&copy).refuses(&[part, LINK]);
        }
    }
}

#[test]
fn no_file_of_a_tokenizer_comes_from_outside() {
    let elsewhere = folder(&[("private", br#"{"a-private-word": 5}"#)]);
    for name in ["added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "merges.txt", "tokenizer.json"]
    {
        let (copy, out) = (chat_model(), TempDir::new().unwrap());
        symlink(elsewhere.path().join("private"), copy.path().join(name)).unwrap();
        let (_, said) = capped("convert", &copy, &[out.path().join("hf").to_str().unwrap()]).streams();
        assert!(said.contains(name) && said.contains(LINK) && !out.path().join("hf").join(name).exists(), "{said}");
        if name != "merges.txt" {
            run(&copy, &["hei"]).refuses(&[name, LINK]);
        }
    }
}

#[test]
fn a_side_file_may_lead_into_its_cache_or_be_the_users_own_link() {
    let config = fs::read(model("llama-3-tied").join("config.json")).unwrap();
    let blob = format!("hub/models--a--b/blobs/{}", "0f".repeat(20));
    let in_snapshot = format!("hub/models--a--b/snapshots/{}/config.json", "1e".repeat(20));
    for (place, target, is_allowed) in [
        ("links", &*in_snapshot, true),
        ("links", "hub/models--a--b/snapshots/main/config.json", false),
        ("hub/models--a--b/snapshots/1", &*blob, true),
        ("local-dir", &blob, true),
        ("clone/model", "clone/.git/annex/objects/a/b", true),
        ("hub/models--c--d/snapshots/1", &blob, false),
        ("hub/models--a--b/snapshots/1", "token", false),
    ] {
        let root = folder(&[(target, &config)]);
        let place = root.path().join(place);
        fs::create_dir_all(&place).and_then(|()| symlink(root.path().join(target), place.join("config.json"))).unwrap();
        symlink(model("llama-3-tied").join("model.safetensors"), place.join("model.safetensors")).unwrap();
        symlink(fixture("spiece.model"), root.path().join("mine")).unwrap();
        let mut command = run(&place, &["hei", "--tokenizer", root.path().join("mine").to_str().unwrap()]);
        if is_allowed { drop(command.text()) } else { command.refuses(&["config.json", LINK]) }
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
}

#[test]
fn a_pickle_calls_nothing() {
    let here = folder(&[]);
    let call = build::pickle::call("os", "system", &[build::pickle::text("touch ran")]);
    fs::write(here.path().join("m.pt"), build::torch(&build::pickle::dict(&[("w", call)]), &[])).unwrap();
    export("m.pt").current_dir(&here).refuses(&["os.system", "only plain tensors"]);
    assert!(!here.path().join("ran").exists());
}
