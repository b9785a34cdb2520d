//! Files as people really save them give what the clean file gives, or a message that names the doubt.

use std::fs;
use std::path::Path;

use image::codecs::jpeg::JpegEncoder;
use image::codecs::png::PngEncoder;
use image::{DynamicImage, GrayImage, ImageEncoder, Luma, Rgba, RgbaImage};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// What editors and shells make of a text.
fn savings(text: &str) -> [Vec<u8>; 5] {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
    let (little, big) = (utf16(u16::to_le_bytes), utf16(u16::to_be_bytes));
    [format!("\n{text}\n\n").into(), text.replace('\n', "\r\n").into(), windows.into(), little, big]
}

/// `result` is the same however `path` is saved.
#[track_caller]
fn assert_unmoved(path: &Path, result: impl Fn() -> String) {
    let (clean, text) = (result(), fs::read_to_string(path).unwrap());
    for (index, saved) in savings(&text).into_iter().enumerate() {
        fs::write(path, saved).unwrap();
        assert_eq!(result(), clean, "{path:?}, saving {index}");
    }
}

#[test]
fn configs_gin_and_graphs() {
    for (name, file) in [
        ("t5-mt5", "config.json"),
        ("t5-mt5", "generation_config.json"),
        ("t5-x-scanned", "config.gin"),
        ("t5-x-scanned", "model-info.txt"),
        ("phi-lowbit-asym-int5", "config.json"),
        ("phi-lowbit-asym-int5", "model.safetensors.index.json"),
        ("octo-mean-of-obs", "config.json"),
        ("octo-mean-of-obs", "dataset_statistics.json"),
        ("octo-mean-of-obs", "7/default/_METADATA"),
        ("ncnn-pnnx-speech", "speech.ncnn.param"),
    ] {
        let copy = copy_of(name);
        assert_unmoved(&copy.path().join(file), || relume("inspect", &copy, &["--tensors", "--json"]).text());
    }
}

#[test]
fn vocabularies_and_templates() {
    let (pieces, merges) = (json!({"h": 0, "i": 1, "hi": 2, "Ġ": 3, "Ċ": 4, "<s>": 5}), ["h i"]);
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    let whole = json!({"pre_tokenizer": bytes, "model": {"type": "BPE", "vocab": pieces, "merges": merges}});
    let config = json!({"bos_token": "<s>", "add_bos_token": true});
    let sets: [&[(&str, String)]; 3] = [
        &[("tokenizer.json", format!("{whole:#}")), ("tokenizer_config.json", format!("{config:#}"))],
        &[("vocab.json", format!("{pieces:#}")), ("merges.txt", "#version: 0.2\nh i\n".into())],
        &[("rwkv_vocab.txt", "1 'h' 1\n2 'hi' 2\n3 ' ' 1\n".into())],
    ];
    for files in sets {
        let copy = copy_of("llama-3-tied");
        files.iter().for_each(|(name, text)| fs::write(copy.path().join(name), text).unwrap());
        for (name, _) in files {
            assert_unmoved(&copy.path().join(name), || relume("embed", &copy, &["hi h hi"]).text());
        }
    }
    let copy = copy_of("llama-3-tied");
    fs::write(copy.path().join("tokenizer.json"), whole.to_string()).unwrap();
    let template = copy.path().join("chat_template.jinja");
    fs::write(&template, "{%- for m in messages %}\n{{ m.content }}\n{% endfor -%}").unwrap();
    assert_unmoved(&template, || {
        relume("run", &copy, &["hi", "--chat", "--json", "--max-tokens", "4"]).json()["tokens"].to_string()
    });
}

const ROWS: &str = "input,target\nkirja,talo\n\"talo, kirja\",hei\n";
const SPREADSHEETS: [&str; 4] = [
    "input;target\nkirja;talo\ntalo, kirja;hei\n",
    "INPUT,Target\nkirja,talo\n\"talo, kirja\",hei",
    "input,target,\n,,\nkirja,talo,\n\n\"talo, kirja\",hei,\n,,\n",
    "Sanat, 2024;\n;\nInput;Target\nkirja;talo\ntalo, kirja;hei\n",
];

