//! Checkpoints that the frameworks wrote, against the sums that the frameworks computed.

use std::fs;

use relume_formats::{Checkpoint, Format};
use serde_json::{Map, Value};

use crate::support::{fixture, open};

pub const CASES: [(&str, Format, &str); 11] = [
    ("t5-x-scanned", Format::T5x, "version 3, gzip chunks"),
    ("t5-orbax-ocdbt", Format::T5x, "through Orbax: zarr v2 in OCDBT"),
    ("store-orbax-ocdbt-deep", Format::Orbax, "aggregate file, zarr v2 in OCDBT"),
    ("store-orbax-zarr3-sharded", Format::Orbax, "aggregate file, zarr v3"),
    ("t5-hf-umt5-bf16", Format::Safetensors, ""),
    ("t5-hf-v10-bin", Format::Pytorch, ""),
    ("t5-flax-v11", Format::Flax, ""),
    ("phi-gguf-fused", Format::Gguf, "version 3"),
    ("llama-gguf-q8-0", Format::Gguf, "version 3"),
    ("phi-lowbit-asym-int5", Format::IpexLowBit, "asym_int5, 3 shards"),
    ("llama-lowbit-qwen2-sym-int8", Format::IpexLowBit, "sym_int8"),
];

#[test]
fn every_tensor_has_the_frameworks_values() {
    for (case, format, variant) in CASES {
        let checkpoint = open(fixture(case).join("model"));
        assert_eq!((checkpoint.format, checkpoint.variant.as_str()), (format, variant));
        let remarks = [&checkpoint.problems[..], &checkpoint.notes, &checkpoint.missing_data()].concat();
        assert!(remarks.is_empty(), "{remarks:?}");
        assert_sums(case, &checkpoint);
    }
}

pub fn assert_sums(case: &str, checkpoint: &Checkpoint) {
    let sums: Map<_, _> = serde_json::from_slice(&fs::read(fixture(case).join("weights.json")).unwrap()).unwrap();
    assert_eq!(checkpoint.tensors.len(), sums.len(), "{case}");
    for stored in &checkpoint.tensors {
        let expected: &Value = &sums[&stored.name];
        let shape: Vec<usize> = serde_json::from_value(expected["shape"].clone()).unwrap();
        let tensor = stored.with_shape(&shape).unwrap().read().unwrap();
        assert_eq!(stored.byte_count(), Some(tensor.bytes().len()));
        // Neither hint may change what is read.
        tensor.bytes().prefetch();
        tensor.bytes().release();
        let ramp: f64 = tensor.to_f32().iter().zip((1..=7).cycle()).map(|(&v, k)| f64::from(v) * f64::from(k)).sum();
        let wanted = expected["ramp"].as_f64().unwrap();
        assert!((ramp - wanted).abs() <= 1e-5 * wanted.abs().max(1.0), "{case}: {}", stored.name);
    }
}
