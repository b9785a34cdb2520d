//! Each checkpoint of `tests/fixtures` against what its own framework computed.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use assert_cmd::Command;
use relume_tensor::Tensor;
use serde_json::Value;

use crate::support::*;

struct Case {
    folder: PathBuf,
    facts: Value,
}

impl Case {
    fn having(file: &str) -> Vec<Self> {
        let folders = fixture("").read_dir().unwrap().map(|entry| entry.unwrap().path());
        let folders = folders.filter(|folder| folder.join("case.json").exists() && folder.join(file).exists());
        let cases: Vec<_> =
            folders.map(|folder| Self { facts: read_json(&folder.join("case.json")), folder }).collect();
        assert!(!cases.is_empty());
        cases
    }

    fn model(&self) -> PathBuf {
        self.folder.join(self.facts["model"].as_str().unwrap())
    }

    fn command(&self, command: &str, flags: &[&str]) -> Command {
        let mut process = relume(command, self.model(), flags);
        process
            .current_dir(&self.folder)
            .args(self.facts["args"].as_array().into_iter().flatten().map(|flag| flag.as_str().unwrap()));
        process
    }

    #[track_caller]
    fn check_outputs(&self, device: &str, isa: &str) {
        for (key, flags) in [("tolerance", &[][..]), ("exact_tolerance", &["--exact"])] {
            let Some(tolerance) = self.facts[key].as_f64() else { continue };
            let scratch = tempfile::tempdir().unwrap();
            let (inputs, outputs) = (self.folder.join("inputs.safetensors"), scratch.path().join("out"));
            let mut command = self.command("forward", flags);
            command
                .args(["--device", device])
                .env("RELUME_ISA", isa)
                .arg("--inputs")
                .arg(inputs)
                .arg("--outputs")
                .arg(&outputs)
                .text();
            let got = tensors(&outputs);
            for (name, expected) in tensors(&self.folder.join("expected.safetensors")) {
                assert_eq!(got[&name].shape(), expected.shape());
                let (got, expected) = (got[&name].to_f32(), expected.to_f32());
                let limit = tolerance as f32 * expected.iter().fold(1.0, |most, value| value.abs().max(most));
                let is_close = got.iter().zip(&expected).all(|(got, expected)| (got - expected).abs() <= limit);
                assert!(is_close, "{name} of {} on {device} {isa} {flags:?}", self.folder.display());
            }
        }
    }

    #[track_caller]
    fn check_greedy(&self, device: &str) {
        let (prompt, expected) = (self.facts["greedy"]["prompt"].to_string(), &self.facts["greedy"]["expected"]);
        let (prompt, length) = (prompt.trim_matches(['[', ']']), expected.as_array().unwrap().len().to_string());
        let flags =
            ["--tokens", prompt, "--max-tokens", &length, "--ignore-eos", "--exact", "--json", "--device", device];
        assert_eq!(&self.command("run", &flags).json()["tokens"], expected, "{}", self.folder.display());
    }
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn tensors(path: &Path) -> BTreeMap<String, Tensor> {
    relume_formats::read_safetensors(path).unwrap().into_iter().collect()
}

#[test]
fn outputs_match_on_every_instruction_set() {
    for case in Case::having("expected.safetensors") {
        ["portable", "avx2", "avx512"].iter().for_each(|isa| case.check_outputs("cpu", isa));
    }
}

#[test]
fn greedy_answers_match() {
    Case::having("").iter().filter(|case| case.facts["greedy"].is_object()).for_each(|case| case.check_greedy("cpu"));
}

#[test]
fn every_family_matches_on_a_gpu() {
    let Some(_) = crate::device::gpu() else { return };
    for case in Case::having("expected.safetensors") {
        if relume("inspect", case.model(), &["--json"]).json()["family"] != "graph" {
            case.check_outputs("gpu", "");
            if case.facts["greedy"].is_object() {
                case.check_greedy("gpu");
            }
        }
    }
}

#[test]
fn exported_weights_match() {
    for case in Case::having("weights.json") {
        let scratch = tempfile::tempdir().unwrap();
        relume("convert", case.model(), &["--raw"]).arg(scratch.path().join("out")).text();
        let (got, expected) = (tensors(&scratch.path().join("out")), read_json(&case.folder.join("weights.json")));
        assert_eq!(got.len(), expected.as_object().unwrap().len());
        for (name, tensor) in got {
            assert_eq!(expected[&name]["shape"], Value::from(tensor.shape()));
            let ramp: f64 = tensor.to_f32().iter().zip((1..8).cycle()).map(|(&v, i)| f64::from(v) * f64::from(i)).sum();
            assert!((ramp - expected[&name]["ramp"].as_f64().unwrap()).abs() <= 2e-4 * ramp.abs().max(1.0), "{name}");
        }
    }
}
