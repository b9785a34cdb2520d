//! Models with random weights say nothing sensible, so all that is right in their answers is the constraint's doing.

use std::collections::BTreeSet;
use std::ops::ControlFlow::Continue;

use relume::{Checkpoint, Constraint, FinishReason, GenerateOptions, OpenOptions, SchedulerOptions};
use serde_json::{Value, json};

use crate::support::*;

/// Each of their letters is a token, even for the models that have only the first 48 of the vocabulary.
const CHOICES: [&str; 3] = ["on", "on sana", "in"];

fn within(constraint: &Constraint, options: GenerateOptions) -> GenerateOptions {
    let mut options = options;
    options.constraint = Some(constraint.clone());
    options
}

#[test]
fn every_family_keeps_to_choices_and_patterns_in_a_batch_and_with_speculation() {
    let (choices, pattern) = (Constraint::choices(CHOICES).unwrap(), Constraint::regex("(on ){3,9}sana").unwrap());
    for name in FAMILIES {
        let model = model(name, &[]);
        let drawn = |seed| options(40, |o| (o.temperature, o.seed) = (Some(3.0), Some(seed)));
        let asked = Vec::from_iter((0..8).map(|seed| match seed % 3 {
            0 => within(&choices, drawn(seed)),
            1 => within(&pattern, drawn(seed)),
            _ => options(9, |_| {}),
        }));
        let alone = Vec::from_iter(asked.iter().map(|options| model.generate(&made_up(1, 9), options).expect(name)));
        for (seed, answer) in alone.iter().enumerate().filter(|(seed, _)| seed % 3 < 2) {
            let text = answer.text.as_deref().unwrap();
            let matches = (3..=9).any(|count| text == "on ".repeat(count) + "sana");
            assert!(if seed % 3 == 0 { CHOICES.contains(&text) } else { matches }, "{name}: {text:?}");
            assert_eq!(answer.finish_reason, FinishReason::Stop, "{name}");
        }
        let mut open = OpenOptions::default();
        open.tokenizer = Some(fixture("spiece.model").display().to_string());
        let itself = Checkpoint::open(fixture(name).join("model"), &open).unwrap();
        for serving in [model.clone(), model.with_lookup(), model.with_draft(&itself, &Default::default()).unwrap()] {
            let mut scheduler = serving.scheduler(&SchedulerOptions::default()).unwrap();
            asked.iter().for_each(|options| _ = scheduler.submit(&made_up(1, 9), options).unwrap());
            assert_eq!(Vec::from_iter(drain(&mut scheduler).into_values().map(|it| it.0.unwrap())), alone, "{name}");
        }
    }
}

#[test]
fn beams_rank_each_choice_once() {
    for name in ["t5-hf-v10-bin", "phi-gguf-fused", "rwkv6-pth"] {
        let options = within(&Constraint::choices(CHOICES).unwrap(), options(20, |o| (o.beams, o.n_best) = (12, 12)));
        let answer = model(name, &[]).generate(&made_up(1, 9), &options).unwrap();
        let texts = Vec::from_iter(answer.beams.iter().map(|beam| beam.text.as_deref().unwrap()));
        assert_eq!((texts.len(), BTreeSet::from_iter(texts)), (3, CHOICES.into()), "{name}");
        assert!(answer.beams.is_sorted_by(|a, b| a.score >= b.score) && answer.beams[0].text == answer.text);
    }
}

#[test]
fn the_n_best_start_with_the_answer_of_the_search() {
    let model = model("t5-hf-v10-bin", &[]);
    let [one, three] = [1, 3].map(|n| model.generate(&PROMPT, &options(8, |o| (o.beams, o.n_best) = (4, n))).unwrap());
    assert!(one.beams.is_empty() && three.tokens == one.tokens && three.beams[0].tokens == one.tokens);
    assert_eq!(BTreeSet::from_iter(three.beams.iter().map(|beam| &beam.tokens)).len(), 3);
}

