use std::fs;

use relume_formats::{Checkpoint, Format, write_safetensors};
use relume_tensor::BlockType::*;
use relume_tensor::{Bytes, DType, Tensor};
use serde_json::json;

use crate::build;
use crate::support::*;

const LAYER: &str = "model.layers.0.mlp.fc1.weight";

/// A folder of the type `kind` whose tensors are flat.
fn saved(kind: &str, tensors: &[(&str, DType, usize)]) -> (Scratch, Checkpoint) {
    let folder = Scratch::new();
    folder.write("bigdl_config.json", json!({"bigdl_transformers_low_bit": kind}).to_string());
    let layout: Vec<_> = tensors.iter().map(|&(name, dtype, size)| (name.to_owned(), dtype, vec![size])).collect();
    let zeros = |index: usize| {
        let (_, dtype, size) = tensors[index];
        Ok(Tensor::new(dtype, vec![size], Bytes::new(vec![0u8; size * dtype.unit().1])).unwrap())
    };
    write_safetensors(&folder.path("model.safetensors"), false, &layout, zeros).unwrap();
    let checkpoint = open(folder.root());
    (folder, checkpoint)
}

#[test]
fn the_byte_count_settles_the_type() {
    let cases = [
        ("sym_int4", LAYER, 256, SymInt4),
        ("woq_int4", LAYER, 64, SymInt4),
        ("fp8", LAYER, 64, Fp8E5M2),
        ("sym_int4", "lm_head.weight", 256, Q6K),
        ("sym_int4", "lm_head.weight", 192, SymInt8),
        ("gguf_q4k_s", "model.embed_tokens.qweight", 256, IpexQ4K),
        ("gguf_q4k_s", LAYER, 256, Q5K),
        ("gguf_q4k_s", LAYER, 192, AsymInt5),
        ("gguf_q4k_m", LAYER, 192, SymInt8),
        ("q4_k", LAYER, 192, AsymInt4),
        ("asym_int5", LAYER, 256, AsymInt5),
    ];
    for (kind, name, inputs, blocks) in cases {
        let bytes = DType::Blocks(blocks).byte_count(&[4, inputs]).unwrap();
        let (_folder, checkpoint) = saved(kind, &[(name, DType::U8, bytes)]);
        let stored = &checkpoint.tensors[0];
        assert!(stored.is_unshaped() && stored.dtype.is_none() && stored.shape.is_none() && stored.read().is_err());
        assert_eq!(stored.with_shape(&[4, inputs]).unwrap().read().unwrap().dtype(), DType::Blocks(blocks), "{kind}");
    }
}

#[test]
fn another_models_shape_is_refused() {
    let (_folder, checkpoint) = saved("sym_int4", &[(LAYER, DType::U8, 8 * 34)]);
    let error = checkpoint.tensors[0].with_shape(&[3, 64]).unwrap_err();
    assert_says(error, "fc1.weight\" has 272 bytes, which do not fit sym_int4 in the config's shape [3, 64]");
    assert!(checkpoint.tensors[0].with_shape(&[4, 64]).is_err(), "half the rows would fit sym_int8");
}

#[test]
fn nf4_is_told_from_bfloat16_vectors() {
    let vectors =
        ["model.norm.weight", "transformer.h.0.ln.weight", "lm_head.bias"].map(|name| (name, DType::BF16, 17));
    let others = [("lm_head.g_idx_map", DType::I64, 64), ("lm_head.weight", DType::BF16, 17)];
    let (_folder, checkpoint) = saved("nf4", &[&vectors[..], &others].concat());
    let unshaped: Vec<_> = checkpoint.tensors.iter().filter(|tensor| tensor.is_unshaped()).collect();
    assert_eq!(unshaped.len(), 1);
    assert_eq!(unshaped[0].with_shape(&[1, 64]).unwrap().dtype, Some(DType::Blocks(Nf4)));
}

#[test]
fn load_keys_alone_is_a_manifest() {
    let model = fixture("phi-lowbit-asym-int5/model");
    let real = open(model.join("load_keys.json"));
    assert!(!real.is_manifest());
    let text = fs::read_to_string(model.join("load_keys.json")).unwrap();
    let folder = Scratch::new();
    folder.write("config.json", fs::read(model.join("config.json")).unwrap());
    for path in [folder.write("pasted.txt", format!("1 |\n{text} |")), folder.write("load_keys.json", &text)] {
        let manifest = open(path);
        assert!(manifest.is_manifest() && manifest.settings.config.is_some());
        assert_eq!((manifest.format, manifest.variant.as_str()), (Format::IpexLowBit, "asym_int5"));
        assert_eq!(manifest.tensors.len(), real.tensors.len());
    }
    assert_complains(folder.write("load_keys.json", &text[..100]), "cut short");
}

