//! Rows in and rows out: outputs, templates, bad rows, resuming, and `eval` on text.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use assert_cmd::Command;
use serde_json::{Value, json};

use crate::support::*;
use crate::train::{Bench, steps};

const T5: &str = "t5-flax-v11";
const OTHER_T5: &str = "t5-hf-v10-bin";
const DECODER: &str = "phi-gguf-fused";
const WORDS: [&str; 7] = ["the", "ja", "in", "is", "on", "al", "et"];

fn process(bench: &Bench, command: &str, fixture_name: &str, flags: &str) -> std::process::Command {
    let mut process = std::process::Command::new(env!("CARGO_BIN_EXE_relume"));
    process.current_dir(bench.path("")).arg(command).arg(model(fixture_name)).args(flags.split_whitespace());
    process.arg("--tokenizer").arg(fixture("spiece.model")).arg("--threads=1");
    process
}

fn job(bench: &Bench, command: &str, fixture: &str, flags: &str) -> Command {
    Command::from_std(process(bench, command, fixture, flags))
}

fn read(bench: &Bench, name: &str) -> String {
    fs::read_to_string(bench.path(name)).unwrap()
}

fn objects(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn column(rows: &[Value], key: &str) -> Value {
    rows.iter().map(|row| row[key].clone()).collect()
}

fn sentence(number: usize) -> String {
    Vec::from_iter([1, 7, 49, 343].iter().filter(|&&unit| unit <= number + 1).map(|unit| WORDS[number / unit % 7]))
        .join(" ")
}

#[test]
fn an_output_keeps_every_column_and_has_what_is_printed() {
    let bench = Bench::new();
    bench.write("in.csv", "id,text,response\n007,on,\"a, \"\"b\"\"\"\n1.50,\"is\nja\",\n");
    for (command, flags, printed, written) in [
        ("run", "--max-tokens 4", "text", "response_2"),
        ("score", "--target on", "log_likelihood", "log_likelihood"),
        ("embed", "", "embedding", "embedding"),
    ] {
        let flags = format!("--input in.csv --output {command}.jsonl --json {flags}");
        let (output, said) = job(&bench, command, T5, &flags).streams();
        let rows = objects(&read(&bench, &format!("{command}.jsonl")));
        assert_eq!(column(&rows, "id"), json!(["007", "1.50"]));
        assert_eq!(column(&rows, "text"), json!(["on", "is\nja"]));
        assert_eq!(column(&rows, "response"), json!(["a, \"b\"", ""]));
        assert!(!rows[0][written].is_null());
        assert_eq!(column(&rows, written), column(&objects(&output), printed));
        assert!(said.contains(&format!("wrote {command}.jsonl: 2 rows with the new columns ({written}")), "{said}");
        assert!(!bench.path(&format!("{command}.jsonl.progress")).exists());
        job(&bench, command, T5, &flags).refuses(&["already exists", "--force"]);
    }
    job(&bench, "run", T5, "--input in.csv --output in.csv --force").refuses(&["it is the input too"]);
    let own = copy_of(T5);
    let mut over_config = relume("embed", own.path(), &["--force", "--input"]);
    over_config.arg(bench.path("in.csv")).arg("--output").arg(own.path().join("config.json"));
    over_config.with_tokenizer().refuses(&["part of the checkpoint"]);
    job(&bench, "run", T5, "--input in.csv --output out.xlsx").refuses(&[".csv"]);
    job(&bench, "run", T5, "on --output out.csv").assert().code(2);
}

#[test]
fn json_keeps_its_values_and_a_table_its_formulas_as_text() {
    let bench = Bench::new();
    let first = r#"{"n":1.50,"text":"on","big":12345678901234567890123,"tags":["a",{"b":null}],"f":"=1+1""#;
    bench.write("in.jsonl", &format!("{first}}}\n{}\n", r#"{"text":"in","n":-2,"f":"@x","@g":"-a"}"#));
    job(&bench, "score", T5, "--input in.jsonl --target on --output out.jsonl").text();
    assert!(read(&bench, "out.jsonl").starts_with(&format!("{first},\"log_likelihood\":-")));

    let (output, said) = job(&bench, "score", T5, "--input in.jsonl --target on --output out.tsv").streams();
    let table = read(&bench, "out.tsv");
    let rows: Vec<Vec<_>> = table.lines().map(|line| line.split('\t').collect()).collect();
    assert_eq!(rows[0], ["n", "text", "big", "tags", "f", "'@g", "log_likelihood", "tokens", "perplexity"]);
    assert_eq!([rows[1][0], rows[1][2], rows[1][4]], ["1.50", "12345678901234567890123", "'=1+1"]);
    assert_eq!(rows[2][..6], ["-2", "in", "", "", "'@x", "'-a"]);
    assert!(output.is_empty() && rows[2][6].starts_with('-') && said.contains("4 of its cells for formulas"), "{said}");
}

#[test]
fn a_template_builds_the_prompts_that_a_column_could_hold() {
    let bench = Bench::new();
    bench.write("plain.csv", "text,target\non the ja,is\non in et,al\n");
    bench.write("parts.csv", "Kind;Long Name;target\nthe;ja;is\nin;et;al\n");
    bench.write("parts.jsonl", "{\"kind\":\"the\",\"long name\":\"ja\"}\n{\"long name\":\"et\",\"kind\":\"in\"}\n");
    bench.write("bare.tsv", "ja\tthe\net\tin\n");
    bench.write("lines.txt", "the ja\nin et\n");
    let embed = |file: &str| job(&bench, "embed", T5, &format!("--input {file}"));
    let (expected, named) = (embed("plain.csv").text(), "on {Kind} {Long Name}");
    for (file, template) in
        [("parts.csv", named), ("parts.jsonl", named), ("bare.tsv", "on {2} {1}"), ("lines.txt", "on {text}")]
    {
        assert_eq!(embed(file).args(["--template", template]).text(), expected, "{file}");
    }
    embed("parts.csv").arg("--template={Kind} {Nmae}").refuses(&["no column \"Nmae\"", "\"Long Name\"", "--template"]);
    embed("parts.csv").arg("--template={Kind").refuses(&["--template has a brace"]);
    assert!(embed("parts.csv").arg("--template=on\\n{Kind}").streams().1.contains("a backslash and an n"));

    let losses = |flags: &str, more: &[&str]| {
        column(&steps(&bench.train(T5, &format!("{flags} --steps 2 --json")).args(more).text()), "loss")
    };
    assert_eq!(losses("--data parts.csv --out a", &["--template", named]), losses("--data plain.csv --out b", &[]));
}

#[test]
fn every_bad_row_is_named_and_can_be_skipped_or_cut() {
    let (bench, long) = (Bench::new(), "the ".repeat(100));
    bench.write("in.csv", &format!("id,text\n1,on\n2,\n3,a,b\n4,{long}\n5,in\n"));
    let rows = ["{\"id\":0,\"text\":\"on\"}", "{\"text\":\"\"}", "{\"text\":\"a\"", &format!("\"{long}\""), "\"in\""];
    bench.write("in.jsonl", &format!("\n{}\n", rows.join("\n")));
    bench.write("good.txt", "on\nin\n");
    let run = |flags: &str| job(&bench, "run", DECODER, &format!("--set context=24 --max-tokens 4 {flags}"));
    let good = run("--input good.txt").text();
    for file in ["in.csv", "in.jsonl"] {
        let mut stopped = run(&format!("--input {file} --output out.jsonl --force"));
        stopped.refuses(&["3 of its 5 rows", "--bad-rows skip", "--bad-rows cut"]);
        let said = String::from_utf8(stopped.output().unwrap().stderr).unwrap();
        assert!(["line 3", "line 4", "line 5"].iter().all(|line| said.contains(line)), "{said}");

        let skipping = format!("--input {file} --bad-rows skip");
        assert_eq!(run(&skipping).text(), good.replacen('\n', "\n\n\n\n", 1));
        let printed = objects(&run(&format!("{skipping} --json")).text());
        assert_eq!(column(&printed, "line"), json!([2, 3, 4, 5, 6]));
        assert!(printed[1]["error"].as_str().unwrap().contains("empty prompt"));

        let flags = format!("--input {file} --bad-rows cut --output out.jsonl --force --json --template={{text}}ja");
        let (printed, written) = (objects(&run(&flags).text()), objects(&read(&bench, "out.jsonl")));
        assert_eq!(column(&written, "cut"), json!([false, false, false, true, false]));
        assert!(written.iter().enumerate().all(|(at, row)| row["error"].is_null() != [1, 2].contains(&at)));
        assert!(written[2]["text"] == "a,b" || written[2]["unparsed"] == rows[2]);
        assert_eq!(written[3]["text"], long);
        // The template's end stays, and so does room for the answer.
        let ids = printed[3]["prompt_tokens"].as_array().unwrap();
        assert!((16..=20).contains(&ids.len()) && ids[ids.len() - 1] == 29, "{ids:?}");
    }
}

#[test]
fn a_job_that_is_killed_three_times_gives_the_unbroken_file() {
    let bench = Bench::new();
    // The pipe holds far less than these print, so no run can end before it is killed.
    let row =
        |number: usize| format!("{number},{}\n", if number % 500 == 7 { String::new() } else { sentence(number) });
    bench.write("in.csv", &format!("id,text\n{}", (0..4000).map(row).collect::<String>()));
    for (command, flags) in [("run", "--max-tokens 3 --temperature 1 --seed 5"), ("score", "--target on")] {
        let flags = |output: &str| format!("--input in.csv --bad-rows skip --output {command}-{output} {flags}");
        job(&bench, command, T5, &flags("whole.csv")).text();
        let (progress, mut firsts) = (bench.path(&format!("{command}-broken.csv.progress")), Vec::new());
        for _ in 0..3 {
            let mut process = process(&bench, command, T5, &flags("broken.csv --json"));
            let mut child = process.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
            let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
            firsts.push(objects(&lines.next().unwrap().unwrap())[0]["line"].as_u64().unwrap());
            lines.nth(50).unwrap().unwrap();
            if firsts.len() == 1 {
                job(&bench, command, T5, &flags("broken.csv")).refuses(&["another job is writing it"]);
            }
            child.kill().and_then(|()| child.wait()).unwrap();
            // As a power cut may leave it.
            let file = fs::File::options().write(true).open(&progress).unwrap();
            file.set_len(file.metadata().unwrap().len() - 3).unwrap();
        }
        assert!(firsts[0] == 2 && firsts[1] > 50 && firsts[2] > firsts[1], "{firsts:?}");
        job(&bench, command, OTHER_T5, &flags("broken.csv")).refuses(&["begun with", "--force"]);
        job(&bench, command, T5, &flags("broken.csv --quantize q8 --set epsilon=0.1")).refuses(&["another model"]);
        job(&bench, command, T5, &flags("broken.csv --template=on{text}")).refuses(&["other prompts"]);

        assert!(job(&bench, command, T5, &flags("broken.csv")).streams().1.contains("resuming: "));
        assert!(read(&bench, &format!("{command}-broken.csv")) == read(&bench, &format!("{command}-whole.csv")));
        assert!(!progress.exists());
    }
}

#[test]
fn a_label_is_the_likeliest_by_its_score() {
    let (bench, labels) = (Bench::new(), ["on", "ja in", "et al is"]);
    bench.write("in.txt", &(0..20).map(|number| sentence(number * 31) + "\n").collect::<String>());
    for (fixture, space) in [(T5, ""), (DECODER, " "), ("rwkv6-pth", " ")] {
        let ask =
            |command, flag: String| objects(&job(&bench, command, fixture, "--input in.txt --json").arg(flag).text());
        let scores = labels.map(|label| ask("score", format!("--target={space}{label}")));
        for (at, found) in ask("run", format!("--labels={}", labels.join(","))).iter().enumerate() {
            let shares = scores.each_ref().map(|rows| rows[at]["log_likelihood"].as_f64().unwrap().exp());
            let best = (0..3).max_by(|&a, &b| shares[a].total_cmp(&shares[b])).unwrap();
            assert_eq!(found["label"], labels[best], "{fixture}");
            let expected = shares[best] / shares.iter().sum::<f64>();
            assert!((found["probability"].as_f64().unwrap() - expected).abs() < 1e-4, "{fixture}");
        }
    }
    job(&bench, "run", T5, "--input in.txt --labels on,on").refuses(&["--labels has \"on\" twice"]);
    job(&bench, "run", T5, "--input in.txt --labels on,in --beams 2").assert().code(2);
}

#[test]
fn eval_scores_answers_and_sets_two_models_side_by_side() {
    let (bench, prompts) = (Bench::new(), Vec::from_iter((0..8).map(|number| sentence(number * 31))));
    bench.write("in.txt", &prompts.join("\n"));
    let answers = |fixture| objects(&job(&bench, "run", fixture, "--input in.txt --json --max-tokens 6").text());
    let (own, other) = (answers(T5), answers(OTHER_T5));
    let row = |at: usize| json!({"text": prompts[at], "reference": if at < 6 { own[at]["text"].clone() } else { json!("zzz") }});
    bench.write("in.jsonl", &(0..8).map(|at| format!("{}\n", row(at))).collect::<String>());

    let eval = |flags: &str| job(&bench, "eval", T5, &format!("--data in.jsonl --max-tokens 6 {flags}"));
    let alone = eval("--json").json();
    assert_eq!((&alone["rows"], &alone["exact_match"]), (&json!(8), &json!(75.0)));
    assert!(["bleu", "chrf", "rouge_l"].iter().all(|name| (0.0..100.0).contains(&alone[name].as_f64().unwrap())));

    let both = eval("--json --output both.jsonl").arg("--against").arg(model(OTHER_T5)).json();
    let (written, differs) =
        (objects(&read(&bench, "both.jsonl")), |at: &usize| own[*at]["text"] != other[*at]["text"]);
    let changed: Value = (0..8).filter(differs).map(|at| at + 1).collect();
    assert!(changed != json!([]) && both["chrf"] == alone["chrf"] && both["against"]["chrf"] != alone["chrf"]);
    assert_eq!(column(both["changed"].as_array().unwrap(), "line"), changed);
    assert_eq!(column(&written, "against_response"), column(&other, "text"));
    assert_eq!(column(&written, "correct"), (0..8).map(|at| at < 6).collect::<Value>());
    let page = eval("").arg("--against").arg(model(OTHER_T5)).text();
    assert!(page.contains("exact match    75.00") && page.contains("changed rows: "), "{page}");

    job(&bench, "eval", T5, "--data in.txt").refuses(&["no targets", "--target-column"]);
    eval("--plot errors.svg").assert().code(2);
    job(&bench, "eval", "octo-mean-of-obs", "--data in.txt --beams 2").assert().code(2);
}

#[test]
fn eval_classifies() {
    let bench = Bench::new();
    bench.write("in.csv", "Message,label\nthe,on\nja,ON\nin,on\nal,is\n");
    let flags = "--template={Message} --labels on,is,et --json";
    let found = column(&objects(&job(&bench, "run", T5, &format!("--input in.csv {flags}")).text()), "label");
    let right = ["on", "on", "on", "is"].iter().enumerate().filter(|&(at, target)| found[at] == *target).count();
    let scores = job(&bench, "eval", T5, &format!("--data in.csv {flags}")).json();
    assert_eq!(scores["exact_match"], 25.0 * right as f64);
    assert_eq!(column(scores["labels"].as_array().unwrap(), "support"), json!([3, 1, 0]));
    job(&bench, "eval", T5, "--data in.csv --column Message --labels on,et").refuses(&["line 5", "not a label"]);
}
