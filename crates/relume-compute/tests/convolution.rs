//! `Backend::convolve` on every instruction set, against the reference.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use relume_compute::{
    Activation, Backend, Convolution, Cpu, CpuOptions, Epilogue, Isa, Linear, Part, Reference, Slide, Weights,
};
use relume_tensor::{Bytes, DType, Quantization, Tensor};

#[derive(Clone, Debug)]
struct Case {
    convolution: Convolution,
    images: usize,
    channels: usize,
    outputs: usize,
    parts: usize,
    /// f32, f16 or q8.
    precision: usize,
    /// Store, add or apply.
    epilogue: usize,
}

fn noise(count: usize, seed: usize) -> Vec<f32> {
    (0..count).map(|index| ((index * index + seed * 7919 + index * 31) % 1009) as f32 / 504.0 - 1.0).collect()
}

fn run<B: Backend>(b: &B, case: &Case) -> Vec<f32> {
    let Convolution { size, slides } = case.convolution;
    let depth = slides[0].kernel * slides[1].kernel * case.channels;
    let part = |seed| {
        let (shape, values) = (vec![case.outputs, depth], noise(case.outputs * depth, seed));
        let halves: Vec<_> = values.iter().copied().map(half::f16::from_f32).collect();
        let tensor = match case.precision {
            1 => &Tensor::new(DType::F16, shape, Bytes::new(halves)).unwrap(),
            _ => &Tensor::from_f32(shape, values),
        };
        let quantize = (case.precision == 2).then_some(Quantization::Q8);
        let matrix = b.matrix(&Weights { tensor, transposed: false, quantize, is_head: false }).unwrap();
        Part { name: String::new(), matrix, bias: (seed == 0).then(|| b.vector(noise(case.outputs, 5))) }
    };
    let linear = Linear { parts: (0..case.parts).map(part).collect(), dropout: None };
    let (mut x, mut out, mut values) = (B::Buffer::default(), B::Buffer::default(), Vec::new());
    b.write(&noise(case.images * size[0] * size[1] * case.channels, 3), case.channels, &mut x);
    let (pixels, width) = (case.convolution.output_size().iter().product::<usize>(), case.parts * case.outputs);
    b.write(&noise(case.images * pixels * width, 4), width, &mut out);
    let epilogue = match case.epilogue {
        0 => Epilogue::Store(&mut out),
        1 => Epilogue::AddTo(&mut out),
        _ => Epilogue::Apply(&[Activation::Relu, Activation::Identity][..case.parts], &mut out),
    };
    b.convolve(&case.convolution, &linear, &x, epilogue);
    b.read(&out, &mut values).unwrap();
    values
}

fn cases() -> impl Strategy<Value = Case> {
    let slide = (1..4_usize, 1..4_usize, 1..3_usize, [0..3_usize, 0..3])
        .prop_map(|(kernel, stride, dilation, padding)| Slide { kernel, stride, dilation, padding });
    let convolution =
        ([5..12_usize, 5..12], [slide.clone(), slide]).prop_map(|(size, slides)| Convolution { size, slides });
    let channels = prop::sample::select(vec![1, 6, 17, 32, 64]);
    (convolution, 1..3_usize, channels, 1..90_usize, 1..3_usize, 0..3_usize, 0..3_usize).prop_map(
        |(convolution, images, channels, outputs, parts, precision, epilogue)| Case {
            convolution,
            images,
            channels,
            outputs,
            parts,
            precision,
            epilogue,
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_cpu_agrees_with_the_reference(case in cases()) {
        let expected = run(&Reference, &case);
        let largest = expected.iter().fold(1.0, |largest, value| value.abs().max(largest));
        for (isa, exact) in Isa::available().flat_map(|isa| [(isa, false), (isa, true)]) {
            let cpu = |threads: usize| Cpu::new(CpuOptions { threads: threads.try_into().ok(), isa: Some(isa), exact }).unwrap();
            let got = run(&cpu(1), &case);
            // Activations are rounded to eight bits against quantised weights.
            let tolerance = largest * if case.precision == 2 && !exact { 2e-2 } else { 1e-5 };
            prop_assert_eq!(got.len(), expected.len());
            prop_assert!(got.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= tolerance), "{isa}");
            prop_assert_eq!(got, run(&cpu(3), &case));
        }
    }
}

#[test]
fn the_reference_slides_as_documented() {
    let tensor = &Tensor::from_f32(vec![1, 4], vec![1.0, 10.0, 100.0, 1000.0]);
    let matrix = Reference.matrix(&Weights { tensor, transposed: false, quantize: None, is_head: false }).unwrap();
    let linear = Linear { parts: vec![Part { name: String::new(), matrix, bias: None }], dropout: None };
    let across = Slide { padding: [1, 0], ..Slide::new(2, 2, 0) };
    let convolution = Convolution { size: [2, 3], slides: [Slide::new(2, 1, 0), across] };
    let (mut x, mut out) = (Vec::new(), Vec::new());
    Reference.write(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], 1, &mut x);
    Reference.convolve(&convolution, &linear, &x, Epilogue::Store(&mut out));
    assert_eq!(out, [[4010.0], [6532.0]]);
}
