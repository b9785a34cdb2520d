//! What a run computes and writes.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use assert_cmd::Command;
use relume_tensor::Tensor;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// Files of examples, and room for runs.
pub struct Bench(TempDir);

impl Bench {
    pub fn new() -> Self {
        let (bench, words) = (Self(TempDir::new().unwrap()), ["the", "ja", "in", "is", "on", "al", "et"]);
        let pair = |row: usize| (vec![words[row % 7]; 1 + row / 7].join(" "), words[(row + 1) % 7]);
        let rows =
            |format: fn(String, &str) -> String| (0..21).map(pair).map(|(a, b)| format(a, b)).collect::<String>();
        bench.write("pairs.jsonl", &rows(|input, target| format!("{}\n", json!({"input": input, "target": target}))));
        bench.write("pairs.csv", &format!("prompt,answer\n{}", rows(|input, target| format!("{input},{target}\n"))));
        bench.write("text.txt", &format!("{}\n", words.join(" ")).repeat(60));
        bench
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: &str) {
        fs::write(self.path(name), content).unwrap();
    }

    /// Files are named as from within the bench.
    pub fn process(&self, model: &Path, flags: &str) -> std::process::Command {
        let mut process = std::process::Command::new(env!("CARGO_BIN_EXE_relume"));
        process.current_dir(&self.0).arg("train").arg(model).args(flags.split_whitespace());
        process.arg("--tokenizer").arg(fixture("spiece.model"));
        process
    }

    pub fn train(&self, fixture: &str, flags: &str) -> Command {
        Command::from_std(self.process(&model(fixture), flags))
    }

    pub fn tensors(&self, run: &str) -> BTreeMap<String, Tensor> {
        let checkpoint = relume_formats::open(&self.path(run), &Default::default()).unwrap();
        checkpoint.tensors.iter().map(|tensor| (tensor.name.clone(), tensor.read().unwrap())).collect()
    }

    pub fn names(&self, folder: &str) -> Vec<String> {
        // A listing may break off while a run changes the folder.
        let entries = self.path(folder).read_dir().unwrap().map_while(Result::ok);
        let names = entries.map(|entry| entry.file_name().into_string().unwrap());
        let mut names: Vec<_> = names.collect();
        names.sort();
        names
    }
}