#[test]
fn a_finished_answer_is_valid_under_its_schema() {
    let pet = |kind| json!({ "type": "object", "properties": { "kind": { "const": kind } }, "required": ["kind"] });
    let schema = json!({
        "$defs": { "cat": pet("cat"), "dog": pet("dög") },
        "type": "object",
        "properties": {
            "name": { "type": "string", "maxLength": 6 },
            "age": { "type": "integer", "minimum": 18, "maximum": 120 },
            "pets": { "type": "array", "maxItems": 2, "items": { "oneOf": [{ "$ref": "#/$defs/cat" }, { "$ref": "#/$defs/dog" }] } },
        },
        "required": ["name", "age", "pets"],
    });
    let (model, constraint) = (speller(None), Constraint::json_schema(&schema).unwrap());
    let mut ages = BTreeSet::new();
    for seed in 0..12 {
        let (options, mut streamed) = (within(&constraint, sampled(seed, |_| {})), String::new());
        let answer = model.stream(&[72, 105], &options, |delta| {
            streamed.push_str(delta.text);
            Continue(())
        });
        let answer = answer.unwrap();
        assert_eq!((answer.finish_reason, answer.text.as_ref()), (FinishReason::Stop, Some(&streamed)));
        let person: Value = serde_json::from_str(&streamed).unwrap();
        assert!(person.as_object().unwrap().keys().eq(["name", "age", "pets"]), "{streamed}");
        assert!(person["name"].as_str().unwrap().chars().count() <= 6, "{streamed}");
        let (age, pets) = (person["age"].as_u64().unwrap(), person["pets"].as_array().unwrap());
        let is_pet = |pet: &Value| [json!({ "kind": "cat" }), json!({ "kind": "dög" })].contains(pet);
        assert!((18..=120).contains(&age) && pets.len() <= 2 && pets.iter().all(is_pet), "{streamed}");
        ages.insert(age);
    }
    assert!(ages.len() > 3);
    let cut = model.generate(&[72], &within(&constraint, options(4, |_| {}))).unwrap();
    assert!(cut.finish_reason == FinishReason::Length && cut.text.unwrap().starts_with('{'));
}

#[test]
fn a_constraint_overrules_what_would_leave_it_no_token() {
    let constraint = Constraint::regex("a{9}").unwrap();
    let hostile = options(20, |o| (o.no_repeat_ngram_size, o.min_tokens) = (Some(2), Some(15)));
    assert_eq!(speller(None).generate(&[72], &within(&constraint, hostile)).unwrap().text.unwrap(), "a".repeat(9));
}

#[test]
fn a_model_may_reason_before_its_constrained_answer() {
    let (model, constraint) = (speller(None), Constraint::choices(["yes", "no"]).unwrap());
    let prompt = model.encode_chat(&[("user", "Well?")]).unwrap();
    // It opens its reasoning, writes an x, and closes it.
    let biases = vec![(THINK[0], 150.0), (b'x'.into(), 100.0), (THINK[1], 50.0)];
    let thoughtful = options(20, |o| (o.chat, o.logit_bias, o.presence_penalty) = (true, biases, 200.0));
    let answer = model.generate(&prompt, &within(&constraint, thoughtful)).unwrap();
    assert_eq!(answer.reasoning.as_deref(), Some("x"));
    assert!(["yes", "no"].contains(&answer.text.as_deref().unwrap()), "{answer:?}");
}

#[test]
fn what_cannot_be_enforced_or_spelled_is_refused() {
    let schema = |schema: Value| Constraint::json_schema(&schema);
    for (constraint, said) in [
        (schema(json!({ "type": "array", "uniqueItems": true })), "uniqueItems"),
        (schema(json!({ "$ref": "other.json" })), "`json_schema` cannot be enforced"),
        (schema(json!({ "type": "integer", "minimum": 2, "maximum": 1 })), "`json_schema` cannot be enforced"),
        (schema(json!([1])), "must be a JSON object"),
        (Constraint::regex("(a"), "`regex` cannot be enforced"),
        (Constraint::regex("(?=a)a"), "`regex` cannot be enforced"),
        (Constraint::choices(["a", ""]), "not empty"),
    ] {
        let error = constraint.unwrap_err().to_string();
        assert!(error.contains(said), "{said}: {error}");
    }
    let t5 = model("t5-hf-v10-bin", &[]);
    for (constraint, said) in [
        (schema(json!({ "type": "object" })), "which the model's vocabulary cannot spell"),
        (Constraint::choices(["on", "猫"]), "猫"),
        (Constraint::regex("on猫+"), "no answer that the model's vocabulary can spell"),
    ] {
        let error = t5.generate(&PROMPT, &within(&constraint.unwrap(), options(9, |_| {}))).unwrap_err().to_string();
        assert!(error.contains(said), "{said}: {error}");
    }
}

#[test]
fn what_would_not_hold_an_answer_to_its_schema_is_refused() {
    let refusal = |given| Constraint::json_schema(&given).err().map(|error| error.to_string()).unwrap_or_default();
    assert!(refusal(json!({"name": "place", "schema": {"type": "object"}})).contains("wrapper"));
    assert!(refusal(json!({"city": "string"})).contains("\"city\""));
    assert_eq!(refusal(json!({"title": "Anything"})), "");
    assert_eq!(refusal(json!({"minimum": 3})), "");

    let constraint = Constraint::json_schema(&json!({"type": "object"})).unwrap();
    let started = within(&constraint, options(4, |o| (o.chat, o.continue_final_message) = (true, true)));
    assert!(speller(None).generate(&[72, 105], &started).unwrap_err().to_string().contains("a started one"));
}
