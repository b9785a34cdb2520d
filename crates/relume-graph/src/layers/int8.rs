//! Products of whole numbers, as ncnn's int8 layers compute them. They are held in f32, which has room for them.

use relume_compute::array::{Function, Operator};
use relume_tensor::DType;

use crate::Checked;
use crate::plan::{Origin, Plan, Value};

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
        let mut y = plan.combine(Operator::Multiply, sums, gain.raised(sums.rank()))?;
        if let Some(bias) = self.bias {
            y = plan.combine(Operator::Add, y, bias.raised(y.rank()))?;
        }
        let y = plan.apply(y, activation)?;
        scales.output.map_or(Ok(y), |scale| quantise(plan, y, scale.raised(y.rank())))
    }
}

fn quantise(plan: &mut Plan, x: Value, scale: Value) -> Checked<Value> {
    let scaled = plan.combine(Operator::Multiply, x, scale)?;
    // Adding this leaves no bits for a fraction, and the factor sends ties away from zero.
    const ROUNDER: f32 = 12_582_912.0;
    let round = [Function::Affine(1.0 + f32::EPSILON, ROUNDER), Function::Affine(1.0, -ROUNDER)];
    plan.apply(scaled, &[Function::Clamp(-127.0, 127.0), round[0], round[1]])
}
