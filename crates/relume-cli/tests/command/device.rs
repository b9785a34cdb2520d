//! Choosing a device, and what is refused on one.

use std::io::{Write, stderr};

use assert_cmd::Command;
use serde_json::Value;

use crate::support::*;

const PROMPT: [&str; 5] = ["--tokens", "5,6,7", "--max-tokens", "2", "--json"];

fn devices() -> Vec<Value> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_relume"));
    command.args(["devices", "--json"]).json().as_array().unwrap().clone()
}

/// The best GPU. Without one, the test says that it is skipped, or fails if `RELUME_TEST_GPU` is set.
pub fn gpu() -> Option<Value> {
    let found = devices().into_iter().nth(1);
    if found.is_none() {
        assert!(std::env::var_os("RELUME_TEST_GPU").is_none(), "there is no GPU adapter");
        let cause = if cfg!(feature = "gpu") { "there is no GPU adapter" } else { "the feature gpu is off" };
        // Past the test harness, which hides what a passing test prints.
        let line = format!("skipped: {}, as {cause}\n", std::thread::current().name().unwrap());
        stderr().write_all(line.as_bytes()).unwrap();
    }
    found
}

fn run_on(device: &str) -> Command {
    let mut command = relume("run", model("llama-3-tied"), &PROMPT);
    // Or else Mesa complains on standard error, where there is no desktop.
    command.args(["--device", device]).env("XDG_RUNTIME_DIR", std::env::temp_dir());
    command
}

#[test]
fn the_processor_is_listed_first_and_gpus_by_number() {
    let names = Vec::from_iter(devices().iter().map(|info| info["device"].as_str().unwrap().to_owned()));
    assert_eq!(names[0], "cpu");
    assert!(names[1..].iter().enumerate().all(|(number, name)| *name == format!("gpu:{number}")), "{names:?}");
    run_on("tpu").assert().code(2);
}

#[test]
fn without_a_gpu_nothing_falls_back_to_the_processor() {
    let words = if cfg!(feature = "gpu") { "no GPU was found" } else { "--features gpu" };
    run_on("gpu").env("WGPU_BACKEND", "noop").refuses(&[words, "--device cpu"]);
}

#[test]
fn a_gpu_is_chosen_by_number_and_a_software_one_is_announced() {
    let Some(gpu) = gpu() else { return };
    let (answer, said) = run_on("gpu:0").streams();
    assert_eq!(serde_json::from_str::<Value>(&answer).unwrap()["tokens"], run_on("cpu").json()["tokens"]);
    assert_eq!(said.contains("software driver"), gpu["kind"] == "software", "{said}");
    run_on("gpu:99").refuses(&["gpu:99", "relume devices"]);
}

#[test]
fn interpreted_graphs_and_training_are_refused_by_name() {
    let words = &["interpreted ncnn graph", "--device cpu"];
    relume("run", model("rwkv6-ncnn-edited-op"), &PROMPT).args(["--device", "gpu"]).refuses(words);
    relume("bench", model("ncnn-pnnx-unet"), &["--device", "gpu"]).refuses(words);
    let flags = ["--data", "pairs.csv", "--out", "run", "--device", "gpu"];
    relume("train", model("t5-train-v11"), &flags).refuses(&["`relume train`", "gpu"]);
}
