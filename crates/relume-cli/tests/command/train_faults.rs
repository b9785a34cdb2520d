//! Runs that are stopped, and runs that must not start.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::Duration;

use assert_cmd::Command;

use crate::support::*;
use crate::train::{Bench, steps};

const MODEL: &str = "t5-flax-v11";

/// Returns once it has made a step, or has ended.
fn start(bench: &Bench, flags: &str) -> Child {
    spawn(&mut bench.process(&model(MODEL), flags))
}

pub fn spawn(process: &mut std::process::Command) -> Child {
    let mut child = process.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    child
}

#[track_caller]
fn assert_same_bits(bench: &Bench, runs: [&str; 2]) {
    let [first, second] = runs.map(|run| bench.tensors(run).into_iter().map(|(name, t)| (name, t.bytes().to_vec())));
    assert!(first.eq(second));
}

#[test]
fn a_run_that_is_killed_again_and_again_ends_with_the_same_bits() {
    let bench = Bench::new();
    let data = ["pairs.jsonl --pack --input-length 12", "text.txt --input-length 32 --set extra_ids=5"];
    for (index, data) in data.into_iter().enumerate() {
        let flags = format!("--data {data} --batch 3 --steps 12 --dropout 0.1 --json");
        let (whole, killed) = (format!("whole{index}"), format!("killed{index}"));
        bench.train(MODEL, &format!("{flags} --out {whole} --threads 1")).streams();

        // It saves at every step, which takes most of its time.
        let (flags, mut torn_saves) = (format!("{flags} --out {killed} --save-every 1 --keep 1 --threads 2"), 0);
        for round in 0..12 {
            let mut early =
                bench.process(&model(MODEL), &flags).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
            sleep(Duration::from_millis(3 * round));
            early.kill().and_then(|()| early.wait()).unwrap();

            let mut child = start(&bench, &flags);
            let is_saving = || bench.names(&killed).iter().any(|name| name.ends_with(".partial"));
            while !is_saving() && child.try_wait().unwrap().is_none() {}
            sleep(Duration::from_millis(round * round / 4));
            child.kill().and_then(|()| child.wait()).unwrap();
            torn_saves += usize::from(is_saving());
        }
        bench.train(MODEL, &flags).streams();
        assert!(torn_saves > 0);
        assert_same_bits(&bench, [&whole, &killed]);
        assert_eq!(bench.names(&killed), bench.names(&whole));
    }
}

