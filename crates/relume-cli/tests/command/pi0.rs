//! pi0 and pi0.5, from a robot's pictures to its actions, against openpi's own policy.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use assert_cmd::Command;
use relume_tensor::Tensor;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

const LORA: [&str; 6] = ["--set", "horizon=5", "--set", "lora_alpha=8", "--set", "expert_lora_alpha=3"];

fn tensors(path: &Path) -> BTreeMap<String, Tensor> {
    relume_formats::read_safetensors(path).unwrap().into_iter().collect()
}

#[track_caller]
fn assert_close(got: &[f32], expected: &[f32], tolerance: f32) {
    let limit = tolerance * expected.iter().fold(1.0, |most, value| value.abs().max(most));
    let error = got.iter().zip(expected).map(|(got, expected)| (got - expected).abs()).fold(0.0, f32::max);
    assert!(got.len() == expected.len() && error <= limit, "{error} is over {limit}");
}

/// One robot's request, as files and flags.
struct Request {
    folder: PathBuf,
    flags: Vec<String>,
    scratch: TempDir,
}

impl Request {
    fn new(robot: &str, cameras: [&str; 2], state: &[&str]) -> Self {
        let (folder, scratch) = (fixture("pi0-robots").join(robot), TempDir::new().unwrap());
        let sent = tensors(&folder.join("request.safetensors"));
        let preset: Value = serde_json::from_slice(&fs::read(folder.join("preset.json")).unwrap()).unwrap();
        let state = Vec::from_iter(state.iter().flat_map(|key| sent[*key].to_f32()).map(|value| value.to_string()));
        let mut flags = vec![format!("--instruction={}", preset["prompt"].as_str().unwrap())];
        flags.push(format!("--proprio={}", state.join(",")));
        for (camera, key) in ["base_0_rgb", "left_wrist_0_rgb"].into_iter().zip(cameras) {
            let (bytes, path) = (sent[key].bytes(), scratch.path().join(format!("{camera}.png")));
            let (width, height, rgb) = match *sent[key].shape() {
                [3, height, width] => {
                    (width, height, Vec::from_iter((0..bytes.len()).map(|at| bytes[at % 3 * height * width + at / 3])))
                }
                [height, width, _] => (width, height, bytes.to_vec()),
                _ => panic!("{key} is no picture"),
            };
            image::save_buffer(&path, &rgb, width as u32, height as u32, image::ColorType::Rgb8).unwrap();
            flags.push(format!("--image={camera}={}", path.display()));
        }
        Self { folder, flags, scratch }
    }

    fn droid() -> Self {
        let cameras = ["observation/exterior_image_1_left", "observation/wrist_image_left"];
        Self::new("droid", cameras, &["observation/joint_position", "observation/gripper_position"])
    }

    fn aloha() -> Self {
        Self::new("aloha", ["images/cam_high", "images/cam_left_wrist"], &["state"])
    }

    fn model(&self) -> PathBuf {
        self.folder.join("model")
    }

    fn act(&self, model: &Path, settings: &[&str]) -> Command {
        let mut command = relume("act", model, &["--json"]);
        command.args(&self.flags).args(settings.iter().flat_map(|setting| ["--set", setting]));
        command.arg("--tokenizer").arg(fixture("pi0-robots/tokenizer.model"));
        command
    }

    #[track_caller]
    fn check(&self, command: &mut Command) {
        let rows: Vec<Vec<f32>> = serde_json::from_value(command.json()["actions"].take()).unwrap();
        let expected = &tensors(&self.folder.join("expected.safetensors"))["robot_actions"];
        assert_eq!([rows.len(), rows[0].len()], expected.shape());
        assert_close(&rows.concat(), &expected.to_f32(), 5e-4);
    }

    /// The model, with its statistics edited.
    fn with_statistics(&self, change: impl Fn(&mut Value)) -> PathBuf {
        let out = self.scratch.path().join("edited");
        relume("convert", self.model(), &["--force"]).arg(&out).text();
        let path = out.join("assets/droid/norm_stats.json");
        let mut file: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        change(&mut file["norm_stats"]);
        fs::write(path, file.to_string()).unwrap();
        out
    }
}

#[test]
fn a_preset_gives_openpis_actions() {
    for (request, preset) in [(Request::droid(), "preset=pi05_droid"), (Request::aloha(), "preset=pi0_aloha")] {
        request.check(&mut request.act(&request.model(), &[preset]));
    }
}

