use proptest::prelude::*;
use relume_compute::{Activation, Backend, Epilogue};
use relume_tensor::Tensor;

use crate::support::*;

/// Two parts with biases, each with factors of some rank or none, through every operation that applies those.
#[derive(Clone, Debug)]
struct Adapted {
    shape: [usize; 2],
    rows: usize,
    ranks: [Option<usize>; 2],
}

impl Scenario for Adapted {
    fn run<B: Backend>(&self, b: &B) -> Vec<f32> {
        let [outputs, inputs] = self.shape;
        let tensor = |seed, rows, columns| Tensor::from_f32(vec![rows, columns], noise(seed, rows * columns));
        let mut both = linear(b, &[plain(&tensor(1, outputs, inputs)), plain(&tensor(2, outputs, inputs))], Some(3));
        for ((part, rank), seed) in both.parts.iter_mut().zip(self.ranks).zip([4, 6]) {
            let factors = rank.map(|rank| [tensor(seed, rank, inputs), tensor(seed + 1, outputs, rank)]);
            part.low_rank = factors.map(|factors| factors.map(|factor| b.matrix(&plain(&factor)).unwrap()));
        }
        let [x, wide] = [inputs, 2 * inputs].map(|width| buffer(b, &noise(8, self.rows * width), width));
        let [mut stored, mut gated, mut apart] = [(); 3].map(|()| B::Buffer::default());
        let activations = [Activation::Tanh, Activation::Identity];
        b.linear(&both, &x, Epilogue::Store(&mut stored));
        b.linear(&both, &x, Epilogue::Apply(&activations, &mut gated));
        b.linear_apart(&both, &activations, &wide, &mut apart);
        [stored, gated, apart].iter().flat_map(|out| values(b, out)).collect()
    }
}

proptest! {
    #![proptest_config(seeded(20))]

    #[test]
    fn factors_are_added_before_the_epilogue(
        (outputs, inputs, rows) in (1..150usize, 1..70usize, 1..40usize),
        ranks in prop::array::uniform2(prop::option::weighted(0.7, 1..20usize)),
    ) {
        agree(&Adapted { shape: [outputs, inputs], rows, ranks }, false, 1e-5);
    }
}
