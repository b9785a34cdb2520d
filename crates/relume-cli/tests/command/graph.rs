//! ncnn graphs that are interpreted.

use std::fs;

use assert_cmd::Command;
use image::RgbImage;
use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

/// A folder with `net.param`, whose one output is its input, and `a.png`, of two pixels side by side.
fn mirror() -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("net.param"), "7767517\n2 2\nInput in 0 1 x 0=4 1=2 2=3\nNoop n 1 1 x y\n").unwrap();
    RgbImage::from_raw(2, 1, vec![10, 20, 30, 50, 100, 230]).unwrap().save(folder.path().join("a.png")).unwrap();
    folder
}

fn forward(folder: &TempDir, flags: &str) -> Command {
    let mut command = relume("forward", folder.path(), &["--outputs", "out", "--force"]);
    command.args(flags.split(' ')).current_dir(folder.path());
    command
}

#[test]
fn an_image_becomes_planes() {
    let folder = mirror();
    for (flags, shape, expected) in [
        ("--inputs a.png", [3, 1, 2], &[10.0, 50.0, 20.0, 100.0, 30.0, 230.0][..]),
        ("--inputs x=a.png --channels bgr --mean 30,0,-10 --norm 1/4", [3, 1, 2], &[0.0, 50.0, 5.0, 25.0, 5.0, 15.0]),
        ("--inputs a.png --resize 1x1", [3, 1, 1], &[30.0, 60.0, 130.0]),
        ("--inputs a.png --resize 4x1 --channels grey", [1, 1, 4], &[18.15, 38.58, 79.44, 99.87]),
    ] {
        forward(&folder, flags).text();
        let (name, y) = relume_formats::read_safetensors(&folder.path().join("out")).unwrap().remove(0);
        assert_eq!((&*name, y.shape()), ("y", &shape[..]));
        assert!(y.to_f32().iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4), "{flags}: {:?}", y.to_f32());
    }
}

#[test]
fn wrong_inputs_are_named() {
    let folder = mirror();
    forward(&folder, "--inputs data=a.png").refuses(&["no input \"data\"", "it takes \"x\" (layer \"in\")"]);
    forward(&folder, "--inputs x=a.png --inputs x=a.png").refuses(&["\"x\" is given twice"]);
    forward(&folder, "--inputs a.png --mean 1,2").refuses(&["--mean has 2 values for 3 channels"]);
    forward(&folder, "--inputs a.png --resize 99999x99999").refuses(&["use --resize"]);
    assert!(!folder.path().join("out").exists());

    let tensors = fixture("ncnn-pnnx-unet/inputs.safetensors");
    let on = |name: &str, flags: &[&str]| {
        let mut command = relume("forward", model(name), flags);
        command.args(["--outputs", "out", "--inputs"]).arg(&tensors).current_dir(folder.path());
        command
    };
    on("ncnn-pnnx-speech", &[]).refuses(&["layer \"in1\" (Input) wants the input \"in1\""]);
    on("ncnn-pnnx-transformer", &[]).refuses(&["layer \"flatten_28\" (Reshape) is given \"3\" [48, ", "[48, 20]"]);
    on("ncnn-pnnx-unet", &["--mean", "1"]).refuses(&["apply to images"]);
    relume("run", model("ncnn-pnnx-unet"), &["--tokens", "1"]).refuses(&["use `relume forward`"]);
    relume("run", model("t5-mt5"), &["--tokens", "1", "--interpret"]).refuses(&["--interpret is for ncnn graphs"]);
}

#[test]
fn inspect_lists_blobs_and_layers() {
    let report = relume("inspect", mirror().path(), &["--json"]).json();
    let (x, y) = (json!({"name": "x", "shape": [3, 2, 4]}), json!({"name": "y", "shape": [3, 2, 4]}));
    assert_eq!(
        [&report["format"], &report["family"], &report["runnable"]],
        [&json!("ncnn"), &json!("graph"), &json!(true)]
    );
    assert_eq!(
        report["graph"],
        json!({"interpreted": true, "inputs": [x], "outputs": [y], "layers": {"Input": 1, "Noop": 1}})
    );

    for (name, way) in [("rwkv6-ncnn-kclamp-fp16", "lifted"), ("rwkv6-ncnn-edited-op", "interpreted")] {
        let page = relume("inspect", model(name), &[]).text();
        assert!([way, "logits [1, ", "Gemm×"].iter().all(|words| page.contains(words)), "{page}");
    }
}

