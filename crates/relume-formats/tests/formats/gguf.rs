use std::fs;

use serde_json::{Value, json};

use crate::build::gguf;
use crate::support::*;

#[test]
fn the_header_becomes_json_and_shapes_are_logical() {
    let list = [&3u32.to_le_bytes()[..], &2u64.to_le_bytes(), &[0xff, 0xff, 2, 0]].concat();
    let keys: [(_, _, &[u8]); 4] = [
        ("eps", 6, &1e-5f32.to_le_bytes()),
        ("nan", 6, &f32::NAN.to_le_bytes()),
        ("flag", 7, &[1]),
        ("list", 9, &list),
    ];
    let folder = Scratch::new();
    folder.write("config.json", "{}");
    let checkpoint = open(folder.write("model", gguf(&keys, "w", 0)));
    assert_eq!(checkpoint.tensors[0].shape, Some(vec![2, 4]));
    assert!(checkpoint.settings.config.is_none());
    let expected = json!({"eps": 1e-5, "nan": null, "flag": true, "list": [-1, 2]});
    assert_eq!(Value::Object(checkpoint.settings.header.unwrap()), expected);
}

#[test]
fn other_types_are_refused_by_name() {
    assert_complains(Scratch::new().write("m.gguf", gguf(&[], "w", 21)), "\"w\" has the type IQ3_S");
    assert_complains(Scratch::new().write("m.gguf", gguf(&[], "w", 99)), "type number 99");
    assert_complains(Scratch::new().write("m.gguf", gguf(&[], "w", 2)), "not possible in Q4_0");
}

#[test]
fn splits_open_whole_from_any_of_them() {
    let folder = Scratch::new();
    let split = |number: u8, tensor| {
        let keys: [(_, _, &[u8]); 2] = [("split.no", 2, &[number, 0]), ("split.count", 2, &[2, 0])];
        folder.write(format!("m-0000{}-of-00002.gguf", number + 1), gguf(&keys, tensor, 0))
    };
    let (first, second) = (split(0, "a"), split(1, "b"));
    for path in [&first, &second, folder.root()] {
        let checkpoint = open(path);
        assert_eq!(names(&checkpoint), [("a", false), ("b", false)]);
        assert_eq!(checkpoint.settings.header.unwrap()["split.no"], 0);
    }
    fs::rename(second, folder.path("other.gguf")).unwrap();
    assert_says(&open(first).problems[0], "m-00002-of-00002.gguf: this shard is missing");
    assert_complains(folder.path("other.gguf"), "one of 2 splits");
    assert_complains(folder.root(), "several gguf checkpoints (\"m-00001-of-00002.gguf\", \"other.gguf\")");
}
