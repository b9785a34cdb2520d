//! Fine-tuning Octo.

use std::fs;
use std::path::Path;

use assert_cmd::Command;
use serde_json::{Value, json};

use crate::rlds;
use crate::support::*;
use crate::train::{Bench, column, steps};

/// It has one camera with goals, a T5 and a diffusion head.
const MODEL: &str = "octo-train-diffusion";
const DATA: &str = "--data arm --image-size 32x32";

fn with_dataset() -> Bench {
    let bench = Bench::new();
    rlds::write(&bench.path("arm"), &rlds::episodes(12));
    bench
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// The names of the tensors that two models share, and in which they differ.
fn changed(bench: &Bench, [before, after]: [&str; 2]) -> Vec<String> {
    let (before, after) = (bench.tensors(before), bench.tensors(after));
    after.into_iter().filter(|(name, own)| before[name].to_f32() != own.to_f32()).map(|(name, _)| name).collect()
}

#[test]
fn five_steps_are_those_of_octo() {
    for name in ["octo-train-diffusion", "octo-train-l1-head-only"] {
        let (bench, case) = (Bench::new(), fixture(name));
        let expected = read_json(&case.join("expected-train.json"));
        let assert_close = |got: &[f64], wanted: &[f64], what: &str| {
            let limit =
                expected["tolerance"].as_f64().unwrap() * wanted.iter().fold(1.0, |most, it| it.abs().max(most));
            let is_close = got.len() == wanted.len() && got.iter().zip(wanted).all(|(a, b)| (a - b).abs() <= limit);
            assert!(is_close, "{what} of {name}: {got:?} and {wanted:?}");
        };
        let flags: Vec<_> = expected["args"].as_array().unwrap().iter().map(|flag| flag.as_str().unwrap()).collect();
        let mut train = relume("train", model(name), &flags);
        train.args(["--json", "--data"]).arg(case.join("batch.safetensors")).arg("--out").arg(bench.path("run"));
        let losses: Vec<f64> = serde_json::from_value(expected["losses"].clone()).unwrap();
        assert_close(&column(&steps(&train.text()), "loss"), &losses, "the losses");

        let (inputs, outputs) = (case.join("inputs.safetensors"), bench.path("out.safetensors"));
        relume("forward", bench.path("run"), &["--inputs"]).arg(inputs).arg("--outputs").arg(&outputs).text();
        let got = relume_formats::read_safetensors(&outputs).unwrap();
        for (output, wanted) in relume_formats::read_safetensors(&case.join("trained.safetensors")).unwrap() {
            let own = &got.iter().find(|(own, _)| *own == output).unwrap().1;
            let [own, wanted] = [own, &wanted].map(|it| Vec::from_iter(it.to_f32().into_iter().map(f64::from)));
            assert_close(&own, &wanted, &output);
        }
    }
}

#[test]
fn it_learns_another_robot_from_pictures_and_words_and_then_acts_without_flags() {
    let bench = with_dataset();
    let flags = "--head l1 --horizon 1 --window 1 --modality language --augment=false --held-out 0.2 --out run";
    let more = "--steps 120 --batch 8 --learning-rate 0.003 --schedule cosine --dropout 0 --json";
    let (output, said) = bench.train(MODEL, &format!("{DATA} {flags} {more}")).streams();
    for words in ["start afresh", "map_head", "left out", "numbers [2] never move", "step 0: held-out loss"] {
        assert!(said.contains(words), "{words} is not in: {said}");
    }
    let evaluation = &steps(&output)[119]["evaluation"];
    assert!(evaluation["mean_loss"].as_f64().unwrap() < 0.3 && evaluation.get("exact_match").is_none(), "{evaluation}");
    assert!(bench.names("run/train").len() == 1 && bench.names("run/training_eval").len() == 1);
    let statistics = read_json(&bench.path("run/dataset_statistics.json"));
    assert_eq!(statistics["action"]["max"], json!([1.0, 20.0, 0.5]));
    let doubts =
        |flags: &[&str]| relume("eval", bench.path("run"), flags).arg("--data").arg(bench.path("arm")).streams().1;
    assert!(!doubts(&[]).contains("was trained on"));
    assert!(doubts(&["--held-out", "0.5"]).contains("was trained on 4 of these 6 episodes"));

    for (grey, instruction, wanted) in [(40, "on the", [-1.0, 10.0, 0.5]), (215, "ja in", [1.0, 20.0, 0.5])] {
        fs::write(bench.path("seen.png"), rlds::picture(grey)).unwrap();
        let mut act = relume("act", bench.path("run"), &["--json", "--instruction", instruction, "--image"]);
        let action: Vec<f64> = serde_json::from_value(act.arg(bench.path("seen.png")).json()["action"].take()).unwrap();
        let is_near = action.iter().zip(wanted).zip([0.3, 1.5, 1e-6]).all(|((a, b), limit)| (a - b).abs() < limit);
        assert!(is_near, "{action:?} and {wanted:?}");
    }
}

#[test]
fn only_the_chosen_part_learns_and_what_fits_is_kept() {
    let bench = with_dataset();
    let train = |model: &Path, flags: &str| {
        Command::from_std(bench.process(model, &format!("--data arm --steps 1 --batch 2 {flags}"))).streams().1
    };
    let added = "--camera primary=image --camera wrist=image --proprio-key state --head mse --image-size wrist=16x16";
    let said = train(&model(MODEL), &format!("{added} --learning-rate 0 --out base"));
    assert!(said.contains("observation_tokenizers_wrist") && said.contains("obs_proprio_projection"), "{said}");
    let (source, base) = (relume_formats::open(&model(MODEL), &Default::default()).unwrap(), bench.tensors("base"));
    for tensor in source.parameters().filter(|tensor| tensor.name.starts_with("octo_transformer")) {
        assert!(tensor.read().unwrap().to_f32() == base[&tensor.name].to_f32(), "{}", tensor.name);
    }

    let [full, head, mlp] = ["full", "head", "head-mlp"].map(|part| {
        let flags =
            format!("--camera primary=image --camera wrist=image --learning-rate 0.01 --train {part} --out {part}");
        assert!(!train(&bench.path("base"), &flags).contains("afresh"));
        changed(&bench, ["base", part])
    });
    let has = |names: &[String], part: &str| names.iter().any(|name| name.contains(part));
    assert!(has(&full, "observation_tokenizers_wrist") && has(&full, "proprio") && !has(&full, "hf_model"));
    assert!(has(&head, "Attention") && !has(&head, "octo_transformer"));
    assert!(has(&mlp, "MlpBlock") && !["probe", "Attention", "octo_transformer"].iter().any(|part| has(&mlp, part)));
}

#[test]
fn a_resumed_run_ends_with_the_same_bits() {
    let bench = with_dataset();
    for (name, flags) in [("full", "--dropout 0.1"), ("fixed", "--train head --augment=false --head discrete")] {
        let train = |out: &str, more: &str| bench.train(MODEL, &format!("--data arm --out {name}-{out} --json {more}"));
        let all = format!("{flags} --image-size 32x32 --steps 4 --batch 5 --save-every 2 --window 2");
        let whole = steps(&train("whole", &format!("{all} --threads 1")).text());
        train("cut", &all).text();
        fs::remove_dir_all(bench.path(&format!("{name}-cut/4"))).unwrap();
        train("cut", "--horizon 9").refuses(&["another --horizon"]);
        train("cut", "--instruction in").refuses(&["another --instruction"]);

        let resumed = steps(&train("cut", "--threads 3").text());
        assert_eq!(column(&resumed, "loss"), column(&whole[2..], "loss"));
        assert_eq!(resumed[1]["evaluation"], whole[3]["evaluation"]);
        assert!(changed(&bench, [&format!("{name}-whole"), &format!("{name}-cut")]).is_empty());
    }
}

#[test]
fn microbatches_add_up_to_the_batch() {
    let bench = with_dataset();
    let [whole, parts] = [100_000, 1].map(|tokens| {
        let flags =
            format!("{DATA} --steps 3 --batch 5 --dropout 0.1 --json --microbatch-tokens {tokens} --out {tokens}");
        column(&steps(&bench.train(MODEL, &flags).text()), "loss")
    });
    assert!(whole.iter().zip(&parts).all(|(a, b)| (a / b - 1.0).abs() < 1e-4), "{whole:?} and {parts:?}");
}

#[test]
fn bad_data_and_settings_are_refused_before_anything_is_written() {
    let bench = with_dataset();
    let damaged = |name: &str, damage: fn(&mut rlds::Episode)| {
        let mut episodes = rlds::episodes(4);
        damage(&mut episodes[2]);
        rlds::write(&bench.path(name), &episodes);
    };
    damaged("nan", |episode| episode.actions[4] = f32::NAN);
    damaged("unlike", |episode| episode.actions.push(0.0));
    damaged("cut", |_| ());
    let shard = bench.path("cut").join(rlds::SHARD);
    fs::write(&shard, fs::read(&shard).unwrap().split_last_chunk::<50>().unwrap().0).unwrap();

    let cases: [(&str, &[&str]); 11] = [
        ("--data nan", &["NaN", "episode 2"]),
        ("--data unlike", &["action"]),
        ("--data cut", &[rlds::SHARD]),
        ("--data arm --eval nan", &["NaN"]),
        ("--data arm --eval pairs.jsonl", &["pairs.jsonl"]),
        ("--data arm --held-out 1", &["no episode is left", "--held-out"]),
        ("--data arm --lora 4", &["--lora", "language models"]),
        ("--data arm --window 100", &["window"]),
        ("--data arm --image-size wrist=32x32", &["--image-size", "wrist"]),
        ("--data arm --instruction-key none --modality language", &["--instruction"]),
        ("--data arm --set max_action=2", &["max_action", "config.json"]),
    ];
    for (flags, words) in cases {
        bench.train(MODEL, flags).args(["--out", "run"]).refuses(words);
        assert!(!bench.path("run").exists(), "{flags}");
    }
    bench.train("t5-flax-v11", "--data pairs.jsonl --out run --horizon 2").refuses(&["--horizon", "robot policies"]);
}
