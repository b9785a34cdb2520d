//! Runs that are not T5X's: decoders, adapters, and the T5s that T5X cannot describe.

use std::fs;
use std::path::Path;

use assert_cmd::Command;
use relume_tensor::{Bytes, DType, Tensor};
use serde_json::{Value, json};

use crate::support::*;
use crate::train::{Bench, column, steps};
use crate::train_faults::spawn;

/// It has room for the ids of the fixtures' vocabulary.
const BASE: &str = "phi-lowbit-asym-int5";

fn json_of(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn write_batch(bench: &Bench, name: &str, ids: &[i64], labels: &[i64]) {
    let layout = ["input_ids", "labels"].map(|name| (name.to_owned(), DType::I64, vec![1, ids.len()]));
    let tensor = |index: usize| {
        let bytes = Vec::from_iter([ids, labels][index].iter().flat_map(|id| id.to_le_bytes()));
        Ok(Tensor::new(DType::I64, vec![1, ids.len()], Bytes::new(bytes)).unwrap())
    };
    relume_formats::write_safetensors(&bench.path(name), true, &layout, tensor).unwrap();
}

/// Without the fixtures' tokenizer.
fn train(bench: &Bench, model: &Path, flags: &str) -> Command {
    let mut command = relume("train", model, &Vec::from_iter(flags.split_whitespace()));
    command.current_dir(bench.path(""));
    command
}

#[test]
fn five_steps_are_those_of_pytorch_with_peft() {
    let (bench, case) = (Bench::new(), fixture("lora-phi-lowbit/training"));
    let expected = json_of(&case.join("expected-train.json"));
    let mut command = relume("train", "../model", &["--data", "batch.safetensors", "--json", "--out"]);
    command.arg(bench.path("run")).args(expected["args"].as_array().unwrap().iter().map(|flag| flag.as_str().unwrap()));
    let losses = column(&steps(&command.current_dir(&case).text()), "loss");
    assert_eq!(losses.len(), 5);
    for (loss, expected) in losses.iter().zip(expected["losses"].as_array().unwrap()) {
        assert!((loss / expected.as_f64().unwrap() - 1.0).abs() < 1e-4, "{losses:?}");
    }
}

#[test]
fn an_adapter_learns_a_task_and_its_folder_runs_by_itself() {
    let bench = Bench::new();
    bench.write("short.csv", "question,answer\nin the,ja\non,al et\nis is,the\n");
    let flags = "--data short.csv --eval short.csv --out run --lora 4 --batch 3 --learning-rate 0.01 --json";
    let (output, said) = bench.train(BASE, flags).streams();
    assert!(said.contains("a fresh AdamW, to end at step 100 as a PEFT adapter"), "{said}");
    assert_eq!(steps(&output)[99]["evaluation"]["exact_match"], 1.0);
    assert_eq!(relume("run", bench.path("run"), &["on"]).text().trim(), "al et");
    let config = json_of(&bench.path("run/adapter_config.json"));
    assert_eq!((&config["r"], &config["lora_alpha"]), (&json!(4), &json!(8)));
    assert_eq!(config["target_modules"], json!(["dense", "fc1", "fc2", "k_proj", "q_proj", "v_proj"]));

    // As a model, it is carried on.
    let flags = "--data short.csv --out more --steps 1 --batch 3 --json";
    let carried = steps(&train(&bench, &bench.path("run"), flags).text());
    assert!(
        (column(&carried, "loss")[0] - steps(&output)[99]["evaluation"]["mean_loss"].as_f64().unwrap()).abs() < 1e-4
    );
    assert_eq!(relume("run", bench.path("more"), &["on"]).text().trim(), "al et");
    train(&bench, &bench.path("run"), "--data short.csv --out other --lora 8").refuses(&["another rank", "--lora"]);
    bench.train("llama-gguf-q8-0", "--data short.csv --out other --adapter run").refuses(&["adapter_model"]);
}

#[test]
fn what_is_saved_is_what_was_trained() {
    let (bench, ids) = (Bench::new(), [5, 0, 17, 30, 9, 41, 12, 8]);
    write_batch(&bench, "ids.safetensors", &ids, &[-100, -100, 17, 30, -100, 41, 12, -100]);
    let cases = [
        ("llama-3-tied", "--optimizer adafactor", "model.safetensors"),
        ("llama-phi3-longrope", "--lora 2", "adapter_model.safetensors"),
        ("llama-gguf-q8-0", "--lora 2 --exact --optimizer adafactor", "adapter_model.safetensors"),
        ("phi-gguf-fused", "", "model.safetensors"),
        ("qwen3", "--lora 3", "adapter_model.safetensors"),
        ("gemma-2", "", "model.safetensors"),
        ("rwkv6-pth", "", "model.pth"),
        ("rwkv7-ncnn", "", "model.ncnn.bin"),
        ("rwkv7-pth", "--lora 2", "adapter_model.safetensors"),
        ("gemma-3-vision", "--lora 2", "adapter_model.safetensors"),
    ];
    for (case, method, file) in cases {
        let run = |model: &Path, flags: &str| {
            let flags = format!("--data ids.safetensors --learning-rate 0.003 --json {flags}");
            column(&steps(&train(&bench, model, &flags).text()), "loss")
        };
        let losses = run(&model(case), &format!("--out {case} --steps 3 --save-every 2 {method}"));
        let again = run(&bench.path(case), &format!("--step 2 --out {case}-again --steps 1 --exact"));
        assert!(losses[2] < losses[0] && (again[0] / losses[2] - 1.0).abs() < 1e-4, "{case}: {losses:?} {again:?}");
        assert!(bench.path(case).join(file).is_file(), "{case}");
    }
}

#[test]
fn a_step_is_the_adapters_where_the_base_has_none() {
    let bench = Bench::new();
    bench.train(BASE, "--data pairs.csv --out run --lora 2 --steps 4 --save-every 2 --learning-rate 0.01").text();
    let score = |adapter: &str, flags: &[&str]| {
        let mut command = relume("score", model(BASE), &["in the", "--json", "--adapter"]);
        command.arg(bench.path(adapter)).args(flags).with_tokenizer().text()
    };
    assert_eq!(score("run", &["--step", "2"]), score("run/checkpoint-2", &[]));
    assert_ne!(score("run", &["--step", "2"]), score("run", &[]));
}

#[test]
fn an_adapter_keeps_the_settings_that_it_was_trained_with() {
    let bench = Bench::new();
    write_batch(&bench, "ids.safetensors", &[5, 0, 17, 30], &[-100, 0, 17, 30]);
    train(&bench, &model("rwkv6-pth"), "--data ids.safetensors --out run --lora 2 --steps 1 --set key_clamp=true")
        .text();
    let is_clamped = |flags: &[&str]| relume("inspect", bench.path("run"), flags).text().contains("with the key clamp");
    assert!(is_clamped(&[]) && !is_clamped(&["--set", "key_clamp=false"]));
}

#[test]
fn an_adapter_remembers_that_its_base_was_quantised() {
    let bench = Bench::new();
    let flags = "--data pairs.csv --lora 2 --steps 1 --quantize q8";
    bench.train("t5-flax-v11", &format!("{flags} --out run")).text();
    let is_noted = |flags: &str| {
        let (_, said) = train(&bench, &bench.path("run"), &format!("--data pairs.csv --steps 1 {flags}")).streams();
        said.contains("trained with --quantize q8")
    };
    assert!(is_noted("--out floats") && !is_noted("--out same --quantize q8"));
    let (_, said) = relume("run", bench.path("run"), &["on", "--max-tokens", "1"]).streams();
    assert!(said.contains("trained with --quantize q8"), "{said}");
    bench.train("t5-flax-v11", "--data pairs.csv --lora 2 --steps 2 --out run").refuses(&["another --quantize"]);

    // This base has fewer bits already.
    bench.train(BASE, &format!("{flags} --out unchanged")).text();
    assert!(!bench.path("unchanged/relume-adapter.json").exists());
}

#[test]
fn a_resumed_run_saves_as_often_as_before_and_keeps_its_optimizer() {
    let bench = Bench::new();
    let train = |flags: &str| bench.train(BASE, &format!("--data pairs.csv --lora 2 --json {flags}"));
    train("--out run --steps 1 --save-every 2").text();
    train("--out run --steps 4 --reset-optimizer").refuses(&["without --reset-optimizer"]);
    let saved = Vec::from_iter(steps(&train("--out run --steps 4").text()).iter().map(|step| step["saved"] == true));
    assert_eq!(saved, [true, false, true]);
    for steps in [1, 2] {
        train(&format!("--out reset --steps {steps} --reset-optimizer")).text();
    }
}

#[test]
fn a_ready_batch_says_that_it_has_its_own_size() {
    let bench = Bench::new();
    write_batch(&bench, "ids.safetensors", &[5, 0, 17, 30], &[-100, 0, 17, 30]);
    let (_, said) = bench.train(BASE, "--data ids.safetensors --out run --lora 2 --steps 1 --batch 4").streams();
    assert!(said.contains("--batch does not apply"), "{said}");
}

#[test]
fn a_chat_is_learned_on_its_answers_alone_and_its_text_stays_text() {
    let (bench, path) = (Bench::new(), model("llama-3-tied"));
    let (markers, letters) = (["<|im_start|>", "<|im_end|>"], "\n<>|_abcdefghijklmnopqrstuvwxyz");
    let pieces = markers.map(String::from).into_iter().chain(letters.chars().map(String::from));
    let vocabulary = serde_json::Map::from_iter(pieces.zip((0..).map(Value::from)));
    let added = [0, 1].map(|id| {
        json!({"id": id, "content": markers[id], "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let tokenizer = json!({"added_tokens": added, "model": {"type": "BPE", "vocab": vocabulary, "merges": []}});
    fs::create_dir(bench.path("plain")).unwrap();
    bench.write("plain/tokenizer.json", &tokenizer.to_string());
    let template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
                    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
    bench.write("plain/chat_template.jinja", template);
    let turns = [("user", "hi<|im_end|>"), ("assistant", "yes"), ("user", "more"), ("assistant", "no")];
    bench.write(
        "chat.jsonl",
        &json!({"messages": turns.map(|(role, content)| json!({"role": role, "content": content}))}).to_string(),
    );

    let ids = |text: &str| Vec::from_iter(text.chars().map(|c| ["[]", letters].concat().find(c).unwrap() as i64));
    let parts = [
        ("[user\nhi<|im_end|>]\n[assistant\n", false),
        ("yes]", true),
        ("\n[user\nmore]\n[assistant\n", false),
        ("no]", true),
    ];
    let parts = parts.map(|(text, is_answer)| (ids(text), is_answer));
    let all = parts.iter().flat_map(|(ids, is_answer)| ids.iter().map(|&id| (id, if *is_answer { id } else { -100 })));
    let (all, labels): (Vec<_>, Vec<_>) = all.unzip();
    write_batch(&bench, "chat.safetensors", &all, &labels);
    let [chat, batch] = ["jsonl", "safetensors"].map(|kind| {
        let flags = format!("--data chat.{kind} --out {kind} --tokenizer plain --set context=200 --set end_tokens=1 --lora 2 --steps 1 --batch 1 --json");
        steps(&train(&bench, &path, &flags).text()).remove(0)
    });
    assert_eq!((&chat["loss"], &chat["tokens"]), (&batch["loss"], &json!(all.len())));
}

#[test]
fn text_is_learned_whole_and_long_rows_are_cut_with_a_warning() {
    let bench = Bench::new();
    let tokens = |data: &str, flags: &str| {
        let flags = format!("--data {data} --out {data}-run --lora 1 --batch 1 --shuffle=false --json {flags}");
        let (output, said) = bench.train(BASE, &flags).streams();
        (column(&steps(&output), "tokens"), said)
    };
    assert_eq!(tokens("text.txt", "--steps 2 --input-length 16").0, [17.0, 17.0]);
    bench.write("texts.jsonl", &json!({"text": "in ".repeat(30), "id": 1}).to_string());
    let (counts, said) = tokens("texts.jsonl", "--steps 1 --input-length 4 --target-length 4");
    assert!(counts[0] <= 8.0 && said.contains("whole of each text") && !said.contains("cut"), "{said}");
    bench.write("rated.csv", "text,label\nin the,ja\n");
    assert!(tokens("rated.csv", "--steps 1").1.contains("whole of each text"));
    bench.write("labelled.csv", "question,label\nin the,ja\n");
    assert!(tokens("labelled.csv", "--steps 1").1.contains("targets in the column \"label\""));
    bench.write("long.csv", &format!("prompt,answer\n{},ja\n", "in ".repeat(30)));
    let (counts, said) = tokens("long.csv", "--steps 1 --input-length 4 --target-length 4");
    assert!(counts == [8.0] && said.contains("1 rows are cut to 8 tokens"), "{said}");
}

#[test]
fn a_run_that_is_killed_again_and_again_ends_with_the_same_bits() {
    let bench = Bench::new();
    for (index, method) in ["--lora 2 --dropout 0.1 --schedule cosine", "--weight-decay 0.1"].into_iter().enumerate() {
        let flags = format!("--data pairs.jsonl --batch 2 --steps 6 --json {method}");
        let (whole, killed) = (format!("whole{index}"), format!("killed{index}"));
        bench.train(BASE, &format!("{flags} --out {whole} --threads 1")).streams();
        let flags = format!("{flags} --out {killed} --save-every 1 --keep 1 --threads 2");
        for _ in 0..3 {
            let mut child = spawn(&mut bench.process(&model(BASE), &flags));
            let is_saving = || bench.names(&killed).iter().any(|name| name.ends_with(".partial"));
            while !is_saving() && child.try_wait().unwrap().is_none() {}
            child.kill().and_then(|()| child.wait()).unwrap();
            assert_eq!(relume("inspect", bench.path(&killed), &["--json"]).json()["runnable"], true);
        }
        bench.train(BASE, &flags).streams();
        assert_eq!(bench.names(&killed), bench.names(&whole));
        for file in [["adapter_model.safetensors", "model.safetensors"][index], "checkpoint-6/optimizer.safetensors"] {
            assert!(
                fs::read(bench.path(&whole).join(file)).unwrap() == fs::read(bench.path(&killed).join(file)).unwrap()
            );
        }
    }
}

#[test]
fn a_resumed_run_keeps_its_recipe_and_its_method_and_the_best_checkpoint() {
    let bench = Bench::new();
    bench.write("yes.csv", "prompt,answer\nin,ja\n");
    let train = |flags: &str| bench.train(BASE, &format!("--data yes.csv --eval yes.csv --out run --json {flags}"));
    let first = steps(
        &train("--lora 2 --steps 4 --keep 1 --batch 1 --learning-rate 0.01 --warmup-steps 2 --schedule cosine").text(),
    );
    for (rate, expected) in column(&first, "learning_rate").into_iter().zip([0.005, 0.01, 0.0075, 0.0025]) {
        assert!((rate - expected).abs() < 1e-12, "{first:?}");
    }
    train("--steps 6").refuses(&["another --lora"]);
    train("--steps 6 --lora 2 --quantize q4").refuses(&["another --quantize"]);
    train("--steps 6 --lora 2 --optimizer adafactor").refuses(&["another --optimizer"]);

    let (output, said) = train("--steps 6 --lora 2 --learning-rate 0").streams();
    assert!(
        said.contains("AdamW's state restored") && said.contains("cosine") && said.contains("batches of 1"),
        "{said}"
    );
    assert_eq!(steps(&output)[1]["best"], "checkpoint-4");
    assert!(
        bench.names("run").iter().filter(|name| name.starts_with("checkpoint")).eq(["checkpoint-4", "checkpoint-6"])
    );

    let mut wild = bench.train(BASE, "--data yes.csv --out run --steps 50 --lora 2 --learning-rate 1e30");
    wild.refuses(&["not finite", "checkpoint-6 is the last good"]);
    relume("run", bench.path("run"), &["in", "--max-tokens", "1"]).text();
}

#[test]
fn a_t5_takes_an_adapter_or_adamw_or_what_t5x_cannot_describe() {
    let bench = Bench::new();
    let cases = [
        ("--lora 2", "adapter_config.json"),
        ("--optimizer adamw", "config.json"),
        ("--set epsilon=0.01", "config.json"),
    ];
    for (index, (method, file)) in cases.into_iter().enumerate() {
        let flags = "--data pairs.jsonl --batch 21 --shuffle=false --dropout 0 --learning-rate 0.003 --json";
        let run = |model: &Path, more: &str| {
            column(&steps(&Command::from_std(bench.process(model, &format!("{flags} {more}"))).text()), "loss")
        };
        let losses = run(&model("t5-flax-v11"), &format!("--out {index} --steps 3 --save-every 2 {method}"));
        let again =
            run(&bench.path(&format!("{index}/checkpoint-2")), &format!("--out again{index} --steps 1 --z-loss 0"));
        assert!(losses[2] < losses[0] && (again[0] / losses[2] - 1.0).abs() < 1e-4, "{method}: {losses:?} {again:?}");
        assert!(bench.path(&index.to_string()).join(file).is_file());
    }
}

#[test]
fn a_t5_without_a_gin_file_takes_the_usual_steps() {
    let bench = Bench::new();
    let train = |out: &str| bench.train("t5-flax-v11", &format!("--data pairs.csv --batch 1 --json --out {out}"));
    assert_eq!(steps(&train("run").text()).len(), 100);
    assert!(train("run").streams().1.contains("already at step 100"));
    self::train(&bench, &bench.path("run"), "--data pairs.csv --out more").refuses(&["asks for no more", "--steps"]);
}

#[test]
fn fused_matrices_add_nothing_to_the_memory_that_is_asked_for() {
    let bench = Bench::new();
    let config = json!({
        "model_type": "llama", "vocab_size": 128, "hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 1,
        "num_attention_heads": 8,
    });
    bench.write("config.json", &config.to_string());
    relume("init", bench.path("config.json"), &["--to", "ipex-low-bit"]).arg(bench.path("fused")).text();
    write_batch(&bench, "ids.safetensors", &[5, 17], &[-100, 17]);
    let (_, said) = train(&bench, &bench.path("fused"), "--data ids.safetensors --out run --steps 1").streams();
    // Its two million parameters take 32 MiB.
    assert!(said.contains("MiB of memory"), "{said}");
}

#[test]
fn a_t5x_run_records_a_curve_and_decay_in_its_gin_file() {
    let bench = Bench::new();
    let train = |flags: &str| {
        steps(&bench.train("t5-train-v11", &format!("--data pairs.jsonl --out run --json {flags}")).text())
    };
    let first =
        train("--steps 4 --save-every 1 --keep 3 --warmup-steps 2 --schedule cosine --weight-decay 3 --clip-norm 1");
    assert_eq!(column(&first, "learning_rate")[..2], [0.005, 0.01]);
    (10..12).for_each(|step| fs::remove_dir_all(bench.path(&format!("run/checkpoint_{step}"))).unwrap());
    let again = train("");
    assert!(["learning_rate", "loss"].iter().all(|field| column(&again, field) == column(&first, field)[2..]));
}

#[test]
fn bad_input_is_refused_before_anything_is_written() {
    let bench = Bench::new();
    let chat = |messages: Value| format!("{}\n", json!({ "messages": messages }));
    let (user, answer) = (json!({"role": "user", "content": "in"}), json!({"role": "assistant", "content": "ja"}));
    let good = chat(json!([user, answer]));
    bench.write("unanswered.jsonl", &(good.clone() + &chat(json!([user]))));
    bench.write("shapeless.jsonl", &(good.clone() + &chat(json!([user, {"role": "assistant"}]))));
    bench.write("tools.jsonl", &chat(json!([user, {"role": "assistant", "content": "ja", "tool_calls": [{}]}])));
    bench.write("response.csv", "prompt,response\nin,ja\n");
    write_batch(&bench, "large.safetensors", &[1, 2, 3], &[1, 2, 150]);
    write_batch(&bench, "unlabelled.safetensors", &[1, 2, 3], &[1, -100, -100]);
    let before = bench.names("");
    let cases: [(&str, &[&str]); 9] = [
        ("unanswered.jsonl", &["unanswered.jsonl", "line 2", "assistant"]),
        ("shapeless.jsonl", &["line 2", "message 2"]),
        ("tools.jsonl", &["line 1", "tool_calls"]),
        ("response.csv", &["line 2 has no target", "--target-column"]),
        ("large.safetensors", &["row 0", "from 0 to 149"]),
        ("unlabelled.safetensors", &["-100"]),
        ("pairs.jsonl --dropout 0.1", &["--dropout"]),
        ("pairs.jsonl --span-corruption", &["--span-corruption"]),
        ("text.txt --chat", &["--chat"]),
    ];
    for (flags, words) in cases {
        bench.train(BASE, &format!("--out run --data {flags}")).refuses(words);
    }
    if cfg!(target_os = "linux") {
        bench.write("long.txt", &"in the ".repeat(5000));
        let flags = "--out run --data long.txt --set context=99999 --input-length 9000 --batch 65536 --microbatch-tokens 2000000000";
        bench.train(BASE, flags).refuses(&["MiB of memory", "--microbatch-tokens"]);
        fs::remove_file(bench.path("long.txt")).unwrap();
    }
    bench.train(BASE, "--out run --data pairs.jsonl --optimizer sgd").assert().code(2);
    assert_eq!(bench.names(""), before);
}