#[test]
fn a_robot_can_be_described_in_a_file() {
    let request = Request::droid();
    let path = request.scratch.path().join("arm.json");
    let mut robot = json!({
        "cameras": { "base_0_rgb": "front", "left_wrist_0_rgb": "hand" },
        "state": { "joints": 7, "gripper": 1 },
        "actions": 8,
        "deltas": [],
    });
    let settings = [&format!("robot={}", path.display()), "horizon=15", "discrete_state=true"];
    fs::write(&path, robot.to_string()).unwrap();
    request.check(&mut request.act(&request.model(), &settings));
    request.act(&request.model(), &settings[..1]).refuses(&["nothing records the horizon, discrete_state"]);

    robot["deltas"] = json!([8]);
    fs::write(&path, robot.to_string()).unwrap();
    request.act(&request.model(), &settings).refuses(&["deltas has 8"]);
}

#[test]
fn what_is_not_known_is_asked_for() {
    let request = Request::droid();
    let refuses = |settings: &[&str], words: &[&str]| request.act(&request.model(), settings).refuses(words);
    refuses(&[], &["nothing records the robot, delta_actions", "--set preset=NAME (pi05_droid, "]);
    refuses(&["robot=droid", "delta_actions=false"], &["nothing records the horizon that"]);
    refuses(&["preset=pi0_droid"], &["is for a pi0, and this is a pi0.5"]);
    refuses(&["preset=pi05_droid", "asset_id=ur5"], &["no statistics of \"ur5\""]);
    refuses(&["robot=ur5"], &["no robot \"ur5\"", "droid, libero, aloha"]);
    let report = relume("inspect", request.model(), &["--json"]).json();
    assert_eq!((&report["family"], &report["runnable"]), (&json!("pi0"), &json!(true)));
    assert!(report["robot_problem"].as_str().unwrap().contains("nothing records the robot"));
}

#[test]
fn what_is_missing_is_named() {
    let (mut request, preset) = (Request::droid(), ["preset=pi05_droid"]);
    let edited = request.with_statistics(|all| all["actions"]["q99"] = Value::Null);
    request.act(&edited, &preset).refuses(&["norm_stats.json", "actions.q99 is missing"]);
    let edited = request.with_statistics(|all| all["state"]["q01"] = json!([0, 0]));
    request.act(&edited, &preset).refuses(&["state.q01 has 2 numbers, and the robot has 8"]);
    let edited = request.with_statistics(|all| all["actions"]["q99"][0] = json!(1e300));
    request.act(&edited, &preset).refuses(&["overflows"]);
    fs::remove_dir_all(edited.join("assets")).unwrap();
    request.act(&edited, &preset).refuses(&["assets/ID/norm_stats.json is missing"]);

    relume("act", request.model(), &["--set", preset[0]]).args(&request.flags).refuses(&["PaliGemma's tokenizer"]);
    let mut foreign = relume("act", request.model(), &["--set", preset[0]]);
    foreign.args(&request.flags).with_tokenizer().refuses(&["spiece.model", "another model's tokenizer"]);
    let wrist = request.flags.pop().unwrap();
    request.act(&request.model(), &preset).refuses(&["no image for the camera left_wrist_0_rgb"]);
    request.flags.push(wrist);
    request.flags[1] = "--proprio=1,2,3".into();
    request.act(&request.model(), &preset).refuses(&["takes 8 numbers", "was given 3"]);
}

#[test]
fn pi0_fast_is_refused_by_name() {
    let folder = TempDir::new().unwrap();
    let name = ["params/PaliGemma/llm/embedder/input_embedding"];
    let embedding = |_| Ok(Tensor::from_f32(vec![2, 2], vec![1.0; 4]));
    relume_formats::write_orbax(&folder.path().join("params"), &name, embedding).unwrap();
    relume("bench", folder.path(), &[]).refuses(&["pi0-FAST"]);
}

#[test]
fn training_is_refused_by_name() {
    let scratch = TempDir::new().unwrap();
    let mut train = relume("train", model("pi0-05-lora"), &["--out", "tuned", "--data"]);
    train.arg(fixture("octo-train-diffusion/batch.safetensors")).current_dir(&scratch).refuses(&["pi0", "only Octo"]);
}

