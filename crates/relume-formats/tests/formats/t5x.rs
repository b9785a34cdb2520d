use std::fs;

use proptest::prelude::*;
use relume_formats::OpenOptions;
use relume_tensor::DType;
use serde_json::{Value, json};

use crate::build::{array, floats, gzip, indices, msgpack, t5x_tree};
use crate::support::*;

fn spec(shape: &[usize], chunks: &[usize]) -> Value {
    let store = json!({"driver": "gcs", "bucket": "t5x-dummy-bucket", "path": "target.w/"});
    json!({"driver": "zarr", "dtype": "float32", "kvstore": store, "metadata": {"chunks": chunks, "shape": shape}})
}

fn header(shape: &[usize], chunks: &[usize], dtype: &str, compressor: Option<&str>) -> String {
    let compressor = compressor.map(|id| json!({"id": id}));
    json!({"zarr_format": 2, "order": "C", "shape": shape, "chunks": chunks, "dtype": dtype, "compressor": compressor})
        .to_string()
}

/// A step whose one array counts up from 0.
fn counting_step(shape: &[usize], chunks: &[usize], compressor: Option<&str>) -> Scratch {
    let step = Scratch::new();
    step.write("checkpoint", t5x_tree(json!({"w": spec(shape, chunks)})));
    step.write("target.w/.zarray", header(shape, chunks, "<f4", compressor));
    let grid: Vec<_> = shape.iter().zip(chunks).map(|(size, &chunk)| size.div_ceil(chunk)).collect();
    for cell in indices(&grid) {
        let element = |within: &Vec<usize>| {
            (0..shape.len()).try_fold(0, |flat, axis| {
                let index = cell[axis] * chunks[axis] + within[axis];
                (index < shape[axis]).then_some(flat * shape[axis] + index)
            })
        };
        let chunk: Vec<_> = indices(chunks).iter().map(|within| element(within).map_or(-1.0, |v| v as f32)).collect();
        let stored = match compressor {
            Some("gzip") => gzip(&floats(&chunk)),
            Some(_) => zstd::encode_all(&floats(&chunk)[..], 1).unwrap(),
            None => floats(&chunk),
        };
        let name = cell.iter().map(usize::to_string).collect::<Vec<_>>().join(".");
        step.write(format!("target.w/{}", if name.is_empty() { "0" } else { &name }), stored);
    }
    step
}

fn counting(count: usize) -> Vec<f32> {
    (0..count).map(|value| value as f32).collect()
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn any_chunk_grid_gives_c_order(
        axes in prop::collection::vec((0usize..6, 1usize..7), 0..4),
        compressor in prop::sample::select(&[None, Some("gzip"), Some("zstd")][..]),
    ) {
        let (shape, chunks): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
        let step = counting_step(&shape, &chunks, compressor);
        let checkpoint = open(step.root());
        prop_assert_eq!(values(&checkpoint, "target/w"), counting(shape.iter().product()));
        prop_assert_eq!(checkpoint.get("target/w").unwrap().chunks.as_ref(), Some(&chunks));
    }

    #[test]
    fn slices_are_the_whole_in_order(
        axes in prop::collection::vec((1usize..6, 1usize..7), 2..4),
        compressor in prop::sample::select(&[None, Some("zstd")][..]),
    ) {
        let (shape, chunks): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
        let (step, mut slices) = (counting_step(&shape, &chunks, compressor), Vec::new());
        open(step.root()).get("target/w").unwrap().for_each_slice(|index, slice| {
            assert_eq!((index, slice.shape()), (slices.len(), &shape[1..]));
            slices.push(slice.to_f32());
            Ok(())
        }).unwrap();
        prop_assert_eq!(slices.concat(), counting(shape.iter().product()));
    }
}

#[test]
fn an_array_on_huge_pages_survives_release() {
    let step = counting_step(&[600_000], &[300_000], Some("gzip"));
    let tensor = open(step.root()).get("target/w").unwrap().read().unwrap();
    tensor.bytes().release();
    assert!(tensor.to_f32() == counting(600_000));
}

#[test]
fn older_specs_and_version_2_are_read() {
    let step = Scratch::new();
    let metadata = json!({"dtype": "<u2", "shape": [2], "chunks": [2]});
    let spec = json!({"driver": "zarr", "kvstore": {"driver": "gfile"}, "path": "target.w", "metadata": metadata});
    let optimizer = json!({"state": {"param_states": {"a": null, "b": {}}}, "target": {"w": spec}});
    step.write("checkpoint", msgpack(&json!({"version": 2, "optimizer": optimizer})));
    step.write("target.w/.zarray", header(&[2], &[2], "<u2", None));
    step.write("target.w/0", [0x80, 0x3f, 0x00, 0xc0]);
    let checkpoint = open(step.root());
    assert_eq!(names(&checkpoint), [("target/w", false)]);
    assert_eq!(values(&checkpoint, "target/w"), [1.0, -2.0]);
}

#[test]
fn the_arrays_header_outranks_the_spec() {
    let step = counting_step(&[2], &[1], Some("gzip"));
    step.write("target.w/.zarray", header(&[2], &[2], "bfloat16", None));
    step.write("target.w/0", [0x80, 0x3f, 0x00, 0xc0]);
    let checkpoint = open(step.root());
    assert_eq!(checkpoint.get("target/w").unwrap().dtype, Some(DType::BF16));
    assert_eq!(values(&checkpoint, "target/w"), [1.0, -2.0]);
}

