use std::fs;

use crate::support::*;

#[test]
fn files_of_prompts_are_answered_in_order() {
    let prompts = ["the kirja on uusi ja sininen", "hei", "a, b"];
    let run = |flags: &[&str]| relume("run", model("t5-flax-v11"), flags).with_tokenizer().arg("--max-tokens=5").text();
    let expected = prompts.map(|prompt| run(&[prompt])).concat();
    let scratch = tempfile::tempdir().unwrap();
    for (name, text) in [
        ("prompts.txt", prompts.join("\n")),
        ("prompts.jsonl", prompts.map(|prompt| format!("{{\"prompt\": \"{prompt}\"}}\n")).concat()),
        ("prompts.csv", format!("id,prompt\r\n{}", prompts.map(|prompt| format!("1,\"{prompt}\"\r\n")).concat())),
    ] {
        let path = scratch.path().join(name);
        fs::write(&path, text).unwrap();
        assert_eq!(run(&["--input", path.to_str().unwrap(), "--batch", "2"]), expected, "{name}");
    }
}

#[test]
fn four_bits_on_a_small_t5_come_with_a_warning() {
    let notes =
        |bits| relume("run", model("t5-hf-v10-bin"), &["--tokens=5", "--max-tokens=1", "--quantize", bits]).streams().1;
    assert!(notes("q4").contains("warning: --quantize q4 ruins"));
    assert!(!notes("q8").contains("warning"));
}

#[test]
fn scripts_find_their_fields() {
    let json = |command, flags| relume(command, model("phi-gguf-fused"), flags).with_tokenizer().arg("--json").json();
    let score = json("score", &["the kirja"]);
    let per_token = -score["log_likelihood"].as_f64().unwrap() / score["tokens"].as_f64().unwrap();
    assert!((score["perplexity"].as_f64().unwrap().ln() - per_token).abs() < 1e-9);
    let embedding = json("embed", &["the kirja", "--normalize"]);
    let squares = embedding["embedding"].as_array().unwrap().iter().map(|value| value.as_f64().unwrap().powi(2));
    assert!((squares.sum::<f64>() - 1.0).abs() < 1e-5);
    let figures = json("bench", &["--prompt-tokens=8", "--new-tokens=4", "--batch=2", "--runs=1"]);
    for field in ["load_ms", "prefill_tokens_per_s", "decode_tokens_per_s", "latency_ms"] {
        assert!(figures[field].as_f64().unwrap() > 0.0);
    }
}

#[test]
fn guesses_change_no_answer() {
    let (phi, draft) = (model("phi-lowbit-asym-int5"), format!("--draft={}", model("phi-lowbit-asym-int5").display()));
    for command in ["run", "chat"] {
        let answer =
            |flag| relume(command, &phi, &["--max-tokens=30", flag]).with_tokenizer().write_stdin("hei hei").text();
        assert_eq!([answer("--lookup"), answer(&draft)], [(); 2].map(|()| answer("--threads=1")));
    }
    relume("run", &phi, &["--tokens=5", "--lookup", "--beams=2"]).assert().code(2);
    relume("run", model("rwkv6-pth"), &["--tokens=5", &draft]).refuses(&["cannot draft", "its vocabulary has"]);
}

#[test]
fn a_chat_can_be_piped() {
    let mut chat = relume("chat", model("phi-gguf-fused"), &["--max-tokens=6"]);
    let answers = chat.with_tokenizer().write_stdin("hei\n/clear\nhei\n/exit\nhei\n").text();
    assert!(matches!(answers.lines().collect::<Vec<_>>()[..], [first, second] if first == second), "{answers}");
}

#[test]
fn keys_that_a_model_type_does_not_have_change_nothing() {
    let copy = copy_of("llama-3-tied");
    let answer = || {
        relume("run", &copy, &["--tokens=5,6,7,8,9", "--max-tokens=30", "--ignore-eos", "--repetition-penalty=2"])
            .text()
    };
    let (before, keys) =
        (answer(), r#""sliding_window": 2, "partial_rotary_factor": 0.5, "rope_scaling": {}, "vocab_size""#);
    edit(&copy.path().join("config.json"), "\"vocab_size\"", keys);
    assert_eq!(answer(), before);
}

#[test]
fn flags_overrule_the_generation_config_and_bench_ignores_it() {
    let (copy, prompt) = (copy_of("t5-hf-v10-bin"), "--tokens=77,28,29,31,69,60,89,40,43,78,68,1");
    let answer = |flags: &[&str]| relume("run", &copy, &[prompt]).args(flags).text();
    let rules = ["--beams=3", "--repetition-penalty=1.5", "--no-repeat-ngram-size=2", "--max-tokens=12"];
    let (plain, ruled) = (answer(&["--max-tokens=20"]), answer(&rules));
    assert!(!plain.starts_with(ruled.trim()));

    let keys = r#""num_beams": 3, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "max_new_tokens": 12, "pad_"#;
    edit(&copy.path().join("generation_config.json"), "\"pad_", keys);
    assert_eq!(answer(&[]), ruled);
    assert_eq!(answer(&["--beams=1", "--repetition-penalty=1", "--no-repeat-ngram-size=0", "--max-tokens=20"]), plain);
    assert_eq!(answer(&["--ignore-generation-config", "--max-tokens=20"]), plain);

    edit(&copy.path().join("generation_config.json"), "\"pad_", "\"guidance_scale\": 2, \"pad_");
    relume("run", &copy, &[prompt]).assert().code(1);
    relume("bench", &copy, &["--runs=1", "--prompt-tokens=2", "--new-tokens=2"]).assert().success();
}