#[test]
fn conversion_merges_lora_and_keeps_the_statistics() {
    let (case, scratch) = (fixture("pi0-05-lora"), TempDir::new().unwrap());
    let expected = tensors(&case.join("expected.safetensors"))["actions"].to_f32();
    for format in ["hf", "orbax"] {
        let (out, outputs) = (scratch.path().join(format), scratch.path().join(format!("{format}.safetensors")));
        relume("convert", case.join("model"), &["--to", format]).arg(&out).args(LORA).text();
        assert!(out.join("assets/physical-intelligence/libero/norm_stats.json").is_file());
        let mut forward = relume("forward", &out, &["--inputs"]);
        forward.arg(case.join("inputs.safetensors")).arg("--outputs").arg(&outputs).text();
        assert_close(&tensors(&outputs)["actions"].to_f32(), &expected, 5e-4);
        relume("diff", case.join("model"), &LORA).arg(&out).assert().success();
        // With the usual alphas it is another model.
        relume("diff", case.join("model"), &LORA[..2]).arg(&out).assert().failure();
    }
    let written = tensors(&scratch.path().join("hf/model.safetensors"));
    let vision = "paligemma_with_expert.paligemma.model.vision_tower.vision_model";
    assert_eq!(written[&format!("{vision}.embeddings.patch_embedding.weight")].shape()[1], 3);
    assert!(written.contains_key("paligemma_with_expert.gemma_expert.lm_head.weight"));
}

#[test]
fn a_conversion_remembers_its_preset() {
    let request = Request::aloha();
    let out = request.scratch.path().join("port");
    relume("convert", request.model(), &["--set", "preset=pi0_aloha"]).arg(&out).text();
    request.check(&mut request.act(&out, &[]));
}

#[test]
fn a_fresh_model_runs_in_every_precision() {
    let scratch = TempDir::new().unwrap();
    let [config, fresh, inputs] = ["config.json", "fresh", "inputs.safetensors"].map(|name| scratch.path().join(name));
    // A hidden width of 48 is padded to whole blocks, and equal counts of heads share one einsum.
    let sizes = json!({
        "model_type": "pi0", "image_size": 28, "vision_width": 32, "vision_layers": 1, "vision_heads": 2, "vision_hidden": 48,
        "vocabulary": 50, "width": 64, "hidden": 64, "expert_width": 32, "expert_hidden": 64, "layers": 2, "heads": 2,
        "key_value_heads": 2, "head_size": 16, "action_dim": 4, "horizon": 3,
    });
    fs::write(&config, sizes.to_string()).unwrap();
    relume("init", &config, &["--dtype", "bf16"]).arg(&fresh).text();
    assert!(fresh.join("params/_METADATA").is_file());
    let bytes = relume_tensor::Bytes::new(Vec::from_iter((0..28 * 28 * 3).map(|at| (at * 7) as u8)));
    let ids = relume_tensor::Bytes::new(vec![2u8, 9, 31]);
    let given = [
        ("observation/image_base_0_rgb", Tensor::new(relume_tensor::DType::U8, vec![1, 28, 28, 3], bytes).unwrap()),
        ("observation/proprio", Tensor::from_f32(vec![1, 4], vec![0.5; 4])),
        ("task/language_instruction/input_ids", Tensor::new(relume_tensor::DType::U8, vec![1, 3], ids).unwrap()),
    ];
    let layout = given.each_ref().map(|(name, tensor)| (name.to_string(), tensor.dtype(), tensor.shape().to_vec()));
    let file = relume_formats::write::TensorFile::named(&inputs).unwrap();
    file.write(&inputs, false, &layout, &mut |index| Ok(given[index].1.clone())).unwrap();
    let actions = |flags: &[&str]| {
        let outputs = scratch.path().join("outputs.safetensors");
        relume("forward", &fresh, flags)
            .arg("--inputs")
            .arg(&inputs)
            .arg("--outputs")
            .arg(&outputs)
            .arg("--force")
            .text();
        tensors(&outputs)["actions"].to_f32()
    };
    assert_close(&actions(&["--quantize", "q8"]), &actions(&[]), 0.02);
    assert_close(&actions(&["--quantize", "q4"]), &actions(&[]), 0.2);
    assert!(relume("bench", &fresh, &["--json", "--runs", "1"]).json()["latency_ms"].as_f64().unwrap() > 0.0);
}

#[test]
fn the_ports_heads_follow_from_a_given_head_size() {
    let port = TempDir::new().unwrap();
    relume("convert", model("pi0-05-lora"), &[]).arg(port.path()).text();
    let expected = relume("inspect", &port, &["--json"]).json()["config"].take();
    fs::remove_file(port.path().join("config.json")).unwrap();
    let report = relume("inspect", &port, &["--json", "--set", "head_size=16", "--set", "vision_heads=2"]).json();
    assert_eq!((&report["runnable"], &report["config"]), (&json!(true), &expected));
}