#[test]
fn prompts_and_training_data() {
    let scratch = TempDir::new().unwrap();
    let (file, model) = (scratch.path().join("rows.csv"), model("t5-flax-v11"));
    let score = |input: &Path| {
        let mut command = relume("score", &model, &["--input"]);
        command.arg(input).with_tokenizer().write_stdin(fs::read(&file).unwrap()).text()
    };
    let train = || {
        let (out, mut command) = (TempDir::new().unwrap(), relume("train", &model, &["--steps", "1", "--json"]));
        command.with_tokenizer().args(["--batch", "2", "--data"]).arg(&file).arg("--out").arg(out.path().join("run"));
        command.json()["loss"].as_f64().unwrap()
    };
    fs::write(&file, ROWS).unwrap();
    let clean = (score(&file), train());
    for saved in savings(ROWS).into_iter().chain(SPREADSHEETS.map(Vec::from)) {
        fs::write(&file, &saved).unwrap();
        assert_eq!((score(&file), train()), clean, "{}", saved.escape_ascii());
    }
    fs::write(&file, ROWS).unwrap();
    assert_unmoved(&file, || score(Path::new("-")));
}

#[test]
fn what_could_be_read_two_ways_is_named() {
    let scratch = TempDir::new().unwrap();
    let utf32: Vec<_> = "\u{feff}text\na".chars().flat_map(|c| u32::from(c).to_le_bytes()).collect();
    let cases: [(&[u8], &str); 4] = [
        (b"text\np\xe4iv\xe4\n", "save it as UTF-8"),
        (b"t\0e\0x\0t\0\n\0a\0", "save it as UTF-8"),
        (&utf32, "save it as UTF-8"),
        (b"Prompt;Text\na;b\n", "more than one column"),
    ];
    for (content, words) in cases {
        fs::write(scratch.path().join("rows.csv"), content).unwrap();
        let mut command = relume("run", model("t5-flax-v11"), &["--input", "rows.csv"]);
        command.current_dir(&scratch).with_tokenizer().refuses(&["rows.csv", words]);
    }
    let mut act = relume("act", model("octo-10-proprio-l1-goal"), &["--image", "a.png", "--goal-image", "a.png"]);
    GrayImage::new(8, 8).save(scratch.path().join("a.png")).unwrap();
    act.current_dir(&scratch).args(["--proprio", "0,5;1,25"]).refuses(&["decimal commas"]);
}

#[test]
fn manifests_pasted_from_a_page() {
    let scratch = TempDir::new().unwrap();
    let path = scratch.path().join("pasted.txt");
    let listed = || {
        let report = relume("inspect", &path, &["--tensors", "--json"]).json();
        Value::from(["format", "family", "tensor_list"].map(|key| report[key].clone())).to_string()
    };
    for (name, file) in [
        ("t5-x-scanned", "model-info.txt"),
        ("octo-mean-of-obs", "7/default/_METADATA"),
        ("phi-lowbit-asym-int5", "load_keys.json"),
        ("ncnn-pnnx-speech", "speech.ncnn.param"),
    ] {
        let text = fs::read_to_string(model(name).join(file)).unwrap();
        fs::write(&path, &text).unwrap();
        let clean = listed();
        let page =
            format!("Models\nDatasets\n{file}\nraw\nhistory\n3 contributors\n26.2 kB\n{text}\nTerms · Privacy\n");
        fs::write(&path, page).unwrap();
        assert_eq!(listed(), clean, "{file}");
        assert_unmoved(&path, listed);
    }
}

