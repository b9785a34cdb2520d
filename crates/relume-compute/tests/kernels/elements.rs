use proptest::prelude::*;
use proptest::sample::select;
use relume_compute::{Activation, Backend, Norm};

use crate::support::*;

#[derive(Clone, Copy, Debug)]
enum Operation {
    AddAndClamp,
    Activate(Activation),
    Place,
    NormGroups(Activation),
}

/// Rows of three groups.
struct Elements {
    operation: Operation,
    rows: usize,
    group: usize,
}

impl Scenario for Elements {
    fn run<B: Backend>(&self, b: &B) -> Vec<f32> {
        let Self { rows, group, .. } = *self;
        let random = |seed, rows: usize, offset: f32| {
            buffer(b, &noise(seed, rows * 3 * group).iter().map(|value| value + offset).collect::<Vec<_>>(), 3 * group)
        };
        let mut x = random(1, rows, 0.0);
        match self.operation {
            Operation::AddAndClamp => {
                b.add(-2.5, &random(2, rows, 0.0), &mut x);
                b.clamp(&random(3, rows, -1.0), &random(4, rows, 1.0), &mut x);
            }
            Operation::Activate(activation) => b.activate(activation, &mut x),
            Operation::Place => {
                b.place(&random(2, 3, 0.0), rows - 1, rows + 2, &mut x);
                b.place(&random(3, 1, 0.0), rows / 2, rows + 1, &mut x);
            }
            Operation::NormGroups(activation) => {
                // Far from zero, a variance that is taken from raw squares is lost.
                x = random(1, rows + 4, 30.0);
                let (scale, bias) = (b.vector(noise(2, 3 * group)), Some(b.vector(noise(3, 3 * group))));
                b.norm_groups(&Norm { scale, bias, centred: true, epsilon: 1e-6 }, 3, activation, &mut x);
            }
        }
        values(b, &x)
    }
}

/// An operation and its operands among six buffers, again and again: a backend may fuse them.
#[derive(Debug)]
struct Sequence(Vec<[usize; 3]>, usize);

impl Scenario for Sequence {
    fn run<B: Backend>(&self, b: &B) -> Vec<f32> {
        let random = |seed: usize| noise(seed as u64, 3 * self.1);
        let mut buffers = [0, 1, 2, 3, 4, 5].map(|seed| buffer(b, &random(seed), self.1));
        let [mut low, mut high] = <[B::Buffer; 2]>::default();
        for (index, &[operation, out, distance]) in self.0.iter().enumerate() {
            let [out, x] = buffers.get_disjoint_mut([out, (out + distance) % 6]).unwrap();
            match operation {
                0 => b.write(&random(6 + index), self.1, out),
                1 => b.add(-0.5, x, out),
                2 => b.scale(1.25, out),
                3 => b.activate(Activation::Tanh, out),
                4 => b.select(x, &[2, 0, 1], out),
                _ => {
                    b.write(&vec![-0.5; 3 * self.1], self.1, &mut low);
                    b.write(&vec![0.75; 3 * self.1], self.1, &mut high);
                    b.clamp(&low, &high, out);
                }
            }
        }
        buffers.iter().flat_map(|buffer| values(b, buffer)).collect()
    }
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn operations_follow_each_other(steps in prop::collection::vec([0..6usize, 0..6, 1..6], 1..30), width in 1usize..2000) {
        agree(&Sequence(steps, width), false, 1e-6);
    }

    #[test]
    fn whole_buffers_agree(rows in 1usize..700, group in 1usize..24, activation in select(&[Activation::Relu, Activation::Silu][..])) {
        for operation in [Operation::AddAndClamp, Operation::Activate(activation), Operation::Place] {
            agree(&Elements { operation, rows, group }, false, 1e-6);
        }
        agree(&Elements { operation: Operation::NormGroups(activation), rows, group }, false, 2e-5);
    }
}

#[test]
fn clamping_does_not_hide_a_nan() {
    for [cpu, _] in processors(false) {
        let mut x = buffer(cpu, &[f32::NAN], 1);
        cpu.clamp(&buffer(cpu, &[-1.0], 1), &buffer(cpu, &[1.0], 1), &mut x);
        assert!(cpu.read(&x, &mut Vec::new()).is_err());
    }
}
