//! `act`, and the other commands on a policy.

use std::fs;
use std::path::Path;

use assert_cmd::Command;
use image::{Rgb, RgbImage};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

const DIFFUSION: &str = "octo-15-wrist-goal-padded";
const PROPRIO: &str = "octo-10-proprio-l1-goal";
const STATE: &str = "-0.5,1,0,0,0,0,0,0,0,0,0,0,0,2";

/// A working folder with `a.png`, `b.jpg`, and three frames in `episode/`.
fn pictures() -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::create_dir(folder.path().join("episode")).unwrap();
    for (name, seed) in ["a.png", "b.jpg", "episode/9.png", "episode/10.png", "episode/8.JPG"].into_iter().zip(1..) {
        let picture = RgbImage::from_fn(50, 40, |x, y| Rgb([x * seed, y * 5, x * y + seed].map(|value| value as u8)));
        picture.save(folder.path().join(name)).unwrap();
    }
    folder
}

fn act(model: impl AsRef<Path>, folder: &TempDir, flags: &str) -> Command {
    let mut command = relume("act", model, &flags.split(' ').collect::<Vec<_>>());
    command.current_dir(folder).with_tokenizer();
    command
}

fn change_json(path: &Path, change: impl FnOnce(&mut Value)) {
    let mut value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    change(&mut value);
    fs::write(path, value.to_string()).unwrap();
}

#[test]
fn a_chunk_is_a_table_or_json_and_follows_the_seed() {
    let folder = pictures();
    let flags = "--image a.png b.jpg wrist=a.png wrist=b.jpg --instruction cat --dataset short_arm";
    let run = |more: &str| act(model(DIFFUSION), &folder, &format!("{flags} {more}"));
    let (chunk, table) = (run("--seed 3 --json").json(), run("--seed 3").text());
    let rows: Vec<Vec<f64>> = serde_json::from_value(chunk["actions"].clone()).unwrap();
    assert_eq!((rows.len(), rows[0].len(), table.lines().count()), (3, 5, 4));
    assert!(table.lines().nth(3).unwrap().ends_with(&format!("{:.5}", rows[2][4] as f32)), "{table}");
    assert_ne!(run("--seed 4 --json").json(), chunk);
    assert_ne!(run("--seed 3 --json --goal-image a.png").json(), chunk);
}

