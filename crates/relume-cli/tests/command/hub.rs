//! A trained model from the hub, and fixtures from a hub on loopback.

use std::fs;
use std::io::{BufRead, BufReader, Write, stderr};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex};

use assert_cmd::Command;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::build;
use crate::support::*;

const MODEL: &str = "google/flan-t5-small";

#[test]
fn the_readme_example_translates_and_then_works_offline() {
    let translate = || relume("run", MODEL, &["Translate English to German: The house is wonderful."]);
    let first = translate().output().unwrap();
    let said = String::from_utf8_lossy(&first.stderr);
    if ["the hub cannot be reached", "offline mode is on"].iter().any(|cause| said.contains(cause)) {
        // Written directly, because the harness hides what a passing test prints.
        return writeln!(stderr(), "skipped: {said}").unwrap();
    }
    assert!(first.status.success(), "{said}");
    for flags in [&[][..], &["--quantize", "q8"]] {
        assert_eq!(translate().args(flags).env("HF_HUB_OFFLINE", "1").text(), "Das Haus ist schön.\n");
    }
}

type Files = Vec<(String, Vec<u8>)>;

/// Serves a folder as `owner/name`.
struct Hub {
    address: String,
    cache: TempDir,
    /// The files that were asked for whole.
    downloads: Arc<Mutex<Vec<String>>>,
}

impl Hub {
    fn of(folder: &Path) -> Self {
        let (listener, files) = (TcpListener::bind("127.0.0.1:0").unwrap(), files_in(folder, ""));
        let (address, downloads) = (format!("http://{}", listener.local_addr().unwrap()), Arc::default());
        let log = Arc::clone(&downloads);
        std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| answer(stream, &files, &log)));
        Self { address, cache: TempDir::new().unwrap(), downloads }
    }

    fn relume(&self, command: &str, flags: &[&str]) -> Command {
        let mut command = relume(command, "owner/name", flags);
        command.env_clear().env("HF_ENDPOINT", &self.address).env("HF_HOME", self.cache.path());
        command.current_dir(self.cache.path());
        command
    }

    fn has_sent(&self, file: &str) -> bool {
        self.downloads.lock().unwrap().iter().any(|sent| sent.ends_with(file))
    }
}

fn files_in(folder: &Path, prefix: &str) -> Files {
    let visit = |entry: fs::DirEntry| match (format!("{prefix}{}", entry.file_name().display()), entry.path()) {
        (name, path) if path.is_dir() => files_in(&path, &format!("{name}/")),
        (name, path) => vec![(name, fs::read(path).unwrap())],
    };
    folder.read_dir().unwrap().flatten().flat_map(visit).collect()
}

fn answer(mut stream: TcpStream, files: &Files, downloads: &Mutex<Vec<String>>) {
    let head: Vec<_> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let range = head.iter().find_map(|line| line.split_once("bytes=")?.1.split_once('-'));
    let file = head[0].split(' ').nth(1).unwrap().strip_prefix("/owner/name/resolve/").map(|rest| &rest[41..]);
    let (status, body) = match (file.map(|file| files.iter().find(|(name, _)| name == file).unwrap()), range) {
        (None, _) => {
            let hash = |bytes| Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect::<String>();
            let entry = |(name, bytes): &(_, Vec<u8>)| json!({"rfilename": name, "lfs": {"sha256": hash(bytes.clone()), "size": bytes.len()}});
            let listing = json!({"sha": "a".repeat(40), "siblings": files.iter().map(entry).collect::<Value>()});
            ("200 OK".into(), listing.to_string().into())
        }
        (Some((_, bytes)), Some((first, last))) => (
            format!("206 Partial\r\ncontent-range: bytes {first}-{last}/{}", bytes.len()),
            bytes[first.parse().unwrap()..=last.parse().unwrap()].to_vec(),
        ),
        (Some((name, bytes)), None) => {
            downloads.lock().unwrap().push(name.clone());
            ("200 OK".into(), bytes.clone())
        }
    };
    let head = format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len());
    let _ = stream.write_all(&[head.as_bytes(), &body].concat());
}

