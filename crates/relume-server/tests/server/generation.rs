//! A checkpoint's own rules of generation, and the fields that overrule them.

use std::fs;

use relume::Checkpoint;
use relume_server::Served;
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn only_the_fields_that_are_given_overrule_the_generation_config() {
    let (folder, source) = (tempfile::tempdir().unwrap(), fixture("t5-hf-v10-bin").join("model"));
    for file in [source.join("config.json"), source.join("pytorch_model.bin"), fixture("spiece.model")] {
        fs::copy(&file, folder.path().join(file.file_name().unwrap())).unwrap();
    }
    let rules = json!({ "num_beams": 3, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2 });
    fs::write(folder.path().join("generation_config.json"), rules.to_string()).unwrap();
    let model = Checkpoint::open(folder.path(), &Default::default()).unwrap().load(&Default::default()).unwrap();
    let (ruled, plain) = (start(Served::Language(model), |_| {}), language("t5-hf-v10-bin", |_| {}));

    let text = |server, fields: Value| {
        let request = with(json!({ "prompt": [77, 28, 29, 31, 1], "max_tokens": 20 }), fields);
        let reply = ask(server, "POST /v1/completions", "Content-Type: application/json\r\n", request.to_string());
        reply.json()["choices"][0]["text"].as_str().unwrap_or_else(|| panic!("{}", reply.body)).to_owned()
    };
    assert_ne!(text(&ruled, json!({})), text(&plain, json!({})));
    assert_eq!(text(&ruled, json!({})), text(&plain, rules));
    let neutral = json!({ "beams": 1, "repetition_penalty": 1, "no_repeat_ngram_size": 0 });
    assert_eq!(text(&ruled, neutral), text(&plain, json!({})));
}

#[test]
fn reasoning_comes_apart_from_the_content() {
    let folder = tempfile::tempdir().unwrap();
    for file in ["llama-3-tied/model", "reasoning"].iter().flat_map(|name| fixture(name).read_dir().unwrap().flatten())
    {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    let model = Checkpoint::open(folder.path(), &Default::default()).unwrap().load(&Default::default()).unwrap();
    let server = start(Served::Language(model), |_| {});
    let (route, headers) = ("POST /v1/chat/completions", "Content-Type: application/json\r\n");
    let (hi, reply) = (
        json!({ "role": "user", "content": "hi" }),
        json!({ "role": "assistant", "content": "so", "reasoning_content": "why" }),
    );
    let request = json!({ "messages": [hi, reply, hi] });
    assert_eq!(ask(&server, route, headers, request.to_string()).json()["choices"][0]["message"], reply);

    let streamed = with(request, json!({ "stream": true })).to_string();
    let events = Client::of(&server).send(route, headers, streamed.as_bytes()).until("[DONE]");
    let chunks = events.lines().filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
    let deltas: Vec<_> = chunks.map(|chunk| chunk["choices"][0]["delta"].clone()).collect();
    let joined = |field: &str| deltas.iter().filter_map(|delta| delta[field].as_str()).collect::<String>();
    assert_eq!([joined("reasoning_content"), joined("content")], ["why", "so"]);
}

#[test]
fn n_with_beams_gives_the_best_of_one_search() {
    let server = language("t5-hf-v10-bin", |_| {});
    let texts = |fields: Value| {
        let request = with(json!({ "prompt": "hei", "max_tokens": 9, "beams": 4 }), fields);
        let choices = ask(&server, "POST /v1/completions", "", request.to_string()).json()["choices"].take();
        Vec::from_iter(choices.as_array().unwrap().iter().map(|choice| choice["text"].clone()))
    };
    let three = texts(json!({ "n": 3 }));
    assert!(three.len() == 3 && three[..1] == texts(json!({})) && three[1] != three[0], "{three:?}");
    // There are fewer answers than were asked for.
    assert_eq!(texts(json!({ "n": 4, "response_format": { "type": "choices", "choices": ["on", "in"] } })).len(), 2);
}