#[test]
fn a_folder_is_an_episode_in_numeric_order() {
    let folder = pictures();
    fs::write(folder.path().join("state.csv"), format!("{STATE}\n").repeat(3)).unwrap();
    let flags = "--image episode --goal-image b.jpg --proprio state.csv --ensemble --plot plot.svg --json";
    let lines = act(model(PROPRIO), &folder, flags).text();
    let frames: Vec<_> =
        lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["frame"].clone()).collect();
    assert_eq!(frames, ["8.JPG", "9.png", "10.png"]);
    let plot = fs::read_to_string(folder.path().join("plot.svg")).unwrap();
    assert_eq!((plot.matches(r#"class="done""#).count(), plot.matches(r#"class="foreseen""#).count()), (14, 3 * 14));
    act(model(PROPRIO), &folder, flags).refuses(&["plot.svg", "--force"]);
}

#[test]
fn what_does_not_suit_the_policy_is_named() {
    let folder = pictures();
    let names = relume("inspect", model(DIFFUSION), &["--json"]).json()["policy"]["datasets"].clone();
    let names: Vec<_> = names.as_array().unwrap().iter().map(|name| name.as_str().unwrap()).collect();
    assert!(names.len() > 1);
    act(model(DIFFUSION), &folder, "--image a.png --instruction cat").refuses(&[&names[..], &["--dataset"]].concat());
    for (flags, words) in [
        ("--image a.png --instruction cat --dataset arm", &["no dataset \"arm\"", "short_arm"][..]),
        ("--image hand=a.png --instruction cat", &["no camera \"hand\"", "primary, wrist"]),
        ("--image a.png --goal-image hand=a.png", &["no camera \"hand\""]),
        ("--image a.png a.png wrist=a.png --instruction cat", &["primary has 2 frames and wrist has 1"]),
        ("--image a.png a.png a.png --instruction cat", &["up to 2 frames", "folder"]),
        ("--image a.png --dataset short_arm", &["instruction or a goal"]),
        ("--image episode --instruction cat --dataset short_arm --execute 4", &["from 1 to 3"]),
    ] {
        act(model(DIFFUSION), &folder, flags).refuses(words);
    }
    act(model(PROPRIO), &folder, "--image a.png --goal-image a.png").refuses(&["14 numbers", "--proprio"]);
    act(model(PROPRIO), &folder, "--image a.png --goal-image a.png --proprio 1,nan").refuses(&["\"nan\""]);
    act(model("t5-x-scanned"), &folder, "--image a.png").refuses(&["not a robot policy"]);
    relume("run", model(PROPRIO), &["--tokens", "1"]).refuses(&["relume act"]);
}

#[test]
fn an_unreadable_image_is_named() {
    let folder = pictures();
    for name in ["a.png", "b.jpg"] {
        let whole = fs::read(folder.path().join(name)).unwrap();
        fs::write(folder.path().join(name), &whole[..whole.len() * 9 / 10]).unwrap();
    }
    fs::write(folder.path().join("c.png"), "<html>").unwrap();
    for name in ["a.png", "b.jpg", "c.png", "absent.png"] {
        act(model(DIFFUSION), &folder, &format!("--image {name} --instruction cat")).refuses(&[&format!("{name}: ")]);
    }
}

#[test]
fn a_missing_statistic_is_named() {
    let (folder, flags) = (pictures(), format!("--image a.png --goal-image a.png --proprio {STATE}"));
    for (of, key) in [("action", "std"), ("proprio", "mean")] {
        let copy = copy_of(PROPRIO);
        let path = copy.path().join("dataset_statistics.json");
        change_json(&path, |statistics| drop(statistics[of].as_object_mut().unwrap().remove(key)));
        act(&copy, &folder, &flags).refuses(&["dataset_statistics.json", &format!("{of}.{key} is missing")]);
        change_json(&path, |statistics| statistics[of][key] = json!(["NaN"]));
        act(&copy, &folder, &flags).refuses(&[&format!("{of}.{key} is not a list of finite numbers")]);
        fs::remove_file(path).unwrap();
        act(&copy, &folder, &flags).refuses(&["dataset_statistics.json is missing"]);
    }
}

/// A copy of a fixture, with these keys added to its `config.json`, and with a `finetune_config.json` unless that is null.
fn tuned(name: &str, config: Value, finetune: Value) -> TempDir {
    let copy = copy_of(name);
    change_json(&copy.path().join("config.json"), |all| {
        all.as_object_mut().unwrap().extend(config.as_object().unwrap().clone())
    });
    if !finetune.is_null() {
        fs::write(copy.path().join("finetune_config.json"), finetune.to_string()).unwrap();
    }
    copy
}

fn scaled(normalization: &str) -> Value {
    json!({"dataset_kwargs": {"action_proprio_normalization_type": normalization}})
}

fn numbers(list: &Value) -> Vec<f64> {
    serde_json::from_value(list.clone()).unwrap()
}

#[test]
fn actions_are_in_the_units_that_training_recorded() {
    let folder = pictures();
    let skipped = json!({"dataset_kwargs": {"skip_norm": true}});
    for (name, flags, dataset, bounds) in [
        (DIFFUSION, "--dataset short_arm".into(), "/short_arm/action", ["p01", "p99"]),
        (PROPRIO, format!("--proprio {STATE}"), "/action", ["min", "max"]),
    ] {
        // The state is left as it is, so that only the scale of the actions differs.
        let action = |config, finetune| {
            let copy = tuned(name, config, finetune);
            let flags = format!("--image a.png --goal-image b.jpg --json {flags}");
            let unscaled_state =
                |all: &mut Value| all.get_mut("proprio").into_iter().for_each(|it| it["mask"] = json!(vec![false; 14]));
            change_json(&copy.path().join("dataset_statistics.json"), unscaled_state);
            numbers(&act(&copy, &folder, &flags).json()["action"])
        };
        let all: Value =
            serde_json::from_slice(&fs::read(model(name).join("dataset_statistics.json")).unwrap()).unwrap();
        let (statistics, raw) = (all.pointer(dataset).unwrap(), action(json!({}), skipped.clone()));
        let ([mean, std], [low, high]) =
            [["mean", "std"], bounds].map(|keys| keys.map(|key| numbers(&statistics[key]))).into();
        for (config, finetune, is_bounds) in [
            (json!({}), Value::Null, false),
            (scaled("bounds"), Value::Null, true),
            (scaled("normal"), scaled("bounds"), true),
            (scaled("bounds"), scaled("normal"), false),
            (scaled("bounds"), json!({"dataset_kwargs": {"name": "arm"}}), false),
        ] {
            for (i, got) in action(config, finetune.clone()).into_iter().enumerate() {
                let expected = match is_bounds {
                    _ if statistics["mask"][i] == false => raw[i],
                    true => (raw[i] + 1.0) * (high[i] - low[i]) / 2.0 + low[i],
                    false => raw[i] * std[i] + mean[i],
                };
                assert!((got - expected).abs() < 1e-5, "{name}, {finetune}: {got} is not {expected}");
            }
        }
    }
}

#[test]
fn the_crop_follows_the_augmentation() {
    let folder = pictures();
    let cropping = |low| json!({"augment_order": ["random_resized_crop"], "random_resized_crop": {"scale": [low, 1], "ratio": [0.9, 1.1]}});
    let unused = json!({"augment_order": ["random_hue"], "random_resized_crop": {"scale": [0.8, 1], "ratio": [1, 1]}});
    let augmented = |all: Value| json!({"frame_transform_kwargs": {"image_augment_kwargs": all}});
    let usual = augmented(json!({"primary": cropping(0.8)}));
    for (name, config, finetune, crops, is_assumed) in [
        (DIFFUSION, json!({}), Value::Null, json!([0.9, null]), true),
        (DIFFUSION, usual.clone(), scaled("normal"), json!([0.9, null]), false),
        (DIFFUSION, augmented(json!({})), Value::Null, json!([null, null]), false),
        (DIFFUSION, usual.clone(), augmented(json!({"primary": unused})), json!([null, null]), false),
        (DIFFUSION, usual.clone(), json!({"frame_transform_kwargs": {}}), json!([null, null]), false),
        (DIFFUSION, json!({}), augmented(cropping(0.5)), json!([0.75, 0.75]), false),
        (PROPRIO, usual.clone(), Value::Null, json!([null]), false),
    ] {
        let copy = tuned(name, config, finetune);
        let report = relume("inspect", &copy, &["--json"]).json();
        let found = Value::from_iter(
            report["policy"]["cameras"].as_array().unwrap().iter().map(|camera| camera["crop"].clone()),
        );
        assert_eq!((&found, report["assumptions"].to_string().contains("crop = true")), (&crops, is_assumed));
        assert_eq!(relume("inspect", &copy, &[]).text().contains("cropped to the middle"), !crops[0].is_null());
        let more = if name == PROPRIO { format!("--proprio {STATE}") } else { "--dataset short_arm".into() };
        let run =
            |flag: &str| act(&copy, &folder, &format!("--image a.png --goal-image b.jpg {more} --json{flag}")).json();
        assert_eq!(run("") == run(" --no-crop"), crops[0].is_null(), "{crops}");
    }
}

#[test]
fn a_fine_tunes_settings_are_converted_with_it_or_refused() {
    let (folder, copy) = (pictures(), tuned(DIFFUSION, json!({}), scaled("bounds")));
    let out = folder.path().join("out");
    relume("convert", &copy, &[out.to_str().unwrap(), "--to", "orbax"]).text();
    let run = |model: &Path| act(model, &folder, "--image a.png --goal-image b.jpg --dataset short_arm --json").json();
    assert!(run(&out) == run(copy.path()) && run(&out) != run(&model(DIFFUSION)));

    let mixed = json!({"dataset_kwargs": {"dataset_kwargs_list": [scaled("normal")["dataset_kwargs"], scaled("bounds")["dataset_kwargs"]]}});
    relume("bench", tuned(DIFFUSION, mixed, Value::Null).path(), &[]).refuses(&["differ", "--set normalization="]);
    relume("bench", tuned(DIFFUSION, json!({}), scaled("bounds_q99")).path(), &[]).refuses(&["bounds_q99"]);
    fs::write(copy.path().join("finetune_config.json"), "{").unwrap();
    relume("bench", &copy, &[]).refuses(&["finetune_config.json"]);
}

#[test]
fn an_action_is_never_nan() {
    let (folder, flags) = (pictures(), "--image a.png --goal-image a.png --dataset short_arm");
    for part in
        ["primary/SmallStem16_0/StdConv_1/kernel", "encoderblock_1/LayerNorm_0/scale", "reverse_network/Dense_1/bias"]
    {
        let copy = copy_of(DIFFUSION);
        let stored = relume_formats::open(&model(DIFFUSION), &Default::default()).unwrap();
        let tensor = stored.tensors.iter().find(|tensor| tensor.name.ends_with(part)).unwrap().read().unwrap();
        let path = copy.path().join("300000/default/checkpoint");
        let mut bytes = fs::read(&path).unwrap();
        let at = bytes.windows(16).position(|window| window == &tensor.bytes()[..16]).unwrap();
        bytes[at..at + 4].copy_from_slice(&f32::NAN.to_le_bytes());
        fs::write(path, bytes).unwrap();
        act(&copy, &folder, flags).refuses(&["NaN"]);
        act(&copy, &folder, &format!("{flags} --quantize q8")).refuses(&["NaN"]);
    }
}

#[test]
fn an_option_that_is_not_implemented_is_refused() {
    for (from, to, words) in [
        (
            r#""num_features": 24"#,
            r#""num_features": 24, "use_film": true"#,
            "encoder.use_film = true is not implemented",
        ),
        ("SmallStem16", "ResNet26", "is a ResNet26"),
        ("SmallStem16", "ResNet26FILM", "FiLM"),
        ("L1ActionHead", "UNetDDPMActionHead", "is a UNetDDPMActionHead"),
        (r#""obs_stack_keys""#, r#""use_token_learner": true, "obs_stack_keys""#, "use_token_learner = true"),
        (r#""mlp_dim": 56"#, r#""mlp_dim": 57"#, "MlpBlock_0/Dense_0/kernel is [32, 56]"),
    ] {
        let copy = copy_of(PROPRIO);
        edit(&copy.path().join("config.json"), from, to);
        relume("bench", &copy, &[]).refuses(&[words]);
    }
}

#[test]
fn inspect_shows_the_inputs_and_knows_a_manifest() {
    let page = relume("inspect", model(PROPRIO), &[]).text();
    for words in ["Octo 1.0", "camera primary: 32×48", "proprio: 14 numbers", "5 actions of 14 numbers"] {
        assert!(page.contains(words), "{words} is not in {page}");
    }
    let folder = TempDir::new().unwrap();
    fs::copy(model(DIFFUSION).join("300000/default/_METADATA"), folder.path().join("_METADATA")).unwrap();
    let report = relume("inspect", &folder, &["--json"]).json();
    assert_eq!(
        (&report["family"], &report["runnable"], &report["config"]["layers"]),
        (&json!("octo"), &json!(false), &json!(3))
    );
}

#[test]
fn init_writes_a_policy_that_runs_and_repeats_with_its_seed() {
    let folder = pictures();
    let config = folder.path().join("config.json");
    fs::write(&config, fs::read(model(DIFFUSION).join("config.json")).unwrap()).unwrap();
    let init = |out: &str, flags: &[&str]| {
        let mut command = relume("init", &config, flags);
        command.arg(folder.path().join(out));
        command
    };
    init("one", &[]).refuses(&["config.json", "resize_size"]);
    change_json(&config, |config| {
        config["model"]["task_tokenizers"] = json!({});
        config["dataset_kwargs"] = json!({"resize_size": {"primary": [48, 64], "wrist": [32, 32]}});
    });
    init("one", &["--to", "gguf"]).refuses(&["--to takes orbax"]);
    assert!(!folder.path().join("one").exists());

    let weights = |out: &str, flags: &[&str]| {
        init(out, flags).text();
        fs::read(folder.path().join(out).join("0/default/checkpoint")).unwrap()
    };
    let first = weights("one", &["--to", "orbax"]);
    assert!(first == weights("two", &[]) && first != weights("two", &["--seed", "1", "--force"]));
    init("one", &[]).refuses(&["--force"]);

    let fresh = folder.path().join("one");
    assert_eq!(
        act(&fresh, &folder, "--image a.png --goal-image b.jpg --json").json()["actions"][2].as_array().unwrap().len(),
        7
    );
    let figures = relume("bench", &fresh, &["--runs", "2", "--quantize", "q8", "--json"]).json();
    assert!(figures["latency_ms"].as_f64().unwrap() > 0.0 && figures["runs"] == 2);
}

#[test]
fn numbers_after_a_point_are_counted_unless_they_are_a_time() {
    let folder = pictures();
    for (name, frames) in
        [("counted", ["cam0.2.png", "cam0.9.png", "cam0.10.png"]), ("timed", ["1.125.png", "1.5.png", "10.0.png"])]
    {
        fs::create_dir(folder.path().join(name)).unwrap();
        for frame in frames {
            fs::copy(folder.path().join("a.png"), folder.path().join(name).join(frame)).unwrap();
        }
        let lines =
            act(model(DIFFUSION), &folder, &format!("--image {name} --instruction cat --dataset short_arm --json"))
                .text();
        let order: Vec<_> =
            lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["frame"].clone()).collect();
        assert_eq!(order, frames);
    }
}

#[test]
fn a_file_without_a_camera_after_one_with_is_said_to_be_the_primarys() {
    let flags = "--image wrist=a.png b.jpg --instruction cat --dataset short_arm";
    assert!(act(model(DIFFUSION), &pictures(), flags).streams().1.contains("b.jpg is the primary camera's"));
}

#[test]
fn statistics_must_cover_all_proprioception() {
    let copy = copy_of(PROPRIO);
    change_json(&copy.path().join("dataset_statistics.json"), |all| {
        all["proprio"] = json!({"mean": [0, 0], "std": [1, 1]})
    });
    let flags = format!("--image a.png --goal-image a.png --proprio {STATE}");
    act(&copy, &pictures(), &flags).refuses(&["proprio.mean", "2 numbers, and not 14"]);
}

#[test]
fn a_discrete_head_is_sampled_unless_its_temperature_is_zero() {
    let folder = pictures();
    let report = relume("inspect", model("octo-discrete"), &["--json"]).json();
    let dataset = report["policy"]["datasets"][0].as_str().map_or(String::new(), |name| format!(" --dataset {name}"));
    let run = |flags: &str| {
        act(model("octo-discrete"), &folder, &format!("--image a.png --goal-image b.jpg{dataset} --json {flags}"))
            .json()
    };
    assert_ne!(run("--seed 1"), run("--seed 2"));
    assert_eq!(run("--seed 1 --set temperature=0"), run("--seed 2 --set temperature=0.000001"));
    relume("bench", model(PROPRIO), &["--set", "temperature=0"]).refuses(&["temperature is for a discrete head"]);
}

#[test]
fn depth_is_a_grey_png_or_one_of_floats() {
    let (folder, policy) = (pictures(), model("octo-stacked-bins"));
    let page = relume("inspect", &policy, &[]).text();
    assert!(page.contains("camera depth_primary: 36×32, depth") && page.contains("3 of proprio, then 2 of joints"));
    let save = |name: &str, image: image::DynamicImage| image.save(folder.path().join(name)).unwrap();
    save("grey.png", image::ImageBuffer::from_pixel(9, 7, image::Luma([u16::MAX])).into());
    for (name, depth) in [("one.png", 1.0_f32), ("far.png", 300.0)] {
        save(name, image::RgbaImage::from_pixel(9, 7, image::Rgba(depth.to_le_bytes())).into());
    }
    let run = |more: &str| {
        act(&policy, &folder, &format!("--goal-image a.png --proprio 0,0,0,1,1 --json --image a.png wrist=b.jpg{more}"))
    };
    let [grey, one, far] = ["grey", "one", "far"].map(|name| run(&format!(" depth_primary={name}.png")).json());
    assert!(grey == one && one != far);
    run(" depth_primary=a.png").refuses(&["a.png", "takes depth"]);
    run("").refuses(&["depth_primary is missing"]);
}

#[test]
fn init_makes_every_encoder_and_head() {
    let folder = pictures();
    let spec = |name: &str, arguments: Value| json!({"name": name, "kwargs": arguments});
    let discrete = |token_per: &str| {
        let arguments = json!({"readout_key": "obs", "use_map": true, "action_horizon": 2, "token_per": token_per});
        spec("DiscreteActionHead", arguments)
    };
    for (encoder, head) in [
        (spec("PatchEncoder", json!({"patch_size": 8, "img_norm_type": "imagenet"})), discrete("action_horizon")),
        (spec("ViTResnet", json!({"width": 0.5, "num_layers": [1, 2]})), discrete("")),
        (spec("ViTResnet", json!({})), spec("MSEActionHead", json!({"readout_key": "obs", "action_horizon": 2}))),
    ] {
        let config = folder.path().join("config.json");
        fs::write(&config, fs::read(model("octo-discrete").join("config.json")).unwrap()).unwrap();
        change_json(&config, |config| {
            config["dataset_kwargs"] = json!({"resize_size": {"primary": [21, 16]}, "max_proprio_dim": {"arm": 2}});
            let model = &mut config["model"];
            model["observation_tokenizers"]["primary"]["kwargs"]["encoder"] = encoder;
            model["observation_tokenizers"]["arm"] = spec("LowdimObsTokenizer", json!({"obs_keys": ["arm"]}));
            (model["task_tokenizers"], model["heads"]["action"]) = (json!({}), head);
        });
        let fresh = folder.path().join("fresh");
        relume("init", &config, &["--force"]).arg(&fresh).text();
        let chunk = act(&fresh, &folder, "--image a.png --goal-image b.jpg --proprio 1,2 --json").json();
        assert_eq!(numbers(&chunk["actions"][1]).len(), 7);
    }
}
