use proptest::prelude::*;

use crate::build::pickle::{call, dict, int, tensor, text, tuple};
use crate::build::{floats, indices, legacy_torch, torch, zip};
use crate::support::*;

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn any_view_gives_c_order(
        axes in prop::collection::vec((0usize..5, 0usize..9), 0..4),
        offset in 0usize..40,
        is_legacy: bool,
    ) {
        let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
        let storage: Vec<_> = (0..80).map(|value| value as f32).collect();
        let save = if is_legacy { legacy_torch } else { torch };
        let folder = Scratch::new();
        let path = folder.write("weights", save(&dict(&[("w", tensor(offset, &shape, &strides))]), &storage));
        let position = |index: &Vec<usize>| offset + index.iter().zip(&strides).map(|(i, s)| i * s).sum::<usize>();
        match indices(&shape).iter().map(|index| storage.get(position(index)).copied()).collect::<Option<Vec<_>>>() {
            Some(expected) => prop_assert_eq!(values(&open(path), "w"), expected),
            None => assert_complains(path, "\"w\" reaches past the end of its storage"),
        }
    }
}

#[test]
fn a_wrapped_state_dict_keeps_its_names_and_the_rest_is_state() {
    let parameter = call("torch._utils", "_rebuild_parameter", &[tensor(0, &[2], &[1]), vec![0x88], dict(&[])]);
    let folder = Scratch::new();
    for wrapper in ["state_dict", "model", "module"] {
        let saved = dict(&[
            ("args", call("argparse", "Namespace", &[])),
            (wrapper, dict(&[("a.weight", parameter.clone()), ("version", int(2))])),
            ("optimizer", dict(&[("moment", tensor(2, &[1], &[1]))])),
        ]);
        let checkpoint = open(folder.write("last.ckpt", torch(&saved, &[1.0, 2.0, 3.0])));
        assert_eq!(names(&checkpoint), [("a.weight", false), ("optimizer/moment", true)]);
        assert_eq!(values(&checkpoint, "a.weight"), [1.0, 2.0]);
    }
}

#[test]
fn protocol_4_and_python_2_dicts_are_read() {
    let weight = tensor(0, &[1], &[1]);
    let framed = b"\x80\x04\x95\0\0\0\0\0\0\0\0\x8c\x0bcollections\x94\x8c\x0bOrderedDict\x94\x93\x94)R\x94\x8c\x01w";
    let modern = zip(&[("data.pkl", &[framed, &weight[..], b"s."].concat()), ("data/0", &floats(&[4.0]))]);
    let old =
        legacy_torch(&call("collections", "OrderedDict", &[tuple(&[tuple(&[b"U\x01w".into(), weight])])]), &[4.0]);
    let folder = Scratch::new();
    for (name, saved) in [("modern", modern), ("old", old)] {
        assert_eq!(values(&open(folder.write(name, saved)), "w"), [4.0]);
    }
}

#[test]
fn what_is_not_a_state_dict_is_refused() {
    let doubling = (0..40).flat_map(|_| *b"2\x86").collect::<Vec<_>>();
    let cases = [
        (dict(&[("w", call("builtins", "print", &[text("hello")]))]), "\"w\" is an object from \"builtins.print\""),
        (call("torch.nn", "Linear", &[]), "save the model's state_dict()"),
        ([b"}q\0", &text("self")[..], b"h\0s"].concat(), "contain themselves"),
        (dict(&[("w", [b"N", &doubling[..]].concat())]), "too many"),
        (dict(&[("w", tensor(0, &[1 << 20, 1 << 20], &[0, 0]))]), "it repeats 4 stored bytes"),
        (dict(&[("w", tensor(0, &[1 << 40, 1 << 40], &[0, 0]))]), "not possible"),
        (dict(&[("epoch", int(3))]), "it holds no tensors"),
        (b"h\x07".into(), "its pickle is damaged"),
    ];
    for (object, words) in cases {
        assert_complains(Scratch::new().write("model.pt", torch(&object, &[1.0])), words);
    }
    let big_endian = zip(&[("data.pkl", b"}."), ("byteorder", b"big")]);
    assert_complains(Scratch::new().write("model.pt", big_endian), "big-endian");
}
