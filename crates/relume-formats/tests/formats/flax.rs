use serde_json::json;

use crate::build::{array, floats, msgpack};
use crate::support::*;

#[test]
fn every_kind_of_leaf_is_read() {
    let pieces: serde_json::Map<_, _> = (0..12).rev().map(|i| (i.to_string(), array(&[1], &[i as f32]))).collect();
    let params = json!({
        "big": {"__msgpack_chunked_array__": true, "shape": {"0": 3, "1": 4}, "chunks": pieces},
        "scalar": {"extension": 3, "payload": [[], "float32", {"binary": floats(&[2.5])}]},
        "tuple": {"extension": 4, "payload": [array(&[1], &[7.0]), "text", null]},
    });
    let folder = Scratch::new();
    let checkpoint = open(folder.write("saved", msgpack(&json!({"params": params, "step": -300}))));
    let expected = [("params/big", false), ("params/scalar", false), ("params/tuple/0", false), ("step", true)];
    assert_eq!(names(&checkpoint), expected);
    assert_eq!(checkpoint.tensors[0].shape, Some(vec![3, 4]));
    assert_eq!(values(&checkpoint, "params/big"), (0..12).map(|i| i as f32).collect::<Vec<_>>());
    assert_eq!([values(&checkpoint, "params/scalar"), values(&checkpoint, "step")], [[2.5], [-300.0]]);
}

#[test]
fn shards_are_joined_with_or_without_their_index() {
    let folder = Scratch::new();
    let [first, second] = ["flax_model-00001-of-00002.msgpack", "flax_model-00002-of-00002.msgpack"];
    folder.write(first, msgpack(&json!({"a": {"kernel": array(&[1], &[1.0])}})));
    folder.write(second, msgpack(&json!({"b": array(&[1], &[2.0])})));
    assert_eq!(names(&open(folder.root())), [("a/kernel", false), ("b", false)]);
    folder.write("flax_model.msgpack.index.json", json!({"weight_map": {"a/kernel": first, "b": second}}).to_string());
    let checkpoint = open(folder.path(second));
    assert_eq!((checkpoint.variant.as_str(), values(&checkpoint, "a/kernel")), ("2 shards", vec![1.0]));
}
