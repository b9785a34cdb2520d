use std::fs;
use std::ops::ControlFlow::Continue;
use std::path::Path;
use std::sync::{Arc, Mutex};

use relume::{Checkpoint, ConvertOptions, Event, GenerateOptions, Model, OpenOptions, Pooling};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

const LLAMA: &str = "llama-3-tied";
const T5: &str = "t5-hf-v10-bin";

/// A copy of a fixture with these keys in `file`, and with no `generation_config.json` unless it is that file.
fn with_keys(name: &str, file: &str, keys: &Value) -> TempDir {
    let (folder, source) = (tempfile::tempdir().unwrap(), fixture(name).join("model"));
    let names = fs::read_dir(&source).unwrap().map(|entry| entry.unwrap().file_name());
    for name in names.filter(|name| name != "generation_config.json") {
        fs::copy(source.join(&name), folder.path().join(name)).unwrap();
    }
    let mut json = fs::read(source.join(file)).map_or(json!({}), |bytes| serde_json::from_slice(&bytes).unwrap());
    json.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    fs::write(folder.path().join(file), json.to_string()).unwrap();
    folder
}

fn load(path: &Path) -> Model {
    Checkpoint::open(path, &Default::default()).unwrap().load(&Default::default()).unwrap()
}

fn with_text(name: &str, keys: Value) -> Model {
    let (folder, mut open) = (with_keys(name, "generation_config.json", &keys), OpenOptions::default());
    open.tokenizer = Some(fixture("spiece.model").display().to_string());
    Checkpoint::open(folder.path(), &open).unwrap().load(&Default::default()).unwrap()
}

#[derive(serde::Deserialize)]
struct Case {
    model: String,
    rules: Value,
    prompts: Vec<Vec<u32>>,
    answers: Vec<Vec<u32>>,
}

#[test]
fn each_rule_applies_as_in_transformers_alone_in_batches_and_with_speculation() {
    let cases = fs::read_to_string(fixture("generation-rules.jsonl")).unwrap();
    assert!(cases.lines().count() > 30);
    let options = options(16, |o| o.max_tokens_is_default = true);
    for (line, file) in cases.lines().flat_map(|line| [(line, "generation_config.json"), (line, "config.json")]) {
        let Case { model: name, rules, prompts, answers } = serde_json::from_str(line).unwrap();
        let folder = with_keys(&name, file, &rules);
        let model = load(folder.path());
        for model in [model.with_lookup(), model] {
            assert_eq!(model.generate(&prompts[0], &options).unwrap().tokens, answers[0], "{name}, {file}: {rules}");
            let mut together = Vec::new();
            let keep = |answer: relume::Completion| {
                together.push(answer.tokens);
                Continue(())
            };
            model.generate_all(&prompts, &options, 8.try_into().unwrap(), keep).unwrap();
            assert_eq!(together, answers, "{name}, {file}: {rules}");
        }
    }
}

/// transformers 5 no longer has this rule, so the expected tokens follow from its definition.
#[test]
fn forced_decoder_ids_come_at_their_positions() {
    let model = with_text(T5, json!({ "forced_decoder_ids": [[1, 7], [2, null], [3, 9]] }));
    for beams in [1, 3] {
        let tokens = model.generate(&PROMPT, &options(5, |o| o.beams = beams)).unwrap().tokens;
        assert_eq!([tokens[0], tokens[2]], [7, 9]);
    }
}

#[test]
fn an_option_that_is_set_overrules_the_checkpoint_even_at_its_neutral_value() {
    let plain = with_text(T5, json!({ "eos_token_id": 83 }));
    type Overrule = fn(&mut GenerateOptions);
    let overruling: [(Value, Overrule); 8] = [
        (json!({ "num_beams": 4 }), |o| o.beams = 1),
        (json!({ "num_beams": 4 }), |o| (o.top_k, o.seed) = (Some(1), Some(0))),
        (json!({ "repetition_penalty": 3.0 }), |o| o.repetition_penalty = 1.0),
        (json!({ "no_repeat_ngram_size": 1 }), |o| o.no_repeat_ngram_size = Some(0)),
        (json!({ "min_length": 30 }), |o| o.min_tokens = Some(0)),
        (json!({ "max_new_tokens": 2 }), |o| o.max_tokens_is_default = false),
        (json!({ "stop_strings": "bi" }), |o| o.stop = vec!["never".into()]),
        (json!({ "suppress_tokens": [48] }), |o| o.ignore_generation_config = true),
    ];
    let mut options = options(30, |o| o.max_tokens_is_default = true);
    let expected = plain.generate(&PROMPT, &options).unwrap();
    for (mut keys, overrule) in overruling {
        keys["eos_token_id"] = 83.into();
        let (model, unset) = (with_text(T5, keys.clone()), options.clone());
        assert_ne!(model.generate(&PROMPT, &options).unwrap(), expected, "{keys}");
        overrule(&mut options);
        assert_eq!(model.generate(&PROMPT, &options).unwrap(), expected, "{keys}");
        options = unset;
    }
}

