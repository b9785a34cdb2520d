//! Files of prompts, and text that a vocabulary cannot spell.

use std::fs;

use assert_cmd::Command;
use relume_tensor::{Bytes, DType, Tensor};
use serde_json::Value;

use crate::support::*;
use crate::train::{Bench, steps};

const T5: &str = "t5-flax-v11";

fn on_rows(bench: &Bench, command: &str, fixture: &str, (name, rows): (&str, &str)) -> Command {
    bench.write(name, rows);
    let mut command = relume(command, model(fixture), &["--json", "--input"]);
    command.arg(bench.path(name)).with_tokenizer();
    command
}

#[test]
fn each_result_has_its_line_and_the_columns_are_named() {
    let (bench, file) = (Bench::new(), ("rows.csv", "id,text,answer\n7,on,in\n,,\n9,\"is\nja\",et\n3,al,on\n"));
    for (command, flags) in [("run", &["--max-tokens=1"][..]), ("score", &[]), ("embed", &[])] {
        let (output, said) = on_rows(&bench, command, T5, file).args(flags).streams();
        let lines: Vec<_> =
            output.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["line"].clone()).collect();
        assert_eq!(lines, [2, 4, 6], "{command}");
        assert!(said.contains("the column \"text\"") && said.contains("\"answer\"") == (command == "score"), "{said}");
    }
}

#[test]
fn an_empty_target_is_not_replaced_by_the_prompt() {
    let bench = Bench::new();
    let jsonl = "{\"text\": \"the kirja\", \"target\": \" on\"}\n\n{\"text\": \"the kirja\"}";
    for file in [("rows.csv", "text,target\nthe kirja, on\nthe kirja,\n"), ("rows.jsonl", jsonl)] {
        on_rows(&bench, "score", "phi-gguf-fused", file).refuses(&["line 3 has no target"]);
        on_rows(&bench, "score", "phi-gguf-fused", file).arg("--target= on").streams();
    }
}

#[test]
fn what_cannot_be_spelled_is_not_scored_and_is_named_in_a_prompt() {
    let (bench, file) = (Bench::new(), ("rows.csv", "text,target\non,in\non{,in\non,你\n"));
    on_rows(&bench, "score", T5, file).refuses(&["line 4", "'你'", "cannot spell"]);
    let (_, said) = on_rows(&bench, "embed", T5, file).streams();
    assert!(said.contains("cannot spell '{' in 1 of the prompts, first on line 3"), "{said}");
}

#[test]
fn training_stops_if_more_than_one_target_in_a_hundred_cannot_be_spelled() {
    let bench = Bench::new();
    let train = |good: usize, bad: &str| {
        bench.write("rows.csv", &format!("text,target\n{bad}\n{}", "on,in\n".repeat(good)));
        let _ = fs::remove_dir_all(bench.path("run"));
        bench.train(T5, "--data rows.csv --out run --steps 1")
    };
    train(98, "on,in{").refuses(&["'{'", "target of 1 of 99 rows (line 2)"]);
    train(98, "你好,in").refuses(&["'你', '好'", "input"]);
    for (good, bad) in [(99, "on,in{"), (1, "kirja{,in")] {
        let (_, said) = train(good, bad).streams();
        assert!(said.contains("warning: rows.csv: the vocabulary cannot spell '{'"), "{said}");
    }
}

#[test]
fn evaluation_compares_text() {
    let bench = Bench::new();
    let exact_match = |out: &str, learned: &[u8], held_out: &str| {
        let batch = [("encoder_input_tokens", &[19, 4, 1][..]), ("decoder_target_tokens", learned)];
        let layout = batch.map(|(name, ids)| (name.to_owned(), DType::U8, vec![1, ids.len()]));
        let tensor =
            |at: usize| Ok(Tensor::new(DType::U8, layout[at].2.clone(), Bytes::new(batch[at].1.to_vec())).unwrap());
        relume_formats::write_safetensors(&bench.path(&format!("{out}.safetensors")), false, &layout, tensor).unwrap();
        bench.write("held.csv", &format!("text,target\n{held_out}\n"));
        let flags = "--eval held.csv --steps 60 --learning-rate 0.03 --dropout 0 --json";
        let output = bench.train(T5, &format!("--data {out}.safetensors --out {out} {flags}")).text();
        steps(&output)[59]["evaluation"]["exact_match"].clone()
    };
    // `▁ <unk>` is how the vocabulary spells 你, and it is an empty answer.
    assert_eq!(exact_match("unknown", &[3, 2, 1], "on,你"), 0.0);
    // `▁ k i r ja` is not how it spells "kirja", and is the right answer.
    assert_eq!(exact_match("respelled", &[3, 11, 5, 7, 29, 1], "on,kirja\non,kirj\non,kirjat\non,ja"), 0.25);
}

#[test]
fn gin_can_make_the_sentinels_ascend() {
    let copy = copy_of("t5-train-v11");
    let gin = fs::read_to_string(copy.path().join("config.gin")).unwrap();
    let first = |bindings: &str| {
        let count = "seqio.SentencePieceVocabulary.extra_ids = 5";
        fs::write(copy.path().join("config.gin"), format!("{gin}\n{count}\n{bindings}\n")).unwrap();
        let mut run = relume("run", &copy, &["<extra_id_0>", "--json", "--max-tokens=1"]);
        run.with_tokenizer().json()["prompt_tokens"][0].clone()
    };
    assert_eq!([first(""), first("seqio.SentencePieceVocabulary.reverse_extra_ids = False")], [95, 91]);
}
