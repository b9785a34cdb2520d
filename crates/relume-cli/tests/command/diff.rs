use std::fs;
use std::path::Path;

use relume_tensor::Tensor;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// The run `t5-orbax-ocdbt` as transformers' folder, after a converter with these faults.
fn converted(spoil: impl Fn(&mut Vec<(String, Tensor)>)) -> TempDir {
    let folder = TempDir::new().unwrap();
    relume("convert", model("t5-orbax-ocdbt"), &[]).arg(folder.path()).text();
    let path = folder.path().join("model.safetensors");
    let mut tensors = relume_formats::read_safetensors(&path).unwrap();
    spoil(&mut tensors);
    let layout: Vec<_> = tensors.iter().map(|(name, t)| (name.clone(), t.dtype(), t.shape().to_vec())).collect();
    relume_formats::write_safetensors(&path, true, &layout, |index| Ok(tensors[index].1.clone())).unwrap();
    folder
}

fn change(tensors: &mut [(String, Tensor)], end: &str, how: impl Fn(&Tensor) -> Tensor) {
    let (_, tensor) = tensors.iter_mut().find(|(name, _)| name.ends_with(end)).unwrap();
    *tensor = how(tensor);
}

fn shifted(tensor: &Tensor, by: f32) -> Tensor {
    Tensor::from_f32(tensor.shape().to_vec(), tensor.to_f32().iter().map(|value| value + by).collect())
}

fn differences(other: impl AsRef<Path>) -> Value {
    let outcome = relume("diff", model("t5-orbax-ocdbt"), &["--json"]).arg(other.as_ref()).assert().code(1);
    serde_json::from_slice(&outcome.get_output().stdout).unwrap()
}

#[test]
fn wrong_layouts_are_named_across_formats_with_the_worst_first() {
    let reversed = |tensor: &Tensor| tensor.gather_rows((0..tensor.shape()[0]).rev());
    let found = differences(converted(|tensors| {
        change(tensors, "encoder.final_layer_norm.weight", |tensor| shifted(tensor, 1e-3));
        change(tensors, "shared.weight", reversed);
        change(tensors, "decoder.block.0.layer.2.DenseReluDense.wo.weight", Tensor::turned);
        change(tensors, "decoder.block.0.layer.1.EncDecAttention.k.weight", |tensor| {
            reversed(&tensor.turned()).turned()
        });
    }));
    let tensors = found["tensors"].as_array().unwrap();
    let hint =
        |end: &str| &tensors.iter().find(|tensor| tensor["names"][0].as_str().unwrap().ends_with(end)).unwrap()["hint"];
    assert_eq!(hint("wo/kernel"), "one is the other's transpose");
    assert_eq!(hint("embedding"), "a permutation of the same rows");
    assert_eq!(hint("key/kernel"), "a permutation of the same columns");
    let last = tensors.last().unwrap();
    assert_eq!(last["names"], json!(["target/encoder/encoder_norm/scale", "encoder.final_layer_norm.weight"]));
    assert_eq!((&tensors[0]["error"], &last["hint"]), (&Value::Null, &Value::Null));
}

#[test]
fn the_tolerance_bounds_errors_but_never_a_nan() {
    for (by, tolerance, code) in [(1e-3, "2e-3", 0), (1e-3, "1e-4", 1), (f32::NAN, "inf", 1)] {
        let folder = converted(|tensors| change(tensors, "final_layer_norm.weight", |tensor| shifted(tensor, by)));
        relume("diff", model("t5-orbax-ocdbt"), &["--tolerance", tolerance]).arg(folder.path()).assert().code(code);
    }
}

#[test]
fn settings_and_lone_tensors_count_and_names_stay_text() {
    let folder = converted(|tensors| {
        let (_, tensor) =
            tensors.remove(tensors.iter().position(|(name, _)| name == "decoder.final_layer_norm.weight").unwrap());
        tensors.push(("\u{1b}[2Jstray".into(), tensor));
    });
    edit(&folder.path().join("config.json"), "distance\": 128", "distance\": 64");
    let found = differences(&folder);
    assert_eq!(found["config"], json!([{"field": "max_distance", "values": [128, 64], "changes_outputs": true}]));
    assert_eq!(
        (&found["only_in_a"], &found["only_in_b"]),
        (&json!(["target/decoder/decoder_norm/scale"]), &json!(["\u{1b}[2Jstray"]))
    );
    let shown = relume("diff", model("t5-orbax-ocdbt"), &[]).arg(folder.path()).output().unwrap().stdout;
    assert!(String::from_utf8(shown).unwrap().contains("\\u001b[2Jstray"));
    assert_eq!(differences(model("rwkv6-pth"))["config"][0]["values"], json!(["t5", "rwkv6"]));
}

#[test]
fn a_page_holds_its_data_and_no_name_can_end_it() {
    let folder = converted(|tensors| tensors.push(("</script><img src=x>".into(), tensors[0].1.clone())));
    let path = folder.path().join("page.html");
    relume("inspect", &folder, &["--html"]).arg(&path).text();
    let page = fs::read_to_string(&path).unwrap();
    let data = page.split_once("application/json\">").unwrap().1.split_once("</script>").unwrap().0;
    let data: Value = serde_json::from_str(data).unwrap();
    let (first, last) = (&data["tensors"][0], data["tensors"].as_array().unwrap().last().unwrap());
    assert_eq!(last["name"], "</script><img src=x>");
    let sizes = |list: &Value| list.as_array().unwrap().iter().map(|size| size.as_u64().unwrap()).collect::<Vec<_>>();
    assert_eq!(sizes(&first["values"]["counts"]).iter().sum::<u64>(), sizes(&first["shape"]).iter().product::<u64>());

    relume("inspect", &folder, &["--html"]).arg(&path).refuses(&["--force"]);
    relume("inspect", &folder, &["--force", "--html"]).arg(folder.path().join("config.json")).refuses(&["part of"]);
}

#[test]
fn a_head_with_the_scale_folded_in_equals_its_source() {
    let (source, out) = (converted(|_| ()), TempDir::new().unwrap());
    edit(&source.path().join("config.json"), "embeddings\": false", "embeddings\": true");
    assert!(relume("convert", &source, &[]).arg(out.path()).streams().1.contains("folded"));
    relume("diff", &source, &[]).arg(out.path()).text();
    relume("diff", &out, &[]).arg(source.path()).text();
    assert_eq!(differences(&source)["equal"], false);
}

#[test]
fn a_policys_statistics_count_and_their_sample_sizes_do_not() {
    let (case, copy) = ("octo-10-proprio-l1-goal", copy_of("octo-10-proprio-l1-goal"));
    let path = copy.path().join("dataset_statistics.json");
    let mut statistics: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    statistics["num_transitions"] = 7.into();
    fs::write(&path, statistics.to_string()).unwrap();
    relume("diff", model(case), &[]).arg(copy.path()).text();
    statistics["action"]["mean"][0] = 9.into();
    fs::write(&path, statistics.to_string()).unwrap();
    let outcome = relume("diff", model(case), &["--json"]).arg(copy.path()).assert().code(1);
    let found: Value = serde_json::from_slice(&outcome.get_output().stdout).unwrap();
    assert_eq!(found["config"][0]["field"], "dataset_statistics.action.mean");
}
