//! What planning saves, and what it must not.

use crate::support::{Net, outputs};

/// `y = [2x + 1, -x]`, by channel.
const CONVOLUTION: &str = "Convolution c 1 1 x y 0=2 1=1 5=1 6=2";
const WEIGHTS: [f32; 5] = [0.0, 2.0, -1.0, 1.0, 0.0];

#[test]
fn a_norm_and_activations_become_part_of_a_convolution() {
    let norm = [3.0, 1.0, 1.0, 0.0, 4.0, 1.0, 0.0, 0.5];
    let layers = [CONVOLUTION, "BatchNorm n 1 1 y z 0=2", "ReLU r 1 1 z a", "BinaryOp m 1 1 a b 0=2 1=1 2=10.0"];
    let program = Net::new(&layers, &[&WEIGHTS[..], &norm].concat()).compile(&[1, 1, 1]);
    assert_eq!(program.steps().len(), 1);
    assert_eq!(outputs(&program, &[2.0]), [[60.0, 0.0]]);
}

#[test]
fn a_blob_that_is_wanted_twice_is_left_as_it_is() {
    // ncnn wants a Split here, and works without one.
    for layers in [
        &[CONVOLUTION, "Split s 1 2 y a b", "ReLU r 1 1 a c", "Noop n 1 1 b d"][..],
        &[CONVOLUTION, "ReLU r 1 1 y c", "Flatten n 1 1 y d"],
    ] {
        assert_eq!(outputs(&Net::new(layers, &WEIGHTS).compile(&[1, 1, 1]), &[2.0]), [[5.0, 0.0], [5.0, -2.0]]);
    }
    let halves = [CONVOLUTION, "Slice s 1 2 y a b 0=1,1", "ReLU r 1 1 a c", "Concat j 3 1 b c b d"];
    assert_eq!(outputs(&Net::new(&halves, &WEIGHTS).compile(&[1, 1, 1]), &[2.0]), [[-2.0, 5.0, -2.0]]);
}

#[test]
fn branches_write_straight_into_their_join() {
    let layers = [CONVOLUTION, "Convolution d 1 1 x z 0=2 1=1 5=1 6=2 9=1", "Concat j 2 1 y z joined"];
    let program = Net::new(&layers, &[WEIGHTS; 2].concat()).compile(&[1, 1, 1]);
    assert_eq!(program.steps().len(), 2);
    assert_eq!(outputs(&program, &[2.0]), [[5.0, -2.0, 5.0, 0.0]]);
}

#[test]
fn constants_are_computed_once() {
    let layers = [
        "MemoryData m 0 1 k 0=2",
        "UnaryOp u 1 1 k l 0=4",
        "Tile t 1 1 l m 1=2",
        "BinaryOp b 2 1 x m y",
        "Noop n 1 1 l z",
    ];
    let program = Net::new(&layers, &[3.0, 4.0]).compile(&[4]);
    assert_eq!(program.steps().len(), 1);
    assert_eq!(outputs(&program, &[1.0; 4]), [&[10.0, 17.0, 10.0, 17.0][..], &[9.0, 16.0]]);
}

#[test]
fn a_long_chain_takes_turns_in_two_buffers() {
    let blob = |index: usize| if index == 0 { "x".into() } else { index.to_string() };
    let layers: Vec<_> = (0..20).map(|i| format!("BinaryOp b 2 1 {} x {}", blob(i), blob(i + 1))).collect();
    let program = Net::new(&layers.iter().map(String::as_str).collect::<Vec<_>>(), &[]).compile(&[100]);
    assert_eq!(program.working_bytes(), 3 * 400);
    assert_eq!(outputs(&program, &[1.0; 100]), [[21.0; 100]]);
}