pub fn steps(output: &str) -> Vec<Value> {
    output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn column(steps: &[Value], field: &str) -> Vec<f64> {
    steps.iter().map(|step| step[field].as_f64().unwrap()).collect()
}

#[test]
fn five_steps_are_those_of_t5x() {
    let (bench, case) = (Bench::new(), fixture("t5-train-v11"));
    let expected: Value = serde_json::from_slice(&fs::read(case.join("expected-train.json")).unwrap()).unwrap();
    let assert_close = |got: f64, expected: &Value, what: &str| {
        let expected = expected.as_f64().unwrap();
        assert!((got - expected).abs() <= 1e-4 * expected.abs().max(1.0), "{what}: {got} and {expected}");
    };
    // The rate, the z-loss and the dropout come from config.gin.
    let mut command = relume("train", case.join("model"), &["--steps", "5", "--json", "--data"]);
    let (output, said) = command.arg(case.join("batch.safetensors")).arg("--out").arg(bench.path("run")).streams();
    assert!(said.contains("at step 7 with Adafactor's state restored") && said.contains("rate 0.01"), "{said}");
    assert_eq!(column(&steps(&output), "step"), [8.0, 9.0, 10.0, 11.0, 12.0]);
    for (index, loss) in column(&steps(&output), "loss").into_iter().enumerate() {
        assert_close(loss, &expected["losses"][index], "loss");
    }

    let (tensors, expected) = (bench.tensors("run"), expected["weights"].as_object().unwrap());
    assert_eq!(tensors.len(), expected.len());
    for (name, tensor) in tensors {
        assert_eq!(json!(tensor.shape()), expected[&name]["shape"], "{name}");
        let values = tensor.to_f32().into_iter().map(f64::from);
        assert_close(values.clone().sum(), &expected[&name]["sum"], &name);
        assert_close(values.zip((1..8).cycle()).map(|(v, i)| v * f64::from(i)).sum(), &expected[&name]["ramp"], &name);
    }
    let listing = |folder: PathBuf| fs::read_to_string(folder.join("model-info.txt")).unwrap();
    assert_eq!(listing(bench.path("run")), listing(case.join("model")));
}

#[test]
fn a_model_of_transformers_learns_a_task_and_the_folder_runs_by_itself() {
    let bench = Bench::new();
    let flags = "--data pairs.jsonl --eval pairs.csv --out run --steps 150 --save-every 50 --learning-rate 0.03 --json";
    let (output, said) = bench.train("t5-flax-v11", flags).args(["--dropout", "0"]).streams();
    assert!(said.contains("a fresh Adafactor") && said.contains("step 0: held-out loss"), "{said}");
    assert_eq!(steps(&output)[149]["evaluation"]["exact_match"], 1.0);
    assert_eq!(relume("run", bench.path("run"), &["in in"]).text().trim(), "is");
    let kept: Vec<_> = bench.names("run").into_iter().filter(|name| name.starts_with("checkpoint")).collect();
    assert_eq!(kept, ["checkpoint_100", "checkpoint_150"]);

    // The record of the last step holds the loss that was printed, after its tag.
    let log = fs::read(bench.path("run/train").join(&bench.names("run/train")[0])).unwrap();
    let (mut rest, mut records) = (&log[..], Vec::new());
    while let Some((length, _)) = rest.split_first_chunk() {
        records.push(rest.split_off(..u64::from_le_bytes(*length) as usize + 16).unwrap());
    }
    let wanted = [&b"\x04loss\x15"[..], &(column(&steps(&output), "loss")[149] as f32).to_le_bytes()].concat();
    assert!(records.len() == 152 && records[151].windows(wanted.len()).any(|bytes| bytes == wanted));
}

#[test]
fn span_corruption_pre_trains_on_text() {
    let bench = Bench::new();
    let flags = "--data text.txt --out run --steps 60 --input-length 32 --batch 4 --learning-rate 0.03 --json";
    bench.train("t5-flax-v11", flags).refuses(&["spiece.model", "2 sentinels", "extra_ids"]);
    let steps = steps(&bench.train("t5-flax-v11", flags).args(["--set", "extra_ids=5"]).text());
    let losses = column(&steps, "mean_loss");
    assert!(losses[59] < 0.5 * losses[0], "{losses:?}");
    assert!(fs::read_to_string(bench.path("run/config.gin")).unwrap().contains("extra_ids = 5"));
}

#[test]
fn an_epoch_has_each_example_once_however_it_is_ordered_or_packed() {
    let bench = Bench::new();
    let run = |out: &str, flags: &str| {
        let flags = format!("--data pairs.jsonl --out {out} --learning-rate 0 --dropout 0 --json {flags}");
        steps(&bench.train("t5-flax-v11", &flags).text())
    };
    let sorted = |mut losses: Vec<f64>| {
        losses.sort_by(f64::total_cmp);
        losses
    };
    let plain = run("plain", "--steps 21 --batch 1 --shuffle=false");
    let (losses, shuffled) = (column(&plain, "loss"), column(&run("shuffled", "--steps 42 --batch 1"), "loss"));
    // Stored positions count on this order: to change it, raise their version and keep it for the old one.
    assert_eq!(shuffled[..5], [20, 6, 8, 7, 15].map(|row| losses[row]));
    assert!(shuffled[..21] != losses && shuffled[..21] != shuffled[21..]);
    assert!(shuffled.chunks(21).all(|epoch| sorted(epoch.to_vec()) == sorted(losses.clone())));
    assert_ne!(column(&run("seeded", "--steps 5 --batch 1 --seed 1"), "loss"), shuffled[..5]);

    let packed = run("packed", "--steps 2 --batch 1 --shuffle=false --pack --input-length 12 --target-length 12");
    let (mut tokens, mut losses) = (column(&plain, "tokens").into_iter(), losses.into_iter());
    for step in packed {
        let (mut left, mut examples) = (step["tokens"].as_f64().unwrap(), 0);
        assert!(left <= 24.0);
        while left > 0.0 {
            (left, examples) = (left - tokens.next().unwrap(), examples + 1);
        }
        let apart: f64 = losses.by_ref().take(examples).sum();
        assert!(examples > 1 && left == 0.0 && (step["loss"].as_f64().unwrap() - apart).abs() < 1e-9);
    }
}

#[test]
fn stacked_layers_keep_their_moments_where_t5x_has_them() {
    let bench = Bench::new();
    bench.write("short.csv", "input,target\nin the,ja\n");
    // The second run reads what the first wrote.
    for steps in [1, 2] {
        let flags = format!("--data short.csv --out run --steps {steps} --batch 1 --pack=false --reset-optimizer");
        bench.train("t5-x-scanned", &flags).streams();
    }
    let tensors = bench.tensors("run");
    let listing = |folder: PathBuf| fs::read_to_string(folder.join("model-info.txt")).unwrap();
    assert_eq!(listing(bench.path("run")), listing(model("t5-x-scanned")));
    // Within a layer, both factors are means of the same squares. The axes are those of the encoder's three layers.
    for (matrix, axes) in [("attention/query", [1, 0]), ("attention/out", [0, 1]), ("mlp/wo", [0, 1])] {
        for layer in 0..3 {
            let [rows, columns] = [("v_row", axes[0]), ("v_col", axes[1])].map(|(slot, axis)| {
                let name = format!("state/param_states/encoder/encoder/{matrix}/kernel/{slot}");
                let values = tensors[&name].select(axis, layer).to_f32();
                values.iter().sum::<f32>() / values.len() as f32
            });
            assert!((rows / columns - 1.0).abs() < 1e-4, "{matrix} {layer}: {rows} and {columns}");
        }
    }
}

#[test]
fn a_resumed_run_keeps_what_it_was_told_and_an_idle_one_changes_nothing() {
    let bench = Bench::new();
    let train = |flags: &str| bench.train("t5-flax-v11", &format!("--data pairs.jsonl --out run --json {flags}"));
    let state = || (bench.names("run"), fs::read_to_string(bench.path("run/config.gin")).unwrap());
    train("--steps 5 --save-every 1 --keep 4 --learning-rate 0.0002").text();
    let before = state();
    assert_eq!((train("--steps 2").text(), state()), (String::new(), before));

    fs::remove_dir_all(bench.path("run/checkpoint_5")).unwrap();
    let resumed = steps(&train("").text());
    assert_eq!((column(&resumed, "step"), column(&resumed, "learning_rate")), (vec![5.0], vec![0.0002]));
    assert!(bench.path("run/checkpoint_2").exists());

    fs::create_dir(bench.path("run/checkpoint_9")).unwrap();
    train("--steps 12").refuses(&["checkpoint_9", "new --out"]);
}

#[test]
fn a_resumed_run_cannot_start_to_reset_its_optimizer() {
    let bench = Bench::new();
    bench.write("short.csv", "input,target\nin the,ja\n");
    let train = |flags: &str| bench.train("t5-x-scanned", &format!("--data short.csv --out run {flags}"));
    train("--steps 1").text();
    train("--steps 2 --reset-optimizer").refuses(&["optimizer", "new --out"]);
}
