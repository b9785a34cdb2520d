use std::fs;

use relume_formats::ncnn::Value;
use relume_graph::Interpreter;

use crate::support::Net;

#[test]
fn all_that_is_unsupported_is_named_at_once() {
    let layers = [
        "Focus p 1 1 x a",
        "Focus q 1 1 a b",
        "MultiHeadAttention s 1 1 b c 0=8 2=64 18=400",
        "UnaryOp u 1 1 c d 0=99",
        "Reshape r 1 1 d e 6=\"hypot(0w,2)\"",
        "Softmax m 1 1 e f 0=1",
        "BinaryOp o 1 1 f g",
        "YoloDetectionOutput y 1 2 g h i 0=1 1=1 -23304=2,1.0,1.0",
    ];
    let problems = Interpreter::new(&Net::new(&layers, &[]).checkpoint).err().unwrap();
    let expected = [
        "only its application has its code (layer \"p\" and 1 more)",
        "weights in blocks are not supported",
        "parameter 0 is 99, and only 0 to 27 are supported (layer \"u\")",
        "has \"hypot\" of 2 operands",
        "convert it again (layer \"m\")",
        "BinaryOp has 1 bottoms, and with these options must have 2",
        "YoloDetectionOutput has 2 tops, and with these options must have 1",
    ];
    assert_eq!(problems.len(), expected.len(), "{problems:?}");
    problems.iter().zip(expected).for_each(|(problem, words)| assert!(problem.contains(words), "{problem}"));
}

#[test]
fn a_shape_that_does_not_fit_names_the_layer() {
    for (layer, shape, words) in [
        (
            "Convolution l 1 1 x y 0=2 1=3 6=54",
            &[4, 8, 8][..],
            "given \"x\" [4, 8, 8], but it wants 3 channels, and not 4",
        ),
        ("Convolution l 1 1 x y 0=2 1=3 6=54", &[1, 3, 8, 8], "without a batch axis"),
        ("Convolution l 1 1 x y 0=2 1=3 6=54", &[3, 2, 8], "its kernel spans 3 cells"),
        ("InnerProduct l 1 1 x y 0=2 2=8", &[5], "it wants 4 values"),
        ("Reshape l 1 1 x y 0=-1 1=4", &[6], "its 6 values do not make the shape [4, -1]"),
        ("Concat l 1 1 x y 0=2", &[6], "there is no axis 2 among 1"),
        ("Crop l 1 1 x y 9=7, 10=9,", &[6], "axis 0 has no part from 7 up to 6"),
        ("Tile l 1 1 x y 1=2000000000", &[6], "the limit is"),
    ] {
        let net = Net::new(&[layer], &[]);
        let error = Interpreter::new(&net.checkpoint).unwrap().plan(&[shape.to_vec()]).err().unwrap();
        assert!(error.starts_with("layer \"l\"") && error.contains(words), "{error}");
    }
}

/// Every layer of a fixture, with each of its numbers and each of its inputs' shapes changed in turn.
#[test]
fn no_option_or_shape_makes_planning_panic() {
    let case = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/ncnn-layers");
    let whole = relume_formats::open(format!("{case}/model").as_ref(), &Default::default()).unwrap().graph.unwrap();
    let given = relume_formats::read_safetensors(format!("{case}/inputs.safetensors").as_ref()).unwrap();
    let (folder, mut planned) = (tempfile::tempdir().unwrap(), 0);
    for layer in whole.layers.iter().filter(|layer| layer.kind != "Input") {
        let shape_of = |blob| given.iter().find(|(name, _)| name == blob).unwrap().1.shape().to_vec();
        let shapes: Vec<_> = layer.bottoms.iter().map(shape_of).collect();
        let mut variants = Vec::new();
        for id in (0..22).filter(|&id| matches!(layer.parameters.get(id), Some(Value::Int(_)))) {
            variants.extend([i32::MIN, -233, -1, 0, 7, i32::MAX].map(|number| {
                let mut changed = layer.clone();
                changed.parameters.set(id, Value::Int(number));
                (changed, shapes.clone())
            }));
        }
        for index in 0..shapes.len() {
            for shape in [&[1][..], &[0], &[3, 1], &[2, 5, 1], &[1, 1, 1], &[2, 3, 2, 4]] {
                let changed = [&shapes[..index], &[shape.to_vec()], &shapes[index + 1..]].concat();
                variants.push((layer.clone(), changed));
            }
        }
        for (layer, shapes) in variants {
            let inputs: String = layer.bottoms.iter().map(|blob| format!("Input {blob} 0 1 {blob}\n")).collect();
            fs::write(folder.path().join("a.param"), format!("7767517 {} 99 {inputs}{layer}", shapes.len() + 1))
                .unwrap();
            let Ok(checkpoint) = relume_formats::open(folder.path(), &Default::default()) else { continue };
            planned += usize::from(Interpreter::new(&checkpoint).is_ok_and(|it| it.plan(&shapes).is_ok()));
        }
    }
    assert!(planned > 1000, "only {planned} variants got as far as a plan");
}
