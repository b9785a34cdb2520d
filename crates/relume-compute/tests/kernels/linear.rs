use proptest::prelude::*;
use proptest::sample::select;
use relume_compute::{Activation, Backend, Epilogue, Error, Reference, Weights};
use relume_tensor::{BlockType, DType, Quantization, Tensor};

use crate::support::*;

const ACTIVATIONS: &[Activation] = &[
    Activation::Identity,
    Activation::Relu,
    Activation::GeluTanh,
    Activation::GeluErf,
    Activation::Silu,
    Activation::Sigmoid,
    Activation::Tanh,
    Activation::ReluSquared,
];

#[derive(Clone, Debug)]
enum Ending {
    Store,
    Add,
    AddGated,
    Apply(Vec<Activation>),
}

struct Product<'a> {
    parts: Vec<Weights<'a>>,
    bias: Option<u64>,
    x: Vec<f32>,
    ending: Ending,
}

impl<'a> Product<'a> {
    fn of(weights: Weights<'a>, x: Vec<f32>) -> Self {
        Self { parts: vec![weights], bias: None, x, ending: Ending::Store }
    }
}

impl Scenario for Product<'_> {
    fn run<B: Backend>(&self, b: &B) -> Vec<f32> {
        let (inputs, width) = (self.parts[0].shape()[1], self.parts.iter().map(|part| part.shape()[0]).sum());
        let mut out = buffer(b, &noise(9, self.x.len() / inputs * width), width);
        let gate = buffer(b, &noise(8, self.x.len() / inputs * width), width);
        let epilogue = match &self.ending {
            Ending::Store => Epilogue::Store(&mut out),
            Ending::Add => Epilogue::AddTo(&mut out),
            Ending::AddGated => Epilogue::AddGated { gate: &gate, out: &mut out },
            Ending::Apply(activations) => Epilogue::Apply(activations, &mut out),
        };
        b.linear(&linear(b, &self.parts, self.bias), &buffer(b, &self.x, inputs), epilogue);
        values(b, &out)
    }
}

fn endings() -> impl Strategy<Value = Ending> {
    let activated = prop::collection::vec(select(ACTIVATIONS), 2).prop_map(Ending::Apply);
    prop_oneof![Just(Ending::Store), Just(Ending::Add), Just(Ending::AddGated), activated]
}

/// Whole numbers that each block of activations holds without rounding, on any instruction set.
fn unrounded(seed: u64, count: usize) -> Vec<f32> {
    let value = |(i, value): (usize, f32)| [127.0, 0.0].get(i % 32).copied().unwrap_or((63.0 * value).round());
    noise(seed, count).into_iter().enumerate().map(value).collect()
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn float_weights_of_any_size(
        (outputs, inputs, rows) in (1..150usize, 1..100usize, 1..30usize),
        dtype in select(&[DType::F32, DType::F16, DType::BF16][..]),
        (transposed, bias, ending, seed) in (any::<bool>(), any::<Option<u64>>(), endings(), 0..1000u64),
    ) {
        let shape = if transposed { [inputs, outputs] } else { [outputs, inputs] };
        let tensors = [1, 2].map(|part| floats(dtype, shape, &noise(seed + part, outputs * inputs)));
        let parts = tensors.iter().map(|tensor| Weights { transposed, ..plain(tensor) }).collect();
        agree(&Product { parts, bias, x: noise(seed, rows * inputs), ending }, false, 4e-6);
    }

    #[test]
    fn parts_may_differ_in_type_and_size(
        kinds in [select(&BlockType::ALL[..]), select(&BlockType::ALL[..])],
        (outputs, rows, seed) in ([1..80usize, 1..80], 1..20usize, 0..1000u64),
    ) {
        let [first, second] = [0, 1].map(|part| blocks(kinds[part], [outputs[part], 256], seed));
        let third = floats(DType::F16, [7, 256], &noise(seed, 7 * 256));
        let parts = vec![plain(&first), plain(&second), plain(&third)];
        agree(&Product { parts, bias: Some(seed), x: noise(seed, rows * 256), ending: Ending::Add }, false, 2e-2);
    }

    #[test]
    fn quantising_at_load_makes_the_blocks_of_the_reference(
        (outputs, groups, rows, seed) in (1..80usize, 1..6usize, 1..40usize, 0..1000u64),
        (to, transposed) in (select(&[Quantization::Q8, Quantization::Q4][..]), any::<bool>()),
        dtype in select(&[DType::F32, DType::F16, DType::BF16][..]),
    ) {
        let shape = if transposed { [32 * groups, outputs] } else { [outputs, 32 * groups] };
        let tensor = floats(dtype, shape, &noise(seed, 32 * groups * outputs));
        let weights = Weights { transposed, quantize: Some(to), ..plain(&tensor) };
        agree(&Product::of(weights, unrounded(seed, rows * 32 * groups)), false, 1e-5);
        agree(&Product::of(weights, noise(seed, rows * 32 * groups)), true, 4e-6);
    }
}

