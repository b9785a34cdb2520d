//! Text that would drive a terminal.

use std::fs;

use super::*;
use crate::build;

/// Escape, bell, the one-byte form of `ESC [`, delete, a right-to-left override, and a return to the start of the line.
const HOSTILE: &str = "\u{1b}]0;x\u{7}\u{9b}2J\u{7f}\u{202e}\rmark";

#[track_caller]
fn assert_tame(command: &mut Command) -> String {
    let ended = command.output().unwrap();
    let text = String::from_utf8([ended.stdout, ended.stderr].concat()).unwrap();
    assert!(matches!(ended.status.code(), Some(0 | 1)) && text.contains("mark"), "{command:?}: {text:?}");
    assert!(
        !text.replace("\r\n", "\n").contains(|c: char| (c.is_control() && c != '\n') || c == '\u{202e}'),
        "{text:?}"
    );
    text
}

#[test]
fn names_and_settings_are_spelled_out() {
    let tree = build::msgpack(&json!({"a": {HOSTILE: build::array(&[1], &[f32::NAN])}}));
    let named = folder(&[("m.msgpack", &tree)]);
    for flags in [&[][..], &["--tensors", "--stats"]] {
        assert_tame(&mut capped("inspect", &named, flags));
    }
    let listed = assert_tame(&mut capped("inspect", &named, &["--tensors", "--json"]));
    assert_eq!(serde_json::from_str::<Value>(&listed).unwrap()["tensor_list"][0]["name"], format!("a/{HOSTILE}"));
    assert_tame(capped("diff", &named, &[]).arg(model("t5-mt5")));

    let word = HOSTILE.replace('\r', "");
    let text = [&(HOSTILE.len() as u64).to_le_bytes(), HOSTILE.as_bytes()].concat();
    let graph = format!("7767517\n2 2\nInput {word} 0 1 {word}\n{word} b 1 1 {word} y\n");
    let files = [
        (format!("{HOSTILE}.gguf"), b"GGUF".to_vec()),
        ("m.gguf".into(), build::gguf(&[("general.architecture", 8, &text)], "w", 0)),
        ("net.param".into(), graph.into()),
    ];
    for (name, content) in files {
        let files = folder(&[(&name, &content)]);
        assert_tame(&mut capped("inspect", &files, &[]));
        assert_tame(&mut run(&files, &["--tokens", "1"]));
    }
    let info = format!("Variable {word} size 1 shape (1) partition spec None\nTotal number of parameters: 1\n");
    assert_tame(&mut capped("inspect", &folder(&[("model-info.txt", info.as_bytes())]), &["--format", "model-info"]));
    let copy = chat_model();
    fs::write(copy.path().join("chat_template.jinja"), format!("{{{{ raise_exception('{HOSTILE}') }}}}")).unwrap();
    assert_tame(&mut run(&copy, &["hei", "--chat"]));
}

#[test]
fn generated_text_is_spelled_out_on_a_terminal() {
    let copy = copy_of("llama-3-tied");
    let vocab: Value = (0..48).map(|id| (format!("{HOSTILE}{id}"), id)).collect();
    let tokenizer = json!({"model": {"type": "BPE", "vocab": vocab, "merges": []}});
    fs::write(copy.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    let flags = ["--tokens", "5", "--ignore-eos"];
    assert!(run(&copy, &flags).text().contains(HOSTILE), "a pipe gets the model's own text");
    assert_tame(run(&copy, &flags).arg("--json"));
    // `script`, of util-linux, lends a terminal.
    let line = "\"$RELUME\" run . --tokens 5 --ignore-eos --max-tokens 2";
    let mut script = Command::new("script");
    assert_tame(
        script.args(["-qec", line, "/dev/null"]).env("RELUME", env!("CARGO_BIN_EXE_relume")).current_dir(&copy),
    );
}
