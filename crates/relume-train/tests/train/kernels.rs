//! What no T5 of the fixtures reaches: long and ragged products, and the other activations.

use relume_compute::learn::{Activations, Learner, MatrixView};
use relume_compute::{Activation, Cpu, CpuOptions, Isa};

use crate::support::*;

fn learners() -> impl Iterator<Item = Learner> {
    Isa::available().map(|isa| Learner::new(Cpu::new(CpuOptions { isa: Some(isa), ..threads(3) }).unwrap()))
}

#[test]
fn products_agree_with_plain_sums_either_way_round_and_stay_within_their_columns() {
    for mut learner in learners() {
        for [rows, depth, columns] in
            [[1, 1, 1], [13, 1031, 65], [401, 17, 15], [70, 5, 131], [7, 40, 300], [21, 19, 23]]
        {
            let [a, b] = [0..rows * depth, 7..7 + depth * columns].map(|range| range.map(noise).collect::<Vec<_>>());
            for (turns_a, turns_b, adds) in (0..8).map(|bits| (bits & 1 > 0, bits & 2 > 0, bits & 4 > 0)) {
                let at = |values: &[f32], turns: bool, [i, j]: [usize; 2], [height, width]: [usize; 2]| {
                    values[if turns { j * height + i } else { i * width + j }]
                };
                let expected =
                    (0..rows * (columns + 3)).map(|place| match [place / (columns + 3), place % (columns + 3)] {
                        [_, j] if j >= columns => 2.0,
                        [i, j] => (0..depth).fold(if adds { 2.0 } else { 0.0 }, |sum, k| {
                            sum + at(&a, turns_a, [i, k], [rows, depth]) * at(&b, turns_b, [k, j], [depth, columns])
                        }),
                    });
                let left = if turns_a { MatrixView::new(&a, rows).turned() } else { MatrixView::new(&a, depth) };
                let right = if turns_b { MatrixView::new(&b, depth).turned() } else { MatrixView::new(&b, columns) };
                let mut out = vec![2.0; rows * (columns + 3)];
                learner.multiply(left, right, &mut out, columns + 3, adds);
                assert_near(&out, &expected.collect::<Vec<_>>(), 1e-5, &format!("{rows} × {depth} × {columns}"));
            }
        }
    }
}

#[test]
fn every_slope_agrees_with_finite_differences() {
    use Activation::*;
    let sheet = |value: &dyn Fn(usize) -> f32| {
        let mut sheet = Activations::default();
        sheet.reshape(1, 99).iter_mut().enumerate().for_each(|(at, out)| *out = value(at));
        sheet
    };
    let moved = |step: f32| sheet(&|at| (at as f32 - 49.5) / 4.0 + step);
    for learner in learners() {
        for activation in [Identity, Relu, GeluTanh, GeluErf, Silu, Sigmoid, Tanh, ReluSquared] {
            let [mut above, mut below, mut slopes]: [Activations; 3] = Default::default();
            learner.activate(&[activation], None, &moved(1.0 / 64.0), &mut above);
            learner.activate(&[activation], None, &moved(-1.0 / 64.0), &mut below);
            learner.activate_back(&[activation], None, &moved(0.0), &sheet(&|_| 1.0), &mut slopes);
            let measured: Vec<_> = above.values().iter().zip(below.values()).map(|(a, b)| (a - b) * 32.0).collect();
            assert_near(slopes.values(), &measured, 2e-4, &format!("{activation:?}"));
        }
    }
}
