//! The flags that shape an answer: constraints, a system message, a started answer and the n best.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn run_and_chat_keep_to_a_constraint() {
    let scratch = tempfile::tempdir().unwrap();
    let (speller, schema) = (scratch.path().join("model"), scratch.path().join("schema.json"));
    relume("init", fixture("tools/config.json"), &[speller.to_str().unwrap()]).text();
    let properties = json!({ "ok": { "type": "boolean" } });
    fs::write(
        &schema,
        format!("\u{feff}{}", json!({ "properties": properties, "type": "object", "required": ["ok"] })),
    )
    .unwrap();
    let by_schema = ["--json-schema", schema.to_str().unwrap()];
    let answer: Value = relume("run", &speller, &by_schema).arg("Hi").json();
    assert!(answer["ok"].is_boolean());
    let cut = relume("run", &speller, &by_schema).args(["Hi", "--max-tokens=2"]).streams().1;
    assert!(cut.contains("--max-tokens"), "{cut}");
    assert_eq!(relume("run", &speller, &["Hi", "--choices", r"a\, b"]).text(), "a, b\n");
    assert_eq!(relume("chat", &speller, &["--regex", "-x{3}"]).write_stdin("a\nb\n").text(), "-xxx\n-xxx\n");

    let flags = ["Hi", "--system", "Be", "--prefill", "So", "--max-tokens=1", "--json"];
    let prompt = relume("run", &speller, &flags).json()["prompt_tokens"].take();
    let bytes = prompt.as_array().unwrap().iter().map(|id| u8::try_from(id.as_u64().unwrap()).map_or('|', char::from));
    assert_eq!(String::from_iter(bytes), "|system\nBe||user\nHi||assistant\nSo");

    relume("run", model("t5-hf-v10-bin"), &by_schema)
        .arg("hei")
        .with_tokenizer()
        .refuses(&["--json-schema", "cannot spell"]);
    fs::write(&schema, "{").unwrap();
    relume("run", &speller, &by_schema).arg("Hi").refuses(&["schema.json", "not JSON"]);
}

#[test]
fn the_n_best_have_a_line_each_after_their_scores() {
    let run =
        |flags: &[&str]| relume("run", model("t5-hf-v10-bin"), flags).with_tokenizer().arg("--max-tokens=6").text();
    let lines = run(&["hei", "--beams=4", "--n-best=3"]);
    let beams = Vec::from_iter(lines.lines().map(|line| line.split_once('\t').unwrap()));
    assert_eq!((beams.len(), format!("{}\n", beams[0].1)), (3, run(&["hei", "--beams=4"])));
    assert!(beams.iter().map(|(score, _)| -score.parse::<f32>().unwrap()).is_sorted());
}