#[test]
fn loading_names_every_unsupported_layer() {
    let folder = copy_of("ncnn-pnnx-unet");
    let graph = folder.path().join("unet.ncnn.param");
    edit(&graph, "Mish ", "Focus ");
    edit(&graph, "HardSwish ", "Rife ");
    relume("bench", &graph, &[]).refuses(&["Focus is not one of ncnn's own", "(layer \"mish_4\")", "Rife is not"]);
    let report = relume("inspect", &graph, &["--json"]).json();
    assert_eq!((report["runnable"].as_bool(), report["problems"].as_array().unwrap().len()), (Some(false), 2));
}

#[test]
fn bench_takes_a_shape_or_the_suggested_one() {
    let timings = relume("bench", model("ncnn-pnnx-unet"), &["--shape", "3,8,12", "--runs", "2", "--json"]).json();
    assert_eq!((&timings["shapes"], &timings["runs"]), (&json!([[3, 8, 12]]), &json!(2)));
    assert!(timings["latency_ms"].as_f64().unwrap() > 0.0);
    assert!(relume("bench", mirror().path(), &["--runs", "1"]).text().starts_with("[3, 2, 4] in"));
    relume("bench", model("ncnn-pnnx-unet"), &[]).refuses(&["--shape in0="]);
}

#[test]
fn an_interpreted_model_keeps_a_state_for_each_sequence() {
    let answer = |flags: &[&str]| {
        let mut command = relume("run", model("rwkv6-ncnn-kclamp-fp16"), flags);
        command.args(["--tokens", "129,42,120", "--max-tokens", "8", "--beams", "3", "--json"]).json()["tokens"].take()
    };
    assert_eq!(answer(&["--interpret"]), answer(&[]));

    let flags = ["--tokens", "59,8,12,18,33,50,29,60", "--set", "end_tokens=39", "--json"];
    assert_eq!(relume("run", model("rwkv6-ncnn-edited-op"), &flags).json()["tokens"], json!([44, 0, 39]));
}

#[test]
fn an_output_can_be_a_picture_again() {
    let folder = mirror();
    let flags = "--inputs a.png --outputs b.png --channels bgr --mean 30,0,-10 --norm 1/255";
    relume("forward", folder.path(), &flags.split(' ').collect::<Vec<_>>()).current_dir(&folder).text();
    let [before, after] = ["a.png", "b.png"].map(|name| image::open(folder.path().join(name)).unwrap());
    assert_eq!(before, after);
}

#[test]
fn a_folder_of_pictures_gives_classes_or_pictures() {
    let folder = mirror();
    let within = |name: &str| folder.path().join(name);
    fs::create_dir(within("photos")).unwrap();
    for (name, colour) in [("blue.png", [0, 10, 200]), ("red.png", [250, 0, 0])] {
        RgbImage::from_pixel(4, 2, colour.into()).save(within("photos").join(name)).unwrap();
    }
    let classifier = "7767517\n3 3\nInput in 0 1 x\nPooling p 1 1 x mean 0=1 4=1\nSoftmax s 1 1 mean y 0=0 1=1\n";
    fs::write(within("colour.param"), classifier).unwrap();
    fs::write(within("labels.txt"), "red\ngreen\nblue\n").unwrap();
    let run = |graph: &str, flags: &str| {
        relume("forward", graph, &["--inputs", "photos"]).args(flags.split(' ')).current_dir(&folder).text()
    };
    let printed = run("colour.param", "--top 1 --labels labels.txt --norm 1/255 --json");
    let best = |line: &str| {
        serde_json::from_str::<serde_json::Value>(line).unwrap()["outputs"][0]["classes"][0]["label"].take()
    };
    assert_eq!(Vec::from_iter(printed.lines().map(best)), ["blue", "red"], "{printed}");

    run("colour.param", "--blob mean --outputs means");
    let (name, mean) = relume_formats::read_safetensors(&within("means/red.safetensors")).unwrap().remove(0);
    assert_eq!((&*name, mean.to_f32()), ("mean", vec![250.0, 0.0, 0.0]));

    let mut copying = relume("forward", "net.param", &["--inputs=photos", "--outputs=copies/{}.png", "--norm=1/255"]);
    let (_, said) = copying.current_dir(&folder).streams();
    assert!(said.contains("the outputs of 2 pictures") && !said.contains(", 0 B"), "{said}");
    assert_eq!(image::open(within("copies/blue.png")).unwrap(), image::open(within("photos/blue.png")).unwrap());
}
