use proptest::prelude::*;
use relume_compute::{Activation, Backend, FeedForward, Norm, Weights};
use relume_tensor::{DType, Quantization};

use crate::support::*;

struct Mlp {
    rows: usize,
    width: usize,
    hidden: usize,
    /// Whether it has a norm and biases.
    is_full: bool,
    quantize: Option<Quantization>,
}

impl Scenario for Mlp {
    fn run<B: Backend>(&self, b: &B) -> Vec<f32> {
        let Self { rows, width, hidden, is_full, quantize } = *self;
        let layer = |seed, shape| {
            let tensor = floats(DType::F32, shape, &noise(seed, width * hidden));
            linear(b, &[Weights { quantize, ..plain(&tensor) }], is_full.then_some(seed))
        };
        let norm = is_full.then(|| Norm { scale: b.vector(noise(3, width)), bias: None, centred: true, epsilon: 1e-6 });
        let (up, down) = (layer(1, [hidden, width]), layer(2, [width, hidden]));
        let (mut x, [mut normed, mut activated]) =
            (buffer(b, &noise(4, rows * width), width), <[B::Buffer; 2]>::default());
        b.feed_forward(
            &FeedForward { norm, up, activation: Activation::GeluTanh, down },
            &mut x,
            [&mut normed, &mut activated],
        );
        values(b, &x)
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    /// From 72 to 215 rows, one thread takes the steps together and three take them apart, to the same bits.
    #[test]
    fn an_mlp_agrees(rows in 1usize..300, width in 2usize..80, hidden in 1usize..140, is_full: bool) {
        agree(&Mlp { rows, width, hidden, is_full, quantize: None }, false, 2e-5);
        let [width, hidden] = [width, hidden].map(|size| size.next_multiple_of(32));
        agree(&Mlp { rows, width, hidden, is_full, quantize: Some(Quantization::Q8) }, false, 3e-2);
    }
}
