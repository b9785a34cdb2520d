//! A model that thinks before it answers.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

fn thinker() -> TempDir {
    let copy = copy_of("llama-3-tied");
    for file in fixture("reasoning").read_dir().unwrap().flatten() {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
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

#[test]
fn a_stop_string_ends_only_the_answer() {
    let model = thinker();
    for (stop, text) in [("why", "so"), ("\n\n", "so"), ("o", "s")] {
        let answer = relume("run", &model, &["hi", "--chat", "--json", "--stop", stop]).json();
        assert_eq!([&answer["reasoning"], &answer["text"]], ["why", text]);
    }
}