#[test]
fn inspect_leaves_the_weights_on_the_hub_and_reading_fetches_them() {
    for (name, weights) in [
        ("llama-3-tied", "model.safetensors"),
        ("phi-lowbit-asym-int5", "model-00002-of-00003.safetensors"),
        ("llama-lowbit-qwen2-sym-int8", "pytorch_model.bin"),
        ("llama-gguf-q8-0", ".gguf"),
        ("t5-flax-v11", "flax_model.msgpack"),
        ("t5-x-scanned", "embedding/0.0"),
        ("octo-mean-of-obs", "default/checkpoint"),
    ] {
        let hub = Hub::of(&model(name));
        let (remote, local) =
            (hub.relume("inspect", &["--json"]).json(), relume("inspect", model(name), &["--json"]).json());
        for field in ["format", "family", "tensors", "parameters", "runnable", "config", "problems", "policy"] {
            assert_eq!(remote[field], local[field], "{field} of {name}");
        }
        assert!(Path::new(remote["path"].as_str().unwrap()).to_str().unwrap().contains("snapshots"), "{name}");
        assert!(!hub.has_sent(weights), "{name}");
        hub.relume("diff", &[model(name).to_str().unwrap()]).text();
        assert!(hub.has_sent(weights), "{name}");
        assert_eq!(hub.relume("inspect", &["--json"]).env("HF_HUB_OFFLINE", "1").json()["runnable"], true);
    }
}

#[test]
fn a_file_from_before_torch_1_6_is_listed_in_parts() {
    let (folder, state) =
        (TempDir::new().unwrap(), build::pickle::dict(&[("w", build::pickle::tensor(0, &[99_999], &[1]))]));
    fs::write(folder.path().join("pytorch_model.bin"), build::legacy_torch(&state, &vec![1.0; 99_999])).unwrap();
    let hub = Hub::of(folder.path());
    assert_eq!(hub.relume("inspect", &["--json"]).json()["parameters"], 99_999);
    assert!(!hub.has_sent("pytorch_model.bin"));
}

#[test]
fn a_refusal_comes_before_the_weights() {
    let (unknown, adapted) = (copy_of("llama-3-tied"), copy_of("llama-3-tied"));
    edit(&unknown.path().join("config.json"), "\"llama\"", "\"bert\"");
    fs::write(adapted.path().join("adapter_config.json"), "{}").unwrap();
    for (folder, command, flags, word) in [
        (unknown.path(), "run", &["--tokens", "5"][..], "bert"),
        (adapted.path(), "run", &["--tokens", "5"], "adapter"),
        (adapted.path(), "convert", &["out"], "adapter"),
        (&model("llama-3-tied"), "convert", &["out", "--to", "t5x"], "t5x"),
        (&model("llama-3-tied"), "convert", &["out.onnx", "--raw"], ".onnx"),
    ] {
        let hub = Hub::of(folder);
        hub.relume(command, flags).refuses(&[word]);
        assert!(!hub.has_sent("model.safetensors"), "{command} {flags:?}");
    }
}

#[test]
fn a_familys_side_files_are_fetched() {
    let folder = copy_of("octo-mean-of-obs");
    fs::write(folder.path().join("finetune_config.json"), "{}").unwrap();
    let hub = Hub::of(folder.path());
    hub.relume("inspect", &[]).text();
    assert!(hub.has_sent("finetune_config.json") && hub.has_sent("example_batch.msgpack"));
}

#[test]
fn a_pulled_model_is_listed_runs_offline_and_is_removed() {
    let hub = Hub::of(&model("llama-3-tied"));
    let cache = |words: &[&str]| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_relume"));
        command.args(words).env_clear().env("HF_HUB_OFFLINE", "1").env("HF_HOME", hub.cache.path());
        command
    };
    assert_eq!(cache(&["list"]).text(), "");
    assert!(Path::new(hub.relume("pull", &[]).text().trim()).exists());
    cache(&["run", "owner/name", "--tokens", "5", "--max-tokens", "1"]).text();

    let listed = cache(&["list", "--json"]).json();
    let weights = model("llama-3-tied").join("model.safetensors").metadata().unwrap().len();
    assert_eq!(listed["name"], "owner/name");
    assert!((weights..2 * weights).contains(&listed["bytes"].as_u64().unwrap()));
    for other in ["owner/other", "..", "owner/name/../.."] {
        cache(&["rm", "owner/name", other]).refuses(&["no model of that name", "relume list"]);
    }
    assert!(cache(&["list"]).text().starts_with("owner/name "));
    assert!(cache(&["rm", "owner/name"]).streams().1.starts_with("removed owner/name"));
    assert_eq!(cache(&["list"]).text(), "");
}
