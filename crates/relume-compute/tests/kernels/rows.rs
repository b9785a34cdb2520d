use proptest::prelude::*;
use proptest::sample::select;
use relume_compute::{Backend, Norm};
use relume_tensor::{BlockType, DType, Tensor};

use crate::support::*;

#[derive(Clone, Copy, Debug)]
enum Operation {
    Norm { centred: bool },
    NormHeads,
    Rotate { pairs: usize },
    ScaleAndSelect,
}

/// Rows of three heads.
struct Rows {
    operation: Operation,
    head_size: usize,
    x: Vec<f32>,
}

impl Scenario for Rows {
    fn run<B: Backend>(&self, b: &B) -> Vec<f32> {
        let (size, width) = (self.head_size, 3 * self.head_size);
        let (rows, mut x, mut out) = (self.x.len() / width, buffer(b, &self.x, width), B::Buffer::default());
        let norm = |size, centred: bool| Norm::<B> {
            scale: b.vector(noise(1, size)),
            bias: centred.then(|| b.vector(noise(2, size))),
            centred,
            epsilon: 1e-5,
        };
        match self.operation {
            Operation::Norm { centred } => b.norm(&norm(width, centred), &x, &mut out),
            Operation::NormHeads => {
                b.norm_heads(&norm(size, true), size..width, &mut x);
                out = x;
            }
            Operation::Rotate { pairs } => {
                let turned = 2 * pairs.min(size / 2);
                b.rope(&buffer(b, &noise(3, rows * turned), turned), 2, size, &mut x);
                out = x;
            }
            Operation::ScaleAndSelect => {
                b.scale(0.3, &mut x);
                b.select(&x, &[rows as u32 - 1, 0, 0], &mut out);
            }
        }
        values(b, &out)
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn row_operations(
        operation in prop_oneof![
            any::<bool>().prop_map(|centred| Operation::Norm { centred }),
            Just(Operation::NormHeads),
            (1..40usize).prop_map(|pairs| Operation::Rotate { pairs }),
            Just(Operation::ScaleAndSelect),
        ],
        (head_size, rows, seed) in (4..70usize, 1..60usize, 0..1000u64),
        magnitude in select(&[1e-8f32, 1.0, 3e5][..]),
    ) {
        let x = noise(seed, rows * 3 * head_size).iter().map(|value| value * magnitude).collect();
        agree(&Rows { operation, head_size, x }, false, 2e-6);
    }
}

struct Gather(Tensor);

impl Scenario for Gather {
    fn run<B: Backend>(&self, b: &B) -> Vec<f32> {
        let mut out = B::Buffer::default();
        b.gather(&b.table(self.0.clone()), &[4, 0, 4, 2], &mut out);
        values(b, &out)
    }
}

#[test]
fn tables_of_every_type() {
    let plain = [DType::F32, DType::F16, DType::BF16].map(|dtype| floats(dtype, [5, 37], &noise(1, 5 * 37)));
    for table in plain.into_iter().chain(BlockType::ALL.map(|kind| blocks(kind, [5, 256], 1))) {
        agree(&Gather(table), false, 0.0);
    }
}
