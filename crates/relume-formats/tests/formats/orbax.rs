//! Orbax: its folders, its manifest, damage to each of its files, and writing.

use std::fs;
use std::path::Path;

use relume_formats::{AtomicFolder, Format, OpenOptions, write_orbax};
use relume_tensor::{Bytes, DType, Tensor};
use serde_json::json;

use crate::build::{self, floats};
use crate::fixtures::assert_sums;
use crate::support::*;

const STEPS: &str = "store-orbax-legacy-steps";
const DEEP: &str = "store-orbax-ocdbt-deep";
const TWO_PROCESSES: &str = "store-orbax-ocdbt-two-process";
const SHARDED: &str = "store-orbax-zarr3-sharded";

fn at(step: u64) -> OpenOptions {
    OpenOptions { step: Some(step), ..Default::default() }
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

/// A tree whose one leaf, `w`, is a zarr array with this header.
fn tree_of_one(key: &str, header: serde_json::Value) -> Scratch {
    let tree = Scratch::new();
    tree.write("checkpoint", build::msgpack(&json!({"w": "PLACEHOLDER://w"})));
    tree.write(format!("w/{key}"), header.to_string());
    tree
}

#[test]
fn a_run_opens_its_newest_finished_step() {
    let run = fixture(STEPS).join("model");
    let newest = open(&run);
    assert_sums(STEPS, &newest);
    assert_eq!((newest.step, &newest.steps[..]), (Some(10), &[9, 10][..]));
    assert_says(&newest.notes[0], "unfinished 20.orbax-checkpoint-tmp");
    assert_eq!(relume_formats::open(&run, &at(9)).unwrap().path, run.join("9/default"));
    assert_says(complaint_with(&run, &at(20)).unwrap(), "no step 20; its finished steps are 9, 10");
    assert_complains(run.join("20.orbax-checkpoint-tmp-1798194186475326"), "never finished");
}

#[test]
fn any_part_of_a_tree_means_that_tree() {
    assert_sums(TWO_PROCESSES, &open(fixture(TWO_PROCESSES).join("model")));
    let step = fixture(TWO_PROCESSES).join("model/50");
    for part in files(&step.join("state"))
        .into_iter()
        .chain(["", "state/ocdbt.process_1", "_CHECKPOINT_METADATA"].map(|part| step.join(part)))
    {
        let checkpoint = open(&part);
        assert_eq!((checkpoint.step, checkpoint.path), (Some(50), step.join("state")), "{part:?}");
    }
    let tree = fixture(SHARDED).join("model");
    assert_eq!(open(tree.join("params.mlp/~/linear_0.w/c/0/1")).path, tree);
}

#[test]
fn steps_named_like_t5xs_are_told_from_them() {
    for place in ["checkpoint_800", "checkpoint_800/default", "checkpoint_800/state", "000800/params"] {
        let run = Scratch::new();
        run.write(format!("{place}/checkpoint"), build::msgpack(&json!({"w": build::array(&[1], &[3.0])})));
        let checkpoint = open(run.root());
        assert_eq!(
            (checkpoint.format, checkpoint.step, values(&checkpoint, "w")),
            (Format::Orbax, Some(800), vec![3.0])
        );
    }
    let t5x = open(fixture("t5-orbax-ocdbt").join("model/checkpoint_3000/state"));
    assert!(t5x.format == Format::T5x && t5x.settings.gin.is_some() && t5x.get("state/step").unwrap().is_state);
}

#[test]
fn of_several_items_only_a_usual_one_is_chosen() {
    let step = Scratch::new();
    let add = |item: &str| step.write(format!("{item}/checkpoint"), build::msgpack(&json!({item: 1})));
    add("actor");
    add("critic");
    assert_complains(step.root(), r#"several Orbax trees ("actor", "critic")"#);
    add("default");
    assert_eq!(names(&open(step.root())), [("default", false)]);
}

#[test]
fn state_and_partitions_are_recognised() {
    let checkpoint = open(fixture(DEEP).join("model"));
    assert!(checkpoint.get("opt_state/0/mu/w").unwrap().is_state && !checkpoint.get("codes").unwrap().is_state);
    assert_eq!(checkpoint.get("codes").unwrap().partition, Some(vec![None, Some("y".into())]));
}

#[test]
fn metadata_alone_is_a_manifest_even_within_a_page() {
    let whole = open(fixture(TWO_PROCESSES).join("model"));
    let (folder, text) = (Scratch::new(), fs::read_to_string(whole.path.join("_METADATA")).unwrap());
    let pasted = folder.write("pasted.txt", format!("File size: 7 kB {{raw}}\n1 |\n{text} |\nFooter"));
    for path in [pasted, folder.write("_METADATA", &text), folder.root().into()] {
        let manifest = open(path);
        assert!(manifest.is_manifest() && manifest.tensors.iter().all(|tensor| tensor.shape.is_none()));
        assert_eq!(names(&manifest), names(&whole));
        assert_says(&manifest.problems[0], "holds no weights");
    }
    assert_complains(folder.write("_METADATA", &text[..text.len() / 2]), "cut short");
}

#[test]
fn a_missing_or_short_ocdbt_file_is_named() {
    let root_node = "100/state/d/0abb17b85574e3e80c5db16374f8e62f";
    let chunks = "100/state/ocdbt.process_1/d/377a395cde4dc5959c9f4c139337ec98";
    for name in ["100/state/manifest.ocdbt", root_node, chunks] {
        let run = Scratch::copy_of(TWO_PROCESSES);
        edit(&run.path(name), |bytes| bytes.truncate(20));
        assert_complains(run.root(), &format!("{name}: the file is cut short"));
        run.write(name, LFS_POINTER);
        assert_complains(run.root(), &format!("{name}: it is a Git LFS pointer"));
        fs::remove_file(run.path(name)).unwrap();
        assert_complains(run.root(), &format!("{name}: "));
        let checkpoint = open(run.root());
        assert_says([checkpoint.missing_data(), checkpoint.problems].concat().remove(0), "is missing");
    }
}

#[test]
fn a_bad_checksum_is_named() {
    let root_node = "100/state/d/0abb17b85574e3e80c5db16374f8e62f";
    for (case, name) in [(DEEP, "manifest.ocdbt"), (TWO_PROCESSES, root_node), (SHARDED, "codes/c/0/0")] {
        let tree = Scratch::copy_of(case);
        edit(&tree.path(name), |bytes| *bytes.iter_mut().nth_back(8).unwrap() ^= 1);
        assert_complains(tree.root(), &format!("{name}: its checksum does not match"));
    }
}

#[test]
fn a_missing_chunk_is_zeros_only_where_its_writer_left_zeros_out() {
    let run = Scratch::copy_of(STEPS);
    fs::remove_file(run.path("10/default/codes/0.1")).unwrap();
    assert_complains(run.root(), "codes/0.1: this chunk is missing");

    let tree = Scratch::copy_of(SHARDED);
    assert!(values(&open(tree.root()), "params/head.v2/bias").iter().all(|&value| value == 0.0));
    edit(&tree.path("_METADATA"), |text| {
        drop(text.splice(1..1, *br#""store_array_data_equal_to_fill_value": true, "#))
    });
    assert_complains(tree.root(), "this chunk is missing");
    fs::remove_file(tree.path("checkpoint")).unwrap();
    assert_complains(tree.root(), "checkpoint: the file that holds the tensors is missing");
}

#[test]
fn shards_may_overhang_and_start_with_their_index() {
    let bytes = json!([{"name": "bytes"}]);
    let header = |shape: u64, codec: &str| {
        let inner =
            json!({"chunk_shape": [2], "codecs": [{"name": codec}], "index_codecs": bytes, "index_location": "start"});
        json!({
            "zarr_format": 3, "node_type": "array", "data_type": "float32", "shape": [shape], "fill_value": 0.0,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [6]}},
            "chunk_key_encoding": {"name": "default"}, "codecs": [{"name": "sharding_indexed", "configuration": inner}],
        })
    };
    let tree = tree_of_one("zarr.json", header(5, "bytes"));
    let index = [56, 8, u64::MAX, u64::MAX, 48, 8].map(u64::to_le_bytes).concat();
    tree.write("w/c/0", [index, floats(&[5.0, 9.0, 1.0, 2.0])].concat());
    assert_eq!(values(&open(tree.root()), "w"), [1.0, 2.0, 0.0, 0.0, 5.0]);
    assert_complains(tree_of_one("zarr.json", header(5, "transpose")).root(), "not supported");
    assert_complains(tree_of_one("zarr.json", header(1 << 50, "bytes")).root(), "over 1048576 chunks");
}

#[test]
fn narrow_and_complex_types_are_read() {
    for (dtype, bytes, expected) in [
        ("float8_e4m3fn", vec![0x7e, 0x81], [448.0, -1.0 / 512.0]),
        ("float8_e5m2", vec![0x3c, 0xc2], [1.0, -3.0]),
        ("int4", vec![0x08, 0x07], [-8.0, 7.0]),
        ("<c8", floats(&[3.0, 4.0, 0.0, -2.0]), [5.0, 2.0]),
    ] {
        let tree = tree_of_one(
            ".zarray",
            json!({"zarr_format": 2, "order": "C", "dtype": dtype, "shape": [2], "chunks": [2]}),
        );
        tree.write("w/0", bytes);
        assert_eq!(values(&open(tree.root()), "w"), expected);
    }
}

#[test]
fn no_placeholder_leads_outside() {
    let tree = Scratch::new();
    tree.write("checkpoint", build::msgpack(&json!({"w": "PLACEHOLDER://../w"})));
    assert_complains(tree.root(), "leads outside");
}

#[test]
fn no_damage_behind_a_good_checksum_panics() {
    let tree = Scratch::copy_of(DEEP);
    let stored = fs::read(tree.path("manifest.ocdbt")).unwrap();
    let body = zstd::decode_all(&stored[14..stored.len() - 4]).unwrap();
    let rewrite = |body: &[u8]| {
        let sealed = [&stored[..4], &(body.len() as u64 + 18).to_le_bytes(), &[0, 0], body].concat();
        tree.write("manifest.ocdbt", [&sealed[..], &crc32c::crc32c(&sealed).to_le_bytes()].concat());
        complaint_with(tree.root(), &OpenOptions::default())
    };
    assert_eq!(rewrite(&body), None);
    for (at, byte) in (0..body.len()).flat_map(|at| [(at, 0), (at, 0xff)]) {
        rewrite(&[&body[..at], &[byte], &body[at + 1..]].concat());
    }
}

#[test]
fn a_written_tree_has_orbaxs_own_bytes() {
    let (original, folder) = (open(fixture("octo-15-wrist-goal-padded").join("model")), Scratch::new());
    let tensors: Vec<_> = original.tensors.iter().rev().collect();
    let names: Vec<_> = tensors.iter().map(|tensor| tensor.name.as_str()).collect();
    write_orbax(folder.root(), &names, |index| tensors[index].read()).unwrap();
    for name in ["_METADATA", "checkpoint"] {
        assert!(fs::read(folder.path(name)).unwrap() == fs::read(original.path.join(name)).unwrap(), "{name}");
    }

    let one = |_| Ok(Tensor::new(DType::U8, vec![], Bytes::new(vec![1u8])).unwrap());
    write_orbax(&folder.path("odd"), &["é's"], one).unwrap();
    assert_says(fs::read_to_string(folder.path("odd/_METADATA")).unwrap(), r#"{"(\"\u00e9's\",)": {"#);
    assert_says(write_orbax(&folder.path("twice"), &["a", "a/b"], one).unwrap_err(), "used twice");
}

#[test]
fn a_folder_appears_whole_and_replaces_only_its_like() {
    let scratch = Scratch::new();
    let write = |force, content: &[u8]| {
        let folder = AtomicFolder::create(&scratch.path("out"), force)?;
        folder.write("a", content)?;
        folder.commit()
    };
    AtomicFolder::create(&scratch.path("out"), false).unwrap().write("a", b"0").unwrap();
    assert_eq!(scratch.root().read_dir().unwrap().count(), 0);
    write(false, b"1").unwrap();
    assert_says(write(false, b"2").unwrap_err(), "`force`");
    write(true, b"3").unwrap();
    scratch.write("out/thesis.txt", "");
    assert_says(write(true, b"4").unwrap_err(), "thesis.txt");
    assert_eq!((fs::read(scratch.path("out/a")).unwrap(), files(scratch.root()).len()), (b"3".to_vec(), 2));
}

#[test]
fn a_step_needs_its_commit_mark_only_after_one_that_has_it() {
    for (prefix, item) in [("", "default"), ("checkpoint_", "state")] {
        for marked in ["", item] {
            let run = Scratch::new();
            for step in 1..=3 {
                run.write(format!("{prefix}{step}/{item}/checkpoint"), build::msgpack(&json!({"w": step})));
            }
            assert_eq!(open(run.root()).step, Some(3));
            run.write(format!("{prefix}2/{marked}/commit_success.txt"), "");
            let newest = open(run.root());
            assert_eq!((newest.step, &newest.steps[..]), (Some(2), &[1, 2][..]));
            assert_says(&newest.notes[0], "3 (no commit_success.txt)");
            assert_complains(run.path(format!("{prefix}3")), "never finished");
            assert_complains(run.path(format!("{prefix}3/{item}")), "never finished");
        }
    }
}

#[test]
fn a_trainers_work_folder_means_its_run() {
    let work = Scratch::new();
    work.write("config.json", "{}");
    for step in [10, 30] {
        let tree = json!({"collections": {"cache": 1}, "params": {"w": 2}, "step": step});
        work.write(format!("checkpoints/ckpt_{step}/default/checkpoint"), build::msgpack(&tree));
    }
    let newest = open(work.root());
    assert_eq!(
        (newest.step, names(&newest)),
        (Some(30), vec![("collections/cache", true), ("params/w", false), ("step", true)])
    );
    assert_eq!(relume_formats::open(work.root(), &at(10)).unwrap().step, Some(10));
}
