//! Convolutions and inner products, which may be int8: whole numbers under fixed scales, with exact sums.
//!
//! An int8 blob is held as whole numbers in f32.

use relume_compute::Slide;
use relume_compute::array::{Function, Operator, Window};
use relume_formats::ncnn::Parameters;

use super::{Rule, elementwise};
use crate::Checked;
use crate::plan::{Plan, Value};

/// What takes a sum of codes back to the real product, from the product of their scales.
pub const DESCALE: Function = Function::Scalar(|scale, _| if scale == 0.0 { 0.0 } else { scale.recip() }, 0.0);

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

    /// `activation(convolution + bias)`. `takes_int8` says that the image is quantised already.
    pub fn convolve(
        self,
        plan: &mut Plan,
        (image, takes_int8): (Value, bool),
        groups: usize,
        window: Window,
        activation: &[Function],
    ) -> Checked<Value> {
        let y = match self.scales {
            None => plan.convolve(image, (self.matrix, self.bias), groups, window)?,
            Some(scales) => {
                let constants: Vec<_> = self.codes(plan, scales)?.into_iter().chain(self.bias).collect();
                // ncnn pads after it has quantised, and casts the value.
                let window = Window { fill: f32::from(window.fill as i8), ..window };
                let scale = (!takes_int8).then(|| plan.number(scales.input));
                plan.convolve_int8((image, scale), &constants, groups, window)?
            }
        };
        self.finish(plan, y, activation)
    }

    /// `activation(rows · matrixᵀ + bias)`.
    pub fn project(
        self,
        plan: &mut Plan,
        (rows, takes_int8): (Value, bool),
        activation: &[Function],
    ) -> Checked<Value> {
        let y = match self.scales {
            None => plan.linear(rows, self.matrix, self.bias)?,
            Some(scales) => {
                let ([matrix, gains], scale) = (self.codes(plan, scales)?, plan.number(scales.input));
                let y = linear(plan, (rows, (!takes_int8).then_some(scale)), matrix, Some(gains))?;
                // Here ncnn rounds before it adds the bias, and the last bit can decide a code of the next layer.
                self.bias.map_or(Ok(y), |bias| plan.combine(Operator::Add, y, bias.raised(2)))?
            }
        };
        self.finish(plan, y, activation)
    }

    /// The matrix in whole numbers, and what the sums of each output are multiplied by.
    fn codes(self, plan: &mut Plan, scales: Scales) -> Checked<[Value; 2]> {
        let weight_scales = plan.repeat(scales.weights, 0, 1, self.matrix.shape()[0] / scales.weights.elements())?;
        let matrix = match plan.is_stored_int8(self.matrix) {
            true => self.matrix,
            false => quantise(plan, self.matrix, weight_scales.extended(self.matrix.rank()))?,
        };
        let both = plan.combine(Operator::Multiply, weight_scales, scales.input)?;
        Ok([matrix, plan.apply(both, &[DESCALE])?])
    }

    fn finish(self, plan: &mut Plan, y: Value, activation: &[Function]) -> Checked<Value> {
        let output = self.scales.and_then(|scales| scales.output).map(|scale| Function::Quantise(plan.number(scale)));
        plan.apply(y, &[activation, output.as_slice()].concat())
    }
}

/// `rows · matrixᵀ · gains` in whole numbers. The rows are first quantised by `scale`, if there is one.
pub fn linear(
    plan: &mut Plan,
    (rows, scale): (Value, Option<f32>),
    matrix: Value,
    gains: Option<Value>,
) -> Checked<Value> {
    if rows.rank() != 2 || rows.width() != matrix.width() {
        return Err(format!("it wants rows of {}, and not {:?}", matrix.width(), rows.shape()));
    }
    let (image, window) =
        (rows.viewed(&[rows.shape()[0], 1, rows.width()]), Window { slides: [Slide::new(1, 1, 0); 2], fill: 0.0 });
    let constants: Vec<_> = [matrix.extended(4)].into_iter().chain(gains).collect();
    let y = plan.convolve_int8((image, scale), &constants, 1, window)?;
    Ok(y.viewed(&[rows.shape()[0], y.width()]))
}

pub fn quantise(plan: &mut Plan, x: Value, scale: Value) -> Checked<Value> {
    let scaled = plan.combine(Operator::Multiply, x, scale)?;
    plan.apply(scaled, &[Function::Quantise(1.0)])
}

/// Quantize, Dequantize and Requantize, whose arrays hold one value, or one for each channel.
pub fn rescale(kind: &str, p: &Parameters) -> Checked<Rule> {
    let (takes_whole, gives_whole) = (kind != "Quantize", kind != "Dequantize");
    let activation = if kind == "Requantize" { elementwise::activation_at(p, 3)? } else { Vec::new() };
    Rule::single(move |plan, mut y, arrays| {
        let by = |plan: &mut Plan, operator, x: Value, values: Value| match x.rank() == 1 || values.elements() == 1 {
            true => plan.combine(operator, x, values.sliced(0, 0..1).raised(x.rank())),
            false => plan.per_channel(operator, x, values),
        };
        let (scales, bias) = arrays.split_at(usize::from(takes_whole) + usize::from(gives_whole));
        if takes_whole {
            y = by(plan, Operator::Multiply, y, scales[0])?;
            y = bias.first().map_or(Ok(y), |&bias| by(plan, Operator::Add, y, bias))?;
            y = plan.apply(y, &activation)?;
        }
        if gives_whole {
            y = by(plan, Operator::Multiply, y, scales[scales.len() - 1])?;
            y = plan.apply(y, &[Function::Quantise(1.0)])?;
        }
        Ok(y)
    })
}
