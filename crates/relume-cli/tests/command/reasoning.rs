//! A model that thinks before it answers.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// Rules make it write `<think>`, `why`, `</think>`, a blank line and `so` after the word `go`, and then end.
fn thinker() -> TempDir {
    let copy = copy_of("llama-3-tied");
    let pieces = ["<unk>", "<s>", "</s>", "go", "<think>", "why", "</think>", "\n\n", "so", "hi"];
    let added: Value =
        (0..).zip(pieces).map(|(id, text)| json!({"id": id, "content": text, "special": id < 3})).collect();
    let tokenizer = json!({"added_tokens": added, "model": {"type": "BPE", "vocab": {"<unk>": 0}, "merges": []}});
    let chain: Value = [[3, 4], [4, 5], [5, 6], [6, 7], [7, 8], [8, 2]].map(|pair| json!([pair, 1000.0])).into();
    let template = "{% for m in messages %}{% if 'why' in m.content %}{{ raise_exception('old reasoning') }}{% endif %}\
                    {{ m.content }}{% endfor %}go";
    fs::write(copy.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(copy.path().join("generation_config.json"), json!({"sequence_bias": chain}).to_string()).unwrap();
    fs::write(copy.path().join("chat_template.jinja"), template).unwrap();
    copy
}

#[test]
fn reasoning_is_kept_apart_from_the_answer_and_out_of_the_history() {
    let model = thinker();
    let answer = relume("run", &model, &["hi", "--chat", "--json"]).json();
    assert_eq!([&answer["reasoning"], &answer["text"]], ["why", "so"]);
    for (command, flags, answers) in [("run", &["hi", "--chat"][..], "so\n"), ("chat", &[], "so\nso\n")] {
        let (output, said) = relume(command, &model, flags).write_stdin("hi\nhi\n").streams();
        assert!(output == answers && said.contains("thinking: why\n"), "{output:?} {said:?}");
    }
    let raw = relume("run", &model, &["higo", "--json"]).json();
    assert_eq!([&raw["reasoning"], &raw["text"]], [&Value::Null, &json!("<think>why</think>\n\nso")]);
}

#[test]
fn a_template_may_open_the_reasoning_itself() {
    let model = thinker();
    fs::write(model.path().join("chat_template.jinja"), "{{ messages[0].content }}<think>").unwrap();
    let answer = relume("run", &model, &["hi", "--chat", "--json"]).json();
    assert_eq!([&answer["reasoning"], &answer["text"]], ["why", "so"]);
}
