use std::fs;
use std::io::Write;

use relume_diagnostic::Diagnostic;
use relume_formats::{AtomicFile, read_safetensors, write_safetensors};
use relume_tensor::{DType, Tensor};

use crate::support::*;

#[test]
fn safetensors_round_trip() {
    let source = open(fixture("t5-x-scanned/model"));
    let tensors: Vec<_> = source.tensors.iter().map(|stored| (stored.name.clone(), stored.read().unwrap())).collect();
    let layout: Vec<_> = tensors.iter().map(|(name, t)| (name.clone(), t.dtype(), t.shape().to_vec())).collect();
    let folder = Scratch::new();
    let path = folder.path("raw.safetensors");
    write_safetensors(&path, false, &layout, |index| Ok(tensors[index].1.clone())).unwrap();
    let facts = |(name, t): &(String, Tensor)| (name.clone(), t.dtype(), t.shape().to_vec(), t.bytes().to_vec());
    assert!(read_safetensors(&path).unwrap().iter().map(facts).eq(tensors.iter().map(facts)));
    assert_eq!(safetensors::SafeTensors::deserialize(&fs::read(&path).unwrap()).unwrap().len(), tensors.len());
}

#[test]
fn a_failed_write_leaves_nothing() {
    let folder = Scratch::new();
    let (path, entry) = (folder.path("out"), ("w".to_owned(), DType::F32, vec![2]));
    let three = |_| Ok(Tensor::from_f32(vec![3], vec![0.0; 3]));
    let layout = [entry.clone(), entry];
    assert_says(write_safetensors(&path, false, &layout, three).unwrap_err(), "used twice");
    assert_says(write_safetensors(&path, false, &layout[..1], three).unwrap_err(), "announced as f32 [2]");
    assert_says(
        write_safetensors(&path, false, &layout[..1], |_| Err(Diagnostic::at("in", "bad"))).unwrap_err(),
        "in: bad",
    );
    assert!(files(folder.root()).is_empty());
}

#[test]
fn an_output_is_replaced_only_by_force_and_only_on_commit() {
    let folder = Scratch::new();
    let late = AtomicFile::create(&folder.path("out"), false).unwrap();
    let path = folder.write("out", "old");
    let ordinary = path.metadata().unwrap().permissions();
    assert_says(late.commit().unwrap_err(), "`force`");
    assert_says(AtomicFile::create(&path, false).unwrap_err(), "`force`");
    assert_says(AtomicFile::create(folder.root(), true).unwrap_err(), "not an ordinary file");

    let mut file = AtomicFile::create(&path, true).unwrap();
    file.write_all(b"new").unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"old");
    file.commit().unwrap();
    assert_eq!((fs::read(&path).unwrap(), path.metadata().unwrap().permissions()), (b"new".into(), ordinary));
    assert_eq!(files(folder.root()), [path]);
}
