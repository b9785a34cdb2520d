use proptest::prelude::*;
use relume_compute::{Activation, Backend, Convolution, Epilogue, Linear, Part, Reference, Slide, Weights};
use relume_tensor::{Bytes, DType, Quantization, Tensor};

use crate::support::*;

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

impl Scenario for Case {
    fn run<B: Backend>(&self, b: &B) -> Vec<f32> {
        let Convolution { size, slides } = self.convolution;
        let depth = slides[0].kernel * slides[1].kernel * self.channels;
        let part = |seed: u64| {
            let (shape, values) = (vec![self.outputs, depth], noise(seed, self.outputs * depth));
            let halves: Vec<_> = values.iter().copied().map(half::f16::from_f32).collect();
            let tensor = match self.precision {
                1 => &Tensor::new(DType::F16, shape, Bytes::new(halves)).unwrap(),
                _ => &Tensor::from_f32(shape, values),
            };
            let quantize = (self.precision == 2).then_some(Quantization::Q8);
            let matrix = b.matrix(&Weights { tensor, transposed: false, quantize, is_head: false }).unwrap();
            Part {
                name: String::new(),
                low_rank: None,
                matrix,
                bias: (seed == 0).then(|| b.vector(noise(5, self.outputs))),
            }
        };
        let linear = Linear { parts: (0..self.parts as u64).map(part).collect(), dropout: None };
        let (mut x, mut out, mut values) = (B::Buffer::default(), B::Buffer::default(), Vec::new());
        b.write(&noise(3, self.images * size[0] * size[1] * self.channels), self.channels, &mut x);
        let (pixels, width) = (self.convolution.output_size().iter().product::<usize>(), self.parts * self.outputs);
        b.write(&noise(4, self.images * pixels * width), width, &mut out);
        let epilogue = match self.epilogue {
            0 => Epilogue::Store(&mut out),
            1 => Epilogue::AddTo(&mut out),
            _ => Epilogue::Apply(&[Activation::Relu, Activation::Identity][..self.parts], &mut out),
        };
        b.convolve(&self.convolution, &linear, &x, epilogue);
        b.read(&out, &mut values).unwrap();
        values
    }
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
    #![proptest_config(seeded(96))]

    #[test]
    fn any_window_agrees(case in cases()) {
        // The CPU rounds activations to eight bits against quantised weights.
        agree(&case, false, if case.precision == 2 { 2e-2 } else { 1e-5 });
        agree(&case, true, 1e-5);
    }
}

#[test]
fn the_reference_slides_as_documented() {
    let tensor = &Tensor::from_f32(vec![1, 4], vec![1.0, 10.0, 100.0, 1000.0]);
    let matrix = Reference.matrix(&Weights { tensor, transposed: false, quantize: None, is_head: false }).unwrap();
    let linear =
        Linear { parts: vec![Part { name: String::new(), low_rank: None, matrix, bias: None }], dropout: None };
    let across = Slide { padding: [1, 0], ..Slide::new(2, 2, 0) };
    let convolution = Convolution { size: [2, 3], slides: [Slide::new(2, 1, 0), across] };
    let (mut x, mut out) = (Vec::new(), Vec::new());
    Reference.write(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], 1, &mut x);
    Reference.convolve(&convolution, &linear, &x, Epilogue::Store(&mut out));
    assert_eq!(out, [[4010.0], [6532.0]]);
}