#[test]
fn a_chat_obeys_the_rules_with_beams_too() {
    let model = with_text("llama-lowbit-qwen2-sym-int8", json!({ "num_beams": 3, "no_repeat_ngram_size": 1 }));
    let (mut chat, options) = (model.chat(None).unwrap(), options(5, |_| {}));
    for text in ["a", "b"] {
        let answer = chat.send(text, &options, |_| Continue(())).unwrap();
        assert!(answer.tokens.iter().all(|id| !answer.prompt_tokens.contains(id)));
        assert_eq!(answer.tokens, model.generate(&answer.prompt_tokens, &options).unwrap().tokens);
    }
}

#[test]
fn a_rule_that_is_malformed_or_not_implemented_is_refused_by_name() {
    let refused = json!({
        "guidance_scale": 1.5, "penalty_alpha": 0.6, "force_words_ids": [[4]], "dola_layers": "high",
        "token_healing": true, "watermarking_config": { "bias": 2.0 }, "max_time": 3.0, "num_beams": 0,
        "bad_words_ids": [[4], [4000]], "sequence_bias": [[[], 1.0]], "forced_bos_token_id": 4000,
        "repetition_penalty": -1, "min_length": "3", "stop_strings": [""], "early_stopping": "soon",
    });
    for (key, value) in refused.as_object().unwrap() {
        let model = with_text(LLAMA, json!({ key: value }));
        let error = model.generate(&[5], &options(2, |_| {})).unwrap_err().to_string();
        assert!(error.contains(&format!("generation_config.json: {key} ")), "{error}");
        assert!(model.generate(&[5], &options(2, |o| o.ignore_generation_config = true)).is_ok());
        assert!(model.embed(&[&[5]], Pooling::Mean).is_ok());
    }
    let turned_off = json!({ "guidance_scale": 1, "num_beam_groups": 2, "token_healing": false, "bad_words_ids": [] });
    assert!(with_text(LLAMA, turned_off).generate(&[5], &options(2, |_| {})).is_ok());
}

#[test]
fn convert_carries_the_rules_or_names_those_that_are_lost() {
    for (name, format, lost) in [(T5, "hf", None), (LLAMA, "gguf", Some("min_length"))] {
        let first = load(&fixture(name).join("model")).generate(&[5, 6, 1], &options(1, |_| {})).unwrap().tokens[0];
        let source = with_keys(name, "config.json", &json!({ "suppress_tokens": [first], "min_length": 2 }));
        let (notes, mut open) = (Arc::new(Mutex::new(String::new())), OpenOptions::default());
        let heard = notes.clone();
        open.observer = Some(Arc::new(move |event| {
            if let Event::Note(note) = event {
                heard.lock().unwrap().push_str(&note.to_string());
            }
        }));
        let (folder, mut to) = (tempfile::tempdir().unwrap(), ConvertOptions::default());
        to.format = Some(format.into());
        let out = folder.path().join("out");
        Checkpoint::open(source.path(), &open).unwrap().convert(&out, &to, |_, _| Continue(())).unwrap();
        let biased = options(3, |o| o.logit_bias = vec![(first, 99.0)]);
        assert!(!load(&out).generate(&[5, 6, 1], &biased).unwrap().tokens.contains(&first), "{format}");
        let notes = notes.lock().unwrap();
        assert_eq!(notes.split_once("cannot hold the rules ").and_then(|(_, rest)| rest.split(',').next()), lost);
    }
}
