use std::fs;

use relume_formats::{Format, OpenOptions};

use crate::fixtures::CASES;
use crate::support::*;

fn from(format: Format) -> OpenOptions {
    OpenOptions { format: Some(format), ..Default::default() }
}

#[test]
fn a_file_inside_a_checkpoint_means_that_checkpoint() {
    for (case, format, _) in CASES {
        let model = fixture(case).join("model");
        let whole = open(&model);
        for file in files(&model).iter().filter(|file| !file.to_string_lossy().contains("layer_norm")) {
            let checkpoint = open(file);
            assert_eq!((checkpoint.format, &checkpoint.path), (format, &whole.path), "{file:?}");
            assert_eq!(names(&checkpoint), names(&whole));
        }
    }
}

#[test]
fn the_frameworks_own_container_wins() {
    let folder = Scratch::new();
    for (case, format) in [
        ("phi-gguf-fused", Format::Gguf),
        ("t5-flax-v11", Format::Flax),
        ("t5-hf-v10-bin", Format::Pytorch),
        ("t5-hf-umt5-bf16", Format::Safetensors),
        ("t5-x-scanned", Format::T5x),
    ] {
        folder.add(case);
        assert_eq!(open(folder.root()).format, format);
    }
    assert_says(
        &open(folder.root()).notes[0],
        "also holds safetensors, pytorch, flax, gguf, which `format` can choose",
    );
    assert_eq!(open(folder.path("pytorch_model.bin")).format, Format::Pytorch);
    assert_eq!(relume_formats::open(folder.root(), &from(Format::Flax)).unwrap().format, Format::Flax);
    assert_says(complaint_with(folder.root(), &from(Format::IpexLowBit)).unwrap(), "no ipex-low-bit checkpoint");
    assert_says(complaint_with(&folder.path("model.safetensors"), &from(Format::Flax)).unwrap(), "is safetensors");
}

#[test]
fn content_outranks_the_name() {
    let folder = Scratch::copy_of("t5-hf-umt5-bf16");
    fs::rename(folder.path("model.safetensors"), folder.path("pytorch_model.bin")).unwrap();
    folder.write("training_args.bin", crate::build::torch(b"}", &[]));
    folder.write("checkpoint", "model_checkpoint_path: \"model.ckpt-1\"\n");
    let checkpoint = open(folder.root());
    assert_eq!((checkpoint.format, checkpoint.notes.len()), (Format::Safetensors, 0));
    assert_complains(folder.write("other.bin", "not weights"), "other.bin: it is not a checkpoint");
    let at_step = OpenOptions { step: Some(1), ..Default::default() };
    assert_says(complaint_with(folder.root(), &at_step).unwrap(), "no training steps");
}

#[cfg(unix)]
#[test]
fn links_into_a_folder_of_blobs_keep_their_siblings() {
    let cache = Scratch::new();
    fs::create_dir_all(cache.path("snapshots/1")).unwrap();
    for (index, file) in files(&fixture("phi-lowbit-asym-int5/model")).iter().enumerate() {
        let blob = cache.write(format!("blobs/{index}"), fs::read(file).unwrap());
        std::os::unix::fs::symlink(blob, cache.path("snapshots/1").join(file.file_name().unwrap())).unwrap();
    }
    let checkpoint = open(cache.path("snapshots/1/model-00003-of-00003.safetensors"));
    assert_eq!(checkpoint.variant, "asym_int5, 3 shards");
    assert!(checkpoint.problems.is_empty());
}

#[test]
fn other_containers_are_refused_by_name() {
    let folder = Scratch::new();
    assert_complains(folder.write("tf_model.h5", "weights"), "TensorFlow checkpoint, which is not supported");
    assert_complains(folder.root(), "TensorFlow checkpoint, which is not supported");
}

#[test]
fn formats_have_names() {
    for (_, format, _) in CASES {
        assert_eq!(format.to_string().parse(), Ok(format));
    }
    assert_eq!("hf".parse(), Ok(Format::Safetensors));
    assert_says("onnx".parse::<Format>().unwrap_err(), "t5x, orbax, ipex-low-bit, safetensors, pytorch, flax, gguf");
}
