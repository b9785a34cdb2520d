//! Whatever a writer is given, its reader gives back.

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use relume_diagnostic::Result;
use relume_formats::write::t5x::{self, Variable};
use relume_formats::write::{self, Entry, Next, Output};
use relume_tensor::{Bytes, DType, Tensor};
use serde_json::json;

use crate::support::*;

/// Any bits at all, NaNs among them.
fn tensors() -> impl Strategy<Value = Vec<Tensor>> {
    let dtype = prop::sample::select(vec![DType::F32, DType::F16, DType::BF16, DType::I32, DType::I8]);
    let tensor = (dtype, prop::collection::vec(1..6usize, 0..4)).prop_flat_map(|(dtype, shape)| {
        let bytes = prop::collection::vec(any::<u8>(), dtype.byte_count(&shape).unwrap());
        bytes.prop_map(move |bytes| Tensor::new(dtype, shape.clone(), Bytes::new(bytes)).unwrap())
    });
    prop::collection::vec(tensor, 1..12)
}

/// Every other one gets a zarr array.
fn variables(layout: &[Entry]) -> Vec<Variable> {
    let variable = |((name, dtype, shape), index): (Entry, usize)| Variable {
        name,
        dtype,
        axes: index.is_multiple_of(2).then(|| vec!["embed"; shape.len()]),
        shape,
    };
    layout.iter().cloned().zip(0..).map(variable).collect()
}

fn write_step(run: &Path, variables: &[Variable], next: &mut Next<'_>) -> Result<()> {
    let step = run.join(t5x::step_name(3));
    fs::create_dir(&step).unwrap();
    t5x::fill_step(&step, variables, next)
}

fn round_trip(tensors: &[Tensor], write: impl Fn(&Path, &[Entry], &mut Next<'_>) -> Result<()>) {
    let entry =
        |(tensor, n): (&Tensor, usize)| (format!("target/layer_{n}/w"), tensor.dtype(), tensor.shape().to_vec());
    let (layout, folder) = (tensors.iter().zip(0..).map(entry).collect::<Vec<_>>(), Scratch::new());
    write(folder.root(), &layout, &mut |index| Ok(tensors[index].clone())).unwrap();
    let written = open(folder.root());
    assert_eq!((written.tensors.len(), &written.problems[..]), (tensors.len(), &[][..]));
    for ((name, dtype, shape), tensor) in layout.iter().zip(tensors) {
        let read = written.get(name).unwrap().read().unwrap();
        assert_eq!((read.dtype(), read.shape(), &read.bytes()[..]), (*dtype, &shape[..], &tensor.bytes()[..]));
    }
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn every_container_keeps_every_bit(tensors in tensors(), shard in 1..800u64) {
        let header = json!({"general.architecture": "none"}).as_object().unwrap().clone();
        round_trip(&tensors, |folder, layout, next| write::transformers(folder, layout, shard, next));
        round_trip(&tensors, |folder, layout, next| write::pytorch(&folder.join("a.pth"), layout, next));
        round_trip(&tensors, |folder, layout, next| write::gguf(&folder.join("a.gguf"), &header, layout, next));
        round_trip(&tensors, |folder, layout, next| write::gguf_splits(folder, &header, layout, shard, next));
        round_trip(&tensors, |folder, layout, next| write_step(folder, &variables(layout), next));
        round_trip(&tensors, |folder, layout, next| {
            write::file(&folder.join("config.json"), br#"{"bigdl_transformers_low_bit": "sym_int4"}"#)?;
            write::ipex_low_bit(folder, layout, shard, next)
        });
    }
}

#[test]
fn a_gguf_header_keeps_its_values() {
    let header = json!({"text": "é", "whole": 7, "real": 1e-5, "flag": true, "ids": [3, -1], "words": ["a", ""]});
    let (folder, tensor) = (Scratch::new(), Tensor::from_f32(vec![1], vec![1.0]));
    let layout = [("w".into(), DType::F32, vec![1])];
    write::gguf(&folder.path("a.gguf"), header.as_object().unwrap(), &layout, &mut |_| Ok(tensor.clone())).unwrap();
    assert_eq!(open(folder.root()).settings.header.as_ref(), header.as_object());
}

#[test]
fn a_large_t5x_array_is_cut_along_its_longest_axis() {
    let (folder, shape) = (Scratch::new(), vec![3, 5_600_000]);
    let tensor = Tensor::from_f32(shape.clone(), (0..16_800_000).map(f32::from_bits).collect());
    let variables = variables(&[("target/w".into(), DType::F32, shape)]);
    write_step(folder.root(), &variables, &mut |_| Ok(tensor.clone())).unwrap();
    let stored = open(folder.root()).tensors.remove(0);
    assert_eq!(stored.chunks, Some(vec![3, 2_800_000]));
    assert!(stored.read().unwrap().bytes()[..] == tensor.bytes()[..]);
}

#[test]
fn an_output_has_no_name_until_it_is_committed() {
    let folder = Scratch::new();
    let path = folder.path("out.gguf");
    for (content, force) in [(b"old", false), (b"new", true)] {
        let output = Output::file(&path, force).unwrap();
        write::file(&output.temporary_path(), content).unwrap();
        assert_eq!(path.exists(), force);
        output.commit().unwrap();
    }
    assert_says(Output::file(&path, false).unwrap_err(), "`force`");
    drop(Output::folder(&folder.path("dropped"), false).unwrap());
    assert_eq!((fs::read(&path).unwrap(), folder.root().read_dir().unwrap().count()), (b"new".into(), 1));
}