#[test]
fn sizes_are_checked_before_they_are_allocated() {
    let (huge, step) = ([1 << 25, 1 << 25], counting_step(&[1, 1], &[1, 1], Some("gzip")));
    step.write("checkpoint", t5x_tree(json!({"w": spec(&huge, &huge)})));
    step.write("target.w/.zarray", header(&huge, &huge, "<f4", Some("gzip")));
    assert_complains(step.root(), "0.0: this gzip chunk is cut short or damaged");
    step.write("target.w/.zarray", header(&huge, &[1, 1], "<f4", Some("gzip")));
    assert_complains(step.root(), "0.1: this chunk is missing");
}

#[test]
fn steps_are_compared_as_numbers_and_unfinished_ones_skipped() {
    let run = Scratch::new();
    for (folder, value) in [("998", 1.0), ("1000", 2.0), ("1002.tmp-1649942078", 3.0)] {
        run.write(format!("checkpoint_{folder}/checkpoint"), t5x_tree(json!({"w": array(&[1], &[value])})));
    }
    run.write("checkpoint_1004/target.w/0", "");
    let newest = open(run.root());
    assert_eq!(
        (newest.step, &newest.steps[..], values(&newest, "target/w")),
        (Some(1000), &[998, 1000][..], vec![2.0])
    );
    assert_says(&newest.notes[0], "checkpoint_1002.tmp-1649942078, checkpoint_1004");

    let at = |step| OpenOptions { step: Some(step), ..Default::default() };
    assert_eq!(values(&relume_formats::open(run.root(), &at(998)).unwrap(), "target/w"), [1.0]);
    assert_says(complaint_with(run.root(), &at(1002)).unwrap(), "no step 1002; its finished steps are 998, 1000");
    assert_says(complaint_with(&run.path("checkpoint_998"), &at(1000)).unwrap(), "it is step 998 and not 1000");
    assert_complains(run.path("checkpoint_1002.tmp-1649942078"), "never finished");

    run.write("checkpoint_2000/state/_METADATA", "{}");
    assert_complains(run.root(), "checkpoint_2000/state/_METADATA: its list of leaves is missing");
}

#[test]
fn a_renamed_step_knows_its_number() {
    let run = Scratch::copy_of("t5-x-scanned");
    fs::rename(run.path("checkpoint_9"), run.path("best")).unwrap();
    let checkpoint = open(run.path("best"));
    assert_eq!(checkpoint.step, Some(9));
    assert!(checkpoint.settings.gin.is_some());
}

#[test]
fn optimizer_state_need_not_be_on_disk() {
    let run = Scratch::copy_of("t5-x-scanned");
    fs::remove_dir_all(run.path("checkpoint_9/state.param_states.token_embedder.embedding.v")).unwrap();
    let checkpoint = open(run.root());
    let absent: Vec<_> = checkpoint.tensors.iter().filter(|tensor| !tensor.has_data()).collect();
    assert!(absent.len() == 1 && absent[0].is_state && absent[0].read().is_err());
    assert!(checkpoint.problems.is_empty() && checkpoint.missing_data().is_empty());
}

#[test]
fn missing_data_names_files_without_decoding() {
    let step = counting_step(&[4], &[2], Some("gzip"));
    step.write("target.w/1", LFS_POINTER);
    assert_says(&open(step.root()).missing_data()[0], "git lfs pull");
    fs::remove_file(step.path("target.w/0")).unwrap();
    assert_says(&open(step.root()).missing_data()[0], "0: this chunk is missing");
    assert!(open(step.root()).problems.is_empty());
}

#[test]
fn model_info_lists_what_the_checkpoint_holds_even_when_pasted() {
    let real = open(fixture("t5-x-scanned/model"));
    let embedding = real.get("target/token_embedder/embedding").unwrap();
    assert_eq!(embedding.partition, Some(vec![Some("model".into()), None]));

    let text = fs::read_to_string(fixture("t5-x-scanned/model/model-info.txt")).unwrap();
    let lines: Vec<_> = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    let folder = Scratch::new();
    folder.write("config.gin", "T5Config.emb_dim = 24");
    let pasted = folder.write("notes", format!("Variable names\r\n0998a82\r\n{} |", lines.join("\r\n")));
    for path in [pasted, folder.write("model-info.txt", &text), folder.root().into()] {
        let manifest = open(path);
        assert!(manifest.is_manifest() && manifest.settings.gin.is_some());
        assert_says(&manifest.problems[0], "holds no weights");
        assert_eq!(manifest.tensors.len(), real.tensors.len());
        for listed in &manifest.tensors {
            let stored = real.get(&listed.name).unwrap();
            assert_eq!((&listed.shape, listed.is_state), (&stored.shape, stored.is_state));
            assert!(listed.partition == stored.partition && !listed.has_data() && listed.read().is_err());
        }
    }
    assert_complains(folder.write("short", lines[1..].join("\n")), "but the lines above list");
}

#[test]
fn model_info_may_have_partition_specs_and_empty_leaves() {
    let text = "Variable w size 6 shape (2, 3) partition spec PartitionSpec(('data', 'model'),)\n\
                Total number of parameters: 6\n\nVariable param_states/w None\n";
    let folder = Scratch::new();
    let manifest = open(folder.write("model-info.txt", text));
    assert_eq!(names(&manifest), [("target/w", false)]);
    assert_eq!(manifest.tensors[0].partition, Some(vec![Some("data+model".into()), None]));
}
