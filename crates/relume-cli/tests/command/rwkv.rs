//! Which graphs are lifted to an RWKV, that lifting changes nothing, and tuned states.

use std::fs;
use std::path::Path;

use relume_formats::{read_safetensors, write_safetensors};
use tempfile::TempDir;

use crate::support::*;

const GRAPH: &str = "rwkv6-ncnn-kclamp-fp16";

fn family_after(edits: &[(&str, &str)]) -> String {
    let copy = copy_of(GRAPH);
    edits.iter().for_each(|(from, to)| edit(&copy.path().join("rwkv6.param"), from, to));
    relume("inspect", &copy, &["--json"]).json()["family"].as_str().unwrap().into()
}

#[test]
fn only_the_exact_graph_is_lifted_whatever_its_names() {
    assert_eq!(family_after(&[("att_", "t"), ("ffn_1", "c"), ("mul_", "product")]), "rwkv6");
    for change in [
        ("att_2_sx 0=1", "att_2_sx 0=0"),
        ("att_1_time_decay 1=-1.0", "att_1_time_decay 1=-0.9"),
        ("ffn_0_sx_0 ffn_0_maa_k ffn_0_xk 0=2", "ffn_0_sx_0 ffn_0_maa_k ffn_0_xk 0=2 1=1"),
        ("att_1_mw att_1_mk att_1_mv", "att_1_mw att_1_mv att_1_mk"),
        ("state_0_out", "state_0_next"),
    ] {
        assert_eq!(family_after(&[change]), "graph", "{change:?}");
    }
}

fn logits(model: &Path, case: &str, flags: &[&str]) -> Vec<f32> {
    let scratch = TempDir::new().unwrap();
    let (inputs, outputs) = (fixture(case).join("inputs.safetensors"), scratch.path().join("out.safetensors"));
    relume("forward", model, flags).arg("--inputs").arg(inputs).arg("--outputs").arg(&outputs).text();
    read_safetensors(&outputs).unwrap()[0].1.to_f32()
}

/// The largest difference, as a share of the largest value.
fn distance(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max) / a.iter().fold(0.0, |most, a| a.abs().max(most))
}

#[test]
fn the_lifted_and_the_interpreted_run_agree() {
    for case in [GRAPH, "rwkv7-ncnn"] {
        let [lifted, interpreted] = [&[][..], &["--interpret"]].map(|flags| logits(&model(case), case, flags));
        assert!(lifted != interpreted, "both took the same path");
        assert!(lifted.iter().zip(interpreted).all(|(a, b)| (a - b).abs() < 1e-4));
    }
}

#[test]
fn an_rwkv7_graph_is_lifted_only_with_the_converters_constants_and_is_written_back_as_it_was() {
    let family = |model: &Path| relume("inspect", model, &["--json"]).json()["family"].take();
    let (source, out) = (model("rwkv7-ncnn"), TempDir::new().unwrap());
    relume("convert", &source, &["--to", "ncnn"]).arg(out.path()).text();
    for extension in ["param", "bin"] {
        let [original, written] = [source.join("rwkv7"), out.path().join("model.ncnn")]
            .map(|stem| fs::read(format!("{}.{extension}", stem.display())).unwrap());
        assert!(original == written, "the .{extension} differs");
    }

    for (from, to, expected) in
        [("v_first_", "first", "rwkv7"), ("=-0.606531", "=-0.6", "graph"), ("4=0 9=1", "4=0 9=0", "graph")]
    {
        let copy = copy_of("rwkv7-ncnn");
        edit(&copy.path().join("rwkv7.param"), from, to);
        assert_eq!(family(copy.path()), expected, "{from}");
    }

    // The first Normalize layer's scale stands just before the tag of an array of f16.
    let (copy, scale) = (copy_of("rwkv7-ncnn"), [1f32.to_le_bytes(), 0x0130_6b47u32.to_le_bytes()].concat());
    let mut bytes = fs::read(copy.path().join("rwkv7.bin")).unwrap();
    let place = bytes.windows(8).position(|window| window == scale).unwrap();
    bytes[place..place + 4].copy_from_slice(&0.5f32.to_le_bytes());
    fs::write(copy.path().join("rwkv7.bin"), bytes).unwrap();
    assert_eq!(family(copy.path()), "graph");
}

#[test]
fn rwkv7_stays_close_when_quantised() {
    let [float, quantised] =
        [&[][..], &["--quantize=q8"]].map(|flags| logits(&model("rwkv7-ncnn"), "rwkv7-ncnn", flags));
    assert!((1e-4..5e-2).contains(&distance(&float, &quantised)), "{}", distance(&float, &quantised));
}

#[test]
fn a_tuned_state_may_be_a_file_of_its_own_or_be_left_out() {
    for (case, format) in [("rwkv6-time-state", "hf"), ("rwkv7-time-state", "pytorch")] {
        let scratch = TempDir::new().unwrap();
        let [base, all, state] = ["base", "all.safetensors", "state.safetensors"].map(|name| scratch.path().join(name));
        relume("convert", model(case), &["--set=time_state=false", "--to", format]).arg(&base).text();
        relume("convert", model(case), &["--raw"]).arg(&all).text();
        let mut tensors = read_safetensors(&all).unwrap();
        tensors.retain(|(name, _)| name.ends_with("time_state"));
        let layout: Vec<_> = tensors.iter().map(|(name, it)| (name.clone(), it.dtype(), it.shape().to_vec())).collect();
        write_safetensors(&state, false, &layout, |index| Ok(tensors[index].1.clone())).unwrap();

        let tuned = logits(&model(case), case, &[]);
        assert!(distance(&tuned, &logits(&base, case, &[])) > 1e-2);
        assert_eq!(logits(&base, case, &["--time-state", state.to_str().unwrap()]), tuned);
        relume("run", &state, &["--tokens=5"]).refuses(&["not a model", "--time-state"]);
        relume("run", &base, &["--tokens=5", "--time-state"]).arg(&all).refuses(&["is not a tuned state"]);
        relume("run", model("llama-3-tied"), &["--tokens=5", "--time-state"]).arg(&state).refuses(&["has no place"]);
        relume("run", model("rwkv7-ncnn"), &["--tokens=5", "--time-state"]).arg(&state).refuses(&["graph"]);
    }
}

#[test]
fn the_clamp_of_a_pth_is_assumed_and_can_be_set() {
    let report = relume("inspect", model("rwkv6-pth"), &["--json"]).json();
    assert!(report["assumptions"][0].as_str().unwrap().contains("--set key_clamp=true"));
    let answer =
        |clamp| relume("run", model("rwkv6-pth"), &["--tokens=6,15,53", "--max-tokens=20", "--set", clamp]).text();
    assert_ne!(answer("key_clamp=true"), answer("key_clamp=false"));
}

#[test]
fn a_plain_vocabulary_is_found_and_a_stop_token_ends_the_answer() {
    let copy = copy_of(GRAPH);
    let lines = (1..133).map(|id| format!("{id} '{id:03} ' 4\n"));
    fs::write(copy.path().join("small_vocab.txt"), lines.collect::<String>()).unwrap();
    let answer = relume("run", &copy, &["129 042 120 122 030 063 076 092 ", "--set", "end_tokens=17"]).text();
    assert_eq!(answer, "099 022 132 \n");
}
