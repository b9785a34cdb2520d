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

#[test]
fn a_tree_that_is_kept_below_a_model_is_not_taken_for_it() {
    let copy = copy_of("t5-mt5");
    fs::create_dir(copy.path().join("saved")).unwrap();
    fs::write(copy.path().join("saved/checkpoint"), b"\x81\xa1w\x01").unwrap();
    for path in [copy.path().to_owned(), copy.path().join("config.json")] {
        assert_eq!(relume("inspect", path, &["--json"]).json()["format"], "safetensors");
    }
}

#[test]
fn aggregated_leaves_may_be_four_bits_or_strings() {
    let scratch = tempfile::tempdir().unwrap();
    let tree = b"\x82\xa1w\xc7\x0c\x01\x93\x91\x02\xa4int4\xc4\x02\x0f\x07\xa1s\xc7\x0f\x01\x93\x91\x01\xa5str32\xc4\x04a\0\0\0";
    fs::write(scratch.path().join("checkpoint"), tree).unwrap();
    let listed = &relume("inspect", &scratch, &["--tensors", "--stats", "--json"]).json()["tensor_list"];
    assert_eq!((listed.as_array().unwrap().len(), &listed[0]["stats"]["min"]), (1, &json!(-1.0)));
}
