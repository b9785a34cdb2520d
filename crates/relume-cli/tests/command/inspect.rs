use std::fs;

use serde_json::json;

use crate::support::*;

#[test]
fn a_training_run_fits_one_screen() {
    let page = relume("inspect", model("t5-x-scanned"), &[]).text();
    for word in ["t5x", "umT5", "heads=2", "Adafactor", "step        9", "{key,query,value}", "--tokenizer"] {
        assert!(page.contains(word), "no {word} in:\n{page}");
    }
    assert!(page.lines().count() <= 45, "{page}");
}

#[test]
fn a_manifest_is_described_and_cannot_run() {
    let scratch = tempfile::tempdir().unwrap();
    let manifest = scratch.path().join("model-info.txt");
    fs::copy(model("t5-x-scanned").join("model-info.txt"), &manifest).unwrap();
    let [listed, stored] = [&manifest, &model("t5-x-scanned")].map(|path| relume("inspect", path, &["--json"]).json());
    assert_eq!(
        [&listed["family"], &listed["runnable"], &stored["runnable"]],
        [&json!("t5"), &json!(false), &json!(true)]
    );
    assert_eq!(listed["parameters"], stored["parameters"]);
    relume("run", &manifest, &["--tokens", "5"]).refuses(&["model-info.txt"]);
}

#[test]
fn stats_find_what_makes_a_run_fail() {
    let copy = copy_of("t5-mt5");
    let path = copy.path().join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let start = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: serde_json::Value = serde_json::from_slice(&bytes[8..start]).unwrap();
    let at = |name: &str| start + header[name]["data_offsets"][0].as_u64().unwrap() as usize;
    bytes[at("encoder.final_layer_norm.weight")..][..4].copy_from_slice(&[0x00, 0x7e, 0x00, 0x7c]);
    bytes[at("decoder.final_layer_norm.weight")..][..64].fill(0);
    fs::write(&path, bytes).unwrap();

    let expected = json!([
        "decoder.final_layer_norm.weight is all zero",
        "encoder.final_layer_norm.weight has 1 NaN",
        "encoder.final_layer_norm.weight has 1 infinite",
    ]);
    assert_eq!(relume("inspect", &copy, &["--stats", "--json"]).json()["findings"], expected);
    relume("run", &copy, &["--tokens", "5,1"]).refuses(&["NaN", "--stats"]);
}