#[test]
fn every_block_type_in_every_tile() {
    for kind in BlockType::ALL {
        // Scales are packed as f16, and the levels of nf4 as bytes.
        let tolerance = if kind == BlockType::Nf4 { 4e-3 } else { 1.5e-3 };
        let tensor = blocks(kind, [101, 512], 3);
        for rows in [1, 2, 3, 4, 5, 6, 7, 16, 37] {
            agree(&Product::of(plain(&tensor), unrounded(rows as u64, rows * 512)), false, tolerance);
        }
        agree(&Product::of(plain(&tensor), noise(1, 7 * 512)), true, 4e-6);
    }
}

#[test]
fn extreme_codes_do_not_saturate() {
    for (kind, code) in [(BlockType::Q8_0, 0x80), (BlockType::Q8_0, 0x7f), (BlockType::Q4_0, 0xff)] {
        let block = [vec![0x00_u8, 0x3c], vec![code; kind.bytes() - 2]].concat();
        let bytes = relume_tensor::Bytes::new(block.repeat(32));
        let tensor = Tensor::new(DType::Blocks(kind), vec![16, 64], bytes).unwrap();
        for sign in [1.0, -1.0] {
            agree(&Product::of(plain(&tensor), vec![sign * 127.0; 5 * 64]), false, 1e-2);
        }
    }
}

#[test]
fn activations_beyond_f16_and_all_zero_are_quantised() {
    let tensor = blocks(BlockType::Q8_0, [20, 96], 1);
    for factor in [3e5, 1e-20, 0.0] {
        let x = unrounded(1, 96).iter().map(|value| value * factor).collect();
        agree(&Product::of(plain(&tensor), x), false, 1e-5);
    }
}

#[test]
fn a_row_is_the_same_in_any_batch() {
    let (inputs, rows) = (1088, 600);
    let (float, x) = (floats(DType::BF16, [70, inputs], &noise(1, 70 * inputs)), noise(2, rows * inputs));
    let [nibbles, bytes] = [BlockType::Q4_0, BlockType::Q8_0].map(|kind| blocks(kind, [70, inputs], 1));
    for [_, cpu] in processors(false) {
        for tensor in [&float, &nibbles, &bytes] {
            let all = Product::of(plain(tensor), x.clone()).run(cpu);
            for row in [0, 263, 264, rows - 1] {
                let alone = Product::of(plain(tensor), x[row * inputs..][..inputs].to_vec()).run(cpu);
                assert_eq!(alone, all[row * 70..][..70], "{} {}", name(cpu), tensor.dtype());
            }
        }
    }
}

#[test]
fn activations_are_accurate_everywhere() {
    let one = Tensor::from_f32(vec![1, 1], vec![1.0]);
    let x: Vec<f32> = (-3000..3000).map(|i| i as f32 / 200.0).chain([-1e9, -100.0, 100.0, 1e9]).collect();
    for &activation in ACTIVATIONS {
        let product = Product { ending: Ending::Apply(vec![activation]), ..Product::of(plain(&one), x.clone()) };
        for [cpu, _] in processors(false) {
            for ((got, expected), x) in product.run(cpu).iter().zip(product.run(&Reference)).zip(&x) {
                let limit = 5e-7 * expected.abs().max(1.0);
                assert!((got - expected).abs() <= limit, "{activation:?}({x}) is {got}, not {expected}");
            }
        }
    }
}

#[test]
fn a_nan_is_not_quantised_away() {
    let tensor = blocks(BlockType::Q4_0, [16, 64], 1);
    for [cpu, _] in processors(false) {
        for place in [0, 17, 63] {
            let (mut x, mut out) = (noise(1, 64), Default::default());
            x[place] = f32::NAN;
            cpu.linear(&linear(cpu, &[plain(&tensor)], None), &buffer(cpu, &x, 64), Epilogue::Store(&mut out));
            assert!(matches!(cpu.read(&out, &mut Vec::new()), Err(Error::NotFinite)), "{}", name(cpu));
        }
    }
}
