//! An output is what its extension says, and leaves out nothing that the checkpoint says.

use std::fs;
use std::io::Read;

use serde_json::json;
use tempfile::TempDir;

use crate::build;
use crate::support::*;

#[test]
fn loose_tensors_take_the_format_of_their_name() {
    let (folder, source) = (TempDir::new().unwrap(), model("t5-hf-umt5-bf16"));
    let export = |name: &str| relume("convert", &source, &["--raw", folder.path().join(name).to_str().unwrap()]);
    let stored = relume_formats::open(&source, &Default::default()).unwrap();

    export("out.PTH").text();
    let torch = relume_formats::open(&folder.path().join("out.PTH"), &Default::default()).unwrap();
    assert_eq!((torch.format.name(), torch.tensors.len()), ("pytorch", stored.tensors.len()));

    export("out.npz").text();
    let mut archive = zip::ZipArchive::new(fs::File::open(folder.path().join("out.npz")).unwrap()).unwrap();
    for tensor in &stored.tensors {
        let mut bytes = Vec::new();
        archive.by_name(&format!("{}.npy", tensor.name)).unwrap().read_to_end(&mut bytes).unwrap();
        assert!(bytes.starts_with(b"\x93NUMPY\x01\x00\x76\x00{'descr': '<f4', 'fortran_order': False, 'shape': ("));
        assert_eq!(bytes[128..], build::floats(&tensor.read().unwrap().to_f32()));
    }
    export("out.npy").refuses(&["out.npy", "one array", ".npz"]);
    export("out.gguf").refuses(&["cannot be a .gguf", ".safetensors"]);
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);
}

#[test]
fn a_name_that_promises_something_else_is_refused() {
    let (folder, inputs) = (TempDir::new().unwrap(), fixture("llama-3-tied/inputs.safetensors"));
    let batch = fixture("t5-train-v11/batch.safetensors");
    for (command, name, flags, extension) in [
        ("convert", "ncnn-pnnx-unet", &["sq.onnx"][..], ".onnx"),
        ("convert", "llama-3-tied", &["out.zip", "--to", "hf"], ".zip"),
        ("convert", "llama-3-tied", &["out.gguf", "--shard-size", "10KB"], ".gguf"),
        ("init", "llama-3-tied", &["out.h5"], ".h5"),
        ("inspect", "llama-3-tied", &["--html", "page.pdf"], ".pdf"),
        ("forward", "llama-3-tied", &["--inputs", inputs.to_str().unwrap(), "--outputs", "out.png"], ".png"),
        ("train", "t5-train-v11", &["--data", batch.to_str().unwrap(), "--steps", "1", "--out", "run.pt"], ".pt"),
    ] {
        relume(command, model(name), flags).current_dir(&folder).refuses(&[&format!("a {extension} file")]);
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    relume("convert", model("llama-3-tied"), &["llama-3.2-1b.v2"]).current_dir(&folder).text();
}

#[test]
fn half_an_adapter_beside_the_weights_is_refused() {
    for (name, file) in [("llama-3-tied", "adapter_config.json"), ("t5-hf-v10-bin", "adapter_model.bin")] {
        let copy = copy_of(name);
        fs::write(copy.path().join(file), "{}").unwrap();
        for (command, flags) in [("run", &["--tokens", "5"][..]), ("convert", &["out"]), ("convert", &["out", "--raw"])]
        {
            relume(command, copy.path(), flags).current_dir(&copy).refuses(&["adapter_"]);
        }
    }
}

#[test]
fn a_lost_chunk_of_an_old_tree_is_not_taken_for_zeros() {
    // The embedding moves from the aggregate file into a zarr array of two chunks.
    let folder = TempDir::new().unwrap();
    let (run, name) = (folder.path().join("run"), "target/token_embedder/embedding");
    relume("convert", model("t5-mt5"), &[run.to_str().unwrap(), "--to", "orbax"]).text();
    let (tree, stored) = (run.join("checkpoint_0/state"), relume_formats::open(&run, &Default::default()).unwrap());
    let (embedding, array) = (stored.get(name).unwrap().read().unwrap(), tree.join(name.replace('/', ".")));
    let skipped =
        r#""embedding", "key_type": 2}], "value_metadata": {"value_type": "jax.Array", "skip_deserialize": true"#;
    let skipped =
        format!(r#""target", "key_type": 2}}, {{"key": "token_embedder", "key_type": 2}}, {{"key": {skipped}"#);
    edit(&tree.join("_METADATA"), &skipped, &skipped.replace("true", "false"));
    let (shape, half) = (embedding.shape(), embedding.shape()[0] / 2);
    let header = json!({"zarr_format": 2, "order": "C", "dtype": "<f4", "fill_value": 0.0, "shape": shape, "chunks": [half, shape[1]]});
    fs::create_dir(&array).and_then(|()| fs::write(array.join(".zarray"), header.to_string())).unwrap();
    for (index, chunk) in embedding.to_f32().chunks(half * shape[1]).enumerate() {
        fs::write(array.join(format!("{index}.0")), build::floats(chunk)).unwrap();
    }
    let answer = || relume("run", &run, &["--tokens", "5,1", "--max-tokens", "2"]);
    answer().text();

    fs::remove_file(array.join("1.0")).unwrap();
    answer().refuses(&[name, "1 of the 2 chunks", "--allow-absent-chunks"]);
    relume("convert", &run, &["out"]).current_dir(&folder).refuses(&["1 of the 2 chunks"]);
    answer().arg("--allow-absent-chunks").text();
    let (_, said) = relume("convert", &run, &["out", "--raw"]).current_dir(&folder).streams();
    assert!(said.contains("1 of the 2 chunks"), "{said}");
}