#[test]
fn paths_with_spaces_and_accents() {
    let scratch = TempDir::new().unwrap();
    for name in ["t5-x-scanned", "t5-orbax-ocdbt", "phi-lowbit-asym-int5", "llama-gguf-q8-0", "rwkv6-ncnn-edited-op"] {
        let moved = scratch.path().join(format!("Mes modèles (a\u{308} 日本) #1 100% {name}"));
        fs::rename(copy_of(name), &moved).unwrap();
        let run = |model: &Path| relume("run", model, &["--tokens", "5,1", "--max-tokens", "3"]).text();
        assert_eq!(run(&moved), run(&model(name)));
    }
    let out = scratch.path().join("sortie d'été");
    relume("convert", model("t5-x-scanned"), &["--to", "t5x"]).with_tokenizer().arg(&out).text();
    relume("run", &out, &["kirja", "--max-tokens", "1"]).text();
}

/// The planes that a graph is given for a picture, and what is said meanwhile.
fn planes(picture: &[u8]) -> ((Vec<usize>, Vec<f32>), String) {
    let scratch = TempDir::new().unwrap();
    fs::write(scratch.path().join("net.param"), "7767517\n1 1\nInput in 0 1 x\n").unwrap();
    fs::write(scratch.path().join("a picture"), picture).unwrap();
    let mut forward = relume("forward", "net.param", &["--inputs", "x=a picture", "--outputs", "out"]);
    let said = forward.current_dir(&scratch).streams().1.split_once("wrote out").unwrap().0.to_owned();
    let (_, tensor) = relume_formats::read_safetensors(&scratch.path().join("out")).unwrap().remove(0);
    ((tensor.shape().to_vec(), tensor.to_f32()), said)
}

fn encoded(picture: &DynamicImage, is_jpeg: bool, orientation: u8) -> Vec<u8> {
    let exif = [&b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0"[..], &[orientation], &[0; 7]].concat();
    fn write(picture: &DynamicImage, mut encoder: impl ImageEncoder, exif: Vec<u8>) {
        encoder.set_exif_metadata(exif).unwrap();
        picture.write_with_encoder(encoder).unwrap();
    }
    let mut bytes = Vec::new();
    match is_jpeg {
        true => write(picture, JpegEncoder::new(&mut bytes), exif),
        false => write(picture, PngEncoder::new(&mut bytes), exif),
    }
    bytes
}

#[test]
fn pictures_that_are_grey_deep_transparent_or_turned() {
    let grey = DynamicImage::from(GrayImage::from_fn(3, 2, |x, y| Luma([(7 + 40 * x + 120 * y) as u8])));
    let clean = ((vec![3, 2, 3], [7., 47., 87., 127., 167., 207.].repeat(3)), String::new());
    let kinds: [DynamicImage; 6] = [
        grey.to_rgb8().into(),
        grey.to_luma16().into(),
        grey.to_rgb16().into(),
        grey.to_rgba8().into(),
        grey.to_luma_alpha16().into(),
        grey.clone(),
    ];
    kinds.iter().for_each(|kind| assert_eq!(planes(&encoded(kind, false, 1)), clean, "{:?}", kind.color()));
    for (stored, orientation) in [(grey.fliph(), 2), (grey.rotate180(), 3), (grey.rotate270(), 6), (grey.rotate90(), 8)]
    {
        assert_eq!(planes(&encoded(&stored, false, orientation)), clean, "orientation {orientation}");
    }
    // JPEG loses detail, so the clean result is its own pixels, turned.
    let upright = image::load_from_memory(&encoded(&grey, true, 1)).unwrap().rotate90();
    assert_eq!(planes(&encoded(&grey, true, 6)), planes(&encoded(&upright, false, 1)));

    let (pixels, said) = planes(&encoded(&RgbaImage::from_pixel(1, 1, Rgba([1, 2, 3, 0])).into(), false, 1));
    assert_eq!(pixels.1, [1., 2., 3.]);
    assert!(said.starts_with("warning: a picture: it has transparent pixels"), "{said}");
}