#[cfg(unix)]
#[test]
fn ctrl_c_saves_the_step_and_the_folder_is_one_runs_at_a_time() {
    let bench = Bench::new();
    let flags = "--data pairs.jsonl --save-every 1000000 --json";
    let child = start(&bench, &format!("{flags} --out run --steps 1000000"));
    let second = bench.train(MODEL, &format!("{flags} --out run --steps 5")).output().unwrap();
    Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).assert().success();
    let ended = child.wait_with_output().unwrap();
    assert!(String::from_utf8(second.stderr).unwrap().contains("another run is writing"));
    assert!(ended.status.code() == Some(1) && String::from_utf8(ended.stderr).unwrap().contains("stopped at step"));

    let end = bench.tensors("run")["state/step"].to_i64().unwrap()[0] + 2;
    let (output, said) = bench.train(MODEL, &format!("{flags} --out run --steps {end}")).streams();
    assert!(steps(&output).len() == 2 && said.contains("resuming run"), "{said}");
    bench.train(MODEL, &format!("{flags} --out whole --steps {end}")).streams();
    assert_same_bits(&bench, ["whole", "run"]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_hangup_saves_the_step_unless_nohup_ignores_it() {
    let (bench, flags) = (Bench::new(), "--data pairs.jsonl --save-every 1000000 --json");
    let hang_up = |wrapper: &[&str], more: &str| {
        let train = bench.process(&model(MODEL), &format!("{flags} {more}"));
        let mut command = std::process::Command::new(wrapper[0]);
        command.args(&wrapper[1..]).arg(train.get_program()).args(train.get_args()).current_dir(bench.path(""));
        let child = spawn(&mut command);
        Command::new("sh").args(["-c", &format!("kill -HUP {0}; kill -HUP {0}; true", child.id())]).assert().success();
        child.wait_with_output().unwrap().status
    };
    // The tests may themselves run under nohup.
    assert_eq!(hang_up(&["env", "--default-signal=HUP"], "--out run --steps 1000000").code(), Some(1));
    assert!(bench.tensors("run")["state/step"].to_i64().unwrap()[0] > 0);
    assert!(hang_up(&["nohup"], "--out kept --steps 20").success());
}

#[test]
fn a_resumed_run_keeps_its_network_and_its_sentinels() {
    let (bench, flags) = (Bench::new(), "--data pairs.jsonl --out run");
    let train = |more: &str| bench.train(MODEL, &format!("{flags} {more}"));
    train("--steps 1 --set activations=silu,linear --set extra_ids=3").streams();
    let gin = fs::read_to_string(bench.path("run/config.gin")).unwrap();
    train("--steps 2 --set activations=relu,linear").refuses(&["another --set", "mlp_activations"]);
    train("--steps 2").refuses(&["another --set", "mlp_activations"]);
    train("--steps 2 --set activations=silu,linear --set extra_ids=4").refuses(&["extra_ids = 3"]);
    assert_eq!(fs::read_to_string(bench.path("run/config.gin")).unwrap(), gin);
    train("--steps 2 --set activations=silu,linear --set extra_ids=3 --set context=600").streams();
}

#[test]
fn a_reset_optimizer_counts_from_its_own_start_across_a_resume() {
    let bench = Bench::new();
    let flags = "--data pairs.jsonl --reset-optimizer";
    let (_, said) = bench.train("t5-train-v11", &format!("{flags} --out whole --steps 4")).streams();
    assert!(said.contains("at step 7 with a fresh Adafactor, to end at step 11"), "{said}");
    for steps in [2, 4] {
        bench.train("t5-train-v11", &format!("{flags} --out parts --steps {steps}")).streams();
    }
    assert_same_bits(&bench, ["whole", "parts"]);
    assert!(fs::read_to_string(bench.path("parts/config.gin")).unwrap().ends_with("Adafactor.step_offset = 7\n"));
}

#[test]
fn a_loss_that_is_not_finite_leaves_the_last_good_checkpoint() {
    let bench = Bench::new();
    bench.train(MODEL, "--data pairs.jsonl --out run --steps 2").streams();
    let mut wild = bench.train(MODEL, "--data pairs.jsonl --out run --steps 50 --learning-rate 1e30");
    wild.refuses(&["not finite", "checkpoint_2 is the last good", "--learning-rate"]);
    assert_eq!(bench.tensors("run")["state/step"].to_i64().unwrap(), [2]);
}

#[test]
fn bad_input_is_refused_before_anything_is_written() {
    let bench = Bench::new();
    let good = r#"{"input": "in", "target": "is"}"#;
    bench.write("broken.jsonl", &format!("{good}\n\n{good}\n{{\"input\": \n{good}\n"));
    bench.write("lone.jsonl", &format!("{good}\n{{\"input\": \"in\"}}\n"));
    bench.write("sentinel.tsv", "input\ttarget\nin\tis\nin\t<extra_id_0>\n");
    fs::copy(fixture("t5-train-v11/batch.safetensors"), bench.path("ids.safetensors")).unwrap();
    let before = bench.names("");
    let cases: [(&str, &str, &[&str]); _] = [
        (MODEL, "--data broken.jsonl --steps 1", &["broken.jsonl", "line 4"]),
        (MODEL, "--data pairs.jsonl --eval lone.jsonl --steps 1", &["lone.jsonl", "line 2 has no target"]),
        (MODEL, "--data sentinel.tsv --steps 1", &["sentinel.tsv", "line 3"]),
        (MODEL, "--data absent.jsonl --steps 1", &["absent.jsonl"]),
        (MODEL, "--data ids.safetensors --steps 1", &["ids.safetensors", "row 0", "from 0 to 95"]),
        (MODEL, "--data pairs.jsonl --steps 3000000000", &["--steps"]),
        (MODEL, "--data pairs.jsonl --steps 1 --input-length 5000", &["context of 4096"]),
        (MODEL, "--data pairs.jsonl --steps 1 --quantize q8", &["f32", "--lora"]),
        ("t5-encoder", "--data pairs.jsonl --steps 1", &["no decoder"]),
        ("octo-old-readouts", "--data pairs.jsonl --steps 1", &["pairs.jsonl", "learns from demonstrations"]),
    ];
    for (fixture, flags, words) in cases {
        bench.train(fixture, flags).args(["--out", "run"]).refuses(words);
    }
    bench.train(MODEL, "--data pairs.jsonl --out run --dropout 1").assert().code(2);
    bench.train(MODEL, "--data pairs.jsonl --steps 1 --out .").refuses(&["not a run"]);
    assert_eq!(bench.names(""), before);
}

#[test]
fn only_the_same_run_is_resumed_and_the_model_is_never_written_to() {
    let bench = Bench::new();
    bench.write("other.csv", "input,target\nin,is\n");
    bench.train(MODEL, "--data pairs.jsonl --out run --steps 1").streams();
    bench.train(MODEL, "--data other.csv --out run --steps 2").refuses(&["other data"]);
    bench.train(MODEL, "--data pairs.jsonl --out run --steps 2 --seed 1").refuses(&["--seed"]);
    bench.train("t5-hf-umt5-bf16", "--data pairs.jsonl --out run --steps 2").refuses(&["another model"]);
    Command::from_std(bench.process(&bench.path("run"), "--data pairs.jsonl --out run --steps 2"))
        .refuses(&["model's own"]);
    edit(&bench.path("run/checkpoint_1/relume-position.json"), "\"version\": 2", "\"version\": 3");
    bench.train(MODEL, "--data pairs.jsonl --out run --steps 2").refuses(&["relume-position.json", "later release"]);
}

#[test]
fn a_run_with_a_position_of_version_1_goes_on_to_the_same_bits() {
    let bench = Bench::new();
    bench.train(MODEL, "--data pairs.jsonl --batch 3 --out whole --steps 3").streams();
    bench.train(MODEL, "--data pairs.jsonl --batch 3 --out run --steps 1").streams();
    let path = |step: u32| bench.path(&format!("run/checkpoint_{step}/relume-position.json"));
    let read = |step| serde_json::from_slice::<serde_json::Value>(&fs::read(path(step)).unwrap()).unwrap();

    let (mut old, new) = (serde_json::json!({"version": 1}), read(1));
    for key in ["examples_taken", "optimizer_reset_at", "keep"] {
        old[key] = new[key].clone();
    }
    for key in ["model_step", "model_fingerprint", "data_fingerprint", "corrupted_piece", "seed", "shuffle"] {
        old["identity"][key] = new["identity"][key].clone();
    }
    fs::write(path(1), old.to_string()).unwrap();

    bench.train(MODEL, "--data pairs.jsonl --batch 3 --out run --steps 3").streams();
    assert_same_bits(&bench, ["whole", "run"]);
    assert_eq!(read(3)["version"], 2);
}

#[test]
fn a_state_that_does_not_fit_the_settings_needs_a_reset() {
    let (bench, model) = (Bench::new(), copy_of("t5-train-v11"));
    edit(&model.path().join("config.gin"), "Adafactor.step_offset = 0", "Adafactor.beta1 = 0.9");
    let train =
        |flags: &str| Command::from_std(bench.process(model.path(), &format!("--data pairs.jsonl --out run {flags}")));
    train("--steps 1").refuses(&["/m is [1]", "--reset-optimizer"]);
    train("--steps 1 --reset-optimizer").streams();
    assert_eq!(bench.tensors("run")["state/param_states/token_embedder/embedding/m"].shape(), [160, 128]);
    train("--steps 2 --reset-optimizer").streams();
}
