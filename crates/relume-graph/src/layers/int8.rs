//! Products of whole numbers, as ncnn's int8 layers compute them. They are held in f32, and summed exactly.

use std::ops::Range;

use relume_compute::Slide;
use relume_compute::array::{Function, Operator, Window};
use relume_tensor::DType;

use crate::Checked;
use crate::plan::{Origin, Plan, Value};

/// So many products of two bytes cannot pass 2²⁴, up to which f32 holds every whole number.
const EXACT_TERMS: usize = 1024;

/// The arrays of a convolution or an inner product.
#[derive(Clone, Copy)]
pub struct Weights {
    pub matrix: Value,
    pub bias: Option<Value>,
    pub scales: Option<Scales>,
}

/// They multiply on the way to whole numbers.
#[derive(Clone, Copy)]
pub struct Scales {
    /// One for each output, or for each equal run of them.
    weights: Value,
    input: Value,
    output: Option<Value>,
}

impl Weights {
    pub fn new(arrays: &[Value], has_bias: bool) -> Self {
        let scales = match arrays[1 + usize::from(has_bias)..] {
            [weights, input, ref output @ ..] => Some(Scales { weights, input, output: output.first().copied() }),
            _ => None,
        };
        Self { matrix: arrays[0], bias: has_bias.then(|| arrays[1]), scales }
    }

    /// `activation(product(x, matrix, bias))`, whose last axis must be the outputs. `takes_int8` says that `x` is
    /// quantised already.
    pub fn apply(
        self,
        plan: &mut Plan,
        (x, takes_int8): (Value, bool),
        activation: &[Function],
        product: impl FnOnce(&mut Plan, Value, Value, Option<Value>) -> Checked<Value>,
    ) -> Checked<Value> {
        let Some(scales) = self.scales else {
            let y = product(plan, x, self.matrix, self.bias)?;
            return plan.apply(y, activation);
        };
        let outputs = self.matrix.shape()[0];
        let weight_scales = plan.repeat(scales.weights, 0, 1, outputs / scales.weights.elements())?;
        let matrix = match &plan.buffers[self.matrix.buffer].origin {
            Origin::Stored(stored) if stored.dtype == Some(DType::I8) => self.matrix,
            _ => quantise(plan, self.matrix, weight_scales.extended(self.matrix.rank()))?,
        };
        let x = if takes_int8 { x } else { quantise(plan, x, scales.input.raised(x.rank()))? };
        let sums = product(plan, x, matrix, None)?;

        let both = plan.combine(Operator::Multiply, weight_scales, scales.input)?;
        let gain =
            plan.apply(both, &[Function::Scalar(|scale, _| if scale == 0.0 { 0.0 } else { scale.recip() }, 0.0)])?;
        let y = dequantise(plan, sums, gain, self.bias)?;
        let y = plan.apply(y, activation)?;
        scales.output.map_or(Ok(y), |scale| quantise(plan, y, scale.raised(y.rank())))
    }
}

/// The sums of a convolution of whole numbers.
pub fn convolve(plan: &mut Plan, x: Value, matrix: Value, groups: usize, window: Window) -> Checked<Value> {
    let (channels, taps) = (matrix.shape()[1], matrix.shape()[2] * matrix.shape()[3]);
    if channels == 1 || channels * taps <= EXACT_TERMS {
        return plan.convolve(x, (matrix, None), groups, window, true);
    }
    let x = plan.adjacent(x)?;
    let group = |group| {
        let (x, matrix) = (x.part(2, group, groups), matrix.part(0, group, groups));
        sum_of_parts(plan, channels, (EXACT_TERMS / taps).max(1), |plan, part| {
            plan.convolve(x.sliced(2, part.clone()), (matrix.sliced(1, part), None), 1, window, true)
        })
    };
    let pieces = (0..groups).map(group).collect::<Checked<Vec<_>>>()?;
    plan.concatenate(&pieces, 2)
}

/// The sums of an inner product of whole numbers.
pub fn linear(plan: &mut Plan, x: Value, matrix: Value) -> Checked<Value> {
    sum_of_parts(plan, x.width(), EXACT_TERMS, |plan, part| {
        plan.linear(x.sliced(1, part.clone()), matrix.sliced(1, part), None)
    })
}

/// Adds up the `product` of each run of at most `most` of the `inputs`, and rounds only the total.
fn sum_of_parts(
    plan: &mut Plan,
    inputs: usize,
    most: usize,
    product: impl Fn(&mut Plan, Range<usize>) -> Checked<Value>,
) -> Checked<Value> {
    if inputs <= most {
        return product(plan, 0..inputs);
    }
    // Adding this rounds to a multiple of 4096. Such multiples add up exactly, and so does what is left over.
    const COARSE: f32 = 1.5 * (1u64 << 35) as f32;
    let (size, mut sums) = (inputs.div_ceil(inputs.div_ceil(most)), None);
    for start in (0..inputs).step_by(size) {
        let part = product(plan, start..inputs.min(start + size))?;
        let high = plan.map(part, &[Function::Affine(1.0, COARSE), Function::Affine(1.0, -COARSE)])?;
        let low = plan.combine(Operator::Subtract, part, high)?;
        sums = Some(match sums {
            Some((highs, lows)) => (plan.combine(Operator::Add, highs, high)?, plan.combine(Operator::Add, lows, low)?),
            None => (high, low),
        });
    }
    let (highs, lows) = sums.expect("there are inputs");
    plan.combine(Operator::Add, highs, lows)
}

/// `sums · gain + bias`, rounded as ncnn does: the last bit can decide a code of the next layer.
fn dequantise(plan: &mut Plan, sums: Value, gain: Value, bias: Option<Value>) -> Checked<Value> {
    if sums.rank() == 3 {
        // Its convolutions fuse the two, as does a depthwise convolution of one tap.
        let window = Window { slides: [Slide::new(1, 1, 0); 2], fill: 0.0 };
        return plan.convolve(sums, (gain.extended(4), bias), sums.width(), window, true);
    }
    let y = plan.combine(Operator::Multiply, sums, gain.raised(sums.rank()))?;
    bias.map_or(Ok(y), |bias| plan.combine(Operator::Add, y, bias.raised(y.rank())))
}

fn quantise(plan: &mut Plan, x: Value, scale: Value) -> Checked<Value> {
    let scaled = plan.combine(Operator::Multiply, x, scale)?;
    let round_away_from_zero = Function::Scalar(|x, _| (x + 0.5f32.copysign(x)) as i32 as f32, 0.0);
    plan.apply(scaled, &[Function::Clamp(-127.0, 127.0), round_away_from_zero])
}