#[test]
fn a_missing_shard_leaves_the_rest_described() {
    let folder = Scratch::copy_of("phi-lowbit-asym-int5");
    let count = open(folder.root()).tensors.len();
    fs::remove_file(folder.path("model-00002-of-00003.safetensors")).unwrap();
    let checkpoint = open(folder.root());
    assert_eq!((checkpoint.tensors.len(), checkpoint.problems.len()), (count, 1));
    assert_says(checkpoint.tensors.iter().find(|t| !t.has_data()).unwrap().read().unwrap_err(), "shard is missing");
}

const NEURONS: usize = 256;
const WIDTH: usize = 64;

/// The up and the down projection in `sym_int4`. In a trained model, a neuron's row and column share their size.
fn mlp(is_trained: bool) -> [Tensor; 2] {
    let noise =
        |index: usize| ((index as u64 + 1).pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as f32 / 16_777_216.0;
    let weight = |index, neuron| (noise(index) - 0.5) * if is_trained { 0.5 + noise(900_000 + neuron) } else { 1.0 };
    let up = (0..NEURONS * WIDTH).map(|index| weight(index, index / WIDTH)).collect();
    let down = (0..NEURONS * WIDTH).map(|index| weight(50_000 + index, index % NEURONS)).collect();
    [Tensor::from_f32(vec![NEURONS, WIDTH], up), Tensor::from_f32(vec![WIDTH, NEURONS], down)]
        .map(|matrix| matrix.recoded(DType::Blocks(SymInt4)).unwrap())
}

/// Whether matrices that a GPU shuffled so often, and that were perhaps still on it, read as they were.
fn is_restored(matrices: &[Tensor; 2], kind: &str, saves: usize, is_on_gpu: bool) -> bool {
    let on_gpu = |matrix: &Tensor| {
        let mut blocks = matrix.bytes().as_chunks::<34>().0.to_vec();
        for [_, _, codes @ ..] in &mut blocks {
            for _ in 0..saves {
                let weight = |index: usize| codes[index % 32] >> (4 * (index / 32)) & 15;
                *codes = std::array::from_fn(|j| weight(2 * j) | weight(2 * j + 1) << 4);
            }
        }
        let fields = [2..34, 0..2].into_iter().flat_map(|field| blocks.iter().map(move |block| &block[field.clone()]));
        if is_on_gpu { fields.flatten().copied().collect() } else { blocks.concat() }
    };
    let (names, stored) = ([LAYER, "model.layers.0.mlp.fc2.weight"], matrices.each_ref().map(on_gpu));
    let size = stored[0].len();
    let views = [0, 1].map(|index| {
        let view = String::from_iter(build::pickle::tensor(index * size, &[size], &[1]).into_iter().map(char::from));
        let device = if is_on_gpu { "\x05\0\0\0xpu:0" } else { "\x03\0\0\0cpu" };
        let view = view.replace("FloatStorage", "ByteStorage").replace("\x03\0\0\0cpu", device);
        (names[index], view.chars().map(|byte| byte as u8).collect())
    });
    let (folder, pickle) = (Scratch::new(), build::pickle::whole(&build::pickle::dict(&views)));
    folder.write("pytorch_model.bin", build::zip(&[("data.pkl", &pickle), ("data/0", &stored.concat())]));
    folder.write("config.json", json!({"bigdl_transformers_low_bit": kind, "hidden_size": WIDTH}).to_string());
    let checkpoint = open(folder.root());
    names.iter().zip(matrices).all(|(name, matrix)| {
        checkpoint.get(name).unwrap().with_shape(matrix.shape()).unwrap().read().unwrap().to_f32() == matrix.to_f32()
    })
}

#[test]
fn a_trained_model_shows_how_often_a_gpu_shuffled_it() {
    let trained = mlp(true);
    for (saves, kind, is_on_gpu) in (0..6).flat_map(|saves| [(saves, "woq_int4", false), (saves, "sym_int4", true)]) {
        assert!(is_restored(&trained, kind, saves, is_on_gpu), "{kind} after {saves} saves");
    }
}

#[test]
fn without_a_sign_only_the_device_changes_the_order() {
    let untrained = mlp(false);
    assert!(is_restored(&untrained, "woq_int4", 0, false) && is_restored(&untrained, "sym_int4", 0, true));
    assert!(is_restored(&untrained, "woq_int4", 1, true));
}
