//! Which graphs are lifted to RWKV-6, and that lifting changes nothing.

use std::fs;

use relume_formats::read_safetensors;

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

#[test]
fn the_lifted_and_the_interpreted_run_agree() {
    let [lifted, interpreted] = [&[][..], &["--interpret"]].map(|flags| {
        let scratch = tempfile::tempdir().unwrap();
        let (inputs, outputs) = (fixture(GRAPH).join("inputs.safetensors"), scratch.path().join("out"));
        relume("forward", model(GRAPH), flags).arg("--inputs").arg(inputs).arg("--outputs").arg(&outputs).text();
        read_safetensors(&outputs).unwrap()[0].1.to_f32()
    });
    assert!(lifted != interpreted, "both took the same path");
    assert!(lifted.iter().zip(interpreted).all(|(a, b)| (a - b).abs() < 1e-4));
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
