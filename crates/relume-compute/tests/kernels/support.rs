use half::{bf16, f16};
use oorandom::Rand32;
use proptest::test_runner::{Config, RngSeed};
use relume_compute::{Backend, Linear, Part, Reference, Weights};
use relume_tensor::{BlockType, Bytes, DType, Tensor};

pub use crate::subjects::{name, processors};

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Some operations, on any backend.
pub trait Scenario {
    fn run<B: Backend>(&self, b: &B) -> Vec<f32>;
}

/// Holds each processor within `tolerance` times the reference's largest value, and its twin to the same bits.
#[track_caller]
pub fn agree(scenario: &impl Scenario, exact: bool, tolerance: f32) {
    let expected = scenario.run(&Reference);
    let limit = tolerance * expected.iter().fold(0.0, |most, value| value.abs().max(most));
    for [alone, together] in processors(exact) {
        let got = scenario.run(alone);
        assert_eq!(got.len(), expected.len());
        for (i, (got, expected)) in got.iter().zip(&expected).enumerate() {
            assert!((got - expected).abs() <= limit, "{}: value {i} is {got}, not {expected}", name(alone));
        }
        assert!(got == scenario.run(together), "{}: dividing the work changed the result", name(alone));
    }
}

/// Uniform between -1 and 1.
pub fn noise(seed: u64, count: usize) -> Vec<f32> {
    let mut random = Rand32::new(seed);
    (0..count).map(|_| 2.0 * random.rand_float() - 1.0).collect()
}

pub fn floats(dtype: DType, shape: [usize; 2], values: &[f32]) -> Tensor {
    let bytes = values.iter().flat_map(|&value| match dtype {
        DType::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
        DType::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
        _ => value.to_le_bytes().to_vec(),
    });
    Tensor::new(dtype, shape.to_vec(), Bytes::new(bytes.collect::<Vec<u8>>())).unwrap()
}

/// Random codes, under scales that a trained model could have.
pub fn blocks(kind: BlockType, shape: [usize; 2], seed: u64) -> Tensor {
    use BlockType::*;
    let (mut random, dtype) = (Rand32::new(seed), DType::Blocks(kind));
    let mut bytes: Vec<u8> = (0..dtype.byte_count(&shape).unwrap()).map(|_| random.rand_u32() as u8).collect();
    for block in bytes.chunks_exact_mut(kind.bytes()) {
        let mut scale = || (0.002 + 0.01 * random.rand_float()) * if random.rand_float() < 0.5 { -1.0 } else { 1.0 };
        let halves: &[usize] = match kind {
            Q4_0 | Q5_0 | Q8_0 | SymInt4 | SymInt5 | Nf4 | Fp4 | Iq4Nl | Iq4Xs => &[0],
            Q4_1 | Q5_1 | Q4K | Q5K | AsymInt4 | AsymInt5 | IpexQ4K => &[0, 2],
            Q2K => &[80, 82],
            Q3K => &[108],
            Q6K => &[208],
            SymInt8 | Fp8E4M3 | Fp8E5M2 => &[],
        };
        halves.iter().for_each(|&at| block[at..at + 2].copy_from_slice(&f16::from_f32(scale()).to_le_bytes()));
        if halves.is_empty() {
            block[..4].copy_from_slice(&scale().to_le_bytes());
        }
        if kind == Fp8E5M2 {
            block[4..].iter_mut().for_each(|code| *code &= 0xbf);
        }
    }
    Tensor::new(dtype, shape.to_vec(), Bytes::new(bytes)).unwrap()
}

pub fn plain(tensor: &Tensor) -> Weights<'_> {
    Weights { tensor, transposed: false, quantize: None, is_head: false }
}

/// With a `bias` seed, each part gets one.
pub fn linear<B: Backend>(b: &B, parts: &[Weights<'_>], bias: Option<u64>) -> Linear<B> {
    let part = |weights: &Weights<'_>| Part {
        name: String::new(),
        low_rank: None,
        matrix: b.matrix(weights).unwrap(),
        bias: bias.map(|seed| b.vector(noise(seed, weights.shape()[0]))),
    };
    Linear { parts: parts.iter().map(part).collect(), dropout: None }
}

pub fn buffer<B: Backend>(b: &B, values: &[f32], width: usize) -> B::Buffer {
    let mut buffer = B::Buffer::default();
    b.write(values, width, &mut buffer);
    buffer
}

pub fn values<B: Backend>(b: &B, buffer: &B::Buffer) -> Vec<f32> {
    let mut values = Vec::new();
    b.read(buffer, &mut values).unwrap();
    values
}
